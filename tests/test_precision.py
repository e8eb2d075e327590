"""--precision from the command to best.sh, and what narrow measurements may teach."""

import math
from dataclasses import replace

import pytest

from raysearch import api
from raysearch.checks.cases import quick_cases
from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.inputs.jobs import job_to_plan, provisional_job
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.precision import NARROW_BYTES
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Measurement, OperatorProbe, OperatorTiming, Setup
from raysearch.profiling.probes import choose_probes
from raysearch.traces import learning
from raysearch.traces.analysis import analysed
from raysearch.traces.kernels import of_operator
from raysearch.traces.summary import OperatorUse
from tests import mindspeed
from tests.inputs.test_features import JOB
from tests.inputs.test_logs import SCRIPT, block, steps, written
from tests.traces.made import steady
from tests.workload.features.megatron_jobs import DENSE

H100, LAYOUT = PRESETS["h100"], Layout(tp=2, dp=4, zero_stage=1, sequence_parallel=True)
FEW = {"fix": {"tp": 2, "pp": 1, "cp": 1, "micro_batch_size": 1}, "top": 1}
HEADER = (
    "run_id,device,world_size,num_layers,hidden_size,ffn_hidden_size,num_attention_heads,num_query_groups,"
    "vocab_size,gated_mlp,seq_length,global_batch_size,micro_batch_size,tp,zero_stage,dtype,precision,step_time_s"
)


def job_in(precision):
    return job_to_plan(read_request(JOB, {"precision": precision})[0], H100, 8)


def table(path, *rows):
    """Each row is a device, a dtype, a precision and a step time."""
    lines = [
        f"r{n},{row[0]},8,32,4096,14336,32,8,128256,true,8192,64,1,2,1,{','.join(row[1:])}"
        for n, row in enumerate(rows)
    ]
    path.write_text("\n".join([HEADER, *lines]))
    return path


def test_the_option_is_the_only_way_to_another_precision():
    wide, narrow = (api.plan(JOB, hardware="h100", **FEW, **more) for more in ({}, {"precision": "FP8"}))
    assert "fp8" not in " ".join(wide.candidates[0].args)
    assert "--fp8-format hybrid" in " ".join(narrow.candidates[0].args)
    assert narrow.job.workload.dtype == "bf16" and not narrow.not_modelled
    gain = narrow.candidates[0].tokens_per_s / wide.candidates[0].tokens_per_s
    assert 1.2 < gain < 1.6
    assert narrow.candidates[0].mfu / wide.candidates[0].mfu == pytest.approx(gain / 2, rel=0.01)
    assert any("MFU is of the fp8 peak, 1,979 TFLOP/s" in note for note in narrow.notes)


@pytest.mark.parametrize(
    ("own", "precision", "flags"),
    [
        ("", "fp8", {"--fp8-format"}),
        ("--fp8-format e4m3 --fp8-recipe tensorwise", "fp8", {"--fp8-format", "--fp8-recipe"}),
        ("--fp8-format e4m3 --fp8-param-gather", "nvfp4", {"--fp4-format", "--fp4-param-gather"}),
    ],
)
def test_beside_a_script_it_reaches_best_sh_and_says_so(tmp_path, own, precision, flags):
    script, best = tmp_path / "train.sh", tmp_path / "work" / "best.sh"
    script.write_text(text := f"torchrun --nproc_per_node 8 pretrain_gpt.py {DENSE} {own}\n")
    result = api.plan(script, hardware="b200", precision=precision, work_dir=best.parent, **FEW)
    assert {word for word in best.read_text().split() if word.startswith("--fp")} == flags
    again = job_to_plan(read_request(str(best), {})[0], PRESETS["b200"], 8)
    assert again.workload == result.job.workload and script.read_text() == text
    assert any("changes the training" in note for note in result.notes) == ("tensorwise" not in own)


def flags_in(precision, flags):
    words = f"torchrun --nproc_per_node 8 pretrain_gpt.py {DENSE} {flags}".split()
    return Arguments(read_request(words, {"precision": precision})[0].launch.args)


@pytest.mark.parametrize(
    ("own", "precision", "expected"),
    [
        ("--fp8-format e4m3", "mxfp8", ("e4m3", "mxfp8")),
        ("--fp8-format hif8 --fp8-recipe tensorwise", "mxfp8", ("hybrid", "mxfp8")),
        ("--fp8-recipe blockwise", "fp8", ("hybrid", "blockwise")),
        ("--recompute-granularity selective --recompute-modules moe_act", "fp8", ("hybrid", "tensorwise")),
    ],
)
def test_it_keeps_the_scripts_format_and_takes_a_recipe_that_starts(own, precision, expected):
    args = flags_in(precision, own)
    assert (args.get("fp8-format"), args.get("fp8-recipe")) == expected


