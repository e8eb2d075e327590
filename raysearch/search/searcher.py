"""The Ray Tune searcher. It starts as many of the agenda's runs at once as the cluster holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray.tune.search import Searcher

from raysearch.journal.records import Failure, Measurement
from raysearch.search.agenda import Agenda
from raysearch.search.trial import METRIC, Assignment, Entry, Returned


@dataclass
class _Trial:
    assignment: Assignment
    recorded: list[Measurement] = field(default_factory=list)
    """The runs of a heat so far."""

    @property
    def entry(self) -> Entry:
        """The run that it is at."""
        return self.assignment.entries[len(self.recorded)]


class LayoutSearcher(Searcher):
    def __init__(self, agenda: Agenda) -> None:
        super().__init__(metric=METRIC, mode="min")
        self._agenda, self._trials = agenda, dict[str, _Trial]()
        self._waits_for_a_trial = False
        self.error: Exception | None = None
        """To be raised outside Tune, which would take it for the trial's own and go on."""

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its searcher for restarts. Here the journal is what a restart reads.
        return {}

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        """Tune asks ten times a second, and the answer changes only when a trial ends."""
        if self._waits_for_a_trial:
            return None
        if not (assignment := self._has_room() and self._agenda.upcoming()):
            self._waits_for_a_trial = bool(self._trials)
            return None if self._trials else Searcher.FINISHED
        self._agenda.started(assignment)
        self._trials[trial_id] = _Trial(assignment)
        self._name_what_runs()
        return {"assignment": assignment}

    def _has_room(self) -> bool:
        busy, pool = len(self._trials), self._agenda.pool
        return not busy or (busy < pool.copies and (busy + 1) * pool.nodes <= pool.up())

    def _name_what_runs(self) -> None:
        self._agenda.recorder.progress.running([str(x.entry.proposal.layout) for x in self._trials.values()])

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Of a trial that goes on: a run of a heat has ended, or a step of a candidate's."""
        if (returned := result["returned"]).has_ended:
            with self._keeping_errors():
                self._agenda.recorder.record(returned.run)
            self._trials[trial_id].recorded.append(returned.run)
            self._name_what_runs()

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Tune does not say here what an error was. `actor_failed` follows."""
        if result and not error:
            self._ended(trial_id, result["returned"])

    def actor_failed(self, trial_id: str, failure: Failure) -> None:
        if trial := self._trials.get(trial_id):
            probe, proposal, setup = trial.entry.probe, trial.entry.proposal, self._agenda.device.setup
            run = Measurement(setup=setup, probe=probe, outcome=failure, proposal=proposal)
            self._ended(trial_id, Returned(run), lost_its_actor=True)

    def _ended(self, trial_id: str, returned: Returned, lost_its_actor: bool = False) -> None:
        trial, self._waits_for_a_trial = self._trials.pop(trial_id), False
        with self._keeping_errors():
            if trial.assignment.heat:
                self._agenda.heat_ended(trial.recorded, returned.run)
            else:
                self._agenda.candidate_ended(returned, lost_its_actor)
        self._name_what_runs()

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - raised again at the end of Tune's step
            self.error = error
