"""Sharding that stops short of all the replicas, so that several groups each hold a whole copy."""

from collections.abc import Iterable

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import in_both
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.sharding import strategy_of

_INSTANCES = "num-distributed-optimizer-instances"
_REPLICAS = 2


class OptimizerInstances(Feature):
    """So many groups of replicas each shard a copy of the optimizer's state. With FSDP: hybrid sharding."""

    name = "hsdp"
    spelling = in_both(_INSTANCES)
    also_reads = ("hsdp",)
    is_switch = False

    def read(self, args: Arguments, layout: Layout) -> int:
        count = args.size(_INSTANCES, "hsdp")
        return count if count > 1 else 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        return {_INSTANCES: feature_settings(workload.stack.features).get(self.name)}

    def limits(self, job: Job, args: Arguments) -> Iterable[Limit]:
        # A script's flag goes from the layouts that refuse it.
        if args.has(_INSTANCES):
            return
        count = _instances(job.workload)
        yield from _divides(job, count, f"{count} optimizer instances need")
        if not strategy_of(job.workload):
            yield Limit(quantity="zero_stage", least=1, because="optimizer instances need ZeRO-1")


class HighAvailability(Feature):
    """The sharded optimizer's state is kept twice, so that a failed rank's can be restored."""

    name = "high_availability"
    spelling = {"mindspeed": "enable-high-availability"}
    is_off_in_trials = True
    also_reads = ("distributed-optimizer-no-replica",)

    def read(self, args: Arguments, layout: Layout) -> int:
        return int(args.has("enable-high-availability") and not args.has(*self.also_reads))

    def limits(self, job: Job, args: Arguments) -> Iterable[Limit]:
        # A script's flag for ZeRO-1 stays where there is one replica, though the layout then has it off.
        unsharded = (Limit(quantity="unsharded_replicas", least=2, because="ZeRO-1 off"),)
        for limit in _divides(job, _REPLICAS, f"high availability's {_REPLICAS} replicas need"):
            yield limit.replace(unless=unsharded)


def _instances(workload: Workload) -> int:
    count = feature_settings(workload.stack.features).get(OptimizerInstances.name, 1)
    if not isinstance(count, int) or count < 1:
        raise InputError(f"hsdp is {count!r}: should be the number of copies")
    return count


def _divides(job: Job, count: int, subject: str) -> Iterable[Limit]:
    yield Limit(quantity="replicas", multiple_of=count, because=f"{subject} dp x cp to be a multiple of that")
    if job.workload.model.experts:
        because = f"{subject} the experts' dp to be a multiple of that"
        yield Limit(quantity="expert_dp", multiple_of=count, because=because)


def optimizer_copies(b: Builder) -> Num:
    """1 in the layouts whose replicas cannot be dealt out evenly, since those go without the flag."""
    count = _REPLICAS if HighAvailability.name in b.kept else _instances(b.workload)
    if count == 1:
        return 1
    is_even = b.x.dp * b.x.cp % count == 0
    if b.model.experts:
        is_even = is_even & (b.x.expert_dp % count == 0)
    return np.where(is_even, count, 1)
