"""FP8, MXFP8 and NVFP4, as Transformer Engine and MindSpeed's copy of it run the layers' linear products."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from raysearch.errors import InputError
from raysearch.job import DTYPE_BYTES, Framework, Job, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.job.precision import NARROW_BYTES, JobPrecision
from raysearch.workload.block import Calls, Module, Operator, Tensor
from raysearch.workload.block import Precision as Stored
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.fsdp import replica_group, shard_groups
from raysearch.workload.sharding import one_of, strategy_of

_FORMATS = ("fp8-format", "fp8", "fp4-format", "fp4")
_GATHERS = ("fp8-param-gather", "fp4-param-gather")
_FP8_RECIPES = ("delayed", "tensorwise", "blockwise", "mxfp8", "mxfp8-32x32", "custom")
_REUSED_BUFFER = "reuse-grad-buf-for-mxfp8-param-ag"
PRECISION_FLAGS = (*_FORMATS, *_GATHERS, _REUSED_BUFFER, "fp8-recipe", "fp4-recipe")
_ROW_PARALLEL = ("output projection", "fc2")
# Beside a simple kernel's bandwidth. From the microbenchmarks, whose products include their input's cast.
_CAST_EFFICIENCY = 0.8


class Recipe(NamedTuple):
    reads: int
    """How often a cast reads its tensor."""
    multiple: int
    """What each side of a matrix must be a multiple of."""
    scales_tensors: bool = False
    """Whether one copy serves a product by rows and one by columns, at most after a transpose."""
    finds_maximum: bool = False
    """Whether a cast first needs the tensor's largest value, from all the ranks that have a part of it."""


_RECIPES = {
    "delayed": Recipe(1, 16, scales_tensors=True),
    "tensorwise": Recipe(2, 16, scales_tensors=True, finds_maximum=True),
    "blockwise": Recipe(1, 128),
    "mxfp8": Recipe(1, 32),
    # Its copy by columns is read apart, for a Hadamard transform.
    "nvfp4": Recipe(3, 32, finds_maximum=True),
}


def recipe_name(workload: Workload) -> str | None:
    kept = feature_settings(workload.stack.features)
    return kept.get("fp8_recipe", "delayed") if kept.get("precision") == "fp8" else kept.get("precision")


def _recipe(workload: Workload) -> Recipe:
    return _RECIPES[str(recipe_name(workload))]


def _in_flags(args: Arguments) -> str | None:
    """The recipe's name."""
    fp8, fp4 = (any(args.get(flag, "None") != "None" for flag in own) for own in (_FORMATS[:2], _FORMATS[2:]))
    if fp8 and fp4:
        raise InputError("the training command has both --fp8-format and --fp4-format")
    if not (fp8 or fp4) or args.get("transformer-impl") == "local":
        return None
    recipe = "nvfp4" if fp4 else one_of(_FP8_RECIPES, args.text("fp8-recipe", "delayed"), "--fp8-recipe")
    return {"mxfp8-32x32": "mxfp8", "custom": "tensorwise"}.get(recipe, recipe)


def precision_flags(precision: str, recipe: str | None = None) -> Flags:
    if precision == "nvfp4":
        return {"fp4-format": "e2m1"}
    return {"fp8-format": "hybrid", "fp8-recipe": "mxfp8" if precision == "mxfp8" else recipe}


def gather_flags(precision: str) -> Flags:
    return {_GATHERS[precision == "nvfp4"]: True, _REUSED_BUFFER: precision == "mxfp8"}


def layer_weight_bytes(workload: Workload) -> float:
    """Of one of a layer's weights, as Megatron's FSDP gathers it."""
    is_narrow = workload.is_narrow and "narrow_param_gather" in feature_settings(workload.stack.features)
    return NARROW_BYTES[workload.precision] if is_narrow else DTYPE_BYTES[workload.dtype]


def _is_narrow(b: Builder, module: Module) -> bool:
    if module.kind == "expert linear":
        # MindSpeed has no grouped product for that recipe.
        return "wide_experts" not in b.kept and not (b.npu and recipe_name(b.workload) == "blockwise")
    return module.kind == "parallel linear" and module.name != "output layer"


