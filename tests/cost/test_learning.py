"""A few runs on a machine that differs from its preset teach the layouts that were not run."""

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.terms import TERMS
from raysearch.job import FrameworkOptions, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.job.submodels import submodels
from raysearch.journal.records import Measurement, RecordedRun, TrainingProbe
from tests.models import FUSED, LLAMA_8B, SETUP, workload

A100 = PRESETS["a100"]
WORK = workload(LLAMA_8B, 4096, 256, "bf16", stack=FUSED)


def times_s(estimator, layouts, work=WORK):
    return estimator.step_times_s(work, Layouts.of(layouts), "simulated")


def runs_on(machine, layouts, work=WORK, extra_s=0, program=None):
    per_node = machine.devices_per_node
    return [
        Measurement(
            setup=SETUP,
            probe=TrainingProbe(workload=work, layout=layout, devices_per_node=per_node, program=program),
            outcome=RecordedRun(step_time_s=seconds + extra_s),
        )
        for layout, seconds in zip(layouts, times_s(Estimator(machine, "bf16"), layouts, work), strict=True)
    ]


def worst_errors(preset, machine, seen, unseen, work=WORK):
    """Before the runs and after them."""
    true_s = times_s(Estimator(machine, "bf16"), unseen, work)
    estimators = (Estimator(preset, "bf16", runs) for runs in ((), runs_on(machine, seen, work)))
    return [np.abs(np.log(times_s(each, unseen, work) / true_s)).max() for each in estimators]


@pytest.mark.parametrize(
    "fault",
    [
        {"compute_efficiency": 0.4},
        {"intra_node_gb_per_s": 50},
        {"inter_node_gb_per_s": 6},
        {"launch_us": 200},
    ],
    ids=str,
)
def test_four_runs_find_the_cause(fault):
    seen = [Layout(tp=2, dp=16), Layout(tp=8, dp=4), Layout(tp=16, dp=2), Layout(pp=4, dp=8)]
    unseen = [Layout(tp=4, dp=8), Layout(tp=8, pp=2, dp=2), Layout(tp=16, pp=2), Layout(tp=2, pp=2, dp=8)]
    before, after = worst_errors(A100, A100.replace(**fault), seen, unseen)
    assert before > 0.3 and after < before / 4


def test_another_devices_preset_is_mended_though_it_expects_the_host_to_set_the_pace():
    small = workload(LLAMA_8B.replace(hidden_size=2048, ffn_hidden_size=8192), 1024, 64, "bf16", stack=FUSED)
    seen = [Layout(dp=8, micro_batch_size=size) for size in (1, 8)] + [Layout(tp=2, dp=4)]
    unseen = [
        Layout(dp=8, micro_batch_size=4),
        Layout(dp=8, micro_batch_size=2),
        Layout(pp=2, dp=4, micro_batch_size=4),
    ]
    before, after = worst_errors(PRESETS["b200"], A100, seen, unseen, small)
    assert before > 1 and after < 0.15


def test_a_superpod_that_is_not_there_is_not_blamed_on_the_network_beyond_it():
    preset, machine = PRESETS["ascend-910c"], PRESETS["ascend-910c-roce"]
    work = workload(LLAMA_8B, 4096, 64, "bf16", stack=FrameworkOptions(fused_kernels=True))
    seen = [Layout(tp=tp, dp=dp) for tp, dp in ((4, 4), (4, 64), (8, 32), (16, 16))]
    learned = Estimator(preset, "bf16", runs_on(machine, seen, work)).step_time.multipliers_
    rack, network, matmul = (learned[TERMS.index(name)] for name in ("dp rack", "dp network", "matmul"))
    assert rack > 4 and max(network, matmul) < 1.3


def test_runs_that_bear_the_preset_out_leave_it_trusted():
    seen = [Layout(tp=2, dp=16), Layout(tp=8, dp=4)]
    right, wrong = (Estimator(A100, "bf16", runs_on(each, seen)) for each in (A100, PRESETS["h100"]))
    device, *others = wrong.step_time.wrongness_
    assert max(*right.step_time.wrongness_, *others) < 0.2 and device > 0.9


def test_a_scripts_own_loop_slows_its_proxy_runs_and_not_the_whole_job():
    layout, runs = Layout(tp=2, dp=4), {None: [], "a script": []}
    for program, found in runs.items():
        for layers in (1, 2):
            proxy = WORK.replace(model=LLAMA_8B.replace(num_layers=layers), global_batch_size=4)
            found += runs_on(A100, [layout], proxy, extra_s=0.06, program=program)
    true_s, built_in_s, script_s = (
        times_s(Estimator(A100, "bf16", each), [layout])[0] for each in ((), *runs.values())
    )
    assert script_s < 1.1 * true_s < built_in_s


def test_runs_of_more_jobs_than_are_cached_can_be_fitted():
    batches = range(1, submodels.cache_info().maxsize + 2)
    probes = (
        TrainingProbe(workload=WORK.replace(global_batch_size=each), layout=Layout(), devices_per_node=8)
        for each in batches
    )
    runs = [
        Measurement(setup=SETUP, probe=each, outcome=RecordedRun(peak_allocated_gib=160)) for each in probes
    ]
    assert Estimator(A100, "bf16", runs).memory.n_samples_ == len(batches)
