"""What a forward and a backward pass hide of each other's all-to-alls, when they run layer by layer together.

Each of a layer's four all-to-alls has its own stretch of the other pass's computation:

    all-to-all     combine, backward   dispatch, forward    dispatch, backward   combine, forward
    computation    attention, forward  experts, backward    experts, forward     attention, backward

Attention stands for all that is not the routed experts. Delayed weight gradients come between a
backward stretch and the forward one that follows it. They wait for neither all-to-all, and so hide either.
"""

import numpy as np

from raysearch.cost.layer_costs import LayerCosts
from raysearch.cost.terms import CONTENTION, HOST, MATMUL, NARROW_MATMUL, TERMS, link_terms
from raysearch.cost.timing import BACKWARD, FORWARD
from raysearch.job import Hardware
from raysearch.job.layouts import Floats, Layouts, Num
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


def _hidden_by_a_part_s(traffic_s: Floats, compute_s: Floats, delayed_s: Num, eager_s: Num) -> Floats:
    """By the backward and then the forward stretch of attention, or of the experts.

    `traffic_s` is one all-to-all's time and `compute_s` a stretch's, both by pass. `delayed_s` of the
    backward stretch are delayed, and `eager_s` of those do not wait for the forward all-to-all.
    """
    gradient_ready_s = compute_s[BACKWARD] - delayed_s
    traffic_ends_s = np.maximum(traffic_s[FORWARD], gradient_ready_s) + traffic_s[BACKWARD]
    resumed_s = np.maximum(traffic_s[FORWARD], gradient_ready_s + eager_s)
    compute_ends_s = resumed_s + delayed_s - eager_s + compute_s[FORWARD]
    one_by_one_s = traffic_s.sum(0) + compute_s.sum(0)
    return np.asarray(np.maximum(one_by_one_s - np.maximum(traffic_ends_s, compute_ends_s), 0))


def hidden_in_a_layer_s(traffic_s: Floats, attention_s: Floats, experts_s: Floats, x: Layouts) -> Floats:
    """`attention_s` and `experts_s` are the forward pass, the backward pass and its weight gradients."""
    in_megatron, in_mindspeed = x.column("delay_wgrad_compute"), x.column("moe_fb_overlap")
    delayed = np.maximum(in_megatron, in_mindspeed)
    # MindSpeed waits for the combined tokens before attention's weight gradients.
    by_attention, by_experts = (
        _hidden_by_a_part_s(traffic_s, own[:2], own[2] * delayed, own[2] * eager)
        for own, eager in ((attention_s, in_megatron), (experts_s, delayed))
    )
    return by_attention + by_experts


def hidden_s(layers: LayerCosts, description: Description, weights: Floats, x: Layouts) -> Floats:
    """For one layer of each pass, shape (kinds of layer, layouts)."""
    found, tables = np.zeros((len(description.kinds), len(layers.row))), layers.by_sublayer(_sums(weights))
    for n, kind in enumerate(description.kinds):
        if not kind.name.startswith("experts"):
            continue
        *others, routed = (tables[each].take(layers.row, -1) for each in kind.sublayers)
        attention_s, experts_s = (
            np.vstack([own[:, 1], _delayable_s(own)]) for own in (np.sum(others, 0), routed)
        )
        # Each pass has two all-to-alls.
        found[n] = hidden_in_a_layer_s(routed[:, 0] / 2, attention_s, experts_s, x)
    return found


def least_paired_s(layers: LayerCosts, weights: Floats, net: float) -> Floats:
    """A lower bound on the device's time for a layer's two passes, shape (kinds of layer, rows)."""
    traffic_s, other_s, _ = layers.weighted_seconds(_sums(weights)).sum(1).swapaxes(0, 1)
    return np.asarray(traffic_s + other_s - max(net, 0) * np.minimum(traffic_s, other_s))
