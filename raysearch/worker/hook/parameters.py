"""Finds the layers of a model that we did not write, and counts their parameters."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_flatten


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_flatten(values)[0] if torch.is_tensor(each)]


def size_bytes(values: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(values))


def chunks_among(arguments: Iterable[Any]) -> list[torch.nn.Module]:
    """Megatron's train_step takes the model as a list, with a chunk for each virtual stage."""
    listed = (each if isinstance(each, (list, tuple)) else [each] for each in arguments)
    return [item for items in listed for item in items if isinstance(item, torch.nn.Module)]


def _lists(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """The outermost, by name. Multi-token prediction belongs to the head."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield name, child
        elif not name.startswith("mtp"):
            yield from _lists(child)


def layers_of(chunk: torch.nn.Module) -> list[torch.nn.Module]:
    """Those of its lists that are named as Megatron's are, or else of its first. No-ops are left out."""
    lists = list(_lists(chunk))
    stacks = [layers for name, layers in lists if name == "layers"] or [layers for _, layers in lists[:1]]
    # LoRA's wrapper reaches the model by two names.
    found = (layer for layers in dict.fromkeys(stacks) for layer in layers)
    return [layer for layer in found if next(layer.parameters(), None) is not None]


def kind_of(layer: torch.nn.Module) -> int:
    """The same for layers whose parameters have the same names, however many experts this rank holds."""
    names = {re.sub(r"\d+", "", name) for name, _ in layer.named_parameters()}
    return zlib.crc32(" ".join(sorted(names)).encode())


def counted(parameters: Iterable[torch.nn.Parameter]) -> dict[str, int]:
    """As `LayerReport` has them."""
    counts = dict.fromkeys(
        ("parameters", "expert_parameters", "frozen_parameters", "frozen_expert_parameters"), 0
    )
    for parameter in parameters:
        # Megatron's mark on what is spread over the experts' ranks.
        name = "parameters" if getattr(parameter, "allreduce", True) else "expert_parameters"
        counts[name] += parameter.numel()
        counts[f"frozen_{name}"] += 0 if parameter.requires_grad else parameter.numel()
    return counts


def outside_the_layers(chunk: torch.nn.Module) -> list[torch.nn.Parameter]:
    inside = {id(parameter) for layer in layers_of(chunk) for parameter in layer.parameters()}
    return [parameter for parameter in chunk.parameters() if id(parameter) not in inside]
