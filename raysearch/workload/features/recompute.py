"""Activation recompute. Whole layers are recomputed by their place in a chunk, which `cost.stages` counts."""

from collections.abc import Sequence

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule, in_both
from raysearch.job.layouts import FULL, NO_RECOMPUTE, SELECTIVE, Num
from raysearch.job.stages import layers_by_chunk
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features import swap_attention
from raysearch.workload.features.recompute_modules import MODULE_SAVERS, listed_modules, selective_flags
from raysearch.workload.mindspeed import COUNTED_TOGETHER


def _by_block(args: Arguments) -> bool:
    return args.text("recompute-method") == "block" and args.has("recompute-num-layers")


def _recomputes_only_mlps(layout: Layout) -> bool:
    """Of a layout that is typed as its script reads. `swap_attention` then holds the recompute."""
    return layout.recompute == "full" and bool(layout.setting("swap_attention"))


def _as_written(workload: Workload, layout: Layout) -> Layout:
    """Two of MindSpeed's features fail beside the uniform method, so there all layers are counted."""
    uniform = layout.recompute == "full" and not layout.recompute_num_layers
    needs_block = layout.setting("recompute_norm") or layout.setting("recompute_in_advance")
    if not (uniform and needs_block) or workload.model.vision:
        return layout
    return layout.replace(recompute_num_layers=max(layers_by_chunk(workload.model, layout)))


class Recompute(Feature):
    """What is computed again: `none`, core attention (`selective`) or whole layers (`full`)."""

    name = "recompute"
    spelling = in_both("recompute-granularity")
    companions = (
        *("recompute-method", "recompute-num-layers", "recompute-modules", "recompute-activations"),
        *("checkpoint-activations", "moe-layer-recompute", "enable-recompute-layers-per-pp-rank"),
    )
    follows = (*COUNTED_TOGETHER, *MODULE_SAVERS)
    searched = True
    acts_on = ("core attention",)

    def values(self, job: Job) -> Sequence[int]:
        return (NO_RECOMPUTE, SELECTIVE, FULL)

    def kept(self, own: Layout, layout: Layout) -> tuple[str, ...]:
        if layout.recompute == "full":
            return ()
        same_modules = all(own.setting(name) == layout.setting(name) for name in MODULE_SAVERS)
        return self.flags if same_modules and layout.recompute == own.recompute == "selective" else ()

    def read(self, args: Arguments, layout: Layout) -> str:
        if args.has("recompute-in-bubble"):
            # It sets full recompute itself, and then skips that for most micro-batches.
            return "none"
        granularity = args.text("recompute-granularity")
        if modules := listed_modules(args):
            return "selective" if "core_attn" in modules else "none"
        is_full = granularity == "full" or args.has("checkpoint-activations")
        if not is_full or args.has(swap_attention.FLAG):
            return "none"
        return "none" if _by_block(args) and not args.number("recompute-num-layers") else "full"

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if layout.recompute != "full":
            return selective_flags(layout, given) | swap_attention.recompute_flags(layout)
        layout = _as_written(workload, layout)
        return {
            "recompute-granularity": "full",
            "recompute-method": "block" if layout.recompute_num_layers else "uniform",
            "recompute-num-layers": layout.recompute_num_layers or 1,
        }

    def completed(self, workload: Workload, layout: Layout) -> str:
        return "none" if _recomputes_only_mlps(layout) else layout.recompute

    def transform(self, b: Builder, setting: Num) -> None:
        b.checkpoint(setting == SELECTIVE)


class RecomputedLayers(Feature):
    """With full recompute, how many of each chunk's first layers; null is all. Each layout gets the fewest
    that fit."""

    name = "recompute_num_layers"
    searched, is_switch = True, False
    rules = (
        Rule(
            lambda w, x: (x.recompute_num_layers > 0) & (x.recompute != FULL),
            lambda w, x: "recompute_num_layers needs full recompute",
            harmless=True,
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> int | None:
        if layout.recompute != "full" or not _by_block(args):
            return None
        count = args.size("recompute-num-layers")
        if args.has("enable-recompute-layers-per-pp-rank") and not layout.setting("dualpipev"):
            return -(-count // layout.vpp)
        return count

    def completed(self, workload: Workload, layout: Layout) -> int | None:
        return None if _recomputes_only_mlps(layout) else layout.recompute_num_layers