class Precision(Feature):
    """The layers' linear products run in `fp8`, `mxfp8` or `nvfp4`. Attention, routers and logits do not."""

    name = "precision"
    changes_training = comes_before_savers = True
    is_switch = False
    also_reads = _FORMATS
    acts_on = ("parallel linear", "expert linear", "update")

    def read(self, args: Arguments, layout: Layout) -> str | None:
        recipe = _in_flags(args)
        return recipe if recipe in (None, "mxfp8", "nvfp4") else "fp8"

    def note(self, args: Arguments) -> str | None:
        if args.has(*_FORMATS) and args.get("transformer-impl") == "local":
            return "--transformer-impl local has no FP8 or FP4, so the script is read as having none"
        return None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        kept = feature_settings(workload.stack.features)
        return precision_flags(kept[self.name], kept.get("fp8_recipe")) if self.name in kept else {}

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        workload, name = job.workload, recipe_name(job.workload)
        one_of(get_args(JobPrecision), feature_settings(workload.stack.features)[self.name], "precision")
        one_of(_RECIPES, name, "fp8-recipe")
        if name == "nvfp4" and job.framework == "mindspeed":
            raise InputError("MindSpeed does not train in nvfp4. Use fp8 or mxfp8")
        if name == "delayed":
            if "bf16_layers" in feature_settings(workload.stack.features):
                raise InputError("Megatron refuses --first-last-layers-bf16 with --fp8-recipe delayed")
            for saver in ("recompute_layernorm", "recompute_moe_act"):
                yield Limit(quantity=saver, most=0, because=f"FP8's delayed recipe excludes {saver}")
        yield from _whole_blocks(workload, args)

    def transform(self, b: Builder, setting: Any) -> None:
        if b.module.kind == "update":
            # Every rank casts all its weights once, unless it gathers them already cast.
            is_gathered = "narrow_param_gather" in b.kept and (setting != "mxfp8" or strategy_of(b.workload))
            if not (is_gathered or _casts_weights_each_time(b)):
                _cast(b, b.module.config, Calls(forward=1), both_ways=True)
        elif _is_narrow(b, b.module):
            _narrow_the_products(b)
            _narrow_the_gathers(b)
            _narrow_the_saved_input(b)
            _copy_the_weights(b)


