"""What a forward and a backward pass hide of each other's all-to-alls, when they run layer by layer together.

Each of a layer's four all-to-alls has its own stretch of the other pass's computation:

    all-to-all     combine, backward   dispatch, forward    dispatch, backward   combine, forward
    computation    attention, forward  experts, backward    experts, forward     attention, backward

Attention stands for all that is not the routed experts. Delayed weight gradients move from each backward
stretch to the forward one that follows it, which evens the four out.
"""

import numpy as np

from raysearch.cost.layer_costs import LayerCosts
from raysearch.cost.terms import CONTENTION, HOST, MATMUL, NARROW_MATMUL, TERMS, link_terms
from raysearch.cost.timing import BACKWARD, FORWARD
from raysearch.job import Hardware
from raysearch.job.layouts import Floats, Num
from raysearch.workload.description import Description


def net_share(hardware: Hardware, weights: Floats) -> float:
    """Of hidden time, what the step gains. The rest comes back as slower computation."""
    return float(1 - hardware.overlap_cost * weights[CONTENTION])


def _sums(weights: Floats) -> Floats:
    """The device's time for the experts' traffic, for all else, and for matrix products: shape (3, terms)."""
    term, is_traffic = np.arange(len(TERMS)), np.zeros(len(TERMS), bool)
    is_traffic[link_terms("ep")] = True
    is_product = np.isin(term, (MATMUL, NARROW_MATMUL))
    return np.asarray(weights * [is_traffic, (term < HOST) & ~is_traffic, is_product])


def _delayable_s(seconds: Floats) -> Floats:
    """From (passes, `_sums`, layouts). A weight's gradient takes the same FLOPs as its forward product."""
    return np.asarray(np.minimum(seconds[FORWARD, 2], seconds[BACKWARD, 2] / 2))


def weight_gradients_s(layers: LayerCosts, description: Description, weights: Floats) -> Floats:
    """Of the layers between the embedding and the loss, shape (kinds of layer, layouts)."""
    tables = zip(layers.weighted_seconds(_sums(weights)), description.kinds, strict=True)
    return np.array([_delayable_s(own) * (kind.role == "body") for own, kind in tables]).take(layers.row, 1)


def hidden_s(layers: LayerCosts, description: Description, weights: Floats, delayed: Num) -> Floats:
    """For one layer of each pass, shape (kinds of layer, layouts)."""
    found, tables = np.zeros((len(description.kinds), len(layers.row))), layers.by_sublayer(_sums(weights))
    for n, kind in enumerate(description.kinds):
        if not kind.name.startswith("experts"):
            continue
        *others, routed = (tables[each].take(layers.row, -1) for each in kind.sublayers)
        # Each pass has two all-to-alls, and they run beside the opposite pass.
        beside = routed[::-1, 0] / 2
        for own in (np.sum(others, 0), routed):
            moved_s = _delayable_s(own) * delayed
            found[n] += np.minimum(beside, [own[FORWARD, 1] + moved_s, own[BACKWARD, 1] - moved_s]).sum(0)
    return found


def least_paired_s(layers: LayerCosts, weights: Floats, net: float) -> Floats:
    """A lower bound on the device's time for a layer's two passes, shape (kinds of layer, rows)."""
    traffic_s, other_s, _ = layers.weighted_seconds(_sums(weights)).sum(1).swapaxes(0, 1)
    return np.asarray(traffic_s + other_s - max(net, 0) * np.minimum(traffic_s, other_s))
