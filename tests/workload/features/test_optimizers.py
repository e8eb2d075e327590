"""The precision-aware optimizer, narrow state, Muon, and an optimizer on the host."""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import host_bytes, state_bytes
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.space.legal import Space
from raysearch.space.limits import broken_limits
from tests import ascend_jobs
from tests.workload.features.megatron_jobs import DENSE, EXPERTS, FFN, HIDDEN, LAYERS, script

AWARE, MOMENTS = "--use-precision-aware-optimizer", "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
OFFLOAD = f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction"
ON_ASCEND = "--use-fused-rmsnorm --use-flash-attn"


def costs_of(own):
    estimator = Estimator(own.job.hardware, own.job.workload.dtype)
    return estimator.costs(own.job.workload, Layouts.of([own.layout]))


@pytest.mark.parametrize(
    ("flags", "whole", "sharded"),
    [
        ("--grad-reduce-in-bf16", 4, 12),
        (AWARE, 6, 10),
        (f"{AWARE} {MOMENTS} --main-grads-dtype bf16", 4, 6),
        (f"{AWARE} {MOMENTS} --fp8-recipe mxfp8", 6, 8),
        (f"{AWARE} --exp-avg-dtype fp8 --main-params-dtype fp16", 6, 7),
        (f"{OFFLOAD} 0.25", 6, 9),
        (f"{OFFLOAD} 0.25 {MOMENTS}", 6, 9),
        (f"{ON_ASCEND} --o2-optimizer --o2-gradient", 6, 8),
        (f"{ON_ASCEND} --quant-states mxfp8 --quant-grads", 4, 4 + 2 * 1.25),
        ("--optimizer muon", 6, 8),
    ],
)
def test_bytes_for_each_parameter_on_eight_replicas(flags, whole, sharded):
    costs = costs_of(script(f"{DENSE} {flags}"))
    assert sum(state_bytes(costs).values()) / costs.parameters[0] == pytest.approx(whole + sharded / 8)


@pytest.mark.parametrize(
    "flags",
    [
        f"{AWARE} {MOMENTS}",
        "--optimizer dist_muon --muon-tp-mode distributed --muon-num-ns-steps 7",
        f"{ON_ASCEND} --o2-optimizer",
        f"{ON_ASCEND} --quant-states fp8 --quant-grads",
    ],
)
def test_what_changes_the_training_stays_and_is_written_for_a_job_with_no_script(flags):
    own = script(f"{DENSE} {flags}")
    assert set(flags.split()) <= set(own.written(pp=2, dp=4).words)
    written = framework_args(own.job.framework, own.job.workload, own.layout)
    assert set(flags.split()) - set(ON_ASCEND.split()) <= set(written)


def test_an_offloaded_optimizer_costs_time_and_host_memory_in_proportion():
    none, quarter, whole = (script(f"{DENSE} {OFFLOAD} {fraction}") for fraction in (0, 0.25, 1))
    more_s = [each.estimate.step_time_s - none.estimate.step_time_s for each in (quarter, whole)]
    assert more_s[1] == pytest.approx(4 * more_s[0], rel=0.05) and more_s[0] > 0
    costs = costs_of(whole)
    assert host_bytes(costs) == pytest.approx(16 * costs.parameters[0] / 8)
    assert quarter.written(optimizer_offload=50).get("optimizer-offload-fraction") == "0.5"
    assert not quarter.written(optimizer_offload=0).has("optimizer-cpu-offload", "optimizer-offload-fraction")


def test_the_search_neither_adds_nor_drops_an_offload_that_would_change_the_states_precision():
    offered = [
        "optimizer_offload" in script(f"{DENSE} {each}").offered for each in ("", AWARE, f"{AWARE} {MOMENTS}")
    ]
    assert offered == [False, True, False]
    own = script(f"{DENSE} {OFFLOAD} 1 {MOMENTS}")
    assert broken_limits(own.job.limits, own.job.workload, own.layout.with_settings({"optimizer_offload": 0}))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (f"{OFFLOAD} 1.5", "from 0 to 1"),
        (f"{OFFLOAD} nan", "from 0 to 1"),
        (f"{AWARE} --exp-avg-dtype int4", "one of fp32"),
        ("--optimizer muon --muon-tp-mode rows", "one of blockwise"),
    ],
)
def test_a_value_that_the_framework_refuses_is_named(flags, error):
    with pytest.raises(InputError, match=error):
        script(f"{DENSE} {flags}")


@pytest.mark.parametrize(
    ("flags", "pinned"),
    [(DENSE, "tp"), (f"{DENSE} --muon-tp-mode duplicated", ""), (f"{EXPERTS} {ON_ASCEND}", "tp ep")],
    ids=["blockwise", "duplicated", "joined experts"],
)
def test_muon_keeps_the_cuts_that_its_updates_depend_on(flags, pinned):
    own = script(f"{flags} --optimizer muon --tensor-model-parallel-size 2 --sequence-parallel")
    x, names = Space(own.job).layouts(), ("tp", "ep") if own.job.workload.model.experts else ("tp",)
    assert [name for name in names if set(x.column(name)) == {own.layout.setting(name)}] == pinned.split()


def test_muons_iterations_cost_their_flops_and_are_shared_out_with_the_matrices():
    def flops(layout):
        own = script(f"{DENSE} --optimizer muon")
        costs = Estimator(own.job.hardware, "bf16").costs(own.job.workload, Layouts.of([layout]))
        products = [op for block, _ in costs.step_end[0] for op in block.operators if op.kind == "linear"]
        return sum(2.0 * op.shape[0] * op.shape[1] * op.shape[2] * op.calls.forward for op in products)

    each_layer = sum(4 * HIDDEN**2 * n + 2 * HIDDEN**3 for n in (*[HIDDEN] * 4, 2 * FFN, FFN))
    assert flops(Layout(dp=8)) == pytest.approx(5 * LAYERS * each_layer)
    assert flops(Layout(dp=8, zero_stage=1)) == pytest.approx(5 * each_layer)


@pytest.mark.parametrize(
    ("flags", "layout", "peak_gib"),
    [
        ("--o2-optimizer --o2-gradient --no-gradient-accumulation-fusion", Layout(dp=8, zero_stage=1), 16.74),
        ("--quant-grads --no-gradient-accumulation-fusion", Layout(dp=8, zero_stage=1), 15.64),
        ("--optimizer muon", Layout(dp=4, tp=2, sequence_parallel=True), 15.37),
    ],
)
def test_the_peak_is_that_of_torch_npus_allocator(tmp_path, flags, layout, peak_gib):
    model = f"{ascend_jobs.DENSE} --num-layers 6 --vocab-size 63999 {flags}"
    assert ascend_jobs.estimate(tmp_path, model, layout).peak_allocated_gib == pytest.approx(
        peak_gib, rel=0.01
    )
