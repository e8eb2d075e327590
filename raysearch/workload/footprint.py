"""A block's parameters and tensors, added up."""

import math
from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Block, Module


class Footprint(NamedTuple):
    parameters: Num = 0
    """Apart from the routed experts'."""
    expert_parameters: Num = 0
    frozen_parameters: Num = 0
    frozen_expert_parameters: Num = 0
    """The parts of those two that are not trained."""
    trained_tensors: Num = 0
    """How many parameter tensors the host loops over in every step."""
    saved_bytes: Num = 0
    routed_bytes: Num = 0
    """The part of saved_bytes that depends on the routing."""
    leading_bytes: Num = 0
    """The part of saved_bytes that comes before a layer's last sublayer."""
    host_bytes: Num = 0
    """What is saved on the host."""
    staging_bytes: Num = 0
    delayed_bytes: Num = 0
    """The linear layers' inputs and output gradients, which are held while their weight gradients wait."""
    placeholder_bytes: Num = 0
    weight_copies_bytes: Num = 0
    """What narrow copies of the weights add to them."""
    transposed_bytes: Num = 0
    """The part of that which is transposed copies."""
    largest_parameter: Num = 0
    buffer_bytes: Num = 0
    peak_bytes: Num = 0
    """The most that is alive at once: what has been saved up to some point, and the temporaries there."""

    def then(self, other: "Footprint") -> "Footprint":
        """Of this block followed by another."""
        return Footprint._make(map(np.add, self, other))._replace(
            leading_bytes=self.saved_bytes,
            largest_parameter=np.maximum(self.largest_parameter, other.largest_parameter),
            buffer_bytes=np.maximum(self.buffer_bytes, other.buffer_bytes),
            peak_bytes=np.maximum(self.peak_bytes, self.saved_bytes + other.peak_bytes),
        )


def _delayed_bytes(module: Module) -> Num:
    if module.kind not in ("parallel linear", "expert linear") or not module.operators:
        return 0
    product = module.operators[0]
    *rows, width_in, width_out = product.shape
    return 2 * math.prod(rows) * (width_in + width_out) * product.calls.weight_gradient


def footprint(block: Block) -> Footprint:
    saved = routed = peak = buffer = 0
    counted: dict[str, Num] = {}
    for tensor in block.tensors:
        if tensor.lifetime == "saved":
            before = counted.get(tensor.name, False)
            counted[tensor.name] = np.logical_or(before, tensor.kept)
            size = tensor.bytes * (counted[tensor.name] ^ before)
            saved, routed = saved + size, routed + size if tensor.routed else routed
        elif tensor.lifetime == "temporary":
            peak = np.maximum(peak, saved + tensor.bytes)
        elif tensor.lifetime == "buffer":
            buffer = np.maximum(buffer, tensor.bytes)
    parameters = [parameter for module in block for parameter in module.parameters]
    largest: Num = 0
    for parameter in parameters:
        largest = np.maximum(largest, parameter.elements * parameter.trained)

    def count(of_experts: bool, only_frozen: bool = False) -> Num:
        own = (each for each in parameters if each.of_experts == of_experts)
        return sum(each.elements * each.copies for each in own if not (only_frozen and each.trained))

    return Footprint(
        parameters=count(of_experts=False),
        expert_parameters=count(of_experts=True),
        frozen_parameters=count(of_experts=False, only_frozen=True),
        frozen_expert_parameters=count(of_experts=True, only_frozen=True),
        trained_tensors=sum(each.copies for each in parameters if each.trained),
        saved_bytes=saved,
        routed_bytes=routed,
        host_bytes=block.bytes("on host"),
        delayed_bytes=sum(map(_delayed_bytes, block)),
        staging_bytes=block.bytes("staging"),
        placeholder_bytes=block.bytes("placeholder"),
        weight_copies_bytes=block.bytes("persistent"),
        transposed_bytes=sum(each.bytes for each in block.tensors if each.precision == "transposed"),
        largest_parameter=largest,
        buffer_bytes=buffer,
        peak_bytes=peak,
    )
