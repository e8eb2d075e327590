"""Training logs as input and as evidence.

The fixtures are real output, less this project's paths: of megatron.sh under Megatron-LM 0.17 on CPU cores,
and of pretrain-mindspeed.sh under MindSpeed-LLM on the null CANN.
"""

import gzip
import re
import tracemalloc
from pathlib import Path

import pytest

from raysearch import api
from raysearch.commands.predict import predict
from raysearch.errors import InputError
from raysearch.frameworks.log_arguments import flags_in
from raysearch.frameworks.log_runs import runs_in
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.inputs.request import read_request
from raysearch.job.arguments import Arguments
from raysearch.job.presets import PRESETS
from raysearch.journal.records import RecordedRun
from tests.mindspeed import EXPERTS, script

LOGS = Path(__file__).parents[1] / "fixtures" / "logs"
SCRIPT, LOG = LOGS / "megatron.sh", LOGS / "megatron.log.gz"
TEXT = gzip.decompress(LOG.read_bytes()).decode()
BLOCK = TEXT[: TEXT.index("\n", TEXT.index("end of arguments")) + 1]
STEP_S = 3.304
WITH_EXPERTS = (
    f"{EXPERTS} --num-layers 8 --noop-layers 0,7 --pipeline-model-parallel-size 2 --swap-optimizer "
    "--num-layers-per-virtual-pipeline-stage 2 --expert-model-parallel-size 2 --use-distributed-optimizer "
    "--moe-permute-fusion --recompute-activation-function"
)
CUDA_OOM = (
    "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total "
    "capacity of {} GiB of which 1.00 GiB is free.\n"
)
FEW = {"fix": {"tp": 1, "cp": 1, "vpp": 1}, "top": 3}


def steps(*times_s, batch=8, start=1):
    line = " iteration {}/ 99 | elapsed time per iteration (ms): {:.1f} | global batch size: {} |\n"
    return "".join(line.format(n, 1000 * s, batch) for n, s in enumerate(times_s, start))


def memory(rank, step, gib):
    return (
        f"[Rank {rank}] (after {step} iterations) memory (MB) | allocated: 1 | max allocated: {gib * 1024} |"
    )


def block(**values):
    text = BLOCK
    for name, value in values.items():
        text, count = re.subn(rf"(?m)^(  {name} \.+ ).*", rf"\g<1>{value}", text)
        assert count == 1
    return text


