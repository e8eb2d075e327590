"""Weights, gradients and the optimizer's state of each stage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raysearch.job import Workload
from raysearch.job.layouts import Floats, Layouts, Num
from raysearch.workload.optimizer import parameter_state


class State(NamedTuple):
    """Bytes."""

    by_name: dict[str, Floats]
    """Of each tensor of `parameter_state`, on the device."""
    persistent: Floats
    update: Floats
    on_host: Floats
    visiting: Floats
    """The part of what is on the host that the update has on the device at once."""

    def with_weight_copies(self, size_bytes: Floats) -> "State":
        by_name = self.by_name | {"weights": self.by_name["weights"] + size_bytes}
        return self._replace(by_name=by_name, persistent=self.persistent + size_bytes)


def state_of(workload: Workload, x: Layouts, replicas: Num, counts: Mapping[bool, Sequence[Floats]]) -> State:
    """`counts` are the dense and the routed experts' parameters, by whether they are trained."""
    by_name, by_lifetime = defaultdict[str, Num](int), defaultdict[str, Num](int)
    copies = [replicas, x.expert_dp] if workload.model.experts else [replicas]
    for trained, of_each_kind in counts.items():
        for count, own in zip(of_each_kind, copies, strict=False):
            for tensor in parameter_state(workload, x, own, trained).tensors:
                size = count * tensor.bytes
                by_lifetime[tensor.lifetime] += size
                if tensor.lifetime in ("persistent", "update"):
                    by_name[tensor.name] += size
    return State(by_name, *(by_lifetime[each] for each in ("persistent", "update", "on host", "temporary")))