def test_it_drops_a_tp_overlap_that_transformer_engine_lacks():
    overlap = "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap"
    assert [flags_in(each, overlap).has("tp-comm-overlap") for each in ("fp8", "nvfp4")] == [True, False]


def test_a_number_is_no_precision(tmp_path):
    (row,) = api.predict(table(tmp_path / "runs.csv", ("H100", "bf16", "8", "")))
    assert "precision is '8': should be one of fp8" in row["refused"]


def test_it_writes_no_flag_that_the_release_lacks():
    gathers, reused = "--fp8-format hybrid --fp8-param-gather", "reuse-grad-buf-for-mxfp8-param-ag"
    assert flags_in("mxfp8", gathers).has(reused)
    assert not flags_in("mxfp8", f"{gathers} --use-fused-rmsnorm").has(reused)
    with pytest.raises(InputError, match=r"megatron-core 0\.12 lacks"):
        flags_in("nvfp4", "--num-experts 8 --moe-token-dispatcher-type alltoall_seq")
    with pytest.raises(InputError, match="--use-legacy-models"):
        flags_in("fp8", "--use-fused-rmsnorm --use-legacy-models")


@pytest.mark.parametrize(
    ("overlap", "precision", "stays"),
    [
        ("--use-ascend-coc --coc-parallel-num 2", "mxfp8", False),
        ("--use-ascend-mc2", "fp8", False),
        ("--use-ascend-mc2", "mxfp8", True),
    ],
)
def test_best_sh_loses_the_overlap_that_mindspeed_refuses_beside_it(tmp_path, overlap, precision, stays):
    script, own = tmp_path / "train.sh", "--tensor-model-parallel-size 2 --sequence-parallel --load saved"
    script.write_text(mindspeed.script(f"{own} --transformer-impl local {overlap}"))
    result = api.plan(script, hardware="ascend-950", precision=precision, work_dir=tmp_path / "work", **FEW)
    written = Arguments(read_request(str(tmp_path / "work" / "best.sh"), {})[0].launch.args)
    assert written.get("transformer-impl") == "transformer_engine" and result.baseline
    assert not written.has("use-ascend-coc", "coc-parallel-num") and (
        stays or not written.has("use-ascend-mc2")
    )
    assert result.baseline.candidate.layout.setting("tp_overlap") == stays
    assert any("which cannot run beside it" in note for note in result.notes) != stays
    assert any("name their weights otherwise" in note for note in result.notes)


@pytest.mark.parametrize(
    ("device", "precision", "word", "message"),
    [
        ("b200", "nvfp4", "fp8-param-gather", "fp8-param-gather is not for nvfp4"),
        ("b200", "fp8", "fp4-param-gather", "fp4-param-gather is not for fp8"),
        ("ascend-950", None, "fp8-reuse-quantized-weight", "needs --precision"),
        ("b200", None, "precision=8", "precision is '8': should be one of"),
    ],
)
def test_a_word_of_another_precision_is_refused(device, precision, word, message):
    with pytest.raises(InputError, match=message):
        job_to_plan(read_request(JOB, {"precision": precision, "features": word})[0], PRESETS[device], 8)


def test_a_log_gives_its_precision_and_teaches_no_other(tmp_path):
    log = written(
        tmp_path,
        block(fp8="hybrid", fp8_recipe="blockwise", transformer_impl="transformer_engine")
        + steps(3, 3, 3, 3),
    )
    assert {"precision=fp8", "fp8-recipe=blockwise"} <= set(api.inspect(log)["features"])
    result = api.plan(SCRIPT, hardware="h100", measured=[log], **FEW)
    assert [each.reason for each in result.set_aside] == [
        "run in blockwise fp8, which teaches nothing of a job in fp32"
    ]


def test_a_narrow_row_teaches_only_rows_in_its_precision(tmp_path):
    rows = ("H100", "bf16", "", ""), ("H100", "fp8", "", ""), ("A100", "bf16", "fp8", "")
    asked, slow = (
        table(tmp_path / "asked.csv", *rows),
        table(tmp_path / "slow.csv", ("H100", "bf16", "fp8", "20")),
    )
    before, after = api.predict(asked), api.predict(asked, measured=[slow])
    assert after[0] == before[0] and before[1]["step_time_s"] < 0.85 * before[0]["step_time_s"]
    assert after[1]["step_time_s"] == pytest.approx(20) and not after[1]["not_modelled"]
    assert "a100 has no matrix products in fp8" in after[2]["refused"]
    assert api.predict(asked, precision="fp8")[0]["step_time_s"] == pytest.approx(before[1]["step_time_s"])


