"""Which tiers a group crosses, given Megatron's rank order: tp, cp, ep, dp, pp, the first fastest."""

from collections.abc import Iterable, Sequence

import numpy as np

from predictors.communication import CommunicationTimeRegressor
from raysearch.job.hardware import Hardware, Tier, equal_share
from raysearch.job.layouts import Num
from raysearch.journal.records import CollectiveProbe


def members_by_tier(
    network: Sequence[Tier], pairwise: Num, size: Num, stride: Num, world_size: Num
) -> list[Num]:
    """How many of the ranks of one call share each tier, for the worst group. In the last they all do."""
    ranks: Num = np.where(pairwise, np.minimum(size, 2), size)
    members: list[Num] = [1]
    for devices in _devices_in_use(network, world_size):
        # A group that is smaller than a tier can still straddle two, if its span does not divide the tier.
        inside = (world_size <= devices) | (devices % (size * stride) == 0)
        apart = np.clip(devices // stride, 1, np.maximum(ranks // 2, 1))
        members.append(np.maximum(np.where(inside, ranks, apart), members[-1]))
    return [*members[1:], ranks]


def _devices_in_use(network: Sequence[Tier], world_size: Num) -> list[Num]:
    """What a job takes of each node, and of each of the tiers between that and the whole network."""
    per_node = network[0].devices
    found: list[Num] = [per_node]
    for tier in network[1:-1]:
        nodes, where = np.unique(-(-np.asarray(world_size) // per_node), return_inverse=True)
        shares = [per_node * equal_share(int(each), tier.devices // per_node) for each in nodes]
        found.append(np.take(shares, where).reshape(np.shape(world_size)))
    return found


def fitted_collectives(
    hardware: Hardware, timed: Iterable[tuple[CollectiveProbe, float]]
) -> CommunicationTimeRegressor:
    """The hardware's links, corrected by probes and their seconds."""
    network = hardware.network()
    node, *tiers, cluster = (1e9 * tier.gb_per_s * tier.efficiency for tier in network)
    predictor = CommunicationTimeRegressor(
        latency_s=hardware.collective_us * 1e-6,
        node_bytes_per_s=node,
        network_bytes_per_s=cluster,
        mesh_size=hardware.devices_per_node if hardware.full_mesh else 0,
        tier_bytes_per_s=tiers,
        crossing_s=[tier.latency_us and tier.latency_us * 1e-6 for tier in network[1:]],
        exchange_efficiency=hardware.exchange_efficiency,
        network_tiers=sum(tier.devices > hardware.domain for tier in hardware.tiers),
    )
    rows = [(*_features(network, probe), seconds) for probe, seconds in timed]
    table = np.reshape(rows, (-1, len(network) + 3))
    return predictor.fit(table[:, :-1], table[:, -1])


def _features(network: Sequence[Tier], probe: CollectiveProbe) -> list[int]:
    """Its nodes are as close to each other as `beyond` lets them be."""
    nodes = [
        1 if tier.devices <= probe.beyond else min(tier.devices // network[0].devices, probe.nodes)
        for tier in network[:-1]
    ]
    kind = CommunicationTimeRegressor.KINDS.index(probe.op)
    return [kind, probe.payload_bytes, probe.group_size, *(probe.per_node * each for each in nodes)]
