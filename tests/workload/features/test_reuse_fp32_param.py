import pytest

from raysearch.job import GIB, Layout
from raysearch.job.presets import PRESETS
from raysearch.workload.description import parameter_count
from tests.ascend_jobs import DENSE, estimate, job_of

FLAG, ON = "--reuse-fp32-param", ("reuse-fp32-param",)


@pytest.mark.parametrize(("zero_stage", "bytes_saved"), [(0, 2), (1, 2 / 8)])
def test_it_saves_two_bytes_of_each_parameter_that_a_rank_updates(tmp_path, zero_stage, bytes_saved):
    layout = Layout(dp=8, zero_stage=zero_stage)
    without, reused = (estimate(tmp_path, DENSE, layout.replace(features=f)) for f in ((), ON))
    parameters = parameter_count(job_of(tmp_path, DENSE).workload.model)
    saved_gib = without.peak_allocated_gib - reused.peak_allocated_gib
    assert saved_gib == pytest.approx(bytes_saved * parameters / GIB, rel=1e-3)
    # Six passes read and write 4 bytes of each such parameter.
    moved_bytes = 6 * 8 * parameters * bytes_saved / 2
    hardware = PRESETS["ascend-910b"]
    moved_s = moved_bytes / (hardware.memory_efficiency * hardware.memory_gb_per_s * 1e9)
    assert reused.step_time_s - without.step_time_s == pytest.approx(moved_s, rel=0.05)


def test_it_gives_the_peak_of_torch_npus_allocator_and_no_warning(tmp_path):
    assert job_of(tmp_path, f"{DENSE} {FLAG}").workload.stack.unmodelled == ()
    predicted = estimate(tmp_path, DENSE, Layout(dp=8, zero_stage=1, features=ON))
    assert predicted.peak_allocated_gib == pytest.approx(30.26, rel=0.004)
