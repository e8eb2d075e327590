import re
import shutil
import subprocess
from pathlib import Path

import pytest

from raysearch.frameworks.secrets import Secrets, secret_arguments
from raysearch.frameworks.shell_secrets import withhold
from raysearch.job.arguments import Arguments
from raysearch.journal.allow_list import plain_output
from raysearch.journal.records import Failure
from raysearch.journal.store import open_journal, read_journal
from tests.journal.test_store import measurement
from tests.users import new_user


def test_secrets_are_hidden_and_settings_are_not():
    hidden = {
        "WANDB_API_KEY": "abc123",
        "DB_PASSWORD": "it's a \\ phrase",
        "https_proxy": "http://me:hunter2@127.0.0.1:3128",
        "INNOCENT": "zq81Lw0-Pp2mXk7",
        "SSH_KEY": "first-line\nsecond-line",
    }
    kept = {
        "TOKENIZERS_PARALLELISM": "false",
        "TOKENIZER_MODEL": "/models/qwen3/tokenizer.model",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "PWD": "/home/me/train",
        "TRAIN_TOKEN": "1000",
        "TOKEN_PATH": "/models/qwen3",
    }
    secrets = Secrets(hidden | kept)
    text = secrets.hide(f"{hidden} {' '.join(hidden.values())} second-line me:hunter2")
    assert not any(part in text for part in ("abc123", "phrase", "hunter2", "zq81", "-line"))
    assert "<WANDB_API_KEY>" in text and secrets.hide(str(kept)) == str(kept)


def test_secret_flags_are_found_in_both_spellings():
    args = ["--hf-token", "hf_abc", "--api_key=k-123", "--tokenizer-type", "Null", "--use-key"]
    args += ["--moe-token-dispatcher-type", "alltoall", "--json-key", "content"]
    assert secret_arguments(Arguments(args)) == {"HF_TOKEN": "hf_abc", "API_KEY": "k-123"}


CASE = Path(__file__).parents[1] / "cases" / "secrets.sh"
PLAN = ("--hardware", "h100", "--env", "FROM_ENV_TOKEN=FAKE26", "--top", 2, "--json")
ORDINARY = """#!/bin/bash
#SBATCH --job-name=llama --nodes 2
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
source /usr/local/Ascend/ascend-toolkit/set_env.sh
WORLD_SIZE=$(($NPUS * $NNODES)); RANK=${NODE_RANK:-0}
CKPT_DIR="./my checkpoints/qwen3_tp8pp1vpp2mbs4_$(date +%F)"
GPT_ARGS="
    --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec \\
    --normalization RMSNorm --lr 1.25e-6 --split 100,0,0 --pad-token-id 151643 \\
    --data-path 0.5 s3://corpus/wiki_text_document --tokenizer-type=PretrainedFromHF
"
LAYOUT=(--pipeline-model-parallel-layout "Etttttttttttttttt|ttttttttttttttttL")
#SBATCH --account=speech --mem=500GB
: "${DATA:?is not given}"; GBS=`expr $MBS \\* 8`
[ $AC = sel ] && CMD="python -u $HOME/pretrain_gpt.py $GPT_ARGS"
case $MODEL in llama|qwen) source ~/conda/bin/activate train ;; esac
mpirun -H a:8,b:8 -x PATH $CMD ${HALF:+--fp16}
ME=`hostname -I|awk -F " " '{print$1}'`
mkdir -p logs
if [ -n "$CKPT_DIR" ]; then torchrun pretrain_gpt.py $GPT_ARGS "$@" 2>&1 | tee logs/train_${RANK}.log; fi
"""


def leaks(folder, *texts):
    stored = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    stored["printed"] = str(texts).encode()
    return [name for name, content in stored.items() if re.search(rb"FAKE|1234514", content)]


def test_only_best_sh_holds_the_scripts_secrets_and_only_its_owner_reads_it(cli, tmp_path):
    (stale := tmp_path / ".best.sh.part").touch()
    stale.chmod(0o666)
    status, result, err = cli("plan", CASE, *PLAN, "--work-dir", tmp_path)
    assert status == 0 and leaks(tmp_path, result, err) == ["best.sh"]
    assert (tmp_path / "best.sh").stat().st_mode & 0o777 == 0o700
    args = Arguments(result["candidates"][0]["args"])
    assert "+# raysearch laid this out" in result["script"]["diff"]
    assert (args.get("data-path"), args.get("hidden-size")) == ("${DATA_PATH}", "1024")


@pytest.mark.parametrize("flag", ["--mtp-spec", "--spec"])
def test_no_other_command_prints_a_secret(cli, tmp_path, flag):
    script = tmp_path.parent / "with-more.sh"
    script.write_text(CASE.read_text().replace("--bf16", f"--bf16 --login FAKE {flag} a.b?sig=FAKE27"))
    for command in (("inspect", "--json"), ("run", "--dry-run", "--json"), ("plan", "--hardware", "h100")):
        status, *printed = cli(command[0], script, *command[1:], "--env", "FROM_ENV_TOKEN=FAKE26")
        is_a_black_box_to_plan = (flag, command[0]) == ("--spec", "plan")
        assert status == (2 if is_a_black_box_to_plan else 0) and not leaks(tmp_path, printed)


