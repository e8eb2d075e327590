"""One Tune trial: a real run of a candidate or of a proxy for it, or a heat of the play-off."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import request
from raysearch.cluster.pool import Pool
from raysearch.cluster.racks import in_rack_order
from raysearch.cluster.reaper import end_with_the_raylet
from raysearch.frameworks.hook import LEAST_TIMED_STEPS, WARM_UP_STEPS
from raysearch.journal.records import Measurement, Proposal, Setup, TrainingProbe, TrainingReport
from raysearch.profiling.probes import SECONDS_PER_RUN, start_time_s
from raysearch.profiling.trainer import Files, Purpose, Trainer

METRIC = "step_time_s"


@dataclass(frozen=True)
class Entry:
    """One run."""

    probe: TrainingProbe
    proposal: Proposal
    step_s: float
    """The step time that is expected."""

    @staticmethod
    def repeating(run: Measurement, heat: int) -> "Entry":
        assert (
            run.proposal and isinstance(run.probe, TrainingProbe) and isinstance(run.outcome, TrainingReport)
        )
        return Entry(run.probe, run.proposal.replace(heat=heat), run.outcome.step_time_s)

    @property
    def timing_s(self) -> float:
        """Many short heats cancel more noise than a few long ones, as long as starting a run is cheap."""
        return min(SECONDS_PER_RUN, self._start_s) if self.proposal.heat else SECONDS_PER_RUN

    @property
    def wall_s(self) -> float:
        """Roughly, for how long it holds the devices."""
        timed_s = max(self.timing_s, LEAST_TIMED_STEPS * self.step_s)
        return self._start_s + WARM_UP_STEPS * self.step_s + timed_s

    @property
    def _start_s(self) -> float:
        return start_time_s(self.probe, self.proposal.hardware)


@dataclass(frozen=True, repr=False)
class Assignment:
    """What the searcher hands to a trial."""

    entries: tuple[Entry, ...]
    pool: Pool
    nodes_lost: int = 0
    """So far. An actor from before a loss is not reused, as its placement group may lack that node."""

    @property
    def held(self) -> Pool:
        return self.pool.held_by_one_of(self.pool.copies)

    @property
    def heat(self) -> int:
        return self.entries[0].proposal.heat

    @property
    def wall_s(self) -> float:
        return sum(each.wall_s for each in self.entries)

    def __repr__(self) -> str:
        layouts = "; ".join(str(each.proposal.layout) for each in self.entries)
        return f"heat {self.heat}: {layouts}" if self.heat else f"run {layouts}"


@dataclass(frozen=True, repr=False)
class Returned:
    """Tune would flatten a plain dict in a trial's result, and write its bytes into its own logs."""

    run: Measurement
    files: Files = field(default_factory=dict)
    has_ended: bool = True
    """Otherwise `run` has the steps so far."""


class _Devices(tune.PlacementGroupFactory):
    """A trial declares all its devices at once, as a placement group nested in one could wait for ever."""

    def __init__(self, assignment: Assignment) -> None:
        self._pool = assignment.held
        # Tune reuses an actor for a request that is equal in all of these.
        name = f"{self._pool.avoided} {assignment.nodes_lost}"
        super().__init__([{}, *self._pool.bundles], "STRICT_SPREAD", name=name)

    def to_placement_group(self) -> PlacementGroup:
        return request(self._pool, "validation")


class ValidationTrial(tune.Trainable):
    """Tune reuses the actor, so its ranks stay warm from one run to the next."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return _Devices(config["assignment"])

    def setup(self, config: dict[str, Any], ranks_setup: Setup, trainer: Trainer) -> None:  # type: ignore[override]
        end_with_the_raylet()
        self._setup, self._trainer, pool = ranks_setup, trainer, config["assignment"].pool
        self._results = self._run(config["assignment"])
        group = ray.util.get_current_placement_group()
        assert group
        self._gang = Gang(pool, group, in_rack_order(pool, group), "validation", trainer.ranks)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._results.close()
        self._results = self._run(new_config["assignment"])
        return True

    def step(self) -> dict[str, Any]:
        return next(self._results)

    def _run(self, assignment: Assignment) -> Generator[dict[str, Any], None, None]:
        """A result for each run, and for each step after which it may be stopped. Closing it ends the run."""
        purpose: Purpose = "heat" if assignment.heat else "trial"
        for entry in assignment.entries:
            training = self._trainer.follow(self._gang, entry.probe, entry.timing_s, entry.step_s, purpose)
            with closing(training):
                for outcome, files, has_ended in training:
                    run = Measurement(
                        setup=self._setup, probe=entry.probe, outcome=outcome, proposal=entry.proposal
                    )
                    yield {
                        "done": has_ended and entry is assignment.entries[-1],
                        METRIC: outcome.step_time_s if isinstance(outcome, TrainingReport) else float("inf"),
                        "returned": Returned(run, files, has_ended),
                    }

    def cleanup(self) -> None:
        self._results.close()
        self._gang.close()

    def __repr__(self) -> str:
        return "raysearch trials"
