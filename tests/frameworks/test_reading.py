"""Launch scripts through `inspect` and `plan`."""

import json

import pytest

MODEL = (
    "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --ffn-hidden-size 1024 --swiglu --bf16 "
    "--normalization RMSNorm --position-embedding-type rope --disable-bias-linear --vocab-size 1024 "
    "--untie-embeddings-and-output-weights --seq-length 256 --global-batch-size 32"
)
PARAMETERS = 2 * 1024 * 512 + 512 + 8 * (4 * 512**2 + 3 * 512 * 1024 + 2 * 512)
TORCHRUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {MODEL}"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="train.sh"):
        (tmp_path / name).write_bytes(text.encode())
        return name

    return write


@pytest.mark.parametrize(
    "launch",
    [
        "torchrun --nproc-per-node=4 --nnodes=2 pretrain_gpt.py $ARGS | tee log",
        "/opt/env/bin/torchrun --nproc_per_node 8 -m pretrain_gpt $ARGS",
        "nohup python3 -u -m torch.distributed.launch --nproc_per_node 8 pretrain_gpt.py $ARGS > log 2>&1 &",
        'srun -l bash -c "X=1 python -m torch.distributed.run --nproc_per_node 8 pretrain_gpt.py $ARGS"',
        "msrun --worker_num 8 --local_worker_num 4 --join=True pretrain_gpt.py $ARGS",
        "deepspeed --num_gpus 8 pretrain_gpt.py $ARGS",
        'CMD="torchrun --nproc_per_node 8 pretrain_gpt.py $ARGS"; echo $CMD; eval $CMD',
    ],
)
def test_every_launcher_is_found(cli, script, launch):
    decoys = 'CP=2\nSMALL="--hidden-size 64"\n# --pipeline-model-parallel-size 4\n'
    text = f'{decoys}ARGS="{MODEL} --tensor-model-parallel-size 4 --tensor-model-parallel-size=2"\n{launch}\n'
    status, read, _ = cli("inspect", script(text), "--json")
    assert (status, read["model"]["parameters"], read["world_size"]) == (0, PARAMETERS, 8)
    assert [read["layout"][name] for name in ("tp", "pp", "cp", "dp")] == [2, 1, 1, 4]


def test_windows_line_ends_sourced_files_and_arguments(cli, script):
    script("TP=$2\r\n", "sizes.sh")
    text = (
        f'\ufeff#!/bin/bash\nsource "$(dirname "$0")/sizes.sh"\n{TORCHRUN} \\\n '
        "--tensor-model-parallel-size $TP\n"
    )
    assert cli("inspect", script(text.replace("\n", "\r\n")), "x", "4", "--json")[1]["layout"]["tp"] == 4


def test_a_command_after_two_dashes(cli):
    _, read, _ = cli("inspect", "--json", "--", *TORCHRUN.split(), "--micro-batch-size", "2")
    assert (read["layout"]["dp"], read["layout"]["micro_batch_size"]) == (8, 2)


def test_no_command_is_ever_run(cli, script, tmp_path):
    text = f"touch a; X=$(touch b) Y=`touch c`; eval 'touch d'; cat <(touch e) > f\n{TORCHRUN} > g\n"
    assert cli("plan", script(text), "--hardware", "a100")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["train.sh"]


def test_an_unknown_that_matters_names_its_line_and_can_be_supplied(cli, script):
    name = script(f"#!/bin/bash\nTP=$(python -c 'print(2)')\n{TORCHRUN} --tensor-model-parallel-size $TP\n")
    status, _, err = cli("inspect", name)
    assert status == 2 and "train.sh, line 2" in err and "--env TP=VALUE" in err
    assert cli("inspect", name, "--env", "TP=2", "--json")[1]["layout"]["tp"] == 2


def test_unknowns_that_do_not_matter_stop_nothing(cli, script):
    text = (
        f'ADDR=<master_ip>\nDATA="your data path"\n{TORCHRUN} --data-path $DATA --save runs/$(date '
        "+%F) --load $1\n"
    )
    status, result, _ = cli("plan", script(text), "--hardware", "a100", "--json")
    assert status == 0 and '--save runs/"$(date +%F)"' in result["script"]["command"]


def test_a_device_count_that_only_the_machine_knows_is_not_guessed(cli, script):
    name = script(f"N=$(nvidia-smi -L | wc -l)\ntorchrun --nproc_per_node $N pretrain_gpt.py {MODEL}\n")
    assert cli("inspect", name, "--json")[1]["world_size"] is None
    status, _, err = cli("plan", name, "--hardware", "a100")
    assert status == 2 and "line 1" in err and "--env N=VALUE" in err
    assert cli("plan", name, "--hardware", "a100", "--devices", 4)[0] == 0


def test_an_illegal_layout_of_the_scripts_own_is_read_with_a_warning(cli, script):
    name = script(f"{TORCHRUN} --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4\n")
    assert any(
        "illegal at its world size of 8" in note for note in cli("inspect", name, "--json")[1]["notes"]
    )
    assert cli("plan", name, "--hardware", "a100", "--json")[1]["baseline"] is None
    assert cli("plan", name, "--hardware", "a100", "--devices", 32, "--json")[1]["baseline"]["speedup"] >= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "starts no training"),
        (f"{TORCHRUN}\n{TORCHRUN} --num-layers 4", "2 different jobs"),
        (f"{TORCHRUN} --vision-pretraining", "a vision or multimodal model"),
        (f"{TORCHRUN} --use-checkpoint-args", "takes settings from a file"),
        (f"{TORCHRUN} $(cat more_flags)", "cannot be worked out"),
        (TORCHRUN.replace("--vocab-size 1024", "--tokenizer-type HuggingFaceTokenizer"), "--vocab-size N"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(cli, script, text, message):
    status, _, err = cli("plan", script(text + "\n"), "--hardware", "a100")
    assert status == 2 and message in err


def test_the_vocabulary_is_read_from_the_tokenizer(cli, script, tmp_path):
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 99}]})
    )
    name = script(TORCHRUN.replace("--vocab-size 1024", "--tokenizer-model ."))
    assert cli("inspect", name, "--json")[1]["model"]["vocab_size"] == 100


def test_a_batch_that_the_script_derives_from_dp_is_frozen(cli, script):
    name = script(
        f"TP=4; DP=$((8 / TP))\n{TORCHRUN} --tensor-model-parallel-size $TP --global-batch-size $((8 * DP))"
    )
    for candidate in cli("plan", name, "--hardware", "a100", "--devices", 16, "--json")[1]["candidates"]:
        args = candidate["args"][::-1]
        assert args[args.index("--global-batch-size") - 1] == "16"


def test_a_feature_that_is_not_modelled_is_named_and_widens_the_interval(cli, script):
    def plan(flags):
        result = cli("plan", script(f"{TORCHRUN} {flags}\n"), "--hardware", "h100", "--json")[1]
        predicted = result["baseline"]["candidate"]["predicted"]
        return predicted["step_time_high_s"] / predicted["step_time_low_s"], " ".join(result["notes"])

    (plain, _), (wide, notes) = plan("--some-new-flag 3"), plan("--qat-scheme w8a16")
    assert wide > 1.02 * plain and "not modelled" in notes and "--qat-scheme" in notes
