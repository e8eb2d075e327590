"""The devices that a run may use."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from raysearch.cluster.autoscaler import Autoscaler, find_autoscaler, live_nodes
from raysearch.errors import ClusterError
from raysearch.job import DeviceKind, Hardware
from raysearch.job.settings import ClusterSettings

_RESOURCES: Mapping[DeviceKind, str] = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
_MODEL_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class Pool:
    """Equal nodes, which need not be up yet, and how long to wait for them."""

    kind: DeviceKind
    nodes: int
    per_node: int
    stall_timeout_s: float = 300
    node_timeout_s: float = 900
    """How long the autoscaler may take to add a node."""
    ends_at: float = math.inf
    """When the budget runs out, in seconds since the epoch."""
    named_resource: str | None = None
    """What Ray calls the devices, if not what goes with `kind`."""
    kind_is_a_guess: bool = False
    """Whether each node's actor is to look for itself which adapter its devices need."""
    node_size: int = 0
    """Devices that a node has, if more than `per_node`."""
    model: str | None = None
    """Ray's resource for the devices' model, where the cluster has several."""
    avoided: tuple[str, ...] = ()
    """The ids of nodes that are left out."""
    max_nodes: int | None = None
    """The user's limit."""
    job_nodes: int | None = None
    """Nodes that the whole job would take."""
    copies: int = 1
    """How many trials may run at once, each on nodes of its own."""
    autoscaler: Autoscaler = Autoscaler()  # noqa: RUF009 - frozen

    @property
    def devices(self) -> int:
        return self.nodes * self.per_node

    @property
    def resource(self) -> str:
        return self.named_resource or _RESOURCES[self.kind]

    @property
    def adapters(self) -> tuple[DeviceKind, ...]:
        return (self.kind, "npu", "cuda") if self.kind_is_a_guess else (self.kind,)

    @property
    def bundles(self) -> list[dict[str, float]]:
        model = {self.model: 0.001} if self.model else {}
        return [{self.resource: self.per_node, **model} for _ in range(self.nodes)]

    def trimmed(self, devices: int, devices_per_node: int | None) -> "Pool":
        """No more than a job of this size would hold."""
        per_node = min(self.per_node, devices, devices_per_node or devices)
        size = max(self.node_size, self.per_node)
        job_nodes = -(-devices // per_node)
        return replace(
            self,
            nodes=min(self.nodes, job_nodes),
            per_node=per_node,
            node_size=size if size > per_node else 0,
            job_nodes=job_nodes,
        )

    def with_copies(self, most: int) -> "Pool":
        """As many as the idle nodes hold. The cluster does not grow for them."""
        idle = int(ray.available_resources().get(self.resource, 0)) // max(self.node_size, self.per_node)
        nodes = min(idle, self.up(), self.max_nodes or idle)
        return replace(self, copies=max(min(nodes // (self.job_nodes or self.nodes), most), 1))

    def held_by_one_of(self, gangs: int) -> "Pool":
        """All of a node's devices where there are several, or two could land on one and share its links."""
        return replace(self, per_node=self.node_size) if gangs > 1 and self.node_size else self

    def resized(self) -> "Pool":
        """As much of the job as the cluster can hold now that nodes have come or gone. That may be none."""
        nodes = min(self.within_reach(), self.job_nodes or self.nodes)
        return replace(self, nodes=min(nodes, self.max_nodes or nodes))

    def per_node_of(self, devices: int) -> int | None:
        """A job's devices in one node. None if the pool is too small to show that."""
        return min(self.per_node, devices) if self.devices >= devices else None

    def default_devices(self) -> int:
        """For a job that does not say. The cluster grows for it only as far as the user asks."""
        return self.per_node * (self.nodes if self.max_nodes else max(self.up(), 1))

    def without(self, node_id: str) -> "Pool":
        return replace(self, avoided=(*self.avoided, node_id))

    def suitable_nodes(self) -> list[dict[str, Any]]:
        """Those that are alive, free or not, as Ray lists them."""
        return [node for node in live_nodes() if self._suits(node["Resources"])]

    def up(self) -> int:
        """Suitable nodes that are not left out."""
        return sum(node["NodeID"] not in self.avoided for node in self.suitable_nodes())

    def within_reach(self) -> int:
        """The most suitable nodes that there can be."""
        if self.autoscaler.hidden:
            return max(self.up(), self.max_nodes or 0)
        addable = sum(each.most for each in self.autoscaler.node_types if self._suits(each.resources))
        heads = [n for n in live_nodes() if "node:__internal_head__" in n["Resources"]]
        most = min(addable, self.autoscaler.max_workers) + sum(self._suits(n["Resources"]) for n in heads)
        return max(self.up(), most - len(self.avoided))

    def _suits(self, resources: Mapping[str, float]) -> bool:
        is_the_model = not self.model or self.model in resources
        return is_the_model and resources.get(self.resource, 0) >= self.per_node

    def __str__(self) -> str:
        return f"{self.nodes} node(s) of {self.per_node} {self.resource}"


def find_pool(
    kind: DeviceKind | None,
    stall_timeout_s: float,
    resource: str | None = None,
    max_nodes: int | None = None,
    devices_per_node: int | None = None,
) -> Pool:
    """The NPUs, else the GPUs, else the CPU cores, counting nodes that the autoscaler could add.

    Of nodes of several sizes or models, those with the most devices in all.
    """
    autoscaler, live = find_autoscaler(), [node["Resources"] for node in live_nodes()]
    choices: Mapping[DeviceKind, str] = _RESOURCES
    if kind:
        choices = {kind: resource or _RESOURCES[kind]}
    elif resource:
        choices = {next((k for k, name in _RESOURCES.items() if name == resource), "cpu"): resource}
    for guess, name in choices.items():
        shapes = Counter(_shape(resources, name) for resources in live)
        for each in autoscaler.node_types:
            size, model = _shape(each.resources, name)
            # Ray finds a device's model only once its node is up.
            model = model or next((m for s, m in shapes if s == size), None)
            shapes[size, model] = max(shapes[size, model], each.most)
        shapes = Counter({shape: count for shape, count in shapes.items() if shape[0]})
        if not shapes and autoscaler.hidden and (kind or resource) and max_nodes and devices_per_node:
            shapes[devices_per_node, None] = max_nodes
        if shapes:
            (size, model), count = max(shapes.items(), key=lambda item: (item[0][0] * item[1], item[0][0]))
            pool = Pool(
                guess,
                count,
                size,
                stall_timeout_s,
                named_resource=resource,
                kind_is_a_guess=not kind and name != "CPU",
                model=model if len({model for _, model in shapes}) > 1 else None,
                max_nodes=max_nodes,
                autoscaler=autoscaler,
            )
            return replace(pool, nodes=min(reach := pool.within_reach(), max_nodes or reach))
    raise ClusterError(_nothing_message(name if kind or resource else "device", live, autoscaler))


def pool_for(
    settings: ClusterSettings, hardware: Hardware | None, asked: Sequence[int], trials_at_once: int = 1
) -> tuple[Pool, int]:
    """The part of the cluster that a job may use, and the job's device count: the one `asked`, if any."""
    kind, per_node = hardware.device if hardware else None, settings.devices_per_node
    cluster = find_pool(kind, settings.stall_timeout_s, settings.resource, settings.max_nodes, per_node)
    devices = asked[0] if asked else cluster.default_devices()
    pool = cluster.trimmed(devices, per_node).with_copies(trials_at_once)
    return replace(pool, node_timeout_s=settings.node_timeout_s), devices


def _shape(resources: Mapping[str, float], name: str) -> tuple[int, str | None]:
    models = (key for key in resources if key.startswith(_MODEL_PREFIX) and name != "CPU")
    return int(resources.get(name, 0)), next(models, None)


def _nothing_message(wanted: str, live: list[Mapping[str, float]], autoscaler: Autoscaler) -> str:
    names = set[str]().union(*live, *(each.resources for each in autoscaler.node_types))
    offered = sorted(name for name in names if not re.search(":|memory|_group_", name))
    advice = (
        "For KubeRay to add nodes, pass --hardware, --devices-per-node and --max-nodes."
        if autoscaler.hidden
        else "`raysearch plan` ranks layouts for hardware that is not at hand."
    )
    has = f"It offers {', '.join(offered)}: --resource names the one to use. " if offered else ""
    return f"the cluster has no {wanted} to measure on, and can add none. {has}{advice}"