def written(folder, text, name="train.log"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def learned(*paths, source=SCRIPT, hardware="h100", **flags):
    request, _ = read_request(str(source), {"measured": list(map(str, paths)), **flags})
    job = job_to_plan(request, PRESETS[hardware], request.devices[0])
    return learned_from(read_measured(request.measured), job.hardware, job.workload)


def seen(*paths, **options):
    """Each run's micro-batch, with its step time or its failure."""
    return [
        (m.probe.layout.micro_batch_size, getattr(m.outcome, "status", None) or m.outcome.step_time_s)
        for m in learned(*paths, **options).measurements
    ]


def understood(path, hardware):
    request, _ = read_request(str(path), {})
    job = job_to_plan(request, PRESETS[hardware], request.devices[0])
    # A log does not show the allocator's settings.
    same = job.replace(name="", hardware=job.hardware.replace(fragmentation=0))
    return same, own_layout(request, job)[0], request.framework


def test_a_log_and_its_script_give_one_job(tmp_path):
    assert understood(LOG, "cpu") == understood(SCRIPT, "cpu")
    dense = written(tmp_path, script(""), "dense.sh")
    assert understood(LOGS / "mindspeed-dense.log.gz", "ascend-910b") == understood(dense, "ascend-910b")
    experts = written(tmp_path, script(WITH_EXPERTS).replace("per_node 2", "per_node 8"), "experts.sh")
    job, layout, _ = logged = understood(LOGS / "mindspeed-experts.log.gz", "ascend-910b")
    assert logged == understood(experts, "ascend-910b")
    assert (layout.vpp, layout.ep, job.workload.stack.unmodelled) == (2, 2, ())
    assert layout.features == ("recompute-activation-function", "swap-optimizer")


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (
            {"optimizer": "muon", "use_layer_wise_distributed_optimizer": True, "muon_num_ns_steps": 7},
            "--optimizer muon --use-distributed-optimizer --muon-num-ns-steps 7",
        ),
        (
            {"use_torch_fsdp2": True, "torch_fsdp2_reshard_after_forward": False},
            "--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward",
        ),
        (
            {"use_custom_fsdp": True, "data_parallel_sharding_strategy": "optim_grads"},
            "--use-custom-fsdp --data-parallel-sharding-strategy optim_grads",
        ),
        (
            {"lora_target_modules": ["linear_qkv", "linear_fc1"], "lora_r": 8, "lora_fusion": True},
            "--lora-target-modules linear_qkv linear_fc1 --lora-r 8 --lora-fusion",
        ),
        (
            {"recompute_granularity": "selective", "recompute_modules": ["mlp", "layernorm"]},
            "--recompute-granularity selective --recompute-modules mlp layernorm",
        ),
        ({"cpu_offloading": True, "cpu_offloading_num_layers": 2}, "--cpu-offloading-num-layers 2"),
        (
            {"use_precision_aware_optimizer": True, "exp_avg_dtype": "torch.bfloat16"},
            "--use-precision-aware-optimizer --exp-avg-dtype bf16",
        ),
    ],
)
def test_a_block_gives_a_features_flags_and_none_of_one_that_is_off(arguments, flags):
    idle = {"muon_tp_mode": "blockwise", "data_parallel_sharding_strategy": "no_shard", "dpo_beta": "0.1"}
    idle |= {"pin_cpu_grads": "True", "torch_fsdp2_reshard_after_forward": "True", "spec": "None"}
    assert flags_in(idle) == []
    found = Arguments(flags_in(idle | {name: str(value) for name, value in arguments.items()}))
    assert set(found.without("muon-tp-mode").by_flag()) == set(Arguments(flags.split()).by_flag())


