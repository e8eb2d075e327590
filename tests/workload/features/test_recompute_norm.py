import pytest

from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.request import read_request
from raysearch.job import GIB, Layout
from tests.ascend_jobs import DENSE, EXPERTS, estimate, job_of

FLAG, ON = "--recompute-norm", ("recompute-norm",)


@pytest.mark.parametrize(
    ("model", "layout", "layers", "elements"),
    [
        (DENSE, Layout(dp=8, zero_stage=1), 10, 4096 * 4096),
        (DENSE, Layout(dp=4, tp=2, sequence_parallel=True, zero_stage=1), 10, 2048 * 4096),
        (f"{EXPERTS} --num-layers 4", Layout(dp=8, ep=8, zero_stage=1), 4, 4096 * 2048),
    ],
    ids=["dense", "sequence parallel", "experts and query and key norms"],
)
def test_each_layer_drops_the_outputs_of_two_norms_and_computes_them_again(
    tmp_path, model, layout, layers, elements
):
    without, recomputed = (estimate(tmp_path, model, layout.replace(features=f)) for f in ((), ON))
    saved_gib = without.peak_allocated_gib - recomputed.peak_allocated_gib
    # The norms' statistics go too, at four bytes a token.
    assert saved_gib == pytest.approx(layers * 2 * elements * 2 / GIB, rel=0.002)
    assert without.step_time_s < recomputed.step_time_s < 1.02 * without.step_time_s


def test_the_peak_is_that_of_torch_npus_allocator(tmp_path):
    predicted = estimate(tmp_path, DENSE, Layout(dp=8, zero_stage=1, features=ON))
    assert predicted.peak_allocated_gib == pytest.approx(30.38, rel=0.004)


@pytest.mark.parametrize(
    ("recompute", "layers"), [("none", None), ("selective", None), ("full", 2), ("full", None)]
)
def test_recompute_is_never_uniform_beside_it(tmp_path, recompute, layers):
    job = job_of(tmp_path, f"{DENSE} {FLAG}")
    request, _ = read_request([str(tmp_path / "train.sh")], {"global_batch_size": 32})
    layout = Layout(dp=8, zero_stage=1, recompute=recompute, recompute_num_layers=layers, features=ON)
    rewritten = args_for(request.launch, job.framework, job.workload, layout)
    for args in (rewritten, framework_args(job.framework, job.workload, layout)):
        assert (FLAG in args, "uniform" in args) == (True, False)
