"""A mixture of experts: the router, the shared experts, and the routed experts."""

from dataclasses import replace

from raysearch.job import Experts
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.layers.dispatch import dispatch, small_kernels
from raysearch.workload.layers.gates import shared_expert_gate
from raysearch.workload.layers.latent_experts import from_latent, to_latent
from raysearch.workload.layers.mlp import feed_forward
from raysearch.workload.layers.routing import busiest_load, expert_degrees, is_padded
from raysearch.workload.modules import activation, bias, norm, residual

# Scoring, choosing, and the balancing loss, counted in Megatron's router.
_ROUTER_KERNELS = Calls(forward=24, input_gradient=12)


def router_and_shared_experts(b: Builder) -> None:
    experts, hidden_size = b.model.experts, b.model.hidden_size
    assert experts
    normed = norm(b, "pre-mlp norm", b.own_tokens, hidden_size)
    if experts.shared_ffn_hidden_size:
        feed_forward(b, normed, experts.shared_ffn_hidden_size)
        b.elementwise(3 * b.hidden, 3 * b.hidden)
    if experts.shared_gate:
        shared_expert_gate(b, normed)
    b.begin("router", "router", normed)
    b.operator("linear", (b.own_tokens, hidden_size, experts.choices), b.product_calls)
    b.weight(hidden_size * experts.choices)
    if b.model.linear_bias:
        bias(b, b.own_tokens, experts.choices)
    small_kernels(b, _ROUTER_KERNELS)
    if "router" in b.options.unfused:
        b.elementwise(3 * b.hidden, 3 * b.hidden)
        b.save(b.tensor("router input in fp32", normed.elements, "fp32"), b.trained)
    else:
        b.save(normed, b.trained)
    if experts.latent_size:
        to_latent(b, normed, experts.latent_size)


def routed_experts(b: Builder) -> None:
    experts = b.model.experts
    assert experts
    load = busiest_load(b, experts)
    _there_and_back(b.at_width(experts.latent_size or b.model.hidden_size), experts, load.now)
    if experts.latent_size:
        from_latent(b, experts.latent_size)
    residual(b)
    _save_lasting_load(b, load.lasting / load.now)


def _there_and_back(b: Builder, experts: Experts, load: Num) -> None:
    (ep, etp), hidden_size = expert_degrees(b), b.model.hidden_size
    # A visit to an expert that computes nothing goes nowhere.
    visits = experts.topk * experts.count / experts.choices
    local, rows = experts.count / ep, b.own_tokens * visits * etp * load
    tokens = Tensor("dispatched tokens", rows * hidden_size, b.workload.dtype, routed=True)
    dispatch(b, experts, tokens)
    if b.workload.is_narrow and not b.npu and b.kept.get("dispatcher") != "hybridep":
        # Each expert's rows are padded to whole blocks, which HybridEP does as it sorts them.
        b.begin("pad")
        b.elementwise(2 * tokens.elements, 2 * tokens.elements, count=2)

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
    if not _grouped(b):
        # The experts' outputs are joined, and so are their inputs' gradients.
        b.elementwise(2 * tokens.elements, 2 * tokens.elements, count=local > 1)
    b.temporary((experts.topk + 2) * b.hidden)


def _save_lasting_load(b: Builder, share: Num) -> None:
    """The block was built for a burst, which only its temporaries have to hold."""
    may_vary = b.options.routing_spread > 0 and not is_padded(b)
    for module in b.block:
        module.inputs, module.tensors = (
            [replace(t, elements=t.elements * share, routed=may_vary) if t.routed else t for t in tensors]
            for tensors in (module.inputs, module.tensors)
        )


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
    if _grouped(b) and not b.npu:
        _launch_each_expert(b, shape[0])
    b.save(source, b.trained)
    gradient = b.weight(shape[2] * shape[3], copies=shape[0], of_experts=True, in_matmul=True)
    if b.model.linear_bias:
        outputs = shape[0] * shape[1] * shape[3]
        b.weight(shape[3], copies=shape[0], of_experts=True)
        b.elementwise(2 * outputs, outputs if b.trained else 0)
    # One product gives the gradients of all the experts at once.
    return gradient * shape[0] if _grouped(b) and b.options.fused_kernels else gradient


def _launch_each_expert(b: Builder, local: Num) -> None:
    """Transformer Engine prepares and launches each expert's products and casts by themselves."""
    casts = int(b.workload.is_narrow)
    forward, *backward = Calls(1 + casts, 1 + casts, int(b.trained)).times(local - 1)
    is_first = b.module.name == "experts' fc1" and not is_padded(b)
    small_kernels(b, Calls(forward), awaited=is_first)
    small_kernels(b, Calls(0, *backward))
