"""Which of a cluster's nodes share a rack, or any other tier of its network."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from ray.util.placement_group import PlacementGroup, placement_group_table

from raysearch.cluster.pool import Pool
from raysearch.job import Hardware
from raysearch.job.hardware import equal_share

RACK_LABEL = "ray.io/gpu-domain"
"""Ray's own label for an NVLink domain. Here it names a node's smallest tier, whatever the devices are."""


def _rack(node: Mapping[str, Any]) -> str:
    return str(node.get("Labels", {}).get(RACK_LABEL, ""))


def _place(node: Mapping[str, Any]) -> tuple[str, int, str, str]:
    address, number = node["NodeManagerAddress"], 0
    with suppress(ValueError):
        number = int(ip_address(address))
    return _rack(node), number, address, node["NodeID"]


def _nodes_of(group: PlacementGroup) -> dict[int, str]:
    return dict(placement_group_table(group)["bundles_to_node_id"])


def in_rack_order(pool: Pool, group: PlacementGroup) -> list[int]:
    """The group's bundles, in the order in which a launcher would number their nodes."""
    places, held = {node["NodeID"]: _place(node) for node in pool.suitable_nodes()}, _nodes_of(group)
    return sorted(range(pool.nodes), key=lambda bundle: places.get(held.get(bundle), ()))


class Racks:
    """As the nodes' labels say. Without those, nodes fill the racks in the order of their addresses."""

    def __init__(self, nodes: Sequence[Mapping[str, Any]], hardware: Hardware) -> None:
        nodes = sorted(nodes, key=_place)
        self.are_labelled = all(map(_rack, nodes))
        self._sizes = [tier.devices for tier in hardware.network()[:-1]]
        units = list(range(len(nodes)))
        levels = [units]
        for inner, outer in zip(self._sizes, self._sizes[1:], strict=False):
            if self.are_labelled and len(levels) == 1:
                names = sorted(set(map(_rack, nodes)))
                units = [names.index(_rack(node)) for node in nodes]
            else:
                share = equal_share(len(set(units)), max(outer // inner, 1))
                units = [unit // share for unit in units]
            levels.append(units)
        self._units = {node["NodeID"]: (*own, 0) for node, *own in zip(nodes, *levels, strict=True)}
        """Each node's own number, that of each tier that it is in, and the whole network's."""

    @property
    def are_several(self) -> bool:
        return len({units[1] for units in self._units.values()}) > 1

    def apart(self, beyond: int, node_ids: Sequence[str] | None = None) -> list[list[str]]:
        """The fullest tier that is larger than `beyond` devices: its nodes, by the next smaller tier."""
        level = max(sum(size <= beyond for size in self._sizes) - 1, 0)
        found = defaultdict[int, dict[int, list[str]]](lambda: defaultdict(list))
        for node_id, units in self._units.items():
            if node_ids is None or node_id in node_ids:
                found[units[level + 1]][units[level]].append(node_id)
        return list(max(found.values(), key=len, default={}).values())

    def bundles_across(self, beyond: int, group: PlacementGroup) -> tuple[list[int], int]:
        """Bundles of which any run of neighbours lies in different tiers, and the longest such run.

        Each tier gives the same number of nodes, so that its links outwards are as busy as in a real step.
        """
        bundles = {node_id: bundle for bundle, node_id in _nodes_of(group).items()}
        tiers = self.apart(beyond, list(bundles))
        return [bundles[node_id] for turn in zip(*tiers, strict=False) for node_id in turn], len(tiers)
