"""Heats, what their times give, and the scheduler's decisions. Nothing here starts Ray."""

import numpy as np
import pytest

from raysearch.journal.records import Failure
from raysearch.journal.store import as_lines, parse_journal
from raysearch.search.guide import Guide
from raysearch.search.play_off import timed_in_heats
from raysearch.search.scheduler import RivalScheduler
from tests.models import ranked
from tests.search.test_choices import A100, SPACE, as_predicted, real_run

LAYOUTS = Guide(A100, SPACE).best_layouts(3)
STEP_S = as_predicted(LAYOUTS[0])
FIRST_RUNS = [real_run(Guide(A100, SPACE), layout, 1) for layout in LAYOUTS]


def run_of(rival, step_time_s, heat=0):
    run = FIRST_RUNS[rival]
    return run.replace(
        outcome=run.outcome.replace(step_times_s=[step_time_s] * 3), proposal=run.proposal.replace(heat=heat)
    )


def guide_after(*runs, noise=0.05, baseline=None):
    noisy = A100.refitted(runs)
    noisy.hardware = noisy.hardware.replace(run_noise=noise)
    return Guide(noisy, SPACE, runs, baseline)


def test_what_slows_a_whole_heat_cancels_and_a_lucky_first_run_does_not_win():
    slowdowns = (1.0, 1.6, 0.9, 1.3, 1.1)
    lucky = [run_of(0, 0.8), *(run_of(0, 1.04 * each, heat) for heat, each in enumerate(slowdowns, 1))]
    faster = [run_of(1, 1.1), *(run_of(1, each, heat) for heat, each in enumerate(slowdowns, 1))]
    first, second = timed_in_heats([lucky, faster], 0.05)
    assert first.step_time_s / second.step_time_s == pytest.approx(1.04, abs=0.02)
    assert first.noise < 0.02


def test_one_disturbed_run_does_not_decide():
    steady = [run_of(0, 1.1, heat) for heat in range(9)]
    disturbed = [run_of(1, 3 if heat == 4 else 1, heat) for heat in range(9)]
    first, second = timed_in_heats([steady, disturbed], 0.03)
    assert second.step_time_s < first.step_time_s


def test_the_error_that_heats_state_is_the_error_that_they_have():
    random, scores = np.random.default_rng(0), []
    for _ in range(100):
        logs = random.normal(0, 0.06, (2, 6)) + np.r_[0, random.normal(0, 0.1, 5)]
        logs[:, 0] += random.normal(0, 0.1, 2)
        a, b = timed_in_heats(
            [[run_of(i, np.exp(x), heat) for heat, x in enumerate(logs[i])] for i in (0, 1)], 0.06
        )
        scores.append(np.log(a.step_time_s / b.step_time_s) / np.hypot(a.noise, b.noise))
    assert 0.75 < np.std(scores) < 1.3


def test_close_rivals_take_turns_until_they_are_called_a_tie_and_a_resumed_search_agrees():
    guide = guide_after(run_of(0, 0.5), run_of(1, 0.505), run_of(2, 1), noise=0.1)
    random, orders = np.random.default_rng(1), []
    while entries := RivalScheduler(guide).next_heat(heat := len(orders) + 1)[0]:
        orders.append([LAYOUTS.index(each.proposal.layout) for each in entries])
        guide.observe(*(run_of(i, 0.5 * np.exp(random.normal(0, 0.08)), heat) for i in orders[-1]))
    assert orders[:3] == [[1, 0], [0, 1], [1, 0]] and len(orders) <= 12 and len(guide.runs) == 3

    journal = parse_journal(as_lines(guide.estimator.evidence), "journal")
    resumed = guide_after(*journal, noise=0.1)
    assert resumed.runs == guide.runs and not RivalScheduler(resumed).next_heat(99)[0]
    winner, second, loser = ranked(resumed.estimator, SPACE, 3, resumed.runs).candidates
    assert [each.measured.runs for each in (winner, second, loser)] == [1 + len(orders)] * 2 + [1]
    assert winner.measured.step_time_s == winner.expected_step_time_s
    assert second.ties_with_best and not loser.ties_with_best


@pytest.mark.parametrize(("gap", "noise", "runs"), [(1.1, 0.01, 0), (1.02, 0.05, 2)])
def test_a_costly_job_gets_one_heat_at_most_and_only_if_it_could_change_the_winner(gap, noise, runs):
    guide = guide_after(run_of(0, 4 * STEP_S), run_of(1, 4 * STEP_S * gap), noise=noise)
    scheduler = RivalScheduler(guide)
    assert len(scheduler.next_heat(1)[0]) == runs and not scheduler.next_heat(2, under_way=1)[0]


def test_a_layout_that_runs_out_of_memory_in_a_heat_cannot_win_and_one_that_is_killed_can():
    guide = guide_after(run_of(0, STEP_S), run_of(1, 1.01 * STEP_S))
    guide.observe(run_of(0, 1, 1).replace(outcome=Failure(status="error", fault="killed", cause="a signal")))
    assert ranked(guide.estimator, SPACE, 2, guide.runs).candidates[0].layout == LAYOUTS[0]
    guide.observe(run_of(0, 1, 2).replace(outcome=Failure(status="oom", cause="too large")))
    for each in (guide, guide_after(*guide.estimator.evidence)):
        winner, *_, failed = ranked(each.estimator, SPACE, 2, each.runs).candidates
        assert (winner.layout, failed.layout, failed.measured.status) == (LAYOUTS[1], LAYOUTS[0], "oom")


def test_only_a_clear_loser_is_stopped_and_never_the_users_own_layout():
    scheduler = RivalScheduler(guide_after(run_of(0, STEP_S), noise=0.02, baseline=LAYOUTS[2]))
    assert scheduler.is_losing(run_of(1, 1.3 * STEP_S)) and not scheduler.is_losing(run_of(1, 1.06 * STEP_S))
    assert not scheduler.is_losing(run_of(2, 2 * STEP_S))
    settling = run_of(1, 1)
    settling = settling.replace(outcome=settling.outcome.replace(step_times_s=[3 * STEP_S, STEP_S]))
    assert not scheduler.is_losing(settling)
    assert not RivalScheduler(guide_after()).is_losing(run_of(1, 9 * STEP_S))
