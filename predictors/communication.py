"""Time of one collective."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import ArrayLike

from predictors.base import PhysicalRegressor, covariance, row_sums, smooth_maximum
from predictors.likelihood import Floats
from predictors.residuals import Prior

# Each doubling of a group, and leaving the node, add this much of the smallest call's time.
_LATENCY_PER_DOUBLING = 0.4
_NETWORK_LATENCY = 1.5
_SHARPNESS = 2.0


class CommunicationTimeRegressor(PhysicalRegressor):
    """A latency floor that gives way to a transfer, which reaches full speed only when it is long.

    X has the columns: the index of the kind in KINDS; bytes of the whole buffer; ranks in the group; how
    many of them share a node, and how many each further tier. y is in seconds. The parts are latency, the
    ramp up to full speed, transfer inside nodes, and transfer over the network. After those, each further
    tier has a multiplier for its transfer and one for its latency. `contributions` always has four columns,
    with all transfer between nodes in the last.

    Args:
        latency_s: time of the smallest call between two devices in a node.
        node_bytes_per_s: bandwidth expected from a device to the rest of its node.
        network_bytes_per_s: one device's share of its node's network bandwidth.
        mesh_size: devices in a node that is wired in pairs; 0 for a switch.
        tier_bytes_per_s: one device's bandwidth in each tier between a node and the whole network.
        crossing_s: the latency that each of those tiers adds, and then the network. By default, and where it
            is None, that is one and a half times `latency_s`.
        exchange_efficiency: the part of the network's bandwidth that an all-to-all reaches.
        network_tiers: how many of the widest of those tiers are part of the network, and so share that loss.
    """

    KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")

    def __init__(
        self,
        latency_s: float = 1e-5,
        node_bytes_per_s: float = 2e11,
        network_bytes_per_s: float = 2e10,
        mesh_size: int = 0,
        tier_bytes_per_s: Sequence[float] = (),
        crossing_s: Sequence[float | None] = (),
        exchange_efficiency: float = 1.0,
        network_tiers: int = 0,
    ) -> None:
        self.latency_s = latency_s
        self.node_bytes_per_s = node_bytes_per_s
        self.network_bytes_per_s = network_bytes_per_s
        self.mesh_size = mesh_size
        self.tier_bytes_per_s = tier_bytes_per_s
        self.crossing_s = crossing_s
        self.exchange_efficiency = exchange_efficiency
        self.network_tiers = network_tiers

    def contributions(self, X: ArrayLike) -> Floats:
        """The prediction split into latency, ramp, and transfer inside and between nodes, shape (n, 4)."""
        latency, ramp, node, tiers, network = self.by_tier(X)
        return np.column_stack([latency, ramp, node, tiers + network])

    def by_tier(self, X: ArrayLike) -> list[Floats]:
        """Latency, ramp, and transfer in a node, in the further tiers and over the network, each (n,)."""
        parts = super().contributions(X)
        latency, ramp, node, network = parts[:, :4].T
        return [latency + row_sums(parts[:, 5::2]), ramp, node, row_sums(parts[:, 4::2]), network]

    def _prior(self) -> Prior:
        # A cluster may lack a tier that its kind of device can have, so a tier's figures are the least sure.
        own = [1.3, 1.0, 0.7, 0.7, *[1.0, 1.3] * len(self.tier_bytes_per_s)]
        return Prior(covariance(shared=0.2, own=own), noise=0.06, wiggle=0.15)

    def _parts(self, X: Floats) -> Floats:
        kind, payload, size, local, *in_tiers = X.T
        reduces, exchanges, sends = (
            kind == self.KINDS.index(k) for k in ("all_reduce", "all_to_all", "send_recv")
        )
        passes = 1 + reduces
        node_rate: float | Floats = self.node_bytes_per_s
        if self.mesh_size > 1:
            node_rate = node_rate * np.clip(local - 1, 1, self.mesh_size - 1) / (self.mesh_size - 1)
        rates = [node_rate, *self.tier_bytes_per_s, self.network_bytes_per_s]
        for tier in range(len(rates) - 1 - self.network_tiers, len(rates)):
            rates[tier] = rates[tier] * np.where(exchanges, self.exchange_efficiency, 1)
        members = [1, local, *in_tiers, size]
        # In a ring, the members in a tier split its traffic among their shares of the next one's links. The
        # other groups in it are using the rest.
        inside_s, *tiers_s, outside_s = (
            payload
            * passes
            * (outer - inner)
            / np.where(sends, 1, np.where(exchanges, size, outer * inner))
            / rate
            for rate, (inner, outer) in zip(rates, pairwise(members), strict=True)
        )
        # The slowest hop sets the pace, so only the widest tier that a group crosses adds its latency.
        given = self.crossing_s if len(self.crossing_s) else [None] * len(rates[1:])
        *hops_s, network_hop_s = (
            (seconds or _NETWORK_LATENCY * self.latency_s) * ((inner < size) & (outer == size))
            for seconds, (inner, outer) in zip(given, pairwise(members[1:]), strict=True)
        )
        steps = 1 + _LATENCY_PER_DOUBLING * passes * np.log2(np.maximum(size / 2, 1))
        latency_s = self.latency_s * steps * (size > 1) + network_hop_s
        ramp_s = np.sqrt(sum(hops_s, latency_s) * sum(tiers_s, inside_s + outside_s))
        of_tiers = chain.from_iterable(zip(tiers_s, hops_s, strict=True))
        return np.stack([latency_s, ramp_s, inside_s, outside_s, *of_tiers]).T

    def _combine(self, parts: Floats) -> Floats:
        latencies = [0, *range(5, parts.shape[1], 2)]
        transfers = [1, 2, 3, *range(4, parts.shape[1], 2)]
        return smooth_maximum(parts, latencies, transfers, _SHARPNESS)

    def _coordinates(self, X: Floats) -> Floats:
        kind, payload, size, *members = X.T
        # One doubling of the group matters as much as several of the message.
        sizes = [np.log1p(payload), 2 * np.log(size), *(2 * np.log(size / each) for each in members)]
        return np.column_stack([*sizes, kind[:, None] == np.arange(len(self.KINDS))])
