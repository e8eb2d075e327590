"""The chance that a layout is the best, ties, and what is worth a run."""

import pytest

from raysearch.job import Layout
from raysearch.journal.result import Result
from raysearch.report.wording import verdict
from raysearch.search.contest import Contest
from raysearch.search.guide import Guide
from raysearch.search.ranking import Standing, predicted_standings
from tests.models import ranked
from tests.search.test_choices import A100, SPACE, as_predicted, drive, real_run

WORK = SPACE.job.workload
FIRST, TWIN, OTHER = Layout(tp=4, dp=2), Layout(tp=4, dp=2, zero_stage=1), Layout(pp=8)


def predicted(*pairs):
    standings = predicted_standings(A100, SPACE.job, [layout for layout, _ in pairs])
    return [
        Standing(s.layout, s.predicted, pair[1], s.noise) for s, pair in zip(standings, pairs, strict=True)
    ]


def timed(layout, step_time_s, noise):
    run = real_run(Guide(A100, SPACE), layout, step_time_s)
    return Standing(layout, run.proposal.predicted, step_time_s, noise, run)


@pytest.mark.parametrize(("rival_s", "noise", "chance"), [(1, 0.001, 1), (1, 0.05, 0.61), (1.05, 0.05, 0.83)])
def test_the_chance_of_timed_layouts_follows_from_their_noise(rival_s, noise, chance):
    contest = Contest(A100, WORK, [timed(FIRST, 1, noise), timed(OTHER, rival_s, noise)])
    assert contest.chance_near_best(FIRST) == pytest.approx(chance, abs=0.02)


def test_the_same_gap_is_a_tie_only_between_layouts_with_other_causes():
    first, twin, other = standings = predicted((FIRST, 1), (TWIN, 1.03), (OTHER, 1.03))
    contest = Contest(A100, WORK, standings)
    assert contest.ties(other, first) and not contest.ties(twin, first)


def test_a_near_copy_of_a_running_layout_is_worth_less_than_a_slower_one_of_another_kind():
    contest = Contest(A100, WORK, predicted((FIRST, 1), (TWIN, 1.001), (OTHER, 1.015)))
    assert contest.most_promising([TWIN, OTHER], [FIRST]) == OTHER


def test_a_running_layout_is_not_proposed_again_and_is_no_reason_to_stop():
    guide, pending = Guide(A100, SPACE), []
    for _ in range(4):
        pending.append(guide.propose(pending=pending))
    assert None not in pending and len(set(pending)) == 4


def test_runs_raise_the_chance_and_an_older_result_has_none():
    drive(guide := Guide(A100, SPACE), 4, as_predicted)
    planned, tuned = ranked(A100, SPACE, 10), ranked(guide.estimator, SPACE, 10, guide.runs)
    assert 0.2 < planned.chance_near_best < tuned.chance_near_best < 1
    assert "within 2% of the best layout is about" in verdict(planned)
    older = Result.model_validate(planned.model_dump(exclude={"chance_near_best"}))
    assert "within 2%" not in verdict(older)
