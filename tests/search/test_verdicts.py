"""Verdicts, and gains beside features that are not modelled."""

import pytest

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.errors import NothingFitsError
from raysearch.inputs.layouts import own_layout
from raysearch.job import GIB, Layout
from raysearch.job.framework_options import Ignored
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.report.wording import fit, gain_sentence, verdict
from raysearch.search.capacity import leanest, prior_if_it_may_fit
from raysearch.search.gain import Gains
from raysearch.search.guide import Guide
from raysearch.search.ranking import predicted_standings
from raysearch.space.legal import Space
from tests.frameworks.test_legality import LLM
from tests.frameworks.test_rewrite import EXPERTS, job_of
from tests.models import large_job, ranked

JOB = large_job(devices=8, fix={"cp": (1,), "vpp": (1,), "tp_overlap": (0,)})
OWN = Layout(tp=2, dp=4, sequence_parallel=True, zero_stage=1)
PLAIN = Estimator(JOB.hardware, "bf16").estimate(JOB.workload, OWN)
SAVER = Ignored(flags=["--virtual-optimizer"], state=(0.3, 1))
ADDER = Ignored(flags=["--enable-cuda-graph"], activations=(1, 3))


def case(limit_gib, *ignored, **fix):
    """An estimator and a space, on devices that leave so much for live tensors."""
    hardware = JOB.hardware.replace(memory_gib=limit_gib, runtime_gib=0, fragmentation=0)
    stack = JOB.workload.stack.replace(ignored=ignored, unmodelled=tuple(map(str, ignored)))
    job = JOB.replace(hardware=hardware, workload=JOB.workload.replace(stack=stack), fix=JOB.fix | fix)
    return Estimator(hardware, "bf16"), Space(job)


@pytest.mark.parametrize(
    ("of_the_peak", "ignored", "expected"),
    [
        (1.2, (), "fits"),
        (1.01, (), "tight"),
        (0.99, (), "too_large"),
        (1.2, (SAVER,), "fits"),
        (0.8, (SAVER,), "unknown"),
        (0.3, (SAVER,), "too_large"),
        (1.2, (ADDER,), "unknown"),
        (3.5, (ADDER,), "fits"),
        (0.99, (ADDER,), "too_large"),
    ],
)
def test_a_verdict_is_unknown_only_where_an_ignored_feature_could_decide(of_the_peak, ignored, expected):
    estimator, space = case(of_the_peak * PLAIN.peak_allocated_gib, *ignored)
    found = estimator.estimate(space.job.workload, OWN)
    assert found.verdict == expected and found.peak_allocated_gib == PLAIN.peak_allocated_gib
    assert found.fits == (expected == "fits") == (found.peak_allocated_high_gib <= found.limit_gib)
    assert (expected == "too_large") == (found.peak_allocated_low_gib > found.limit_gib)
    bound = found.peak_allocated_low_gib if expected == "too_large" else found.peak_allocated_high_gib
    assert f"{bound:.3g}" in fit(found)


@pytest.mark.parametrize(
    ("of_the_peak", "ignored", "said"),
    [(1.01, (), "It is tight"), (0.8, (SAVER,), "depends on --virtual-optimizer")],
)
def test_the_user_is_not_sent_to_a_slower_layout_while_theirs_may_fit(of_the_peak, ignored, said):
    result = ranked(*case(of_the_peak * PLAIN.peak_allocated_gib, *ignored, pp=(1,)), 3, baseline=OWN)
    best, sure = result.candidates[:2]
    assert best.layout == OWN and not best.predicted.fits and sure.predicted.fits
    assert said in verdict(result) and f"surely fits is {sure.layout}" in verdict(result)
    assert result.not_modelled == tuple(map(str, ignored))


