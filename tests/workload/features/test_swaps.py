import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, Layout
from raysearch.job.layouts import Layouts
from raysearch.workload.description import parameter_count
from tests.ascend_jobs import DENSE, estimate, job_of, saved_gib

LAYOUT = Layout(dp=8, zero_stage=1)
TOKENS = HIDDEN = 4096


def on_host_gib(job, layout):
    """For each of the node's eight ranks."""
    estimator = Estimator(job.hardware, "bf16")
    return estimator.host_bytes(estimator.costs(job.workload, Layouts.of([layout]))).max() / 8 / GIB


def test_a_ranks_optimizer_state_moves_to_the_host_and_crosses_the_link_twice_a_step(tmp_path):
    job, swapped = job_of(tmp_path, DENSE), LAYOUT.with_settings({"swap_optimizer": 1})
    state_bytes = 12 * parameter_count(job.workload.model) / 8
    assert saved_gib(tmp_path, DENSE, LAYOUT, swap_optimizer=1) == pytest.approx(state_bytes / GIB, rel=1e-3)
    assert on_host_gib(job, swapped) == pytest.approx(state_bytes / GIB, rel=1e-3)
    without, swapping = (estimate(tmp_path, DENSE, each).step_time_s for each in (LAYOUT, swapped))
    link_s = 2 * state_bytes / (1e9 * job.hardware.host_link_gb_per_s)
    assert swapping - without == pytest.approx(link_s, rel=0.01)


@pytest.mark.parametrize("times", [0, 1])
def test_state_that_visits_in_one_part_fills_the_device_during_the_update(tmp_path, times):
    layout = Layout(tp=2, pp=4, recompute="full", features=("swap-optimizer",))
    model = f"{DENSE} --num-layers 32 --vocab-size 8191"
    in_parts, whole = (
        estimate(tmp_path, flags, layout).peak_allocated_gib
        for flags in (model, f"{model} --swap-optimizer-times {times}")
    )
    # Weights and gradients take 6 bytes a parameter, and the state 12.
    assert 2 < whole / in_parts < 3


def test_attention_swaps_its_input_queries_keys_values_and_output(tmp_path):
    layer_gib = TOKENS * (3 * HIDDEN + 2 * 1024) * 2 / GIB
    swapped = LAYOUT.with_settings({"swap_attention": 1})
    assert on_host_gib(job_of(tmp_path, DENSE), swapped) == pytest.approx(10 * layer_gib)
    # One layer's are back for its backward pass.
    assert saved_gib(tmp_path, DENSE, LAYOUT, swap_attention=1) == pytest.approx(9 * layer_gib)


def test_a_ring_keeps_its_queries_keys_and_values(tmp_path):
    layout = Layout(dp=4, cp=2, cp_method="ring", features=("swap-attention",))
    assert on_host_gib(job_of(tmp_path, DENSE), layout) == pytest.approx(10 * TOKENS * HIDDEN * 2 / GIB)


def test_a_count_beside_swapped_attention_recomputes_that_many_mlps(tmp_path):
    swapped = LAYOUT.with_settings({"swap_attention": 1})
    saved = saved_gib(tmp_path, DENSE, swapped, swap_attention=2, swap_attention_mlp_layers=3)
    assert saved == pytest.approx(3 * TOKENS * 3 * 14336 * 2 / GIB)
