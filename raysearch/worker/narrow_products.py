"""Times a linear layer's three products in FP8 or FP4, without their casts."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from raysearch.worker.devices import Device


def _operand(
    device: Device, precision: str, rows: int, inner: int, is_weight: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix and its scales. Its values are random, since a product of zeros draws less power."""
    where = device.torch_device
    if precision == "nvfp4":
        pairs = torch.randint(256, (rows, inner // 2), dtype=torch.uint8, device=where)
        scales = torch.ones(rows, inner // 16, device=where).to(torch.float8_e4m3fn)
        return pairs.view(torch.float4_e2m1fn_x2), scales
    values = torch.empty(rows, inner, dtype=torch.bfloat16, device=where).normal_().to(torch.float8_e4m3fn)
    if precision == "mxfp8":
        return values, torch.ones(rows, inner // 32, device=where).to(torch.float8_e8m0fnu)
    if precision == "blockwise fp8":
        shape = (rows // 128, inner // 128) if is_weight else (inner // 128, rows)
        return values, torch.ones(shape, device=where).t()
    return values, torch.ones((), device=where)


def product(
    device: Device, precision: str, rows: int, inner: int, columns: int
) -> Callable[[], torch.Tensor]:
    """Each side is a multiple of 128."""
    left, left_scales = _operand(device, precision, rows, inner, is_weight=False)
    right, right_scales = _operand(device, precision, columns, inner, is_weight=True)
    return partial(torch._scaled_mm, left, right.t(), left_scales, right_scales, out_dtype=torch.bfloat16)


def narrow_passes(device: Device, precision: str, shape: Sequence[int]) -> list[Callable[[], object]]:
    """Forward and backward, after one run of each. Empty where torch or the device has no such product."""
    rows, width_in, width_out = shape
    try:
        forward = product(device, precision, rows, width_in, width_out)
        to_input = product(device, precision, rows, width_out, width_in)
        to_weight = product(device, precision, width_out, rows, width_in)
        forward(), to_input(), to_weight()
    except (AttributeError, RuntimeError, TypeError, ValueError):
        # A failure would cost the whole gang its ranks, once for each shape.
        return []
    return [forward, lambda: (to_input(), to_weight())]
