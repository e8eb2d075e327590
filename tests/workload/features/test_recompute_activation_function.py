import pytest

from raysearch.job import GIB, Layout
from tests.ascend_jobs import DENSE, estimate, saved_gib

NAME = "recompute_activation_function"
LAYOUT = Layout(dp=8, zero_stage=1)
OUTPUT_GIB = 4096 * 14336 * 2 / GIB


def test_each_layer_drops_the_activations_output_and_computes_it_again(tmp_path):
    without, recomputed = (estimate(tmp_path, DENSE, LAYOUT.with_settings({NAME: n})) for n in (0, 1))
    assert without.peak_allocated_gib - recomputed.peak_allocated_gib == pytest.approx(10 * OUTPUT_GIB)
    assert recomputed.peak_allocated_gib == pytest.approx(29.91, rel=0.004), "torch_npu's allocator"
    assert without.step_time_s < recomputed.step_time_s < 1.02 * without.step_time_s


def test_a_count_covers_the_layers_after_those_that_are_recomputed_whole(tmp_path):
    layout = LAYOUT.replace(recompute="full", recompute_num_layers=3)
    assert saved_gib(tmp_path, DENSE, layout, **{NAME: 1}) == pytest.approx(7 * OUTPUT_GIB)
    counted = {NAME: 1, f"{NAME}_num_layers": 2}
    assert saved_gib(tmp_path, DENSE, layout, **counted) == pytest.approx(2 * OUTPUT_GIB)
