"""One Tune trial: a real run of a candidate, or of a proxy for it."""

from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import request
from raysearch.cluster.pool import Pool
from raysearch.cluster.racks import in_rack_order
from raysearch.journal.records import Measurement, Proposal, Setup, TrainingProbe, TrainingReport
from raysearch.profiling.probes import SECONDS_PER_RUN
from raysearch.profiling.trainer import Files, Trainer

METRIC = "step_time_s"


@dataclass(frozen=True, repr=False)
class Assignment:
    """What the searcher hands to a trial."""

    probe: TrainingProbe
    proposal: Proposal
    pool: Pool

    def __repr__(self) -> str:
        return f"run {self.proposal.layout}"


@dataclass(frozen=True, repr=False)
class Returned:
    """Tune would flatten a plain dict in a trial's result, and write its bytes into its own logs."""

    run: Measurement
    files: Files


class _Devices(tune.PlacementGroupFactory):
    """A trial declares all its devices at once, as a placement group nested in one could wait for ever."""

    def __init__(self, pool: Pool) -> None:
        super().__init__([{}, *pool.bundles], "STRICT_SPREAD", name=str(pool.avoided))
        self._pool = pool

    def to_placement_group(self) -> PlacementGroup:
        return request(self._pool, "validation")


class ValidationTrial(tune.Trainable):
    """Tune reuses the actor, so its ranks stay warm from one run to the next."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return _Devices(config["assignment"].pool)

    def setup(self, config: dict[str, Any], ranks_setup: Setup, trainer: Trainer) -> None:  # type: ignore[override]
        self._assignment: Assignment = config["assignment"]
        self._setup, self._trainer, pool = ranks_setup, trainer, self._assignment.pool
        group = ray.util.get_current_placement_group()
        assert group
        self._gang = Gang(pool, group, in_rack_order(pool, group), "validation", trainer.ranks)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._assignment = new_config["assignment"]
        return True

    def step(self) -> dict[str, Any]:
        probe, proposal = self._assignment.probe, self._assignment.proposal
        expected_s = proposal.probe_predicted.step_time_s
        outcome, files = self._trainer.train(self._gang, probe, SECONDS_PER_RUN, expected_s, "trial")
        run = Measurement(setup=self._setup, probe=probe, outcome=outcome, proposal=proposal)
        step_time_s = outcome.step_time_s if isinstance(outcome, TrainingReport) else float("inf")
        return {"done": True, METRIC: step_time_s, "returned": Returned(run, files)}

    def cleanup(self) -> None:
        self._gang.close()

    def __repr__(self) -> str:
        return "raysearch trials"
