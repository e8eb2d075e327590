"""Times single operators, forward and backward, as the trainer's model executes them.

Those that are Megatron's import it when they run, since the ranks of a script may have none that loads.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F

from raysearch.worker.devices import Device
from raysearch.worker.devices.base import DTYPES
from raysearch.worker.narrow_products import narrow_passes
from raysearch.worker.protocol import Fields, OperatorCall

_SECONDS_PER_PROBE = 0.1
_MIN_REPEATS, _MAX_REPEATS = 3, 25

Forward = Callable[[], torch.Tensor | None]


class Tensors:
    """Makes an operator's inputs, and remembers those that get a gradient."""

    def __init__(self, device: Device, dtype: str) -> None:
        self.device, self.dtype = device, DTYPES[dtype]
        self.inputs: list[torch.Tensor] = []
        self.updated: list[torch.Tensor] = []
        """What an operator that returns nothing changes in place."""

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device.torch_device).uniform_(-1, 1)

    def indices(self, count: int, below: int) -> torch.Tensor:
        return torch.randint(below, (count, 1), device=self.device.torch_device)

    def input(self, *shape: int) -> torch.Tensor:
        self.inputs.append(self.random(*shape).requires_grad_())
        return self.inputs[-1]


def _linear(make: Tensors, rows: int, width_in: int, width_out: int) -> Forward:
    x, weight = make.input(rows, width_in), make.input(width_out, width_in)
    return lambda: torch.matmul(x, weight.t())


def _batched_matmul(make: Tensors, batch: int, rows: int, width_in: int, width_out: int) -> Forward:
    left, right = make.input(batch, rows, width_in), make.input(batch, width_in, width_out)
    return lambda: torch.bmm(left, right)


def _grouped_matmul(make: Tensors, groups: int, rows: int, width_in: int, width_out: int) -> Forward:
    x, weights = make.input(groups, rows, width_in), make.input(groups, width_in, width_out)
    ends = (torch.arange(1, groups + 1) * rows).to(x.device)
    return lambda: make.device.grouped_matmul(x.flatten(0, 1), weights, ends).unflatten(0, (groups, rows))


def _attention(
    make: Tensors, batch: int, heads: int, kv_heads: int, queries: int, keys: int, width: int
) -> Forward:
    query = make.input(queries, batch, heads, width)
    key, value = (make.input(keys, batch, kv_heads, width) for _ in range(2))
    return lambda: make.device.attention(query, key, value)


def _rms_norm(make: Tensors, rows: int, width: int) -> Forward:
    x, weight = make.input(rows, width), make.input(width)
    return lambda: make.device.rms_norm(x, weight, 1e-5)


def _unfused_rms_norm(make: Tensors, rows: int, width: int) -> Forward:
    x, weight = make.input(rows, width), make.input(width)

    def forward() -> torch.Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * weight

    return forward


def _layer_norm(make: Tensors, rows: int, width: int) -> Forward:
    x, weight, bias = make.input(rows, width), make.input(width), make.input(width)
    return lambda: F.layer_norm(x, (width,), weight, bias)


def _gelu(make: Tensors, rows: int, width: int) -> Forward:
    x = make.input(rows, width)
    return lambda: F.gelu(x)


def _swiglu(make: Tensors, rows: int, width: int) -> Forward:
    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

    x = make.input(rows, 2 * width)
    return lambda: bias_swiglu_impl(x, None)


def _fused_swiglu(make: Tensors, rows: int, width: int) -> Forward:
    x = make.input(rows, 2 * width)
    return lambda: make.device.swiglu(x)


def _geglu(make: Tensors, rows: int, width: int) -> Forward:
    from megatron.core.fusions.fused_bias_geglu import bias_geglu_impl

    x = make.input(rows, 2 * width)
    return lambda: bias_geglu_impl(x, None)


def _rope(make: Tensors, rows: int, heads: int, width: int) -> Forward:
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    x, angles = make.input(rows, 1, heads, width), make.random(rows, 1, 1, width, dtype=torch.float32)
    return lambda: _apply_rotary_pos_emb_bshd(x, angles)


def _fused_rope(make: Tensors, rows: int, heads: int, width: int) -> Forward:
    x, angles = make.input(rows, 1, heads, width), make.random(rows, 1, 1, width, dtype=torch.float32)
    return lambda: make.device.rope(x, angles)


def _embedding(make: Tensors, rows: int, vocab: int, width: int) -> Forward:
    tokens, weight = make.indices(rows, vocab), make.input(vocab, width)
    return lambda: weight[tokens]


