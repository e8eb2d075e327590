"""A flag that is not modelled stops making the verdict unknown once the job has been measured with it."""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, Layout
from raysearch.journal.records import Measurement, TrainingProbe, TrainingReport
from tests.ascend_jobs import DENSE, job_of
from tests.local_ranks import SETUP

RAN, ASKED = Layout(dp=8, micro_batch_size=1), Layout(dp=8, micro_batch_size=2)


def verdict_at(estimator, workload, layout, usable_gib):
    hardware = estimator.hardware
    memory_gib = usable_gib * (1 + hardware.fragmentation) + hardware.runtime_gib
    return estimator.estimate_probe(probe_of(workload, layout).replace(memory_gib=memory_gib)).verdict


def probe_of(workload, layout):
    return TrainingProbe(workload=workload, layout=layout, devices_per_node=8, program="digest")


def after(job, workload, peak_gib):
    peaks = (int(peak_gib * GIB),) * 8
    report = TrainingReport(step_times_s=(1, 1), peak_bytes=peaks, flops=(0,) * 8, losses=(), grad_norms=())
    return Estimator(
        job.hardware, "bf16", [Measurement(setup=SETUP, probe=probe_of(workload, RAN), outcome=report)]
    )


@pytest.fixture
def job(tmp_path):
    job = job_of(tmp_path, f"{DENSE} --enable-zero3")
    assert job.workload.stack.ignored[0].state[0] < 0.5
    return job


def test_a_proxy_run_with_the_flag_settles_it_either_way(job):
    prior, shallow = (
        Estimator(job.hardware, "bf16"),
        job.workload.replace(model=job.workload.model.shortened(2)),
    )
    described_gib, shallow_gib = (
        prior.estimate(w, x).peak_allocated_gib for w, x in ((job.workload, ASKED), (shallow, RAN))
    )
    usable_gib = 0.85 * described_gib
    assert verdict_at(prior, job.workload, ASKED, usable_gib) == "unknown"
    assert verdict_at(after(job, shallow, shallow_gib), job.workload, ASKED, usable_gib) == "too_large"
    assert verdict_at(after(job, shallow, 0.45 * shallow_gib), job.workload, ASKED, usable_gib) == "fits"


def test_a_saving_of_state_is_not_relied_on_with_fewer_replicas(job):
    prior, split = Estimator(job.hardware, "bf16"), Layout(tp=8)
    estimator = after(job, job.workload, 0.45 * prior.estimate(job.workload, RAN).peak_allocated_gib)
    usable_gib = 0.85 * prior.estimate(job.workload, split).peak_allocated_gib
    assert verdict_at(estimator, job.workload, split, usable_gib) == "tight"


def test_a_run_without_the_flag_settles_nothing(job, tmp_path):
    plain = job_of(tmp_path, DENSE).workload
    peak_gib = Estimator(job.hardware, "bf16").estimate(plain, RAN).peak_allocated_gib
    assert verdict_at(after(job, plain, peak_gib), job.workload, ASKED, 0.85 * peak_gib) == "unknown"