def test_a_run_is_predicted_as_it_was_measured_and_its_secret_is_not_stored(tmp_path):
    assert "FAKE" in BLOCK
    log = written(tmp_path, TEXT.replace(BLOCK, block(save="s3://b/c?sig=FAKE", tokenizer_model="FAKE")))
    result = api.plan(log, hardware="cpu", work_dir=tmp_path / "out", **FEW)
    assert result.baseline.candidate.predicted.step_time_s == pytest.approx(STEP_S, rel=0.05)
    assert "--pipeline-model-parallel-size 2" in result.script.removed and result.script.checkpoint_warning
    stored = {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert "best.sh" not in stored and not result.script.diff
    assert "learned.jsonl" in stored and not [name for name in stored if b"FAKE" in stored[name]]


def test_a_layout_that_ran_out_of_memory_does_not_win(tmp_path):
    large = block(hidden_size=8192, ffn_hidden_size=28672, kv_channels=1024, num_layers=4, seq_length=1024)
    for ending, fits in (("", True), (CUDA_OOM.format(79.11), False)):
        result = api.plan(written(tmp_path, large + ending), hardware="h100", **FEW)
        assert result.baseline.candidate.predicted.fits == fits
    assert result.candidates[0].layout != result.baseline.candidate.layout
    assert any("far more memory" in note for note in result.notes)


def prefixed(prefix, end=""):
    return "".join(f"{prefix}{line}{end}\n" for line in TEXT.splitlines())


AS_SAVED = {
    "torchrun": prefixed("[default0]:"),
    "slurm and a clock": prefixed("12: 2026-01-02T03:04:05.678Z "),
    "colours": prefixed("\x1b[36m(train pid=8464)\x1b[0m \x1b[1m", "\x1b[0m"),
    "another rank glued on": prefixed("", "[W102 03:04:05 socket.cpp:200] a warning"),
    "trailing spaces": prefixed("", "  "),
    "every line twice": "".join(2 * line for line in TEXT.splitlines(keepends=True)),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "binary junk": b"\0\xff" * 50_000 + b"\n" + TEXT.encode(),
    "gzip cut off": gzip.compress(TEXT.encode() + bytes(range(256)))[:-40],
    "line cut off": TEXT + steps(STEP_S, batch=88, start=13)[:-4],
    "restarted": BLOCK + CUDA_OOM.format(79.11) + TEXT,
    "settings of DeepSpeed": TEXT.replace(BLOCK, BLOCK + "[config.py] print]  swap_optimizer ..... True\n"),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_log_as_it_is_really_saved_reads_the_same(tmp_path, name):
    (clean,), (run,) = runs_in(LOG), runs_in(written(tmp_path, AS_SAVED[name]))
    assert (run.flags, run.step_time_s, run.out_of_memory) == (clean.flags, STEP_S, None)


def test_slow_first_skipped_and_checkpoint_steps_do_not_count(tmp_path):
    skipped = steps(*[0.1] * 9, start=8).replace("|\n", "| number of skipped iterations: 1 |\n")
    assert seen(written(tmp_path, BLOCK + steps(90, 45, 1, 1, 30, 1.1, 0.9) + skipped)) == [(2, 1)]
    (unused,) = learned(written(tmp_path, BLOCK + steps(90, 45))).set_aside
    assert "no steady step" in unused.reason


@pytest.mark.parametrize(
    "lines",
    [steps(9, 1), steps(1, 1, start=501), steps(1, start=100), steps(7, start=10) + steps(9, 1, start=20)],
)
def test_a_log_of_few_iteration_lines_gives_its_step(tmp_path, lines):
    assert seen(written(tmp_path, BLOCK + lines)) == [(2, 1)]


def test_an_iteration_line_may_be_trimmed_after_its_time(tmp_path):
    assert seen(written(tmp_path, BLOCK + re.sub(r" \| global.*", "", steps(9, 9, 1)))) == [(2, 1)]


def excerpt(*names, text=BLOCK):
    return "".join(re.findall(rf"(?m)^  (?:{'|'.join(names)}) \.+ .*\n", text))


SIZES = (
    *(
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "num_query_groups",
        "vocab_size",
    ),
    *("seq_length", "global_batch_size", "micro_batch_size", "params_dtype", "data_parallel_size"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
)


def test_lines_picked_from_a_block_give_the_job_by_their_derived_values(tmp_path):
    text = block(
        num_layers=8,
        num_query_groups=2,
        virtual_pipeline_model_parallel_size=2,
        params_dtype="torch.float16",
    )
    job = api.inspect(written(tmp_path, excerpt(*SIZES, text=text)))
    assert (job["world_size"], job["dtype"], job["model"]["num_query_groups"]) == (2, "fp16", 2)
    assert job["layout"]["vpp"] == 2 and any("only some" in note for note in job["notes"])
    titled = "------ MindSpeed-LLM Arguments ------\n" + excerpt(*SIZES)
    assert api.inspect(written(tmp_path, titled))["framework"] == "mindspeed"


def test_what_an_excerpt_lacks_comes_from_the_script_or_the_flags(tmp_path):
    names = [name for name in SIZES if name != "data_parallel_size"]
    log = written(tmp_path, excerpt(*names, text=block(micro_batch_size=4)) + steps(9, 9, 1))
    (run,), (job, layout, _) = learned(log).measurements, understood(SCRIPT, "h100")
    assert (run.probe.workload, run.probe.layout) == (job.workload, layout.replace(micro_batch_size=4))
    assert seen(source=log, devices=2) == [(4, 1)]


def test_predict_takes_a_log_as_evidence_of_itself(tmp_path):
    written(tmp_path, BLOCK + steps(9, 9, 1), "a.log")
    written(tmp_path, block(micro_batch_size=4) + CUDA_OOM.format(79.11), "b.log")
    trained, failed = predict(tmp_path, PRESETS["h100"]).rows
    assert trained["step_time_s"] == pytest.approx(1, rel=0.05) and failed["verdict"] == "too_large"
    assert api.inspect(tmp_path)["layout"]["micro_batch_size"] == 2


def test_a_ramp_up_is_measured_at_its_last_batch(tmp_path):
    ramp = block(rampup_batch_size="['2', '2', '100']") + steps(*[0.3] * 9, batch=2)
    for more, batch, time_s in (("", 2, 0.3), (steps(1, 1, start=10), 8, 1)):
        (run,) = learned(written(tmp_path, ramp + more)).measurements
        assert (run.probe.workload.global_batch_size, run.outcome.step_time_s) == (batch, time_s)


def test_a_restart_with_other_arguments_is_another_run_and_the_last_is_the_job(tmp_path):
    log = written(tmp_path, block(micro_batch_size=4) + CUDA_OOM.format(79.11) + BLOCK + steps(9, 9, 1))
    assert seen(log) == [(4, "oom"), (2, 1)]
    job = api.inspect(log)
    assert job["layout"]["micro_batch_size"] == 2 and "2 different runs" in job["notes"][0]


def test_only_running_out_of_the_jobs_own_device_counts(tmp_path):
    trained = BLOCK + steps(9, 9, 1)
    assert seen(written(tmp_path, trained + CUDA_OOM.format(79.11))) == [(2, "oom")]
    assert seen(written(tmp_path, trained + CUDA_OOM.format(79.11) + steps(1, 1, 1, start=4))) == [(2, 1)]
    assert seen(written(tmp_path, trained + "DataLoader worker is killed: out of memory\n")) == [(2, 1)]
    (unused,) = learned(written(tmp_path, trained + CUDA_OOM.format(39.39))).set_aside
    assert "39.39 GiB" in unused.reason
    (unused,) = learned(LOGS / "mindspeed-dense.log.gz").set_aside
    assert "MindSpeed" in unused.reason


@pytest.mark.parametrize(
    ("lines", "peak_gib", "reason"),
    [
        (memory(0, 2, 0.001) + memory(1, 2, 0.002), 0.002, None),
        (memory(0, 1, 0.001) + memory(1, 1, 0.002), None, "first step"),
        (memory(1, 2, 0.002), None, "none is of stage 0"),
        (memory(1, 1, 3), 3, None),
    ],
)
def test_a_peak_that_may_be_too_low_counts_only_above_the_prediction(tmp_path, lines, peak_gib, reason):
    found = learned(written(tmp_path, BLOCK + steps(9, 9, 1) + lines))
    assert found.measurements[0].outcome == RecordedRun(step_time_s=1, peak_allocated_gib=peak_gib)
    assert [reason in each.reason for each in found.set_aside] == [True] * bool(reason)


def test_a_feature_that_is_not_modelled_counts_only_where_the_job_has_it(tmp_path):
    log = written(tmp_path, block(fp32_residual_connection=True) + steps(9, 9, 1))
    (unused,) = learned(log).set_aside
    assert unused.name == str(log) and "--fp32-residual-connection" in unused.reason
    own = written(
        tmp_path, SCRIPT.read_text().replace("--swiglu", "--swiglu --fp32-residual-connection"), "a.sh"
    )
    assert seen(log, source=own) == seen(source=log) == [(2, 1)]


def test_a_log_with_no_arguments_works_beside_its_script(tmp_path):
    log = written(tmp_path, steps(9, 9, 5, 5, 5) + steps(9, 9, 1))
    (run,) = learned(log, devices=8, global_batch_size=64).measurements
    assert (run.probe.layout, run.outcome.step_time_s) == (understood(SCRIPT, "h100")[1], 1)
    with pytest.raises(InputError, match=r"no block of arguments.*plan SCRIPT --measured LOG"):
        api.inspect(log)
    with pytest.raises(InputError, match="cut off"):
        api.inspect(written(tmp_path, BLOCK[: BLOCK.index("  num_layers ")]))
    (unused,) = learned(written(tmp_path, steps(9, 9, 1, batch=16))).set_aside
    assert "global batch of 16, and not 8" in unused.reason
    header = "using world size: 2, tensor-model-parallel size: 2, pipeline-model-parallel size: 1\n"
    (unused,) = learned(written(tmp_path, header + steps(9, 9, 1))).set_aside
    assert "ran with tp=2" in unused.reason


@pytest.mark.parametrize(
    "names",
    [
        ("a_node0.log", "a_node1.log", "b_node0.log", "b_node1.log"),
        ("a/attempt_0/0/stdout.log", "a/attempt_0/1/stdout.log", "b/gpu-17.txt", "b/gpu-03.txt"),
        ("run_1012_01.log", "run_1012_02.log", "slurm-7.out", "slurm-7.err"),
    ],
)
def test_a_folder_is_a_run_table_whose_runs_may_have_several_files(tmp_path, names):
    texts = (BLOCK, steps(9, 9, 1), block(micro_batch_size=4), CUDA_OOM.format(79.11))
    for name, text in zip(names, texts, strict=True):
        written(tmp_path, text, name)
    written(tmp_path, "nothing of training", "notes.txt")
    written(tmp_path, "", "earlier/journal.jsonl")
    written(tmp_path, block(micro_batch_size=1) + steps(9, 9, 1), "earlier/logs/trial.log")
    assert seen(tmp_path) == [(2, 1), (4, "oom")]
    first, second = predict(tmp_path, PRESETS["h100"], [tmp_path]).rows
    assert (first["run_id"], second["run_id"]) == names[::2]
    assert first["step_time_s"] == pytest.approx(1, rel=0.05) and not second["fits"]


def test_a_file_of_another_run_is_not_taken_for_a_node(tmp_path):
    written(tmp_path, BLOCK + steps(9, 9, 1), "run1.log")
    stray = written(tmp_path, CUDA_OOM.format(79.11), "run2.log")
    found = learned(source=tmp_path)
    assert [m.outcome.step_time_s for m in found.measurements] == [1]
    assert [each.name for each in found.set_aside] == [str(stray)]


def test_run_on_a_log_alone_says_what_it_measures():
    foreseen = api.dry_run(LOG, hardware="cpu", validate=0, fix=FEW["fix"])
    assert any("built-in trainer is measured" in note for note in foreseen["notes"])


def test_a_long_log_takes_no_more_memory_than_a_short_one(tmp_path):
    lines, peaks = steps(*(1 + n % 11 / 100 for n in range(50_000))), []
    for copies in (4, 12):
        log = written(tmp_path, BLOCK + lines * copies)
        tracemalloc.start()
        (run,) = runs_in(log)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert run.step_time_s == pytest.approx(1.05, abs=0.011)
    assert peaks[1] < 1.2 * peaks[0]


def test_published_logs_are_predicted_as_they_were_measured(data):
    folder = data / "logs"
    rows = {row["run_id"]: row for row in predict(folder, PRESETS["a100"], [folder]).rows}
    for name, time_s in (("2021_tp4_pp4", 1.381), ("2021_tp4_pp16", 2.739), ("_deepspeed_3d", 137.1)):
        assert rows[f"megatron{name}.log"]["step_time_s"] == pytest.approx(time_s, rel=0.05)
    assert "no block of arguments" in rows["primus_mcore_pp2_ep4.log"]["refused"]
    assert runs_in(folder / "npu_oom_lines.log")[0].out_of_memory.capacity_gib == 60.96
