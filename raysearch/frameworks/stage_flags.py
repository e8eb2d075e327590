"""A split of the layers, and what each chunk recomputes, as the flags that the framework has for them."""

from collections.abc import Iterator
from operator import add

import numpy as np

from raysearch.frameworks.hybrid import Pattern
from raysearch.frameworks.layers import PER_RANK
from raysearch.frameworks.validation.check import NOT_INTERLEAVED, Training, condition
from raysearch.frameworks.versions import Version
from raysearch.job import Job, Layout, Model
from raysearch.job.arguments import Flags
from raysearch.job.layout import LISTS
from raysearch.job.layouts import Layouts
from raysearch.job.limit import Limit
from raysearch.job.stages import layers_by_chunk, leading_no_ops, shared_counts
from raysearch.space.limits import dense_layers_first

STAGE_FLAGS = (
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"),
    *("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split"),
    *("pipeline-model-parallel-layout", "pipeline-num-transformer-layers", "num-layer-list", "noop-layers"),
)
"""The flags that split the layers across the stages."""
# The scale at which weights start counts no-op layers. One more for every eight layers lowers it by 6%.
_LAYERS_FOR_A_NO_OP = 8


def spells_any_interleaving(version: Version, model: Model) -> bool:
    """Whether it has flags for chunks of any size."""
    places_mtp = not model.mtp_layers or version.releases[0] >= 14
    return version.accepts("noop-layers") or (
        version.accepts("pipeline-model-parallel-layout") and places_mtp
    )


def _is_interleaved(layout: Layout) -> bool:
    return layout.vpp > 1 and not layout.setting("dualpipev")


def _layout_string(model: Model, sizes: list[int]) -> Flags:
    """E is the embedding, t a layer, m multi-token prediction and L the loss."""
    chunks = "|".join("t" * size for size in sizes)
    return {"pipeline-model-parallel-layout": f"E{chunks}{'m' * model.mtp_layers}L"}


def _no_op_flags(layout: Layout, sizes: list[int], dense: int) -> Flags:
    """No-op layers count in --num-layers and --first-k-dense-replace."""
    first = leading_no_ops(Layouts.of([layout]), np.array([sizes]))[0].tolist()
    size = max(map(add, first, sizes))
    real = [chunk * size + first[chunk] + n for chunk, count in enumerate(sizes) for n in range(count)]
    padded = size * len(sizes)
    flags: Flags = {
        "num-layers-per-virtual-pipeline-stage": _is_interleaved(layout) and size,
        "num-layers": padded,
        "noop-layers": ",".join(map(str, sorted(set(range(padded)) - set(real)))),
    }
    is_moved = 0 < dense <= len(real) and real[dense - 1] >= dense
    return flags | ({"first-k-dense-replace": real[dense - 1] + 1} if is_moved else {})


def _end_flags(sizes: list[int]) -> Flags:
    # Given both for two stages, Megatron 0.12 divides by the zero stages that are left.
    last = len(sizes) > 2 and sizes[-1]
    return {"decoder-first-pipeline-num-layers": sizes[0], "decoder-last-pipeline-num-layers": last}


def _split_flags(version: Version, model: Model, layout: Layout, sizes: list[int]) -> Flags:
    if len(set(sizes)) == 1 and not layout.first_stage_layers:
        return {"num-layers-per-virtual-pipeline-stage": _is_interleaved(layout) and sizes[0]}
    dense, by_ends = dense_layers_first(model), not layout.language_layers
    if layout.vpp == 1 and version.accepts("num-layer-list"):
        # MindSpeed-LLM wants the mean stage to be more than the dense layers. No-op layers count towards it.
        if model.num_layers // layout.pp > dense:
            return {"num-layer-list": ",".join(map(str, sizes))}
    elif layout.vpp == 1 and by_ends:
        return _end_flags(sizes)
    if by_ends and not spells_any_interleaving(version, model) and min(sizes) == sizes[1] - 1:
        return {
            "num-layers-per-virtual-pipeline-stage": sizes[1],
            "account-for-embedding-in-pipeline-split": sizes[0] < sizes[1],
            "account-for-loss-in-pipeline-split": sizes[-1] < sizes[1],
        }
    if version.accepts("noop-layers"):
        return _no_op_flags(layout, sizes, dense)
    return _layout_string(model, sizes)


def stage_flags(version: Version, model: Model, layout: Layout) -> Flags:
    """They override what the dimensions write."""
    sizes = layers_by_chunk(model, layout)
    if not layout.recomputed_layers:
        return _split_flags(version, model, layout, sizes)
    if count := int(shared_counts(Layouts.of([layout]), np.array([sizes]))[0]):
        return _split_flags(version, model, layout, sizes) | {"recompute-num-layers": count, PER_RANK: True}
    flags = _no_op_flags(layout, sizes, dense_layers_first(model))
    return flags | {"recompute-num-layers": max(layout.recomputed_layers), PER_RANK: False}


def hybrid_stage_flags(
    pattern: Pattern, model: Model, layout: Layout, has_bars: bool
) -> tuple[Pattern, Flags]:
    """Older releases take no bars, so the pattern gets them only if it had some, or nothing else does."""
    sizes = layers_by_chunk(model, layout)
    if has_bars or layout.vpp > 1 or layout.language_layers:
        return pattern.split(sizes), {}
    return pattern, _end_flags(sizes) if layout.first_stage_layers else {}


def list_limits(job: Job, t: Training) -> Iterator[Limit]:
    """Which lists of layers can be written. A script's own needs no writing, so `--fix` may name it."""
    model, version = t.workload.model, t.version

    def unless_own(name: str, quantity: str, because: str) -> Iterator[Limit]:
        if job.fix.get(name) != t.layout.setting(name):
            yield Limit(quantity=quantity, most=0, because=because)

    if not spells_any_interleaving(version, model):
        because = "this release of megatron-core cannot give every chunk its own number of layers"
        yield from unless_own("language_layers", "listed_stages", because)
    elif t.args.has("moe-zero-memory-num-layers", "recompute-in-bubble"):
        yield from unless_own("language_layers", "listed_stages", "the script's schedule needs equal chunks")
    if not version.accepts("noop-layers") or not t.workload.stack.fused_kernels:
        because = "only MindSpeed can recompute more layers in one chunk than in another"
        yield from unless_own("recomputed_layers", "listed_recompute", because)
    if version.accepts("noop-layers") and not job.fix.keys() & set(LISTS):
        most = model.num_layers // _LAYERS_FOR_A_NO_OP
        plain = (NOT_INTERLEAVED, condition("one count of recomputed layers", "listed_recompute", most=0))
        because = f"over {most} no-op layers would change how the weights start"
        unless = plain if version.accepts("num-layer-list") else ()
        yield Limit(quantity="no_ops_of_lists", most=most, unless=unless, because=because)