def _whole_blocks(workload: Workload, args: Arguments) -> Iterator[Limit]:
    """Each rank's part of a matrix must be whole blocks. The script vouches for its own degrees."""
    model, length, multiple = workload.model, workload.seq_length, _recipe(workload).multiple

    def whole(quantity: str, size: int, own: int | None, what: str, *where: Limit) -> Limit:
        # Blocks of 128 may be padded, as they are for a size that is no multiple even before it is split.
        step = math.gcd(size, multiple)
        because = f"{workload.precision} needs each rank's part of {what} to be a multiple of {step}"
        as_it_is = (Limit(quantity=quantity, least=own, most=own, because=because),) if own else ()
        return Limit(quantity=quantity, divides=size // step, where=where, unless=as_it_is, because=because)

    tp = args.number("tensor-model-parallel-size")
    for what, width in _split_widths(model).items():
        yield whole("tp", width, tp, f"{what} width of {width:,}")
    if model.experts:
        etp, width = args.number("expert-tensor-parallel-size") or tp, model.experts.ffn_hidden_size
        yield whole("expert_tp", width, etp, f"an expert's width of {width:,}")
    cp, with_sp = (
        args.number("context-parallel-size"),
        Limit(quantity="sequence_parallel", least=1, because=""),
    )
    yield whole("cp", length, cp, "a sequence")
    yield whole("tp_cp", length, tp and tp * (cp or 1), "a sequence", with_sp)


def _split_widths(model: Model) -> dict[str, int]:
    heads, latent = model.num_attention_heads, model.latent_attention
    widths = {
        "the MLP's": model.ffn_hidden_size if model.dense_layers else 0,
        "the shared experts'": model.experts.shared_ffn_hidden_size if model.experts else 0,
        "attention's": heads * (latent.v_head_dim if latent else model.head_width),
        "the projection's": 0 if latent else (heads + 2 * model.kv_heads) * model.head_width,
    }
    return {what: width for what, width in widths.items() if width}


def _stream(b: Builder, moved_bytes: Num, calls: Calls, precision: Any) -> None:
    b.module.operators.append(Operator("stream", (moved_bytes / _CAST_EFFICIENCY,), precision, calls))


def _cast(b: Builder, elements: Num, calls: Calls, both_ways: bool) -> None:
    """`both_ways` if one product reads the tensor by rows and another by columns."""
    recipe, precision = _recipe(b.workload), b.workload.precision
    copies = 2 if both_ways and not recipe.scales_tensors else 1
    _stream(
        b, elements * (recipe.reads * b.element_bytes + copies * NARROW_BYTES[precision]), calls, precision
    )
    if both_ways and recipe.scales_tensors:
        _stream(b, elements, calls, "transposed")


def _narrow_the_products(b: Builder) -> None:
    """A linear layer casts its input and its output's gradient. Its results are 16 bits wide."""
    product, recipe = b.module.operators[0], _recipe(b.workload)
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
        _stream(b, 2 * (outputs if is_row else inputs), Calls(weight_gradient=is_gathered), "transposed")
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
        copies = 2 if is_twice and not _recipe(b.workload).scales_tensors else 1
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


def _weights(module: Module) -> Num:
    """Elements of the product's own weights, without a bias or an adapter."""
    return sum(each.elements * each.copies for each in module.parameters[:1])


def _copy_the_weights(b: Builder) -> None:
    """The forward product reads them by rows and the backward by columns. Each has a copy."""
    elements, precision, recipe = _weights(b.module), b.workload.precision, _recipe(b.workload)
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


class Fp8Recipe(Feature):
    """How FP8 is scaled, if not `delayed`: `tensorwise` or `blockwise`."""

    name = "fp8_recipe"
    changes_training, is_switch = True, False
    also_reads = ("fp8-recipe",)

    def read(self, args: Arguments, layout: Layout) -> str | None:
        return recipe if (recipe := _in_flags(args)) in ("tensorwise", "blockwise") else None


class NarrowParamGather(Feature):
    """The linear layers' weights are kept only in FP8 or FP4, and gathered so. MXFP8's travel in 16 bits."""

    name = "narrow_param_gather"
    changes_training = True
    also_reads = (*_GATHERS, _REUSED_BUFFER)
    acts_on = ("gather weights",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        # Megatron switches it off beside FSDP2.
        return args.has(*_GATHERS) and bool(_in_flags(args)) and not args.has("use-torch-fsdp2")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_on = layout.setting(self.name)
        return gather_flags(workload.precision) | {"use-distributed-optimizer": True} if is_on else {}

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if not (args.has(*_GATHERS) or strategy_of(job.workload)):
            yield Limit(quantity="zero_stage", least=1, because="gathering narrow weights needs ZeRO-1")

    def transform(self, b: Builder, setting: Num) -> None:
        if b.workload.precision not in NARROW_BYTES or b.workload.precision == "mxfp8":
            return
        # Each stage is taken to have an embedding or an output layer, as the slowest ones do.
        tables = 1 + (b.x.pp == 1) * (not b.model.tied_embeddings)
        wide = tables * b.model.padded_vocab_size(b.tp) / b.tp * b.model.hidden_size
        saved = 1 - NARROW_BYTES[b.workload.precision] / b.element_bytes
        for call in b.module.collectives:
            narrow = np.maximum(call.payload.elements - wide, 0)
            call.payload = replace(call.payload, elements=call.payload.elements - saved * narrow)
            # Only the first has the dense weights.
            wide = 0

    def finish(self, b: Builder, setting: Num) -> None:
        """After FSDP has added its gathers."""
        strategy = strategy_of(b.workload)
        is_sharded = bool(strategy and strategy.stage == 3)
        gathers = [
            call for call in b.block.named("gather and scatter").collectives if call.kind == "all_gather"
        ]
        for module in b.block:
            copies = [each for each in module.tensors if each.name.startswith("narrow weights")]
            if not copies:
                continue
            b.module, elements = module, _weights(module)
            module.tensors.append(dropped := Tensor("weights", -elements, b.workload.dtype, "persistent"))
            if not is_sharded:
                continue
            shards = np.maximum(shard_groups(b, replica_group(b, module.kind == "expert linear"))[0].size, 1)
            for tensor in (*copies, dropped):
                tensor.elements = tensor.elements / shards
            if _recipe(b.workload).scales_tensors:
                # The transposed copy is made for each backward pass, and freed.
                copies[1].elements = 0
                _stream(b, 2 * elements, Calls(input_gradient=1), "transposed")
            # A block's narrow weights are all dense or all experts', which have the later gather.
            for call in gathers[-1:] if module.kind == "expert linear" else gathers[:1]:
                saved = 1 - NARROW_BYTES[b.workload.precision] / b.element_bytes
                call.payload.elements = call.payload.elements - saved * elements


class Bf16Layers(Feature):
    """How many of the first layers and of the last keep their products in 16 bits, as in `1+1`."""

    name = "bf16_layers"
    changes_training, is_switch = True, False
    also_reads = ("first-last-layers-bf16", "num-layers-at-start-in-bf16", "num-layers-at-end-in-bf16")

    def read(self, args: Arguments, layout: Layout) -> str | None:
        counts = (max(args.number(flag, default=1), 0) for flag in self.also_reads[1:])
        return "+".join(map(str, counts)) if args.has(self.also_reads[0]) and _in_flags(args) else None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if self.name not in feature_settings(workload.stack.features):
            return {}
        return dict(zip(self.also_reads, (True, *map(str, bf16_layers(workload))), strict=True))


def bf16_layers(workload: Workload) -> tuple[int, int]:
    """At the start, and at the end."""
    first, _, last = str(feature_settings(workload.stack.features).get("bf16_layers", 0)).partition("+")
    last = last or first
    if not (first.isdecimal() and last.isdecimal()):
        raise InputError("bf16-layers takes the first layers and the last, as in bf16-layers=1+1")
    return int(first), int(last)


class WideExperts(Feature):
    """The routed experts' products stay in 16 bits."""

    name = "wide_experts"
    spelling = {"mindspeed": "no-use-gmm-fp8"}
    changes_training = True

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("no-use-gmm-fp8") and bool(_in_flags(args))


class ReuseQuantizedWeight(Feature):
    """MindSpeed casts the weights once in a step, and not for each micro-batch, which then keeps its own."""

    name = "reuse_quantized_weight"
    spelling = {"mindspeed": "fp8-reuse-quantized-weight"}
