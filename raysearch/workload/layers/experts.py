"""A mixture of experts, with dropless routing through Megatron's all-to-all dispatcher."""

from statistics import NormalDist

import numpy as np

from raysearch.job import Experts
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Group, Tensor
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.layers.mlp import feed_forward
from raysearch.workload.modules import activation, norm, residual


def router_and_shared_experts(b: Builder) -> None:
    experts, hidden_size = b.model.experts, b.model.hidden_size
    assert experts
    normed = norm(b, "pre-mlp norm", b.own_tokens, hidden_size)
    if experts.shared_ffn_hidden_size:
        feed_forward(b, normed, experts.shared_ffn_hidden_size)
        b.elementwise(3 * b.hidden, 3 * b.hidden)
    b.begin("router", "router", normed)
    b.operator("linear", (b.own_tokens, hidden_size, experts.count), b.product_calls)
    b.weight(hidden_size * experts.count)
    if "router" in b.options.unfused:
        b.elementwise(3 * b.hidden, 3 * b.hidden)
        b.save(b.tensor("router input in fp32", normed.elements, "fp32"), b.trained)
    else:
        b.save(normed, b.trained)


def routed_experts(b: Builder) -> None:
    experts, hidden_size = b.model.experts, b.model.hidden_size
    assert experts
    etp, local, load = b.x.expert_tp, experts.count / b.x.ep, _busiest_load(b, experts)
    rows = b.own_tokens * experts.topk * etp * load
    tokens = Tensor("dispatched tokens", rows * hidden_size, b.workload.dtype, routed=True)
    _dispatch(b, experts, load, tokens)

    width = experts.ffn_hidden_size / etp
    first_width = width * (2 if b.model.gated else 1)
    in_transit = 2 * tokens.elements + b.hidden
    gradient = _expert_linear(b, "experts' fc1", tokens, (local, rows / local, hidden_size, first_width))
    b.temporary(first_width * rows / local + gradient + in_transit)
    first = Tensor("experts' fc1", rows * first_width, b.workload.dtype, routed=True)
    activated = activation(b, "experts' activation", first, rows / local, width, local)
    if not _grouped(b):
        # The experts take turns, while the gradients of all their outputs and inputs are held.
        b.temporary(6 * rows / local * width + in_transit)
    gradient = _expert_linear(b, "experts' fc2", activated, (local, rows / local, width, hidden_size))
    b.temporary(gradient + in_transit)
    b.begin("combine")
    b.temporary((experts.topk + 2) * b.hidden)
    residual(b)


def _busiest_load(b: Builder, experts: Experts) -> Num:
    """The tokens of the busiest expert-parallel rank, over the mean. The others wait for it."""
    rows, spread, ep = b.own_tokens * b.x.expert_tp * experts.topk, b.options.routing_spread, b.x.ep
    variance = spread**2 * ep / experts.count + (spread > 0) / rows
    # Blom's formula for the expected largest of n normal draws.
    sizes = range(1, ep.max(initial=1) + 1)
    largest = np.array([NormalDist().inv_cdf((n - 0.375) / (n + 0.25)) for n in sizes])[ep - 1]
    return np.minimum(1 + largest * np.sqrt(variance), ep)


def _dispatch(b: Builder, experts: Experts, load: Num, arriving: Tensor) -> None:
    """Tokens travel to their experts and back. Their routing weights only travel there."""
    ep, etp, hidden_size = b.x.ep, b.x.expert_tp, b.model.hidden_size
    b.begin("permute", "permute")
    # MindSpeed's dispatchers index the tokens of the whole expert-tensor-parallel group.
    b.operator("route", (b.own_tokens * (etp if b.npu else 1), experts.count, experts.topk, hidden_size))
    b.save(b.tensor("routing map", b.own_tokens * (experts.count * 2 + experts.topk * 24), "byte"))

    b.begin("dispatch", "dispatch")
    ep_group, etp_group = Group("ep", ep, etp), Group("ep", etp, 1)
    counts = b.tensor("token counts", 8 * experts.count * ep * etp, "byte")
    b.collective("all_gather", Group("ep", ep * etp, 1), counts, Calls(forward=1))
    sent = b.hidden * experts.topk * load
    b.collective("all_to_all", ep_group, b.tensor("tokens", sent), BOTH_PASSES.times(2))
    b.collective("all_to_all", ep_group, b.tensor("routing weights", sent / hidden_size), BOTH_PASSES)
    b.collective("all_gather", etp_group, arriving, BOTH_PASSES)
    b.collective("reduce_scatter", etp_group, arriving, BOTH_PASSES)
    weights = b.tensor("routing weights", arriving.elements / hidden_size)
    b.collective("all_gather", etp_group, weights, Calls(forward=1))
    b.collective("reduce_scatter", etp_group, weights, Calls(input_gradient=1))

    # Tokens arrive by sender, and are sorted by expert and back.
    b.begin("sort by expert", "permute")
    b.elementwise(2 * arriving.elements, 2 * arriving.elements, count=3 * (experts.count > ep))


def _grouped(b: Builder) -> bool:
    """Whether one product serves all of a rank's experts."""
    return b.npu.grouped_matmul if b.npu else b.options.fuses("experts")


def _expert_linear(b: Builder, name: str, source: Tensor, shape: tuple[Num, Num, Num, Num]) -> Num:
    """`shape` is the rank's experts, the rows of each, and the widths in and out."""
    b.begin(name, "expert linear", source)
    if _grouped(b):
        b.operator("grouped_matmul" if b.npu else "batched_matmul", shape, b.product_calls)
    else:
        b.operator("linear", shape[1:], b.product_calls.times(shape[0]))
    b.save(source, b.trained)
    gradient = b.weight(shape[2] * shape[3], copies=shape[0], of_experts=True, in_matmul=True)
    # One product gives the gradients of all the experts at once.
    return gradient * shape[0] if _grouped(b) and b.options.fused_kernels else gradient