def _cross_entropy(make: Tensors, rows: int, vocab: int) -> Forward:
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    # In fp32 it overwrites the logits with their softmax, which serves as the next repeat's logits.
    logits, labels = make.input(rows, 1, vocab), make.indices(rows, vocab)
    return lambda: vocab_parallel_cross_entropy(logits, labels)


def _full_attention(make: Tensors, batch: int, heads: int, length: int, width: int) -> Forward:
    query, key, value = (make.input(length, batch, heads, width) for _ in range(3))
    return lambda: make.device.attention(query, key, value, causal=False)


def _route(make: Tensors, rows: int, experts: int, topk: int, width: int) -> Forward:
    from megatron.core.transformer.moe.moe_utils import permute, unpermute

    x, logits = make.input(rows, width), make.input(rows, experts)

    def forward() -> torch.Tensor:
        scores, chosen = logits.topk(topk)
        probabilities = torch.zeros_like(logits).scatter(1, chosen, scores.softmax(-1))
        routing = torch.zeros_like(logits, dtype=torch.int).scatter(1, chosen, 1).bool()
        routed, _, order = permute(x, routing, probabilities, rows * topk)[:3]
        restored: torch.Tensor = unpermute(routed, order, x.shape)
        return restored

    return forward


def _elementwise(make: Tensors, moved_bytes: int) -> Forward:
    # Two reads and a write of four bytes for each element.
    total, more = (make.random(max(moved_bytes // 12, 1), dtype=torch.float32) for _ in range(2))
    make.updated.append(total)

    def forward() -> None:
        total.add_(more)

    return forward


def _adam(make: Tensors, elements: int) -> Forward:
    weight = make.random(elements, dtype=torch.float32).requires_grad_()
    grad = make.random(elements, dtype=torch.float32)
    optimizer = torch.optim.AdamW([weight], fused=True)
    half = weight.detach().to(make.dtype)
    make.updated.append(weight.detach())

    def forward() -> None:
        torch.norm(grad)
        grad.copy_(grad * -1.0)  # clipping
        weight.grad = grad
        optimizer.step()
        weight.grad = None
        if half.dtype != weight.dtype:
            half.copy_(weight.detach())

    return forward


CASES: MappingProxyType[str, Callable[..., Forward]] = MappingProxyType(
    {
        "linear": _linear,
        "batched_matmul": _batched_matmul,
        "grouped_matmul": _grouped_matmul,
        "attention": _attention,
        "full_attention": _full_attention,
        "rms_norm": _rms_norm,
        "unfused_rms_norm": _unfused_rms_norm,
        "layer_norm": _layer_norm,
        "gelu": _gelu,
        "swiglu": _swiglu,
        "fused_swiglu": _fused_swiglu,
        "geglu": _geglu,
        "rope": _rope,
        "fused_rope": _fused_rope,
        "embedding": _embedding,
        "cross_entropy": _cross_entropy,
        "route": _route,
        "stream": _elementwise,
        "adam": _adam,
    }
)


def time_operator(device: Device, probe: OperatorCall) -> Fields:
    """Median times over repeats. Megatron's groups must exist, with this rank alone in its tp group."""
    if probe.dtype not in DTYPES:
        return _timed(device, narrow_passes(device, probe.dtype, probe.shape))
    make = Tensors(device, probe.dtype)
    run = CASES[probe.op](make, *probe.shape)
    output = run()
    grad = None if output is None else torch.empty_like(output).uniform_(-1, 1)

    def forward() -> None:
        nonlocal output
        output = run()

    def backward() -> None:
        assert output is not None
        output.backward(grad)
        for tensor in make.inputs:
            tensor.grad = None

    if output is None:
        return _timed(device, [forward])
    backward()
    return _timed(device, [forward, backward])


def _timed(device: Device, phases: Sequence[Callable[[], Any]]) -> Fields:
    """With no phases the times are 0, and the preset stands in."""
    if not phases:
        return {"kind": "operator", "forward_s": 0.0, "backward_s": 0.0}
    samples: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS_PER_PROBE
    while len(samples) < _MIN_REPEATS or (len(samples) < _MAX_REPEATS and time.perf_counter() < deadline):
        samples.append(device.time_s(phases))
    forward_s, *backward_s = (statistics.median(times) for times in zip(*samples, strict=True))
    return {"kind": "operator", "forward_s": forward_s, "backward_s": sum(backward_s)}


def keep_busy(device: Device, until: Callable[[], bool]) -> None:
    """Compute until told to stop, so that the neighbours are timed under load."""
    on_cpu = device.kind == "cpu"
    size, dtype = (512, torch.float32) if on_cpu else (4096, torch.float16)
    matrix = torch.rand(size, size, dtype=dtype, device=device.torch_device)
    while not until():
        torch.mm(matrix, matrix)
        device.synchronize()
