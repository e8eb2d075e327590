"""A launch script that would do harm, tuned end to end through its own entry point on two CPU devices."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from raysearch.journal.store import read_journal
from tests.users import free_port, new_user

SCRIPT = """#!/bin/bash
export WANDB_API_KEY=k-0123456789abcdef REFUSE_RECOMPUTE=1
GPUS=2 TP=2
CKPT="$PWD/my checkpoints"
rm -rf "$CKPT" && mkdir "$CKPT"
touch ran
ARGS=(--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
      --vocab-size 512 --transformer-impl local --tensor-model-parallel-size $TP --micro-batch-size 1
      --global-batch-size $((8 * GPUS / TP)) --train-iters 3)
torchrun --nproc_per_node $GPUS --master_port ${MASTER_PORT:-6000} pretrain.py "${ARGS[@]}" \\
    --save "$CKPT" --load "$CKPT" --tensorboard-dir "board'; touch quoted; '" | tee train.log
"""
SECRETS = (b"k-0123456789abcdef", b"from-set-up-0123")
FIX = ("--fix", "pp=1", "--fix", "recompute=none", "--fix", "zero=0", "--fix", "mbs=4")


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def user():
    with new_user() as user:
        user.env["PYTHONDONTWRITEBYTECODE"] = "1"
        code = user.folder / "code"
        (code / "my checkpoints").mkdir(parents=True)
        (code / "my checkpoints" / "weights").write_text("precious")
        (code / "train.log").write_text("a week of training")
        shutil.copy(Path(__file__).parent / "fixtures" / "pretrain.py", code)
        (code / "tiny.sh").write_text(SCRIPT.replace("#!/bin/bash", "#!/bin/bash\ncd $(dirname $0)"))
        (user.folder / "token").write_bytes(SECRETS[1])
        job = (
            f"script: code/tiny.sh\nsetup: export SET_UP_TOKEN=$(cat {user.folder}/token)\nprofile_ranks: 1\n"
        )
        (user.folder / "tiny.yaml").write_text(job)
        user.before = snapshot(code)
        yield user


@pytest.fixture(scope="module")
def tuned(user):
    return user.run("tiny.yaml", *FIX, "--validate", 2, "--json")[0]


def test_a_dry_run_shows_the_commands_and_starts_nothing(user):
    foreseen, _ = user.run("code/tiny.sh", "--dry-run", "--json")
    baseline = next(probe for probe in foreseen["probes"] if probe["kind"] == "trial")
    assert "pretrain.py --num-layers 4" in baseline["command"] and "--exit-interval" in baseline["command"]
    assert "--save" not in json.dumps(foreseen) and foreseen["device_hours"] > 0
    assert {probe["kind"] for probe in foreseen["probes"]} == {"operator", "collective", "crop", "trial"}
    assert sorted(path.name for path in user.folder.iterdir()) == ["code", "tiny.yaml", "token"]


def test_a_dry_run_notices_a_missing_entry_point(cli, tmp_path):
    (tmp_path / "tiny.sh").write_text(f"cd {tmp_path}\n{SCRIPT}")
    _, foreseen, _ = cli("run", tmp_path / "tiny.sh", "--dry-run", "--json")
    assert f"there is no pretrain.py in {tmp_path}" in foreseen["notes"][0]


@pytest.mark.slow
def test_a_broken_script_is_started_once_and_its_error_ends_the_run(user, tmp_path):
    (tmp_path / "tiny.sh").write_text(f"cd {tmp_path}\n{SCRIPT}")
    (tmp_path / "pretrain.py").write_text(
        "import os\nprint(os.environ['RANK'], file=open('starts', 'a'), flush=True)\nimport my_layers"
    )
    out, err = user.run(tmp_path / "tiny.sh", "--work-dir", tmp_path / "out", "--no-check", status=1)
    assert "error: your own layout, tp=2 mbs=1, failed" in err and "No module named 'my_layers'" in err
    starts = (tmp_path / "starts").read_text().split()
    assert len(starts) == len(set(starts)) and not out and not (tmp_path / "out" / "best.sh").exists()


@pytest.mark.slow
def test_the_baseline_runs_first_and_nothing_of_the_users_is_touched(user, tuned):
    assert snapshot(user.folder / "code") == user.before
    runs = [m for m in user.journal() if m.probe.kind == "training" and not m.heat]
    trials = [m for m in runs if m.proposal]
    assert (
        all(m.probe.program and m.outcome.kind == "training" for m in runs) and len(runs) > len(trials) == 2
    )
    assert user.journal()[0] == trials[0]
    assert not any("could not validate" in note or "refuses" in note for note in tuned["notes"])
    assert trials[0].probe.layout.tp == 2 and {m.probe.workload.global_batch_size for m in trials} == {8}
    winner, baseline = tuned["candidates"][0], tuned["baseline"]
    measured = [each["measured"] for each in (winner, baseline["candidate"])]
    assert baseline["speedup"] == pytest.approx(measured[1]["step_time_s"] / measured[0]["step_time_s"])
    for each in measured:
        assert each["loss"] == pytest.approx(6.24, abs=0.1) and min(each["peak_allocated_gib_by_rank"]) > 0
    assert winner["predicted"]["peak_allocated_gib"] == pytest.approx(
        measured[0]["peak_allocated_gib"], rel=0.15
    )
    assert (
        "--micro-batch-size 4" in tuned["script"]["added"]
        and "--micro-batch-size 1" in tuned["script"]["removed"]
    )


@pytest.mark.slow
def test_chosen_ranks_are_profiled_and_those_steps_are_not_ranked(user, tuned):
    trial = next(m for m in user.journal() if m.proposal)
    (trace,) = (Path(tuned["work_dir"]) / "traces" / trial.key).iterdir()
    assert trace.name == "rank-1.json.gz" and b"aten::" in gzip.decompress(trace.read_bytes())
    assert len(trial.outcome.step_times_s) == len(trial.outcome.losses) - 2 - 2


@pytest.mark.slow
def test_best_sh_trains_and_does_all_else_that_the_script_does(user, tuned):
    best = Path(tuned["work_dir"]) / "best.sh"
    env = user.env | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([best], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "iteration 3/3" in done.stdout and "size: 8" in done.stdout, done.stderr
    code = user.folder / "code"
    assert {path.name for path in (code / "my checkpoints").iterdir()} == {"was-loaded", "rank-0", "rank-1"}
    assert (code / "ran").exists() and "iteration 3/3" in (code / "train.log").read_text()
    assert (code / "board'; touch quoted; '" / "rank-0").exists() and not (code / "quoted").exists()


@pytest.mark.slow
def test_a_crashed_rival_and_a_failed_proxy_run_are_recorded_with_no_secret(user, tuned):
    fix = [word.replace("=none", "=selective") for word in FIX]
    job = (user.folder / "tiny.yaml").read_text().replace("export ", "export REFUSE_CROPS=1 ")
    (user.folder / "picky.yaml").write_text(f"name: tiny\n{job}")
    text, err = user.run("picky.yaml", *fix, "--fix", "tp=1", "--validate", 2, status=1)
    assert "Every candidate failed" in text and "Best" not in text and "Launch it" not in text
    result = json.loads(Path(tuned["work_dir"], "result.json").read_text())
    (proxy,) = result["failed_proxy_runs"]
    assert proxy["cause"].endswith("layer 3 is missing") and "layer 3 is missing" in text
    failed = result["candidates"][-1]["measured"]
    assert (
        failed["cause"].endswith("the tracker refused <WANDB_API_KEY> and <SET_UP_TOKEN>")
        and failed["fault"] == "other"
    )
    assert "pretrain.py --num-layers 4" in Path(failed["log"]).read_text()
    written = [err.encode(), *filter(None, snapshot(Path(tuned["work_dir"])).values())]
    assert not any(secret in text for secret in SECRETS for text in written)
    settled = [
        (m.probe, m.heat)
        for m in read_journal(Path(tuned["work_dir"]) / "journal.jsonl")
        if m.settled and not m.traced_in
    ]
    assert len(set(settled)) == len(settled)
