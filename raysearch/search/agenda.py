"""Which runs come next, within the devices and the time that are left, and what follows from each."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from raysearch.cluster.pool import Pool
from raysearch.errors import NoDevicesError
from raysearch.job import Layout
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Measurement, Proposal, TrainingProbe
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.profiling.recorder import Recorder
from raysearch.progress import Advance
from raysearch.search.acceptance import Acceptance
from raysearch.search.guide import Guide
from raysearch.search.play_off import likely_play_off_s
from raysearch.search.scheduler import RivalScheduler
from raysearch.search.trial import METRIC, Assignment, Entry, Returned

# Starting ranks, and the warm-up and least timed steps with room for the first being slow.
_START_S, _STEPS = 10, 7
_CRASHES = 3
_BUDGET = "the budget has too little left"


class Agenda:
    """The guide's candidates, and after them the scheduler's heats. A chance failure is retried."""

    def __init__(
        self,
        guide: Guide,
        validate: int,
        pool: Pool,
        device: Ready,
        recorder: Recorder,
        advance: Advance,
        acceptance: Acceptance | None = None,
        play_off: bool = True,
    ) -> None:
        self._guide, self._validate, self._play_off = guide, validate, play_off
        self._advance, self._acceptance = advance, acceptance
        self.device, self.recorder, self.scheduler = device, recorder, RivalScheduler(guide)
        self.pool = replace(pool, ends_at=time.time() + recorder.meter.left_s(pool.devices))
        self.not_run: dict[Layout, str] = {}
        """With the reason."""
        self.hindered_by_a_fault = self.stopped_early = False
        self.fatal: Measurement | None = None
        """A failed run after which no other is worth starting."""
        self._chosen: list[Layout] = []
        """Candidates whose runs are next, or to be repeated."""
        self._running: list[Layout] = []
        self._attempts = Counter[Layout]()
        self._last_heat = max((run.heat for run in guide.estimator.evidence), default=0)
        self._running_heats = self._heats_left = self._failed_heats = self._nodes_lost = 0
        self._no_devices: str | None = None

    def upcoming(self) -> Assignment | None:
        """None if there is none until a running trial ends. It stays the next one until it has `started`."""
        if self.fatal:
            return None
        return self._first_run() or (None if self._running else self._heat())

    def started(self, assignment: Assignment) -> None:
        if assignment.heat:
            self._last_heat, self._running_heats = assignment.heat, self._running_heats + 1
        else:
            self._running.append(self._chosen.pop(0))
        to_come = self._heats_left - 1 if assignment.heat else self._candidates_left
        left_s = assignment.wall_s * (1 + to_come // self.pool.copies)
        may_play_off = self._play_off and self._validate > 1 and self.pool.devices >= self._guide.job.devices
        if may_play_off and not assignment.heat:
            left_s += likely_play_off_s(assignment.wall_s, self.pool.copies)
        self.recorder.progress.expect(left_s)

    @property
    def _candidates_left(self) -> int:
        return self._validate - len(self._guide.runs) - len(self.not_run) - len(self._running)

    def _first_run(self) -> Assignment | None:
        """Candidates that cannot run are passed over, and count towards `validate`."""
        estimator, job = self._guide.estimator, self._guide.job
        while self._chosen or self._choose():
            self.pool, layout = self.pool.resized(), self._chosen[0]
            predicted = estimator.estimate(job.workload, layout)
            if not self._has_time_for(predicted.step_time_s):
                self._pass_over(self._chosen.pop(0), _BUDGET)
            elif self._no_devices or not self.pool.nodes:
                why = self._no_devices or "the cluster has lost its nodes"
                self._pass_over(self._chosen.pop(0), why, by_fault=True)
            elif probe := self._run_for(layout):
                expected = estimator.estimate_probe(probe)
                proposal = Proposal(
                    workload=job.workload,
                    hardware=job.hardware,
                    layout=layout,
                    predicted=predicted,
                    probe_predicted=expected,
                )
                return Assignment(
                    (Entry(probe, proposal, expected.step_time_s),), self.pool, self._nodes_lost
                )
            else:
                self._pass_over(self._chosen.pop(0), "this cluster cannot hold even a proxy run of it")
        return None

    def _choose(self) -> bool:
        guide, acceptance = self._guide, self._acceptance
        self.stopped_early = False
        while self._candidates_left > 0 and not (self._chosen or self.stopped_early):
            layout = guide.propose(
                [*self.not_run, *(acceptance.refused if acceptance else ())], self._running
            )
            if not layout:
                self.stopped_early = True
            elif (
                not acceptance or layout == guide.baseline or not acceptance.refuses(layout, guide.estimator)
            ):
                self._chosen.append(layout)
        return bool(self._chosen)

    def _run_for(self, layout: Layout) -> TrainingProbe | None:
        guide, is_own = self._guide, layout == self._guide.baseline
        return largest_faithful_run(
            guide.estimator, guide.job, layout, self.pool, self.device.memory_gib, guide.program, is_own
        )

    def _heat(self) -> Assignment | None:
        if not self._play_off or self._no_devices or self._failed_heats >= _CRASHES:
            return None
        entries, self._heats_left = self.scheduler.next_heat(self._last_heat + 1, self._running_heats)
        self.pool = self.pool.resized()
        can_run = self.pool.devices >= self._guide.job.devices
        in_time = self._has_time_for(*(each.step_s for each in entries))
        return Assignment(entries, self.pool, self._nodes_lost) if entries and can_run and in_time else None

    def _has_time_for(self, *step_times_s: float) -> bool:
        return time.time() + sum(_START_S + _STEPS * each for each in step_times_s) <= self.pool.ends_at

    def _pass_over(self, layout: Layout, why: str, by_fault: bool = False) -> None:
        self.recorder.progress.say(f"{layout} was not run: {why}")
        self._advance(1, str(layout))
        self.not_run[layout] = why
        self.hindered_by_a_fault |= by_fault

    def devices_did_not_come(self, error: NoDevicesError) -> None:
        """No trial has begun. They are tried on fewer nodes if some are gone, and else not at all."""
        # This cannot go on for ever, since each wait leaves fewer nodes to ask for.
        self._chosen[:0], self._running, self._running_heats = self._running, [], 0
        if self.pool.resized().nodes < self.pool.nodes:
            return
        if 0 < error.nodes_up < self.pool.nodes:
            self.pool = replace(self.pool, max_nodes=error.nodes_up)
        else:
            self._no_devices = str(error)

    def candidate_ended(self, returned: Returned, lost_its_actor: bool = False) -> None:
        run, guide = returned.run, self._guide
        assert run.proposal
        layout, failure = run.proposal.layout, run.outcome if isinstance(run.outcome, Failure) else None
        self._running.remove(layout)
        self._attempts[layout] += 1
        self._nodes_lost += bool(failure and failure.fault == "node_lost")
        if failure and failure.fault == "budget":
            self._pass_over(layout, _BUDGET)
            return
        attempts = _CRASHES if lost_its_actor else failure.attempts if failure else 1
        will_retry = self._attempts[layout] < attempts
        self.recorder.record(run, will_retry, returned.files)
        if will_retry:
            self._chosen.append(layout)
        elif lost_its_actor:
            self._pass_over(layout, "its actor failed", by_fault=True)
        else:
            if not returned.has_ended:
                self.recorder.progress.say(f"{layout} was stopped early, as it cannot win")
            self._advance(1, str(layout))
            guide.observe(run)
            # Without a layout of the user's own, a program that has never trained is taken for broken.
            broken = guide.baseline is None and guide.program and not (guide.has_trained or self._running)
            if not run.settled and (layout == guide.baseline or broken):
                self.fatal = run

    def heat_ended(self, recorded: Sequence[Measurement], last: Measurement) -> None:
        fault = last.outcome.fault if isinstance(last.outcome, Failure) else None
        self._running_heats -= 1
        self._failed_heats += fault is not None
        self._nodes_lost += fault == "node_lost"
        if fault != "budget":
            self.recorder.record(last)
            recorded = [*recorded, last]
        self._guide.observe(*recorded)
        if not fault:
            times = (
                f"{x.proposal.layout}, {getattr(x.outcome, METRIC):.3g} s" for x in recorded if x.proposal
            )
            self.recorder.progress.say(f"Too close to call, so run again: {'; '.join(times)}")
