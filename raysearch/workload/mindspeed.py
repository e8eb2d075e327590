"""What MindSpeed's savers have in common: how they count layers, and where the search may not add them.

A saver that the script has is trusted beside its other flags, since the user's release may take more than
the one that was read.
"""

import re
from collections.abc import Iterator

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Dimension, Rule
from raysearch.job.limit import Limit

PER_STAGE = "enable-recompute-layers-per-pp-rank"
COUNTED_TOGETHER = (
    *("pp", "vpp", "first_stage_layers", "last_stage_layers", "language_layers", "recomputed_layers"),
    *("recompute", "recompute_num_layers", "recompute_in_advance"),
    *("swap_attention", "swap_attention_num_layers", "swap_attention_mlp_layers"),
    *("recompute_norm", "recompute_norm_num_layers", "recompute_activation_function_num_layers"),
)
"""The flags of each depend on the others, so all are written anew when one changes."""

OTHER_LAYERS = (
    r"use-legacy-models|optimization-level [01]|ai-framework (?!pytorch).*|mtp-spec .*|tp-2d|use-nd-matmul"
    r"|spec (?!\S*\.(qwen3|deepseek|bailing|plm|phi35_moe|qwen2_moe|gpt_layer)_specs?\b).*"
    r"|lora-target-modules .*|enable-mhc|n-hash-layers .*|share-kvstates|enable-dsa-indexer|fp8-format .*"
    r"|recompute-in-bubble|adaptive-(recompute|memory).*|smart-swap|swap-layer-input|use-nanopipe"
    r"|compress-(dense|activation) .*|layerwise-disaggregated-training|moe-layer-recompute"
    r"|recompute-modules (?!core_attn$).*"
    # MindSpeed divides by the layers of a chunk, which only the other spelling gives it.
    r"|num-virtual-stages-per-pipeline-rank .*|pipeline-(model-parallel-layout|num-transformer-layers) .*"
)
"""Flags that replace the layers, or manage their activations, in a way that no saver of those is made for."""
OTHER_OPTIMIZERS = (
    r"optimizer (?!adam$).*|optimizer-selection (?!fused_adamw$).*|optimizer-cpu-offload|virtual-optimizer.*"
    r"|use-precision-aware-optimizer|o2-(optimizer|gradient)|quant-(states|grads).*|compress-optimizer"
    r"|use-(custom|megatron)-fsdp|use-torch-fsdp2|enable-zero3|layerzero|deepspeed|fp8-param-gather"
    r"|num-distributed-optimizer-instances (?!1$).*|enable-(high-availability|elastic-training)"
    r"|lora-target-modules .*|use-legacy-models|optimization-level [01]|ai-framework (?!pytorch).*"
    r"|layerwise-disaggregated-training"
)
"""Flags beside which the optimizer is not the one that MindSpeed's savers of its state patch."""


def at_least(quantity: str, least: int = 1) -> Limit:
    """A condition of another limit."""
    return Limit(quantity=quantity, least=least, because="")


def at_most(quantity: str, most: int) -> Limit:
    return Limit(quantity=quantity, most=most, because="")


_PARTLY_RECOMPUTED = (at_least("recompute_num_layers"), at_least("listed_recompute"))
# MindSpeed finds a layer's place in its chunk as if all chunks were equal. Interleaved ones are, with their
# no-op layers, but where the layers are listed those may come first.
_UNEVEN = ((at_least("first_stage_layers"), at_most("vpp", 1)), (at_least("listed_stages"),))


def not_where(feature: Dimension, what: str, *conditions: Limit, most: int = 0) -> Limit:
    """`what` names the layouts that are within all the conditions."""
    because = f"{feature.name.replace('_', ' ')} is not searched beside {what}"
    return Limit(quantity=feature.name, most=most, where=conditions, because=because)


def not_on_uneven_stages(feature: Dimension, what: str = "", *conditions: Limit) -> Iterator[Limit]:
    for uneven in _UNEVEN:
        yield not_where(feature, f"{what} uneven stages".strip(), *conditions, *uneven)


def not_added(feature: Dimension, args: Arguments, what: str) -> Iterator[Limit]:
    if not args.has(*feature.spelling.values()):
        yield not_where(feature, what)


def not_added_beside(feature: Dimension, args: Arguments, *patterns: str) -> Iterator[Limit]:
    """A pattern matches a flag without its dashes, and then its values."""
    pattern = re.compile("|".join(patterns))
    for flag in args:
        if pattern.fullmatch(" ".join((flag, *args.values(flag)))):
            yield from not_added(feature, args, f"--{flag}")


def not_added_to_sharded_checkpoints(feature: Dimension, args: Arguments) -> Iterator[Limit]:
    """Savers of the optimizer's state patch only how the `torch` format gathers and scatters it."""
    if args.has("save", "load") and args.get("ckpt-format") != "torch":
        yield from not_added(feature, args, "checkpoints without --ckpt-format torch")


def of_discarded_outputs(saver: Dimension, args: Arguments) -> Iterator[Limit]:
    """The limits of a saver that acts on the layers after those that are recomputed whole."""
    yield from not_added_beside(saver, args, OTHER_LAYERS)
    yield not_where(saver, "selective recompute", at_least("selective"))
    for partly in _PARTLY_RECOMPUTED:
        yield from not_on_uneven_stages(saver, "recompute of some layers of", partly)
        if args.has("schedules-method"):
            yield not_where(saver, "recompute of some of dualpipev's layers", partly)


def of_layer_count(count: Dimension, job: Job, args: Arguments) -> Iterator[Limit]:
    """Where a count would cover other layers than it is predicted with."""
    if job.framework == "mindspeed":
        yield from not_added_beside(count, args, r"schedules-method .*|noop-layers .*|moe-fb-overlap")
        yield from not_on_uneven_stages(count)
        yield not_where(count, "recompute that differs by chunk", at_least("listed_recompute"))


def only_with(name: str, saver: str, value: int = 1) -> Rule:
    """For a layer count, which means something only beside this value of its saver."""
    setting = saver if value == 1 else f"{saver}={value}"
    return Rule(
        lambda w, x: (x.column(name) > 0) & (x.column(saver) != value),
        lambda w, x: f"{name} needs {setting}",
        harmless=True,
    )


def layers_of_a_chunk(args: Arguments, flag: str, layout: Layout) -> int:
    """The count that this flag gives each chunk, or 0 without it."""
    count = min(max(args.number(flag, default=0), 0), 2**24)
    return count and max(count // (layout.vpp if args.has(PER_STAGE) else 1), 1)
