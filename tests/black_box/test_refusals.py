"""What the user's code refuses becomes a rule."""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import Layout
from raysearch.journal.records import Failure, Measurement, Proposal, TrainingProbe, TrainingReport
from raysearch.search.guide import Guide
from raysearch.space.learned import as_learned, is_refused, refusals
from raysearch.space.legal import Space
from tests.black_box.lab import SPEC, job_in
from tests.local_ranks import SETUP

OWN = Layout(dp=4)
SHAPE = "rank 1: RuntimeError: mat1 and mat2 shapes cannot be multiplied (64x32 and 64x64)"


def run(job, layout, cause=None, fault="other", layers=8):
    workload = job.workload.replace(model=job.workload.model.shortened(layers))
    probe = TrainingProbe(workload=workload, layout=layout, devices_per_node=4, program="digest")
    trained = TrainingReport(
        step_times_s=(1, 1), peak_bytes=(0,) * 4, flops=(0,) * 4, losses=(), grad_norms=()
    )
    outcome = Failure(status="error", fault=fault, cause=cause) if cause else trained
    return Measurement(setup=SETUP, probe=probe, outcome=outcome)


@pytest.fixture
def job(tmp_path):
    return job_in(tmp_path, devices=4)[1]


def learned(job, *runs):
    return [str(each) for each in refusals(job, [run(job, OWN), *runs], OWN)]


def test_an_error_that_names_a_dimension_blames_that_one(job):
    layout = Layout(tp=2, dp=2, micro_batch_size=2, zero_stage=1)
    cause = "AssertionError: my layer has no tensor parallelism"
    assert learned(job, run(job, layout, cause, "illegal_layout")) == ["tp of 2 or more"]
    cause = "ValueError: 6 filters are not divisible by the tensor-parallel size"
    assert learned(job, run(job, layout.replace(tp=4, dp=1), cause, "illegal_layout")) == ["tp=4"]


def test_an_error_that_names_none_is_narrowed_by_the_other_runs(job):
    first = run(job, Layout(tp=4, micro_batch_size=2), SHAPE)
    assert learned(job, first) == ["tp of 4 or more with mbs of 2 or more"]
    assert learned(job, first, run(job, Layout(dp=4, micro_batch_size=2))) == ["tp of 4 or more"]
    second = run(job, Layout(tp=2, dp=2, recompute="full"), SHAPE.replace("32", "16"))
    assert learned(job, first, second) == ["tp of 2 or more"]


@pytest.mark.parametrize(
    ("cause", "fault", "layers"),
    [
        ("RuntimeError: Connection reset", "collective_timeout", 8),
        ("the process was killed by signal 11", "other", 8),
        ("ValueError: layer 3 is missing", "other", 2),
        ("AssertionError: num_layers must be a multiple of 4", "illegal_layout", 2),
    ],
)
def test_a_fault_of_the_cluster_or_of_the_depth_teaches_no_rule(job, cause, fault, layers):
    assert learned(job, run(job, Layout(tp=2, dp=2), cause, fault, layers)) == []


def test_a_described_model_learns_only_from_a_plain_refusal(tmp_path):
    _, job = job_in(tmp_path, flags="", devices=4)
    assert learned(job, run(job, Layout(tp=4), SHAPE)) == []
    assert learned(job, run(job, Layout(pp=4), "AssertionError: no pipeline parallelism", "illegal_layout"))


def test_fix_has_a_refused_value_tried_again(tmp_path):
    _, job = job_in(tmp_path, SPEC, devices=4, fix={"tp": [2]})
    assert learned(job, run(job, Layout(tp=2, dp=2), SHAPE)) == []


def test_its_like_is_neither_profiled_nor_searched_nor_proposed(job):
    evidence = [run(job, OWN), run(job, Layout(tp=2, dp=2))]
    guide = Guide(Estimator(job.hardware, "fp32"), Space(job), evidence, OWN, "digest")
    failed = run(job, Layout(dp=2, pp=2), SHAPE)
    assert any(x.pp > 1 for x in guide.best_layouts(1000))
    predicted = guide.estimator.estimate(job.workload, failed.probe.layout)
    same = {"workload": job.workload, "hardware": job.hardware, "layout": failed.probe.layout}
    guide.observe(failed.replace(proposal=Proposal(**same, predicted=predicted, probe_predicted=predicted)))
    assert {x.pp for x in guide.best_layouts(1000)} == {1}

    evidence.append(failed)
    assert is_refused(job, evidence, OWN, run(job, Layout(pp=4), layers=4).probe)
    assert not is_refused(job, evidence, OWN, run(job, Layout(tp=4), layers=4).probe)
    space = as_learned(Space(job), evidence, OWN)
    assert "your code refused pp of 2 or more" in [each.example for each in space.refusals]
    assert set(space.layouts().tp) == {1, 2}
