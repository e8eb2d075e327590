"""The Ray Tune scheduler. It stops a clear loser's run early, and draws up the heats of close rivals."""

import math
from typing import Any

import numpy as np
import scipy
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from raysearch.journal.records import Failure, Measurement, TrainingReport
from raysearch.search.guide import Guide
from raysearch.search.play_off import PLAY_OFF_S, heat_runs, timed_once
from raysearch.search.ranking import Standing, standings_after
from raysearch.search.trial import Entry, Returned
from raysearch.space.fix import allowed_by_fix

# A rival is close while it has this chance of being faster than the leader by more than the margin.
_CLOSE_CHANCE, _MARGIN = 0.1, 0.02
# A clear loser's fastest step is slower than the leader by this part, and by this many standard errors.
_LOSING_GAP, _LOSING_SIGMAS = 0.05, 3
_MOST_HEATS, _MOST_RIVALS = 12, 4


class RivalScheduler(FIFOScheduler):
    """It keeps no state of its own, so a resumed search decides as the first would have."""

    def __init__(self, guide: Guide) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guide = guide

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        returned: Returned = result["returned"]
        if isinstance(returned.run.outcome, Failure):
            return self.STOP
        return self.STOP if not returned.has_ended and self.is_losing(returned.run) else self.CONTINUE

    def is_losing(self, so_far: Measurement) -> bool:
        """Whether the steps of a run that is under way already rule its layout out."""
        guide, report = self._guide, so_far.outcome
        assert so_far.proposal and isinstance(report, TrainingReport)
        # The gain is stated against the user's own layout, which is therefore timed in full.
        if not so_far.is_whole or so_far.proposal.layout == guide.baseline or not (timed := self._timed()):
            return False
        leader, noise = timed[0], timed_once(report, guide.estimator.run_noise).noise
        assert leader.step_time_s
        gap = math.log(min(report.step_times_s) / leader.step_time_s)
        return gap > max(_LOSING_GAP, _LOSING_SIGMAS * math.hypot(noise, leader.noise))

    def next_heat(self, number: int, under_way: int = 0) -> tuple[tuple[Entry, ...], int]:
        """Its runs in their order, and the most heats that are left, this one among them.

        There is none once the leader is clear, or the rivals have had their time and are called a tie.
        """
        rivals = [Entry.repeating(run, number) for run in self._close_rivals()]
        if len(rivals) < 2:
            return (), 0
        ends_s = np.cumsum([each.wall_s for each in rivals])
        count = max(int((ends_s <= PLAY_OFF_S).sum()), 2)
        rivals, most = rivals[:count], int(np.clip(PLAY_OFF_S / ends_s[count - 1], 1, _MOST_HEATS))
        earlier = heat_runs(self._guide.estimator.evidence)
        held = min(len(earlier.get(each.probe, ())) for each in rivals) + under_way
        # There and back, so that a steady drift favours none.
        first_order = [run.probe for run in self._guide.runs]
        rivals.sort(key=lambda each: first_order.index(each.probe), reverse=held % 2 == 0)
        return (tuple(rivals), most - held) if held < most else ((), 0)

    def _timed(self) -> list[Standing]:
        """The layouts that ran whole and may win, the fastest first."""
        guide = self._guide
        standings = standings_after(guide.estimator, guide.runs, guide.baseline)
        timed = [
            x for x in standings if x.step_time_s and x.ran_whole and allowed_by_fix(guide.job, x.layout)
        ]
        return sorted(timed, key=lambda each: each.step_time_s or 0)

    def _close_rivals(self) -> list[Measurement]:
        """The leader, and after it those that are likeliest to beat it."""
        if not (timed := self._timed()):
            return []
        log_s, noise = np.log([each.step_time_s or 0 for each in timed]), np.array([x.noise for x in timed])
        chances = scipy.special.ndtr((log_s[0] - log_s - _MARGIN) / np.hypot(noise, noise[0]))
        chances[0] = 1
        close = [timed[i].run for i in np.argsort(-chances)[:_MOST_RIVALS] if chances[i] > _CLOSE_CHANCE]
        return [run for run in close if run]
