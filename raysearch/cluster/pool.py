"""The devices that a cluster offers, and placement groups on them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raysearch.errors import ClusterError
from raysearch.job import DeviceKind

_RESOURCES: dict[DeviceKind, str] = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}


@dataclass(frozen=True)
class Pool:
    """Equal nodes, and how long to wait for them."""

    kind: DeviceKind
    nodes: int
    per_node: int
    stall_timeout_s: float = 300

    @property
    def devices(self) -> int:
        return self.nodes * self.per_node

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [{_RESOURCES[self.kind]: self.per_node} for _ in range(self.nodes)]

    def trimmed(self, devices: int, devices_per_node: int | None) -> "Pool":
        """No more than a job of this size would hold."""
        per_node = min(self.per_node, devices, devices_per_node or devices)
        return replace(self, per_node=per_node, nodes=min(self.nodes, -(-devices // per_node)))

    def __str__(self) -> str:
        return f"{self.nodes} node(s) of {self.per_node} {_RESOURCES[self.kind]}"


def find_pool(kind: DeviceKind | None, stall_timeout_s: float) -> Pool:
    """The NPUs, else the GPUs, else the CPU cores; of nodes of several sizes, those with most in all."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for candidate in [kind] if kind else _RESOURCES:
        sizes = Counter(size for node in nodes if (size := int(node.get(_RESOURCES[candidate], 0))))
        if sizes:
            per_node, count = max(sizes.items(), key=lambda item: (item[0] * item[1], item[0]))
            return Pool(candidate, count, per_node, stall_timeout_s)
    raise ClusterError(
        f"the cluster has no {_RESOURCES[kind] if kind else 'device'} to measure on. "
        "`raysearch plan` ranks layouts for hardware that is not at hand."
    )


def busy_message(pool: Pool) -> str:
    free = ray.available_resources().get(_RESOURCES[pool.kind], 0)
    return (
        f"waited {pool.stall_timeout_s:g} s for {pool}, and only {free:g} are free. "
        "Is another job using the cluster?"
    )


@contextmanager
def reserve(pool: Pool, name: str) -> Iterator[PlacementGroup]:
    """Hold the pool's devices, one bundle on each node."""
    job = ray.get_runtime_context().get_job_id()
    group = placement_group(pool.bundles, "STRICT_SPREAD", name=f"raysearch {name} (job {job})")
    try:
        if not group.wait(pool.stall_timeout_s):
            raise ClusterError(busy_message(pool))
        yield group
    finally:
        remove_placement_group(group)
