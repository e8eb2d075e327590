"""Time of one collective."""

import numpy as np

from predictors.base import PhysicalRegressor, covariance
from predictors.likelihood import Floats
from predictors.residuals import Prior

# Each doubling of a group, and each step beyond the node, adds this much of the smallest call's time.
_LATENCY_PER_DOUBLING = 0.5
_NETWORK_LATENCY = 1.0


class CommunicationTimePredictor(PhysicalRegressor):
    """Latency plus transfer, for one kind of collective.

    X has the columns: bytes of the whole buffer; ranks in the group; how many of them share a node.
    y is in seconds. The parts are latency, transfer inside nodes, and transfer between them.

    Args:
        kind: all_reduce, all_gather, reduce_scatter, all_to_all or send_recv.
        latency_s: time of the smallest call between two devices in a node.
        node_bytes_per_s: bandwidth expected from a device to the rest of its node.
        network_bytes_per_s: one device's share of its node's network bandwidth.
        mesh_size: devices in a node that is wired in pairs; 0 for a switch.
    """

    def __init__(
        self,
        kind: str = "all_reduce",
        latency_s: float = 2e-5,
        node_bytes_per_s: float = 2e11,
        network_bytes_per_s: float = 2e10,
        mesh_size: int = 0,
    ) -> None:
        self.kind = kind
        self.latency_s = latency_s
        self.node_bytes_per_s = node_bytes_per_s
        self.network_bytes_per_s = network_bytes_per_s
        self.mesh_size = mesh_size

    def _prior(self) -> Prior:
        return Prior(covariance(shared=0.5, own=[1.0, 0.6, 0.6]), noise=0.08, wiggle=0.15)

    def _parts(self, X: Floats) -> Floats:
        payload, size, local = X.T
        nodes = size / local
        node_rate = self.node_bytes_per_s
        if self.mesh_size > 1:
            node_rate = node_rate * np.clip((local - 1) / (self.mesh_size - 1), 1 / (self.mesh_size - 1), 1)
        if self.kind == "send_recv":
            inside, outside = payload * (nodes == 1), payload * (nodes > 1)
        elif self.kind == "all_to_all":
            inside, outside = payload * (local - 1) / size, payload * (size - local) / size
        else:
            # The members in a node split the ring's traffic among their shares of the network. The
            # other groups in the node are using the rest.
            passes = 2 if self.kind == "all_reduce" else 1
            inside = passes * payload * (local - 1) / local
            outside = passes * payload * (nodes - 1) / nodes / local
        steps = 1 + _LATENCY_PER_DOUBLING * np.log2(np.maximum(size / 2, 1)) + _NETWORK_LATENCY * (nodes > 1)
        latency = self.latency_s * steps * (size > 1)
        return np.column_stack([latency, inside / node_rate, outside / self.network_bytes_per_s])

    def _coordinates(self, X: Floats) -> Floats:
        # One doubling of the group matters as much as several of the message.
        return np.log(np.maximum(X, 1)) * [1, 2, 2]
