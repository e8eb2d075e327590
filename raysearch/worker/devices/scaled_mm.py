"""A product in FP8 or FP4 by `torch._scaled_mm`, which reaches the cuBLAS kernels of Transformer Engine."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

Pass = Literal["forward", "input gradient", "weight gradient"]


def random_matrix(rows: int, columns: int, where: torch.device) -> Tensor:
    """A product of zeros would draw less power."""
    return torch.empty(rows, columns, dtype=torch.bfloat16, device=where).normal_()


def _operand(
    where: torch.device, precision: str, rows: int, inner: int, is_weight: bool = False
) -> tuple[Tensor, Tensor]:
    """A matrix, and the scales of its rows."""
    if precision == "nvfp4":
        pairs = torch.randint(256, (rows, inner // 2), dtype=torch.uint8, device=where)
        scales = torch.ones(rows, inner // 16, device=where).to(torch.float8_e4m3fn)
        return pairs.view(torch.float4_e2m1fn_x2), scales
    values = random_matrix(rows, inner, where).to(torch.float8_e4m3fn)
    if precision == "mxfp8":
        return values, torch.ones(rows, inner // 32, device=where).to(torch.float8_e8m0fnu)
    if precision != "blockwise fp8":
        return values, torch.ones((), device=where)
    # Only a weight is scaled in squares.
    if is_weight:
        return values, torch.ones(rows // 128, inner // 128, device=where)
    return values, torch.ones(inner // 128, rows, device=where).t()


def scaled_product(
    where: torch.device, precision: str, rows: int, inner: int, columns: int, phase: Pass
) -> Callable[[], Tensor]:
    """Each side is a multiple of 128, and in blockwise FP8 of 512."""
    left, left_scales = _operand(where, precision, rows, inner)
    right, right_scales = _operand(where, precision, columns, inner, is_weight=phase != "weight gradient")
    if precision == "blockwise fp8":
        right_scales = right_scales.t()
    operands = left, right.t(), left_scales, right_scales
    # Transformer Engine sums in the tensor cores alone only there.
    is_fast = precision == "fp8" and phase == "forward"
    return partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
