"""What megatron-core leaves to Transformer Engine or to its users: norms, flash attention, and extras."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import RowParallelLinear, all_to_all, gather_from_sequence_parallel_region
from megatron.core.transformer.identity_op import IdentityOp

from raysearch.worker.devices import Device

# Gemma 2's. No value costs more than another.
_LOGITS_CAP = 30.0


class Norm(torch.nn.Module):
    def __init__(self, device: Device, config: Any, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__()
        self.adapter, self.eps = device, eps
        ones = torch.ones(hidden_size, dtype=config.params_dtype, device=device.torch_device)
        self.weight = torch.nn.Parameter(ones)
        self.bias = torch.nn.Parameter(0 * ones) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Makes Megatron sum this gradient over the tensor-parallel group.
            setattr(parameter, "sequence_parallel", config.sequence_parallel)  # noqa: B010

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return self.adapter.rms_norm(x, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def add_post_norms(device: Device, config: Any, layers: Any) -> None:
    for layer in layers:
        for name in ("self_attention", "mlp"):
            if not isinstance(sublayer := getattr(layer, name), IdentityOp):
                norm = Norm(device, config, config.hidden_size, config.layernorm_epsilon)
                layer.add_module(f"post_{name}_norm", norm)
                sublayer.register_forward_hook(partial(_on_output, norm))


def cap_logits(output_layer: torch.nn.Module) -> None:
    output_layer.register_forward_hook(partial(_on_output, lambda x: (x / _LOGITS_CAP).tanh() * _LOGITS_CAP))


def _on_output(function: Any, module: object, inputs: object, output_and_bias: Any) -> tuple[Any, Any]:
    return function(output_and_bias[0]), output_and_bias[1]


def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return F.relu(x) ** 2


class BiasedProjection(RowParallelLinear):  # type: ignore[misc]
    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options | {"bias": True})


class CoreAttention(torch.nn.Module):
    """Flash attention, across the context-parallel group where there is one.

    A sequence is cut into 2c chunks, and rank r of c holds chunks r and 2c - 1 - r.
    """

    def __init__(
        self,
        device: Device,
        cp_method: str | None,
        softmax_scale: float | None = None,
        window: int | None = None,
        **_: object,
    ) -> None:
        super().__init__()
        self.cp_method = cp_method
        kernel: Callable[..., torch.Tensor] = device.attention
        if window:
            kernel = partial(device.window_attention, window=window)
        self.attend = partial(kernel, scale=softmax_scale)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object
    ) -> torch.Tensor:
        width = value.shape[-1]
        if width < key.shape[-1]:
            # Flash kernels need one head width, and latent attention's values are narrower.
            value = F.pad(value, (0, key.shape[-1] - width))
        if self.cp_method is None:
            output = self.attend(query, key, value)
        else:
            across = self._ulysses if self.cp_method == "ulysses" else self._all_gather
            output = across(parallel_state.get_context_parallel_group(), query, key, value)
        return (output[..., :width] if width < output.shape[-1] else output).flatten(2).contiguous()

    def _all_gather(
        self, group: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Every rank gets the keys and values of the whole sequence."""
        chunk_len = len(query) // 2
        both = gather_from_sequence_parallel_region(torch.cat((key, value), 2), group=group)
        keys, values = _in_order(both, chunk_len).chunk(2, dim=2)
        del both
        ends = ((group.rank() + 1) * chunk_len, (2 * group.size() - group.rank()) * chunk_len)
        halves = zip(query.split(chunk_len), ends, strict=True)
        return torch.cat([self.attend(queries, keys[:end], values[:end]) for queries, end in halves])

    def _ulysses(
        self, group: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Ranks trade their part of the sequence for a part of the heads, and trade back afterwards."""
        size, chunk_len = group.size(), len(query) // 2
        whole = (
            _in_order(all_to_all(group, torch.cat(tensor.chunk(size, dim=2))), chunk_len)
            for tensor in (query, key, value)
        )
        chunks = self.attend(*whole).split(chunk_len)
        by_rank = torch.cat([chunks[i] for rank in range(size) for i in (rank, -1 - rank)])
        return torch.cat(all_to_all(group, by_rank).chunk(size), dim=2)


def _in_order(by_rank: torch.Tensor, chunk_len: int) -> torch.Tensor:
    chunks = by_rank.split(chunk_len)
    return torch.cat(chunks[0::2] + chunks[:0:-2])
