"""A linear layer in FP8 or FP4, as Transformer Engine and MindSpeed's copy of it run it."""

import math
from typing import Any

import numpy as np

from raysearch.job.layouts import Num
from raysearch.job.precision import NARROW_BYTES
from raysearch.workload.block import Calls, Module, Operator, Tensor
from raysearch.workload.block import Precision as Stored
from raysearch.workload.builder import Builder
from raysearch.workload.recipes import recipe_name, recipe_of
from raysearch.workload.sharding import strategy_of

_ROW_PARALLEL = ("output projection", "fc2")
# Beside a simple kernel's bandwidth. From the microbenchmarks, whose products include their input's cast.
_CAST_EFFICIENCY = 0.8


def is_narrow(b: Builder, module: Module) -> bool:
    if module.kind == "expert linear":
        # MindSpeed has no grouped product for that recipe.
        return "wide_experts" not in b.kept and not (b.npu and recipe_name(b.workload) == "blockwise")
    return module.kind == "parallel linear" and module.name != "output layer"


def narrow_the_layer(b: Builder) -> None:
    _narrow_the_products(b)
    _narrow_the_gathers(b)
    _narrow_the_saved_input(b)
    _copy_the_weights(b)


def cast_the_weights(b: Builder) -> None:
    """In the update. Every rank casts all its weights once, unless it gathers them already cast."""
    is_gathered = "narrow_param_gather" in b.kept and (
        b.workload.precision != "mxfp8" or strategy_of(b.workload)
    )
    if not (is_gathered or _casts_weights_each_time(b)):
        _cast(b, b.module.config, Calls(forward=1), both_ways=True)


def stream(b: Builder, moved_bytes: Num, calls: Calls, precision: Any) -> None:
    b.module.operators.append(Operator("stream", (moved_bytes / _CAST_EFFICIENCY,), precision, calls))


def _cast(b: Builder, elements: Num, calls: Calls, both_ways: bool) -> None:
    """`both_ways` if one product reads the tensor by rows and another by columns."""
    recipe, precision = recipe_of(b.workload), b.workload.precision
    copies = 2 if both_ways and not recipe.scales_tensors else 1
    stream(
        b, elements * (recipe.reads * b.element_bytes + copies * NARROW_BYTES[precision]), calls, precision
    )
    if both_ways and recipe.scales_tensors:
        stream(b, elements, calls, "transposed")


def _narrow_the_products(b: Builder) -> None:
    """A linear layer casts its input and its output's gradient. Its results are 16 bits wide."""
    product, recipe = b.module.operators[0], recipe_of(b.workload)
    product.precision = b.workload.precision
    *batch, rows, width_in, width_out = product.shape
    outputs = math.prod(batch) * rows * width_out * product.calls.forward
    is_row, is_expert = b.module.name in _ROW_PARALLEL, b.module.kind == "expert linear"
    inputs = outputs / width_out * width_in
    is_gathered = 0 if is_expert or b.npu else b.sp * (b.tp > 1)
    parts = np.where(is_gathered, b.tp, 1)
    _cast(b, inputs / (1 if is_row else parts), Calls(forward=1), b.trained)
    _cast(b, outputs / (parts if is_row else 1), Calls(input_gradient=1), b.trained)
    if recipe.scales_tensors and b.trained and not is_expert:
        # Only rows can be gathered, so the whole is transposed afterwards.
        stream(b, 2 * (outputs if is_row else inputs), Calls(weight_gradient=is_gathered), "transposed")
    if recipe.finds_maximum and not is_expert:
        calls = Calls(input_gradient=is_gathered) if is_row else Calls(forward=is_gathered)
        b.collective("all_reduce", b.tp_group, b.tensor("largest value", 1, "fp32"), calls)
    narrow_gradients = 2 * outputs * NARROW_BYTES[product.precision] / b.element_bytes
    for tensor in b.module.tensors:
        if tensor.lifetime == "temporary":
            tensor.elements = tensor.elements + narrow_gradients


def _narrow_the_gathers(b: Builder) -> None:
    """Sequence parallelism gathers what is already cast. MindSpeed casts what it has gathered."""
    for call in b.module.collectives:
        if call.kind != "all_gather":
            continue
        if b.npu:
            call.calls = call.calls._replace(weight_gradient=0)
            continue
        is_twice = call.payload.name == "output gradient" and b.trained
        copies = 2 if is_twice and not recipe_of(b.workload).scales_tensors else 1
        call.payload = b.tensor(call.payload.name, copies * call.payload.elements, b.workload.precision)


def _narrow_the_saved_input(b: Builder) -> None:
    (source,), module = b.module.inputs, b.module
    others = (each for other in b.block if other is not module for each in other.tensors)
    is_shared = any(each.name == source.name and each.lifetime == "saved" for each in others)
    if is_shared and recipe_name(b.workload) != "delayed" and not b.npu:
        # Megatron has the layer keep the 16-bit tensor that is kept anyway, and cast it again.
        _cast(b, source.elements, Calls(weight_gradient=int(b.trained)), both_ways=False)
        return
    for tensor in module.tensors:
        if tensor.lifetime == "saved" and tensor.name == source.name:
            tensor.precision = b.workload.precision
            if is_shared:
                tensor.name = f"{module.name} input"
            if b.npu and module.kind == "parallel linear" and module.name not in _ROW_PARALLEL:
                # It keeps the gathered input, uncast.
                gathered = b.tp * b.element_bytes / NARROW_BYTES[tensor.precision]
                tensor.elements = tensor.elements * np.where(b.sp, gathered, 1)


def _casts_weights_each_time(b: Builder) -> bool:
    strategy = strategy_of(b.workload)
    return bool(
        (b.npu and "reuse_quantized_weight" not in b.kept) or (strategy and not strategy.is_megatrons)
    )


def weight_elements(module: Module) -> Num:
    """Elements of the product's own weights, without a bias or an adapter."""
    return sum(each.elements * each.copies for each in module.parameters[:1])


def _copy_the_weights(b: Builder) -> None:
    """The forward product reads them by rows and the backward by columns. Each has a copy."""
    elements, precision, recipe = weight_elements(b.module), b.workload.precision, recipe_of(b.workload)
    if not b.module.parameters:
        return
    by_columns: Stored = "transposed" if recipe.scales_tensors else precision
    if _casts_weights_each_time(b):
        _cast(b, elements, Calls(forward=1), both_ways=True)
        b.save(b.tensor(f"{b.module.name} narrow weights", elements, precision))
        return
    b.module.tensors += [
        Tensor("narrow weights", elements, precision, "persistent"),
        Tensor("narrow weights by columns", elements, by_columns, "persistent"),
    ]
