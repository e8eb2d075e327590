"""The Ray Tune searcher. It fits the guide's next layouts to the devices and the time that are left."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ray.tune.search import Searcher

from raysearch.cluster.pool import Pool
from raysearch.errors import NoDevicesError
from raysearch.job import Layout
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Measurement, Proposal
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.profiling.recorder import Recorder
from raysearch.progress import Advance
from raysearch.search.acceptance import Acceptance
from raysearch.search.guide import Guide
from raysearch.search.scheduler import RivalScheduler
from raysearch.search.trial import METRIC, Assignment, Entry, Returned

# Starting ranks, and the warm-up and least timed steps with room for the first being slow.
_START_S, _STEPS = 10, 7
_CRASHES = 3
_BUDGET = "the budget has too little left"


@dataclass
class _UnderWay:
    assignment: Assignment
    ended: list[Measurement] = field(default_factory=list)
    """The runs of a heat so far."""

    @property
    def entry(self) -> Entry:
        """The run that the trial is at."""
        return self.assignment.entries[len(self.ended)]


class LayoutSearcher(Searcher):
    """Proposes as many candidates at once as the cluster holds. A chance failure is retried.

    When no other candidate is worth a run, it hands out the scheduler's heats.
    """

    def __init__(
        self,
        guide: Guide,
        validate: int,
        pool: Pool,
        device: Ready,
        recorder: Recorder,
        advance: Advance,
        acceptance: Acceptance | None = None,
        scheduler: RivalScheduler | None = None,
    ) -> None:
        """Without `scheduler` there is no play-off."""
        super().__init__(metric=METRIC, mode="min")
        self._guide, self._validate, self._device, self._scheduler = guide, validate, device, scheduler
        self._recorder, self._advance, self._acceptance = recorder, advance, acceptance
        self._pool = replace(pool, ends_at=time.time() + recorder.meter.left_s(pool.devices))
        self.not_run: dict[Layout, str] = {}
        """With the reason."""
        self.hindered_by_a_fault = self.stopped_early = False
        self.fatal: Measurement | None = None
        """A failed run after which no other is worth starting."""
        self.error: Exception | None = None
        """To be raised outside Tune, which would take it for the trial's own."""
        self._chosen: list[Layout] = []
        """Candidates whose runs are next, or to be repeated."""
        self._under_way: dict[str, _UnderWay] = {}
        self._attempts = Counter[Layout]()
        self._last_heat = max((run.heat for run in guide.estimator.evidence), default=0)
        self._heats_left = self._failed_heats = 0
        self._waits_for_a_trial = False
        self._no_devices: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its searcher for restarts. Here the journal is what a restart reads.
        return {}

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        """Tune asks ten times a second, and the answer can change only when a trial ends."""
        if self._waits_for_a_trial:
            return None
        if not (assignment := self._has_room() and self.next_assignment()):
            self._waits_for_a_trial = bool(self._under_way)
            return None if self._under_way else Searcher.FINISHED
        self._under_way[trial_id] = _UnderWay(assignment)
        if assignment.heat:
            self._last_heat = assignment.heat
        else:
            self._attempts[self._chosen.pop(0)] += 1
        self._show_progress()
        return {"assignment": assignment}

    def _has_room(self) -> bool:
        busy, pool = len(self._under_way), self._pool
        return not busy or (busy < pool.copies and (busy + 1) * pool.nodes <= pool.up())

    @property
    def _pending(self) -> list[Layout]:
        return [each.entry.proposal.layout for each in self._under_way.values() if not each.assignment.heat]

    @property
    def _candidates_left(self) -> int:
        return self._validate - len(self._guide.runs) - len(self.not_run) - len(self._pending)

    def next_assignment(self) -> Assignment | None:
        if self.fatal or self.error:
            return None
        return self._first_run() or (None if self._pending else self._heat())

    def _first_run(self) -> Assignment | None:
        """Candidates that cannot run are passed over, and count towards `validate`."""
        guide, job = self._guide, self._guide.job
        while self._chosen or self._choose():
            layout, pool = self._chosen[0], self._pool.resized()
            self._pool, predicted = pool, guide.estimator.estimate(job.workload, layout)
            if not self._has_time_for(predicted.step_time_s):
                self._pass_over(self._chosen.pop(0), _BUDGET)
            elif self._no_devices or not pool.nodes:
                why = self._no_devices or "the cluster has lost its nodes"
                self._pass_over(self._chosen.pop(0), why, by_fault=True)
            elif probe := largest_faithful_run(
                guide.estimator,
                job,
                layout,
                pool,
                self._device.memory_gib,
                guide.program,
                layout == guide.baseline,
            ):
                proposal = Proposal(
                    workload=job.workload,
                    hardware=job.hardware,
                    layout=layout,
                    predicted=predicted,
                    probe_predicted=guide.estimator.estimate_probe(probe),
                )
                return Assignment((Entry(probe, proposal, proposal.probe_predicted.step_time_s),), pool)
            else:
                self._pass_over(self._chosen.pop(0), "this cluster cannot hold even a proxy run of it")
        return None

    def _choose(self) -> bool:
        guide, acceptance = self._guide, self._acceptance
        self.stopped_early = False
        while self._candidates_left > 0:
            refused = acceptance.refused if acceptance else ()
            if not (layout := guide.propose([*self.not_run, *refused], self._pending)):
                self.stopped_early = True
                break
            if not acceptance or layout == guide.baseline or not acceptance.refuses(layout, guide.estimator):
                self._chosen.append(layout)
                break
        return bool(self._chosen)

    def _heat(self) -> Assignment | None:
        if not self._scheduler or self._no_devices or self._failed_heats >= _CRASHES:
            return None
        entries, self._heats_left = self._scheduler.next_heat(self._last_heat + 1, len(self._under_way))
        pool = self._pool = self._pool.resized()
        can_run = pool.devices >= self._guide.job.devices and self._has_time_for(*(x.step_s for x in entries))
        return Assignment(entries, pool) if entries and can_run else None

    def _has_time_for(self, *step_times_s: float) -> bool:
        return time.time() + sum(_START_S + _STEPS * each for each in step_times_s) <= self._pool.ends_at

    def _pass_over(self, layout: Layout, why: str, by_fault: bool = False) -> None:
        self._recorder.progress.say(f"{layout} was not run: {why}")
        self._advance(1, str(layout))
        self.not_run[layout] = why
        self.hindered_by_a_fault |= by_fault

    def _name_what_runs(self) -> None:
        self._recorder.progress.running([str(x.entry.proposal.layout) for x in self._under_way.values()])

    def _show_progress(self) -> None:
        self._name_what_runs()
        if newest := next(reversed(self._under_way.values()), None):
            trial_s = sum(each.wall_s for each in newest.assignment.entries)
            to_come = self._heats_left - 1 if newest.assignment.heat else self._candidates_left
            self._recorder.progress.expect(trial_s * (1 + to_come // self._pool.copies))

    def devices_did_not_come(self, error: NoDevicesError) -> None:
        """The pending trials are given up. They are tried on fewer nodes if some are gone, else not at all."""
        # They never started. This cannot go on for ever, since each wait leaves fewer nodes to ask for.
        self._attempts.subtract(self._pending)
        self._chosen[:0], self._under_way, self._waits_for_a_trial = self._pending, {}, False
        if self._pool.resized().nodes < self._pool.nodes:
            return
        if 0 < error.nodes_up < self._pool.nodes:
            self._pool = replace(self._pool, max_nodes=error.nodes_up)
        else:
            self._no_devices = str(error)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Of a trial that goes on: a run of a heat has ended, or a step of a candidate's."""
        if (returned := result["returned"]).has_ended:
            with self._keeping_errors():
                self._recorder.record(returned.run)
            self._under_way[trial_id].ended.append(returned.run)
            self._name_what_runs()

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Tune does not say here what an error was. `actor_failed` follows."""
        if result and not error:
            self._ended(trial_id, result["returned"])

    def actor_failed(self, trial_id: str, failure: Failure) -> None:
        if trial := self._under_way.get(trial_id):
            probe, proposal = trial.entry.probe, trial.entry.proposal
            run = Measurement(setup=self._device.setup, probe=probe, outcome=failure, proposal=proposal)
            self._ended(trial_id, Returned(run), by_its_actor=True)

    def _ended(self, trial_id: str, returned: Returned, by_its_actor: bool = False) -> None:
        trial, self._waits_for_a_trial = self._under_way.pop(trial_id), False
        with self._keeping_errors():
            if trial.assignment.heat:
                self._heat_ended(trial.ended, returned.run)
            else:
                self._candidate_ended(trial.entry.proposal.layout, returned, by_its_actor)
        self._show_progress()

    def _candidate_ended(self, layout: Layout, returned: Returned, by_its_actor: bool) -> None:
        run, guide = returned.run, self._guide
        failure = run.outcome if isinstance(run.outcome, Failure) else None
        if failure and failure.fault == "budget":
            self._pass_over(layout, _BUDGET)
            return
        will_retry = failure and self._attempts[layout] < (_CRASHES if by_its_actor else failure.attempts)
        self._recorder.record(run, bool(will_retry), returned.files)
        if will_retry:
            self._chosen.append(layout)
        elif by_its_actor:
            self._pass_over(layout, "its actor failed", by_fault=True)
        else:
            if not returned.has_ended:
                self._recorder.progress.say(f"{layout} was stopped early, as it cannot win")
            self._advance(1, str(layout))
            guide.observe(run)
            # Without a layout of the user's own, a program that has never trained is taken for broken.
            broken = guide.baseline is None and guide.program and not guide.has_trained and not self._pending
            if not run.settled and (layout == guide.baseline or broken):
                self.fatal = run

    def _heat_ended(self, earlier: list[Measurement], last: Measurement) -> None:
        fault = last.outcome.fault if isinstance(last.outcome, Failure) else None
        self._failed_heats += fault is not None
        runs = earlier if fault == "budget" else [*earlier, last]
        if fault != "budget":
            self._recorder.record(last)
        self._guide.observe(*runs)
        if not fault:
            times = (f"{x.proposal and x.proposal.layout} {getattr(x.outcome, METRIC):.3g} s" for x in runs)
            self._recorder.progress.say(f"Too close to call, so again: {'; '.join(times)}")

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
