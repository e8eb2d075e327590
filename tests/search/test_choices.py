"""What is probed, which proxy runs are made and what is proposed. Nothing here starts Ray."""

import numpy as np
import pytest

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.errors import RaysearchError
from raysearch.job import FrameworkOptions, Layout
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Failure, Measurement, Proposal, TrainingProbe, TrainingReport
from raysearch.profiling.probes import choose_probes, spread_out
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.report.wording import gain_sentence, verdict
from raysearch.search import confirm
from raysearch.search.capacity import likely_layouts
from raysearch.search.confirm import confirm_memory
from raysearch.search.guide import Guide
from raysearch.search.shortlist import family
from raysearch.space.legal import Space
from raysearch.space.rules import why_illegal
from tests.models import LLAMA_8B, MIXTRAL, SETUP, job, ranked, workload

A100 = Estimator(PRESETS["a100"], "bf16")


def big(devices, model=LLAMA_8B, **more):
    return job(workload(model, 4096, 4 * devices, "bf16", stack=FrameworkOptions()), devices, "a100", **more)


def probes_for(space, *arguments):
    return choose_probes(A100, space.job, likely_layouts(A100, space), *arguments)


def test_probes_for_a_thousand_devices_fit_on_two_and_are_always_the_same():
    space = Space(big(1024, LLAMA_8B.replace(experts=MIXTRAL.experts)))
    probes = probes_for(space, Pool("cuda", 1, 2), 79.2)
    assert probes == probes_for(space, Pool("cuda", 1, 2), 79.2)
    assert {p.op for p in probes.operators} >= {"linear", "attention", "route", "cross_entropy", "adam"}
    assert {(p.group_size, p.nodes) for p in probes.collectives} == {(2, 1)}
    assert len({p.op for p in probes.collectives}) == 5
    assert {p.workload.model.num_layers // p.layout.pp for p in probes.proxy_runs} == {1, 2}
    assert all(p.layout.world_size == 2 and not why_illegal(p.workload, p.layout) for p in probes.proxy_runs)
    assert all(p.workload.seq_length == 4096 for p in probes.proxy_runs)


def test_links_between_nodes_are_probed_when_there_are_nodes():
    probes = probes_for(Space(big(64)), Pool("cuda", 2, 8), 79.2)
    assert {p.nodes for p in probes.collectives} == {1, 2}


def test_shapes_are_spread_over_the_range():
    points = 2.0 ** np.arange(17)[:, None]
    assert np.log2(spread_out(points, 5)).ravel().tolist() == [0, 4, 8, 12, 16]


@pytest.mark.parametrize(
    ("layout", "nodes", "world_size", "fake"),
    [
        (Layout(tp=4, dp=4), 2, 16, False),
        (Layout(tp=4, dp=4), 1, 8, False),
        (Layout(tp=8, pp=2), 1, 16, True),
    ],
)
def test_the_largest_faithful_run(layout, nodes, world_size, fake):
    whole = big(16)
    probe = largest_faithful_run(A100, whole, layout, Pool("cuda", nodes, 8), 79.2)
    assert probe.layout.world_size == world_size and probe.fake_stage == (1 if fake else None)
    assert probe.workload.micro_batches(probe.layout) == whole.workload.micro_batches(layout)
    assert probe.workload.model == whole.workload.model


def test_fewer_replicas_are_not_used_when_zero_would_then_not_fit():
    layout = Layout(dp=64, zero_stage=1, recompute="full")
    assert largest_faithful_run(A100, big(64), layout, Pool("cuda", 1, 2), 79.2).fake_rank == 0
    assert largest_faithful_run(A100, big(64), layout, Pool("cuda", 1, 2), 24) is None


def real_run(guide, layout, step_time_s):
    work = guide.job.workload
    estimate = guide.estimator.estimate(work, layout)
    peaks = (round(estimate.peak_allocated_gib * 2**30),) * layout.world_size
    outcome = Failure(status="oom", cause="too large")
    if step_time_s:
        outcome = TrainingReport(
            step_times_s=[step_time_s] * 3, peak_bytes=peaks, flops=[1], losses=[1], grad_norms=[1]
        )
    return Measurement(
        setup=SETUP,
        probe=TrainingProbe(workload=work, layout=layout, devices_per_node=8),
        outcome=outcome,
        proposal=Proposal(
            workload=work,
            hardware=guide.job.hardware,
            layout=layout,
            predicted=estimate,
            probe_predicted=estimate,
        ),
    )


def drive(guide, validate, truth):
    """With `truth` in place of the devices. Returns how many runs the estimator had seen before each."""
    seen = []
    while len(guide.runs) < validate and (proposed := guide.propose()):
        seen.append(guide.estimator.step_time.n_samples_)
        guide.observe(real_run(guide, proposed, truth(proposed)))
    return seen


SPACE = Space(big(8, fix={"cp": (1,), "vpp": (1,)}))


def as_predicted(layout):
    return A100.estimate(SPACE.job.workload, layout).step_time_s


def test_the_search_stops_early_and_each_run_informs_the_next():
    seen = drive(guide := Guide(A100, SPACE), 50, as_predicted)
    assert 1 <= len(seen) < 30 and seen == list(range(len(seen)))
    assert len({family(run.proposal.layout) for run in guide.runs}) == len(seen)


def test_the_search_leaves_a_kind_of_layout_that_proves_slow():
    favourite = Guide(A100, SPACE).propose()

    def truth(layout):
        return as_predicted(layout) * (1.3 if layout.tp == favourite.tp else 1)

    guide = Guide(A100, SPACE)
    drive(guide, 4, truth)
    winner = ranked(guide.estimator, SPACE, 5, guide.runs).candidates[0]
    assert winner.measured and winner.layout.tp != favourite.tp


def test_earlier_runs_of_the_same_job_count_and_those_of_another_do_not():
    guide = Guide(A100, SPACE)
    drive(guide, 2, as_predicted)
    assert not drive(Guide(guide.estimator, SPACE, guide.runs), 2, as_predicted)
    assert not Guide(
        A100, Space(big(8, fix={"tp": (8,), "zero_stage": (0,), "micro_batch_size": (32,)})), guide.runs
    ).runs
    assert not Guide(A100, Space(big(16)), guide.runs).runs


def test_the_ranking_keeps_early_predictions_calls_ties_and_lists_failures_last():
    guide = Guide(A100, SPACE)
    first, second, third, fourth = guide.best_layouts(4)
    base_s = 0.8 * as_predicted(first)
    runs = [
        real_run(guide, *pair)
        for pair in ((first, None), (second, 1.005 * base_s), (third, base_s), (fourth, 1.06 * base_s))
    ]
    candidates = ranked(A100, SPACE, 5, runs).candidates
    assert [each.layout for each in candidates[:3]] == [third, second, fourth]
    assert [each.ties_with_best for each in candidates] == [False, True, False, False, False]
    assert candidates[0].predicted.step_time_s == as_predicted(third)
    assert (candidates[-1].layout, candidates[-1].measured.status, candidates[3].measured) == (
        first,
        "oom",
        None,
    )


@pytest.mark.parametrize(("status", "is_best"), [("oom", True), ("error", False)])
def test_the_users_layout_is_not_called_the_best_when_its_only_rival_crashed(status, is_best):
    guide = Guide(A100, SPACE)
    own, rival = guide.best_layouts(2)
    failed = real_run(guide, rival, None).replace(outcome=Failure(status=status, cause="it ended"))
    result = ranked(A100, SPACE, 5, [real_run(guide, own, as_predicted(own) / 2), failed], baseline=own)
    assert result.baseline.is_best == is_best == verdict(result).startswith("Best")
    assert ("already the best" if is_best else "is not known") in gain_sentence(result.baseline)


def test_a_shape_only_step_that_fails_is_an_error_only_if_it_was_asked_for(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    nearly_full = [Layout(dp=8, zero_stage=1, micro_batch_size=2)]
    confirmed = confirm_memory(A100, SPACE.job, None, nearly_full)
    assert not confirmed.traced and "a broken torch" in confirmed.notes[0]
    with pytest.raises(RaysearchError, match="a broken torch"):
        confirm_memory(A100, SPACE.job, 1, nearly_full)


def test_a_finalist_that_a_shape_only_step_refutes_is_dropped(monkeypatch):
    first, second, _ = (each.layout for each in ranked(A100, SPACE, 3).candidates)
    monkeypatch.setattr(confirm, "_traced_bytes", lambda probes: [200 * 2**30])
    checked = ranked(A100, SPACE, 3, confirmed=confirm_memory(A100, SPACE.job, 1, [first]))
    assert checked.candidates[0].layout == second and str(first) in checked.notes[0]


@pytest.mark.parametrize(("nodes", "global_batch", "count"), [(1, 32, 1), (3, 32, 3), (1, 8192, None)])
def test_a_scripts_proxy_runs_take_no_longer_than_one_of_its_trials(nodes, global_batch, count):
    space = Space(job(workload(LLAMA_8B, 4096, global_batch, "bf16"), 32, "a100"))
    every, some = (
        probes_for(space, Pool("cuda", nodes, 8), 79.2, "a program", trials_follow).proxy_runs
        for trials_follow in (False, True)
    )
    assert len(every) > 8 and some == every[:count]