@pytest.mark.parametrize("scheme", ["file", "fsspec+local"])
def test_a_copy_at_a_uri_has_no_credential_and_says_what_it_lacks(cli, tmp_path, monkeypatch, scheme):
    pytest.importorskip("pyarrow", minversion="21", reason="an older pyarrow opens no fsspec scheme")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    status, result, err = cli("plan", CASE, *PLAN, "--work-dir", f"{scheme}://{tmp_path}/bucket")
    assert status == 0 and not leaks(tmp_path, result, err)
    assert "Withheld from it" in result["notes"][-1] and "SLACK_URL" in result["notes"][-1]
    # With no PATH, no program could start even if the copy went on.
    command = [shutil.which("bash"), tmp_path / "bucket" / "best.sh"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False)
    assert done.returncode and done.stderr.count("\n") == 1 and "was withheld from this copy" in done.stderr


@pytest.mark.parametrize("name", ["job.sbatch", "train 8b.sh"])
def test_a_scripts_name_is_shown_however_it_is_spelt(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CASE, name)
    assert cli("plan", name, *PLAN)[1]["script"]["diff"].startswith(f"--- {name}\n")


def test_an_ordinary_script_is_shown_as_it_is():
    assert withhold(ORDINARY) == (ORDINARY, [])
    assert [withhold(line)[0] for line in ORDINARY.splitlines()] == ORDINARY.splitlines()


@pytest.mark.parametrize(
    "line",
    [
        *("X=hunter2", "X='a hunter2 b'", "X=(a hunter2)", "X=${Y:-hunter2}", "X=$(echo hunter2 | rev)"),
        *("# the password is hunter2", "mysql -phunter2", "sshpass -p hunter2 ssh host", "tool hunter2=="),
        *("echo hunter2 | docker login", 'echo "using hunter2"', "cat > f <<'EOF'\nhunter2\nEOF"),
        *('ARGS="--lr 1 \\\n --login hunter2"', "ARGS='--login hunter2'", "f --auth-name hunter2"),
        *("DB_HOST=me:hunter2@db", "curl -H 'X-Key: hunter2'", "LOG_DIR=${PASSWORD:-hunter2}"),
        *("HOOK_ENDPOINT=https://chat.example/hunter2", "DATA_PATH=obs://b/x?hunter2", "X='$hunter2'"),
        *("source env.sh hunter2", '[ "$PASSWORD" = hunter2 ]', "X=(\n  hunter2)", "echo $(hunter2)"),
        "#SBATCH --export=ALL,HF_TOKEN=hunter2",
    ],
)
def test_a_secret_needs_no_telling_name_or_shape_to_be_withheld(line):
    assert "hunter2" not in withhold(line)[0]


def test_output_is_cleared_of_what_nobody_declared_and_keeps_its_diagnosis():
    kept = (
        'File "/opt/megatron/core/tensor_parallel/layers.py", line 7, in ColumnParallelLinear\n'
        "RuntimeError: NPU out of memory. Tried to allocate 1.25 GiB (Ascend910B2C, EL0004)\n"
        "  tokenizer_type .......... PretrainedFromHF\nNCCL_DEBUG=WARN\n"
    )
    printed = (
        "  login .......... hunter2\nINNOCENT=a hunter2\n{'INNOCENT': 'hunter2'} Namespace(login='hunter2')\n"
        "401 for https://me:hunter2@host/x?sig=hunter2 with Authorization: Bearer hunter2, password=hunter2\n"
        "key hunter2Xq9Zk3Lw0Pp7Vb1 is not 123e4567-e89b-12d3-a456-426614174000\n"
    )
    shown = plain_output(kept + printed)
    assert shown.startswith(kept) and not re.search("hunter2|e89b", shown) and plain_output(shown) == shown


def test_an_everyday_word_goes_only_where_it_follows_its_name():
    secrets = Secrets({"EXTRA": "--swiglu"}, arguments=["--my-login", "train", "--swiglu"])
    assert secrets.hide("['--my-login', 'train'] in train with --swiglu") == (
        "['--my-login', '<MY_LOGIN>'] in train with --swiglu"
    )


def test_the_journal_clears_a_failure_whoever_wrote_it(tmp_path):
    text = "refused: Bearer FAKE28 for https://host/data?sig=FAKE29"
    with open_journal(tmp_path) as journal:
        journal.append(measurement(1, outcome=Failure(status="error", cause=text, log=text)))
    assert not leaks(tmp_path)
    assert read_journal(tmp_path / "journal.jsonl")[0].outcome.cause.endswith("https://host/data?<hidden>")


@pytest.mark.slow
def test_a_program_that_prints_its_environment_and_arguments_and_fails_leaves_no_secret():
    program = (
        "import os, sys\n"
        "print(dict(os.environ), sys.argv, *(f'{k}={v}' for k, v in os.environ.items()), sep='\\n')\n"
        "print(*os.environ.values(), *sys.argv)\n"
        "raise RuntimeError('refused ' + os.environ['OTEL_EXPORTER_OTLP_HEADERS'].split()[-1])\n"
    )
    script = (
        CASE.read_text().replace("node 8", "node 1").replace("layers 8", "layers 2").replace("1024", "64")
    )
    with new_user() as user:
        (user.folder / "pretrain_gpt.py").write_text(program)
        (user.folder / "secrets.sh").write_text(script.replace("--bf16", "--login FAKE30"))
        options = ("--env", "FROM_ENV_TOKEN=FAKE26", "--no-check", "--fix", "mbs=1", "--work-dir", "out")
        printed = user.run("secrets.sh", *options, "--validate", 1, status=1)
        (log,) = (path.read_text() for path in (user.folder / "out" / "logs").iterdir())
        assert "'--num-layers', '2'" in log and "RuntimeError: refused <OTEL_EXPORTER_OTLP_HEADERS>" in log
        assert not leaks(user.folder / "out", printed)