def test_where_nothing_surely_fits_the_leanest_layout_is_the_answer_if_it_may():
    layout, high_bytes = leanest(Estimator(JOB.hardware, "bf16"), JOB)
    estimator, space = case(0.99 * high_bytes / GIB)
    (only,) = ranked(estimator, space, 3).candidates
    assert (only.layout, only.predicted.verdict) == (layout, "tight")
    assert Guide(estimator, space).propose() == layout
    assert largest_faithful_run(estimator, space.job, layout, Pool("cuda", 1, 8), 79.2).layout == layout

    estimator, space = case(0.6 * high_bytes / GIB, SAVER)
    assert ranked(prior_if_it_may_fit(space.job), space, 3).candidates[0].predicted.verdict == "unknown"
    with pytest.raises(NothingFitsError):
        ranked(*case(0.6 * high_bytes / GIB), 3)


def test_a_gain_that_an_ignored_overlap_may_already_give_is_not_claimed():
    own, fix = Layout(tp=8, sequence_parallel=True, micro_batch_size=8), {"pp": (1,)}
    predicted = ranked(*case(74, **fix), 3, baseline=own).baseline
    hides = Ignored(flags=["--use-nd-matmul"], shrinks=["tp communication"])
    honest = ranked(*case(74, hides, **fix), 3, baseline=own).baseline
    assert predicted.speedup > 1.1 and not predicted.unclaimed_speedup
    assert honest.speedup < 1.04 and honest.unclaimed_speedup == pytest.approx(predicted.speedup)
    assert not honest.is_best and "not modelled" in gain_sentence(honest)


def test_a_gain_from_something_else_is_still_claimed():
    own = OWN.replace(recompute="full")
    baseline = ranked(
        *case(74, Ignored(flags=["--x"], shrinks=["ep communication"])), 3, baseline=own
    ).baseline
    assert baseline.speedup == pytest.approx(ranked(*case(74), 3, baseline=own).baseline.speedup)
    assert baseline.speedup > 1.2 and not baseline.unclaimed_speedup


def test_a_large_gain_is_explained_and_a_small_one_is_not():
    wasteful = Layout(pp=8, micro_batch_size=8, recompute="full")
    baseline = ranked(*case(74), 3, baseline=wasteful).baseline
    assert baseline.speedup > 1.3 and not baseline.both_timed
    uses = [part.use for part in baseline.gain_parts]
    assert uses[0] == "bubble" and "recompute" in uses
    assert all(part.source == "preset" and part.own_s > part.winner_s for part in baseline.gain_parts)
    assert "Most of it is bubble" in gain_sentence(baseline) and "Run both" in gain_sentence(baseline)
    best = ranked(*case(74), 3).candidates[1].layout
    assert ranked(*case(74), 3, baseline=best).baseline.gain_parts == ()


def test_a_layout_that_loses_an_ignored_overlap_pays_for_its_communication_in_full():
    request, job = job_of(f"{LLM} {EXPERTS} --num-layers 8 --moe-alltoall-mc2 --expert-model-parallel-size 2")
    estimator, (own, _) = Estimator(job.hardware, "bf16"), own_layout(request, job)
    others = [own.replace(micro_batch_size=2), own.replace(dp=own.dp // 2, tp=2, sequence_parallel=True)]
    yours, keeps, loses = predicted_standings(estimator, job, [own, *others])
    with_flags, without = Gains(estimator, job, request.launch), Gains(estimator, job, None)
    assert with_flags.of(keeps, yours) == without.of(keeps, yours)
    assert with_flags.of(loses, yours).claimed < without.of(loses, yours).claimed


def test_the_collectives_of_a_recomputed_pass_may_be_hidden_too():
    estimator, space = case(74, Ignored(flags=["--use-nd-matmul"], shrinks=["tp communication"]))
    wide = Layout(tp=8, sequence_parallel=True, micro_batch_size=8, recompute="full")
    yours, other = predicted_standings(estimator, space.job, [wide, wide.replace(tp=2, dp=4, zero_stage=1)])
    speedup = Gains(estimator, space.job, None).of(other, yours)
    assert speedup.predicted > 1.25 and speedup.claimed < 1.08
