"""One Tune trial: refine a layout and, when asked, really run it."""

from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raysearch.cluster.gang import Gang
from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.cost.refine import refine
from raysearch.job import Job, Layout
from raysearch.journal.messages import Ready
from raysearch.journal.records import Measurement, Proposal, TrainingReport
from raysearch.search.crops import largest_faithful_run

METRIC = "step_time_s"
_SECONDS_PER_RUN = 4.0


@dataclass(frozen=True, repr=False)
class Order:
    """What the searcher hands to a trial."""

    job: Job
    layout: Layout
    estimator: Estimator
    really_run: bool

    def __repr__(self) -> str:
        return f"{'run' if self.really_run else 'refine'} {self.layout}"


class LayoutTrial(tune.Trainable):
    """Tune reuses the actor, so its ranks stay warm from one run to the next."""

    def setup(self, config: dict[str, Any], pool: Pool, device: Ready) -> None:  # type: ignore[override]
        self._order: Order = config["order"]
        self._pool, self._device = pool, device
        self._gang: Gang | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._order = new_config["order"]
        return True

    def step(self) -> dict[str, Any]:
        order = self._order
        layout, predicted = refine(order.estimator, order.job, order.layout)
        result = {"done": True, "layout": layout.model_dump_json(), METRIC: predicted.step_time_s}
        probe = order.really_run and largest_faithful_run(
            order.estimator, order.job, layout, self._pool.nodes, self._pool.per_node, self._device.memory_gib
        )
        if not probe:
            return result
        proposal = Proposal(
            workload=order.job.workload,
            hardware=order.job.hardware,
            layout=layout,
            predicted=predicted,
            probe_predicted=order.estimator.estimate_probe(probe),
        )
        if self._gang is None:
            group = ray.util.get_current_placement_group()
            assert group
            self._gang = Gang(self._pool, group, range(self._pool.nodes), "validation")
        ((_, outcome),) = self._gang.measure([probe], _SECONDS_PER_RUN, proposal.probe_predicted.step_time_s)
        run = Measurement(setup=self._device.setup, probe=probe, outcome=outcome, proposal=proposal)
        if isinstance(outcome, TrainingReport):
            result[METRIC] = outcome.step_time_s
        return result | {"run": run.model_dump_json()}

    def cleanup(self) -> None:
        if self._gang:
            self._gang.close()
