"""The Ray Tune searcher. It fits the guide's next layout to the devices and the time that are left."""

import time
from dataclasses import replace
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
from raysearch.search.trial import METRIC, Assignment

# Starting ranks, and the warm-up and least timed steps with room for the first being slow.
_START_S, _STEPS = 10, 7
_CRASHES = 3
_BUDGET = "the budget has too little left"


class LayoutSearcher(Searcher):
    """Proposes one real run at a time, so that each informs the next. A chance failure is retried."""

    def __init__(
        self,
        guide: Guide,
        validate: int,
        pool: Pool,
        device: Ready,
        recorder: Recorder,
        advance: Advance,
        acceptance: Acceptance | None = None,
    ) -> None:
        super().__init__(metric=METRIC, mode="min")
        self._guide, self._validate, self._device = guide, validate, device
        self._recorder, self._advance, self._acceptance = recorder, advance, acceptance
        self._pool = replace(pool, ends_at=time.time() + recorder.meter.left_s(pool.devices))
        self.not_run: dict[Layout, str] = {}
        """With the reason."""
        self.hindered_by_a_fault = self.stopped_early = False
        self.fatal: Measurement | None = None
        """A failed run after which no other is worth starting."""
        self._layout: Layout | None = None
        """The candidate whose run is next, or under way, or to be repeated."""
        self._attempts, self._running = 0, False
        self._no_devices: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its searcher for restarts. Here the journal is what a restart reads.
        return {}

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        if self._running:
            return None
        if not (assignment := self.next_assignment()):
            return Searcher.FINISHED
        self._attempts, self._running = self._attempts + 1, True
        return {"assignment": assignment}

    def next_assignment(self) -> Assignment | None:
        """Candidates that cannot run are passed over, and count towards `validate`."""
        guide, job = self._guide, self._guide.job
        while layout := self._layout or self._next_layout():
            pool = self._pool = self._pool.resized()
            self._layout, predicted = layout, guide.estimator.estimate(job.workload, layout)
            if time.time() + _START_S + _STEPS * predicted.step_time_s > pool.ends_at:
                self._pass_over(_BUDGET)
            elif self._no_devices or not pool.nodes:
                self._pass_over(self._no_devices or "the cluster has lost its nodes", by_fault=True)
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
                return Assignment(probe, proposal, pool)
            else:
                self._pass_over("this cluster cannot hold even a proxy run of it")
        return None

    def _next_layout(self) -> Layout | None:
        self._attempts = 0
        if self.fatal or self.stopped_early or len(self._guide.runs) + len(self.not_run) >= self._validate:
            return None
        guide, acceptance = self._guide, self._acceptance
        while True:
            layout = guide.propose(skip=[*self.not_run, *(acceptance.refused if acceptance else ())])
            if not layout:
                self.stopped_early = True
                return None
            if not acceptance or layout == guide.baseline or not acceptance.refuses(layout, guide.estimator):
                return layout

    def _pass_over(self, why: str, by_fault: bool = False) -> None:
        assert self._layout
        self._recorder.progress.say(f"{self._layout} was not run: {why}")
        self._advance(1, str(self._layout))
        self.not_run[self._layout], self._layout = why, None
        self.hindered_by_a_fault |= by_fault

    @property
    def will_retry(self) -> bool:
        """Whether the trial that has just ended is going to be tried again."""
        return self._layout is not None

    def devices_did_not_come(self, error: NoDevicesError) -> None:
        """The pending trial is given up. It is tried on fewer nodes if some are gone, and else not at all."""
        # It never started. This cannot go on for ever, since each wait leaves fewer nodes to ask for.
        self._attempts, self._running = self._attempts - 1, False
        if self._pool.resized().nodes < self._pool.nodes:
            return
        if 0 < error.nodes_up < self._pool.nodes:
            self._pool = replace(self._pool, max_nodes=error.nodes_up)
        else:
            self._no_devices = str(error)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._running = False
        if error or not result:
            if self._attempts >= _CRASHES:
                self._pass_over("its actor failed", by_fault=True)
            return
        run, guide = result["returned"].run, self._guide
        failure = run.outcome if isinstance(run.outcome, Failure) else None
        if failure and failure.fault == "budget":
            self._pass_over(_BUDGET)
            return
        will_retry = bool(failure and self._attempts < failure.attempts)
        self._recorder.record(run, will_retry, result["returned"].files)
        if will_retry:
            return
        self._advance(1, str(self._layout))
        guide.observe(run)
        # Without a layout of the user's own, a program that has never trained is taken for broken.
        broken = guide.baseline is None and guide.program and not guide.has_trained
        if not run.settled and (self._layout == guide.baseline or broken):
            self.fatal = run
        self._layout = None
