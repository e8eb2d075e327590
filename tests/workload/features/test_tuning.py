import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import state_bytes
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.workload.description import model_flops, parameter_count
from tests.ascend_jobs import DENSE, estimate, job_of

SHORT = f"{DENSE} --num-layers 4 --vocab-size 31999"


@pytest.mark.parametrize(
    ("layout", "allocator_gib"),
    [
        (Layout(dp=8, zero_stage=1), 18.461),
        (Layout(dp=4, tp=2, sequence_parallel=True, zero_stage=1), 11.102),
    ],
)
def test_the_peak_of_dpo_is_that_of_torch_npus_allocator(tmp_path, layout, allocator_gib):
    predicted = estimate(tmp_path, f"{SHORT} --stage dpo", layout)
    assert predicted.peak_allocated_gib == pytest.approx(allocator_gib, rel=0.01)


def test_dpo_makes_eight_passes_worth_of_products_where_sft_makes_three(tmp_path):
    sft, dpo = (estimate(tmp_path, f"{DENSE} --stage {stage}", Layout(dp=8)) for stage in ("sft", "dpo"))
    assert 2.2 < dpo.step_time_s / sft.step_time_s < 8 / 3


@pytest.mark.parametrize(("flags", "is_ruled_out"), [("", True), ("--no-pad-to-seq-lengths", False)])
def test_dpo_gets_a_pipeline_only_if_the_stages_exchange_their_shapes(tmp_path, flags, is_ruled_out):
    limits = job_of(tmp_path, f"{SHORT} --stage dpo {flags}").limits
    assert any(limit.quantity == "pp" and limit.most == 1 for limit in limits) == is_ruled_out


def test_sft_keeps_a_mask_of_one_byte_for_each_pair_of_tokens(tmp_path):
    plain, sft = (estimate(tmp_path, f"{SHORT} {flags}", Layout(dp=8)) for flags in ("", "--stage sft"))
    assert (sft.peak_allocated_gib - plain.peak_allocated_gib) * 2**30 == pytest.approx(4096**2)


def test_with_all_layers_frozen_only_the_weights_and_the_forward_pass_are_left(tmp_path):
    job = job_of(tmp_path, SHORT)
    frozen = job.workload.replace(stack=job.workload.stack.replace(features=["freeze-all-layers"]))
    estimator, layout = Estimator(job.hardware, "bf16"), Layout(dp=8)
    state = state_bytes(estimator.costs(frozen, Layouts.of([layout])))
    assert sum(state.values()).item() == pytest.approx(2 * parameter_count(frozen.model), rel=1e-4)
    assert model_flops(frozen) == pytest.approx(model_flops(job.workload) / 3)
    assert (
        estimator.estimate(frozen, layout).step_time_s
        < estimator.estimate(job.workload, layout).step_time_s / 2.5
    )