def test_a_wide_run_is_not_the_narrow_jobs_own(tmp_path):
    measured = table(tmp_path / "runs.csv", ("H100", "bf16", "", "7"))
    wide, narrow = (
        api.plan(JOB, hardware="h100", measured=[measured], compare=["dp=4 tp=2 zero1"], **FEW, **more)
        for more in ({}, {"precision": "fp8"})
    )
    assert narrow.basis.timed_runs == wide.basis.timed_runs == 1
    assert narrow.candidates[0].expected_step_time_s < 0.85 * wide.candidates[0].expected_step_time_s


def test_the_built_in_trainer_refuses_it_and_a_script_waits_for_the_devices():
    with pytest.raises(InputError, match="built-in trainer cannot run precision=fp8"):
        provisional_job(read_request(JOB, {"precision": "fp8", "hardware": "h100"})[0])
    assert provisional_job(read_request(str(SCRIPT), {"precision": "mxfp8"})[0]).workload.is_narrow


def test_narrow_probes_teach_only_narrow_products():
    wide, narrow = job_in(None), job_in("fp8")
    probes = choose_probes(
        Estimator(H100, "fp8"), narrow, Layouts.of([LAYOUT]), Pool("cuda", 1, 8), 79
    ).operators
    own = [probe for probe in probes if probe.dtype == "fp8"]
    assert {probe.shape for probe in own} >= {(8192, 4096, 14336), (8192, 7168, 4096)}
    assert {case.dtype for case in quick_cases(probes, H100)} == {"bf16"}

    def step_s(job, flops_per_s):
        setup = Setup(device="cuda", device_name="H100", software="", busy_devices=8)
        seconds = [2 * math.prod(probe.shape) / flops_per_s for probe in own]
        timings = [OperatorTiming(forward_s=each, backward_s=2 * each) for each in seconds]
        found = [Measurement(setup=setup, probe=p, outcome=t) for p, t in zip(own, timings, strict=True)]
        return Estimator(H100, job.workload.precision, found).estimate(job.workload, LAYOUT).step_time_s

    # Times of 0 are those of products that could not run.
    assert step_s(narrow, math.inf) == Estimator(H100, "fp8").estimate(narrow.workload, LAYOUT).step_time_s
    assert step_s(narrow, 3e14) > 2 * step_s(narrow, math.inf)
    assert step_s(wide, 3e14) == step_s(wide, math.inf)


def test_a_rank_times_a_narrow_product_or_says_that_it_cannot(measure, device):
    if device.kind != "cpu":
        pytest.skip("which products run depends on the accelerator")
    fp8, nvfp4 = measure(
        *(OperatorProbe(op="linear", shape=(128,) * 3, dtype=each) for each in ("fp8", "nvfp4"))
    )
    assert fp8.forward_s > 0 and fp8.backward_s > 0 and nvfp4.forward_s == nvfp4.backward_s == 0


@pytest.mark.parametrize("precision", NARROW_BYTES)
def test_torch_accepts_the_shapes_of_each_precisions_scales(precision):
    from raysearch.worker.devices.scaled_mm import scaled_product

    for phase in ("forward", "input gradient", "weight gradient"):
        assert scaled_product("meta", precision, 1024, 512, 1536, phase)().shape == (1024, 1536)


def test_the_probes_scale_and_sum_as_transformer_engine_does():
    from raysearch.worker.devices.scaled_mm import scaled_product

    def call(precision, phase):
        return scaled_product("meta", precision, 1024, 512, 1536, phase)

    # The meta device does not check strides. These are those that torch's CUDA kernel asks for.
    forward, to_weight = (call("blockwise fp8", phase).args[2:] for phase in ("forward", "weight gradient"))
    assert [(each.shape, each.stride()) for each in forward] == [((1024, 4), (1, 1024)), ((4, 12), (1, 4))]
    assert (to_weight[1].shape, to_weight[1].stride()) == ((4, 1536), (1536, 1))
    cases = ("fp8", "forward"), ("fp8", "input gradient"), ("blockwise fp8", "forward"), ("nvfp4", "forward")
    assert [call(*case).keywords["use_fast_accum"] for case in cases] == [True, False, False, False]


def test_a_narrow_profile_is_no_stage_of_a_wide_job(tmp_path):
    steady().write(tmp_path, stage=0)
    (rank,) = analysed(tmp_path).ranks
    narrow = replace(
        rank, operators=[*rank.operators, OperatorUse("QuantBatchMatmulV3", "", "", 1, 1, 1, None, ())]
    )
    assert learning.stage(narrow, job_in(None).workload, H100) == "its products are not in the job's bf16"


@pytest.mark.parametrize("name", ["c10::Float8_e4m3fn", "DT_HIFLOAT8", "DT_FLOAT4_E2M1"])
def test_a_profiles_narrow_product_is_not_taken_for_a_wide_one(name):
    assert of_operator("aten::mm", "64,32;32,16", f"{name};{name}").dtype in ("fp8", "fp4")
