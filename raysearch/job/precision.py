"""The precisions of matrix products below 16 bits, and what a device makes of them."""

from types import MappingProxyType
from typing import Literal

from raysearch.errors import InputError
from raysearch.job.hardware import Hardware

JobPrecision = Literal["fp8", "mxfp8", "nvfp4"]
Narrow = JobPrecision | Literal["blockwise fp8"]
"""`fp8` has one scale for a tensor, and the others one for each block of 32, 16 or 128 values."""
FP8_RECIPES = ("delayed", "tensorwise", "blockwise")
NARROW_BYTES = MappingProxyType(
    {"fp8": 1, "blockwise fp8": 1 + 4 / 128, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
)
"""Of one value, with its share of the scales."""
# Hopper applies the scales of blocks outside its tensor cores. From the H100's microbenchmarks.
_SCALED_IN_SOFTWARE = 0.85


def is_microscaling(hardware: Hardware) -> bool:
    """Whether its cores scale blocks, and read an FP8 matrix by rows or by columns, as Blackwell's do."""
    return hardware.fp4_tflops > 0


def has_precision(hardware: Hardware, precision: str) -> bool:
    if precision in ("mxfp8", "nvfp4") and not is_microscaling(hardware):
        return False
    return precision not in NARROW_BYTES or hardware.fp8_tflops > 0


def require_precision(hardware: Hardware, precision: str) -> None:
    if has_precision(hardware, precision):
        return
    instead, field = ("fp8", "fp4_tflops") if hardware.fp8_tflops else ("bf16 or fp16", "fp8_tflops")
    raise InputError(
        f"{hardware.name} has no matrix products in {precision}. Train in {instead}, or pass another "
        f"--hardware. If your device has them, give its {field} in a hardware file"
    )


def peak_flops(hardware: Hardware, precision: str) -> float:
    """FLOP/s, in any precision that the device has."""
    if precision not in NARROW_BYTES:
        return hardware.peak_flops(precision)
    require_precision(hardware, precision)
    return 1e12 * (hardware.fp4_tflops if precision == "nvfp4" else hardware.fp8_tflops)


def speed_up(hardware: Hardware, precision: str) -> float:
    """Of a large narrow product over one in bf16, without its casts."""
    efficiency = hardware.fp4_efficiency if precision == "nvfp4" else hardware.fp8_efficiency
    if precision == "blockwise fp8" and not is_microscaling(hardware):
        efficiency *= _SCALED_IN_SOFTWARE
    return efficiency * peak_flops(hardware, precision) / hardware.peak_flops("bf16")


def backward_speed(hardware: Hardware, precision: str) -> float:
    """Of a narrow product's two gradients, beside that of the product itself.

    For them Transformer Engine has Hopper move its partial sums out of the tensor cores, as it does to apply
    the scales of blocks. The microbenchmarks and the forward pass skip that.
    """
    return _SCALED_IN_SOFTWARE if precision == "fp8" and not is_microscaling(hardware) else 1
