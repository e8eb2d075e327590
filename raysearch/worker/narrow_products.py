"""Times a linear layer's three products in FP8 or FP4, without their casts."""

from collections.abc import Callable, Sequence

from raysearch.worker.devices import Device


def narrow_passes(device: Device, precision: str, shape: Sequence[int]) -> list[Callable[[], object]]:
    """Forward and backward, after one run of each. Empty where torch or the device has no such product."""
    rows, width_in, width_out = shape
    try:
        forward = device.narrow_product(precision, rows, width_in, width_out, "forward")
        to_input = device.narrow_product(precision, rows, width_out, width_in, "input gradient")
        to_weight = device.narrow_product(precision, width_out, rows, width_in, "weight gradient")
        forward(), to_input(), to_weight()
        # An NPU launches from a queue, and reports a kernel that it lacks only now.
        device.synchronize()
    except (AttributeError, RuntimeError, TypeError, ValueError):
        # A failure would cost the whole gang its ranks, once for each shape.
        return []
    return [forward, lambda: (to_input(), to_weight())]
