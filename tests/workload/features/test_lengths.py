from types import SimpleNamespace

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.frameworks.lengths import LONGEST, MEAN, SPREAD
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.lengths import Lengths
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Measurement, RecordedRun, Setup, TrainingProbe
from raysearch.search.gain import Gains
from tests import mindspeed
from tests.ascend_jobs import DENSE, estimate, job_of

VARIABLE, PACKED = "--stage sft --no-pad-to-seq-lengths", "--reset-attention-mask"


def own(folder, flags, features="", seq_length=4096):
    """What is left out of a script's description, and the estimate of one layout."""
    script = folder / "train.sh"
    script.write_text(mindspeed.script(f"{DENSE} --num-attention-heads 32 --seq-length {seq_length} {flags}"))
    request, _ = read_request([str(script)], {"features": features})
    job = job_to_plan(request, PRESETS["ascend-910b"], 2)
    layout = Layout(tp=2, sequence_parallel=True)
    return job.workload.stack.unmodelled, Estimator(job.hardware, "bf16").estimate(job.workload, layout)


def test_the_formulas_agree_with_drawn_documents():
    rng, lengths = np.random.default_rng(0), Lengths(longest=4096, document=700)
    cuts = np.union1d(rng.exponential(700, 100_000).cumsum(), np.arange(0, 7e7, 4096))
    pieces = np.diff(cuts)
    assert lengths.attended_share == pytest.approx((pieces**2).sum() / pieces.sum() / 4096, rel=0.02)
    assert lengths.padded(4) == pytest.approx(rng.exponential(700, (50_000, 4)).max(1).mean(), rel=0.02)


def test_the_longest_sequence_sets_the_memory_and_the_mean_the_time(tmp_path):
    _, stated = own(tmp_path, VARIABLE, "longest-sequence=2048 document-length=512")
    _, longest = own(tmp_path, "--stage sft", seq_length=2048)
    _, mean = own(tmp_path, "--stage sft", seq_length=512)
    assert stated.peak_allocated_gib == pytest.approx(longest.peak_allocated_gib)
    assert stated.step_time_s == pytest.approx(mean.step_time_s, rel=0.01)


def test_the_verdict_is_unknown_only_where_the_length_decides(tmp_path):
    doubts, short = own(tmp_path, VARIABLE)
    assert (short.verdict, set(doubts)) == ("fits", {LONGEST, MEAN, SPREAD})
    verdicts = [
        own(tmp_path, VARIABLE, features, seq_length=65536)[1].verdict
        for features in ("", "longest-sequence=2048", "longest-sequence=65536")
    ]
    assert verdicts == ["unknown", "fits", "too_large"]


def test_stating_the_length_of_packed_documents_narrows_the_interval(tmp_path):
    (unsaid, wide), (said, narrow) = (
        own(tmp_path, PACKED, features, seq_length=16384) for features in ("", "document-length=4096")
    )
    assert (unsaid, said) == ((MEAN,), ())
    assert wide.step_time_s == pytest.approx(narrow.step_time_s)
    assert wide.step_time_low_s < narrow.step_time_low_s < narrow.step_time_high_s < wide.step_time_high_s
    assert narrow.step_time_s < 0.95 * own(tmp_path, "", seq_length=16384)[1].step_time_s


def test_packing_saves_nothing_without_flash_attention(tmp_path):
    job = job_of(tmp_path, f"{DENSE} {PACKED}")
    unfused = job.workload.stack.replace(flash_attention=False)
    estimator = Estimator(job.hardware, "bf16")
    times_s = {
        estimator.estimate(job.workload.replace(stack=stack), Layout(dp=8)).step_time_s
        for stack in (unfused, unfused.replace(features=[w for w in unfused.features if w != "packed"]))
    }
    assert len(times_s) == 1


def test_pretraining_has_equal_sequences_even_if_the_stages_exchange_shapes(tmp_path):
    plain, told = (estimate(tmp_path, f"{DENSE} {f}", Layout(dp=8)) for f in ("", "--variable-seq-lengths"))
    assert plain == told


def test_a_run_on_short_samples_does_not_make_other_layouts_fit(tmp_path):
    job = job_of(tmp_path, f"{DENSE} {VARIABLE}")
    prior, ran = Estimator(job.hardware, "bf16"), Layout(dp=8, zero_stage=1)
    peak_gib = 0.7 * prior.estimate(job.workload, ran).peak_allocated_gib
    run = Measurement(
        setup=Setup(device="npu", device_name="Ascend910B", software="", busy_devices=8),
        probe=TrainingProbe(workload=job.workload, layout=ran, devices_per_node=8),
        outcome=RecordedRun(peak_allocated_gib=peak_gib),
    )
    larger = ran.replace(micro_batch_size=4)
    before, after = (each.estimate(job.workload, larger) for each in (prior, prior.refitted([run])))
    assert after.peak_allocated_gib > 0.99 * before.peak_allocated_gib


def test_only_a_gain_that_holds_at_any_length_is_claimed(tmp_path):
    # The replicas reduce their gradients once a step, which weighs the more the shorter the samples are.
    job = job_of(tmp_path, f"{DENSE} {VARIABLE}")
    estimator = Estimator(job.hardware, "bf16")
    layouts = Layout(dp=8, zero_stage=1), Layout(dp=1, tp=8, sequence_parallel=True)
    other, mine = (
        SimpleNamespace(
            layout=x, step_time_s=estimator.estimate(job.workload, x).step_time_s, was_timed=False
        )
        for x in layouts
    )
    speedup = Gains(estimator, job, None).of(other, mine)
    assert speedup.claimed < 0.95 * speedup.predicted


@pytest.mark.parametrize(
    ("flags", "features", "why"),
    [
        ("", "document-length=100", "needs packed or variable-lengths"),
        (PACKED, "longest-sequence=100", "needs variable-lengths"),
        (PACKED, "document-length=1", "document-length takes"),
        (VARIABLE, "document-length=900 longest-sequence=800", "cannot be above"),
    ],
)
def test_lengths_that_make_no_sense_are_refused(tmp_path, flags, features, why):
    with pytest.raises(InputError, match=why):
        own(tmp_path, flags, features)
