"""FP8, MXFP8 and NVFP4: their flags, and the layouts that they allow."""

import math
from collections.abc import Iterator
from typing import Any

from raysearch.errors import InputError
from raysearch.job import DTYPE_BYTES, Framework, Job, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.limit import Limit
from raysearch.job.precision import FP8_RECIPES, NARROW_BYTES
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.narrow_linear import (
    cast_the_weights,
    is_narrow,
    narrow_the_layer,
)
from raysearch.workload.recipes import recipe_name, recipe_of
from raysearch.workload.sharding import one_of

_FORMATS = ("fp8-format", "fp8", "fp4-format", "fp4")
GATHERS = ("fp8-param-gather", "fp4-param-gather")
_FP8_RECIPES = (*FP8_RECIPES, "mxfp8", "mxfp8-32x32", "custom")
REUSED_BUFFER = "reuse-grad-buf-for-mxfp8-param-ag"
PRECISION_FLAGS = (*_FORMATS, *GATHERS, REUSED_BUFFER, "fp8-recipe", "fp4-recipe")
_MC2 = ("use-ascend-mc2", "use-mc2")
_COC = ("use-ascend-coc", "coc-fused-kernel", "coc-mode", "coc-parallel-num")
_USERBUFFERS = ("tp-comm-overlap", "tp-comm-overlap-cfg")
TP_OVERLAP_FLAGS = (*_MC2, *_COC, *_USERBUFFERS)
_NO_USERBUFFERS = ("blockwise", "nvfp4")


def overlaps_refused_with(recipe: str | None) -> tuple[str, ...]:
    """CoC excludes Transformer Engine's layers, MC2 takes only MXFP8, and Userbuffers lack two recipes."""
    return (*_COC, *(() if recipe == "mxfp8" else _MC2), *(_USERBUFFERS if recipe in _NO_USERBUFFERS else ()))


def recipe_in(args: Arguments) -> str | None:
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


def gather_flags(precision: str, can_reuse: bool) -> Flags:
    """megatron-core 0.12, and so MindSpeed, cannot reuse the gradients' buffer."""
    return {GATHERS[precision == "nvfp4"]: True, REUSED_BUFFER: precision == "mxfp8" and can_reuse}


def layer_weight_bytes(workload: Workload) -> float:
    """Of one of a layer's weights, as Megatron's FSDP gathers it."""
    is_cast = workload.is_narrow and "narrow_param_gather" in feature_settings(workload.stack.features)
    return NARROW_BYTES[workload.precision] if is_cast else DTYPE_BYTES[workload.dtype]


class Precision(Feature):
    """The layers' linear products run in `fp8`, `mxfp8` or `nvfp4`. Attention, routers and logits do not."""

    name = "precision"
    changes_training = comes_before_savers = True
    is_switch = False
    also_reads = _FORMATS
    acts_on = ("parallel linear", "expert linear", "update")

    def read(self, args: Arguments, layout: Layout) -> str | None:
        recipe = recipe_in(args)
        return recipe if recipe in (None, "mxfp8", "nvfp4") else "fp8"

    def note(self, args: Arguments) -> str | None:
        if args.has(*_FORMATS) and args.get("transformer-impl") == "local":
            return (
                "--transformer-impl local has no FP8 or FP4, so the script is read as having none. "
                "MindSpeed refuses the two together"
            )
        return None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        kept = feature_settings(workload.stack.features)
        return precision_flags(kept[self.name], kept.get("fp8_recipe")) if self.name in kept else {}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        other = GATHERS[workload.precision != "nvfp4"]
        return f"{other} is not for {workload.precision}" if flags.has(other) else None

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        workload, name = job.workload, recipe_name(job.workload)
        if name == "nvfp4" and job.framework == "mindspeed":
            raise InputError("MindSpeed does not train in nvfp4. Use fp8 or mxfp8")
        if name == "delayed":
            if "bf16_layers" in feature_settings(workload.stack.features):
                raise InputError("Megatron refuses --first-last-layers-bf16 with --fp8-recipe delayed")
            for saver in ("recompute_layernorm", "recompute_moe_act"):
                yield Limit(quantity=saver, most=0, because=f"FP8's delayed recipe excludes {saver}")
        if name in _NO_USERBUFFERS and job.framework == "megatron" and not args.has(*_USERBUFFERS):
            yield Limit(
                quantity="tp_overlap", most=0, because=f"Transformer Engine has no tp overlap in {name}"
            )
        yield from _whole_blocks(workload, args)

    def transform(self, b: Builder, setting: Any) -> None:
        if b.module.kind == "update":
            cast_the_weights(b)
        elif is_narrow(b, b.module):
            narrow_the_layer(b)


def _whole_blocks(workload: Workload, args: Arguments) -> Iterator[Limit]:
    """Each rank's part of a matrix must be whole blocks. The script vouches for its own degrees."""
    model, length, multiple = workload.model, workload.seq_length, recipe_of(workload).multiple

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
    has_mlp = model.dense_layers or (model.experts and model.experts.shortcut)
    widths = {
        "the MLP's": model.ffn_hidden_size if has_mlp else 0,
        "the shared experts'": model.experts.shared_ffn_hidden_size if model.experts else 0,
        "attention's": heads * (latent.v_head_dim if latent else model.head_width),
        "the projection's": 0 if latent else (heads + 2 * model.kv_heads) * model.head_width,
    }
    for name, mixer in (("the delta net's", model.delta_net), ("Mamba's", model.mamba)):
        if mixer:
            widths |= {f"{name} projection's": mixer.projection_size, f"{name} inner": mixer.inner_size}
    return {what: width for what, width in widths.items() if width}


class Fp8Recipe(Feature):
    """How FP8 is scaled, if not `delayed`: `tensorwise` or `blockwise`."""

    name = "fp8_recipe"
    changes_training, is_switch = True, False
    also_reads = ("fp8-recipe",)

    def read(self, args: Arguments, layout: Layout) -> str | None:
        return recipe if (recipe := recipe_in(args)) in ("tensorwise", "blockwise") else None


class Bf16Layers(Feature):
    """How many of the first layers and of the last keep their products in 16 bits, as in `1+1`."""

    name = "bf16_layers"
    changes_training, is_switch = True, False
    also_reads = ("first-last-layers-bf16", "num-layers-at-start-in-bf16", "num-layers-at-end-in-bf16")

    def read(self, args: Arguments, layout: Layout) -> str | None:
        counts = (max(args.number(flag, default=1), 0) for flag in self.also_reads[1:])
        return "+".join(map(str, counts)) if args.has(self.also_reads[0]) and recipe_in(args) else None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if self.name not in feature_settings(workload.stack.features):
            return {}
        return dict(zip(self.also_reads, (True, *map(str, bf16_layers(workload))), strict=True))

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """Megatron's own check covers the flags, and this the word."""
        layers = max(bf16_layers(job.workload))
        if layers and job.workload.precision != "nvfp4" and not args.has(self.also_reads[0]):
            most, because = (
                job.workload.model.num_layers // layers,
                f"bf16-layers needs {layers} layers a stage",
            )
            yield Limit(quantity="pp", most=most, because=because)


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
        return args.has("no-use-gmm-fp8") and bool(recipe_in(args))


class ReuseQuantizedWeight(Feature):
    """MindSpeed casts the weights once in a step, and not for each micro-batch, which then keeps its own."""

    name = "reuse_quantized_weight"
    spelling = {"mindspeed": "fp8-reuse-quantized-weight"}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        return None if workload.is_narrow else "fp8-reuse-quantized-weight needs --precision"
