"""Puts the device's own SwiGLU, RoPE and grouped GEMMs into megatron-core's layers, as MindSpeed does."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import mlp
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from raysearch.worker.devices import Device


def fused_activation_and_rope(device: Device) -> ExitStack:
    """They run until the stack is closed."""

    def swiglu(x: Tensor, bias: Tensor | None, *_: object, **__: object) -> Tensor:
        return device.swiglu(x if bias is None else x + bias)

    def rope(x: Tensor, angles: Tensor, *_: object, **options: Any) -> Tensor:
        if options.get("multi_latent_attention") or options.get("mla_rotary_interleaved"):
            x = torch.cat((x[..., 0::2], x[..., 1::2]), -1)
        return device.rope(x, angles)

    patches = ExitStack()
    patches.enter_context(mock.patch.object(mlp, "bias_swiglu_impl", swiglu))
    patches.enter_context(mock.patch.object(rope_utils, "_apply_rotary_pos_emb_bshd", rope))
    return patches


def group_experts(device: Device, model: torch.nn.Module) -> None:
    """Replace each layer's list of experts, and keep their weights."""
    for layer in [each for each in model.modules() if isinstance(each, MoELayer)]:
        layer.experts = _GroupedExperts(device, layer.experts.local_experts)


class _GroupedExperts(torch.nn.Module):
    def __init__(self, device: Device, experts: Any) -> None:
        super().__init__()
        self.adapter = device
        self.activation = device.swiglu if experts[0].config.gated_linear_unit else experts[0].activation_func
        self.first = _stacked([expert.linear_fc1.weight for expert in experts])
        self.second = _stacked([expert.linear_fc2.weight for expert in experts])

    def forward(self, tokens: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        ends = counts.cumsum(0).to(tokens.device)
        inner = self.activation(self.adapter.grouped_matmul(tokens, self.first, ends))
        weighted = (inner * probabilities[:, None]).to(inner.dtype)
        return self.adapter.grouped_matmul(weighted, self.second, ends), None


def _stacked(weights: list[Tensor]) -> torch.nn.Parameter:
    """[experts, in, out], with the attributes by which Megatron knows an expert's weight."""
    stacked = torch.nn.Parameter(torch.stack([weight.detach().t() for weight in weights]))
    vars(stacked).update(vars(weights[0]))
    return stacked
