"""The layout of a run that a table records in cells, with flags for what has no column."""

from raysearch.errors import InputError
from raysearch.frameworks.layers import END_FLAGS, PER_RANK, chunks
from raysearch.frameworks.own_layout import RECOMPUTE_COUNT, with_stages
from raysearch.job import Layout, Workload
from raysearch.job.arguments import Arguments, whole_numbers
from raysearch.job.model import MAX_LAYERS
from raysearch.job.stages import (
    across_chunks,
    evenly_dealt,
    layers_by_chunk,
    splits,
    with_recomputed,
    with_sizes,
)
from raysearch.schedules.interleaved import GROUP_SIZE_FLAGS
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.rules import completed, why_illegal, without_idle_settings

_LISTS = ("pipeline-model-parallel-layout", "pipeline-num-transformer-layers", "num-layer-list")
_WITH_VALUES = (*_LISTS, "noop-layers", *END_FLAGS)
_ACCOUNTS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
_UNEVEN = "uneven-middle-stages"
_OF_THE_RING = ("ulysses_degree_in_cp", "cp_window_size")

Ends = tuple[int | None, int | None]


def _no_ops(args: Arguments) -> set[int]:
    return set(whole_numbers(text, "noop-layers")) if (text := args.get("noop-layers")) else set()


def real_layer_count(args: Arguments, count: int) -> int:
    """Of the first `count` layers. Flags such as --num-layers count the no-op layers too."""
    return count - sum(place < count for place in _no_ops(args))


def unread_stage_flags(args: Arguments) -> list[str]:
    """Those that say that the stages are uneven, and not how."""
    unread = [flag for flag in _WITH_VALUES if args.has(flag) and not args.get(flag)]
    return [*unread, _UNEVEN] if args.has(_UNEVEN) and not any(map(args.get, _LISTS)) else unread


def _between_ends(count: int, total: int, ends: Ends, is_uneven: bool) -> list[int]:
    """The chunks that have no size of their own share the rest."""
    first, last = ([] if end is None else [end] for end in ends)
    others, rest = total - len(first + last), count - sum(first + last)
    shared = evenly_dealt(rest, others) if others > 0 and rest >= 0 else []
    sizes = first + shared + last
    if (
        len(sizes) != total
        or sum(sizes) != count
        or min(sizes) < 0
        or not (is_uneven or len(set(shared)) < 2)
    ):
        given = " and ".join(
            f"{n} {end}" for n, end in zip(ends, ("first", "last"), strict=True) if n is not None
        )
        raise InputError(f"the {count} layers do not split into {total} chunks with {given}")
    return sizes


def _by_flags(layout: Layout, args: Arguments, count: int) -> Layout:
    args = args.with_("num-layers", count + len(_no_ops(args)))
    if layout.vpp > 1 or not args.get("num-layers-per-virtual-pipeline-stage"):
        args = args.without("num-layers-per-virtual-pipeline-stage")
        args = args.with_("num-virtual-stages-per-pipeline-rank", layout.vpp)
    split = chunks(args, layout.pp)
    if not split.sizes or layout.vpp not in (1, split.vpp):
        raise InputError(
            f"its flags do not split the {count} layers into pp={layout.pp} x vpp={layout.vpp} chunks"
        )
    args = args.updated({RECOMPUTE_COUNT: layout.recompute_num_layers})
    return with_stages(layout.replace(vpp=split.vpp), args)


def _with_split(workload: Workload, layout: Layout, args: Arguments, ends: Ends) -> Layout:
    count, total = workload.model.num_layers, layout.pp * layout.vpp
    if total > MAX_LAYERS or layout.pp == 1:
        return layout.replace(first_stage_layers=ends[0] or None, last_stage_layers=ends[1] or None)
    usable = args.without(*unread_stage_flags(args))
    if usable.has(*_LISTS, "noop-layers") or (usable.has(*END_FLAGS, *_ACCOUNTS) and ends == (None, None)):
        return _by_flags(layout, usable, count)
    if ends != (None, None):
        layout = with_sizes(layout, _between_ends(count, total, ends, args.has(_UNEVEN)))
    elif not len(splits(count, layout.pp, layout.vpp)):
        layout = with_sizes(layout, evenly_dealt(count, total))
    layout = completed(layout, workload, layout.world_size)
    if args.has(PER_RANK) and layout.recompute == "full" and layout.recompute_num_layers:
        sizes = layers_by_chunk(workload.model, layout)
        counts = across_chunks(layout.recompute_num_layers, layout.pp, layout.vpp, sizes)
        return with_recomputed(layout, sizes, counts.tolist())
    return layout


def recorded_layout(workload: Workload, layout: Layout, args: Arguments, ends: Ends = (None, None)) -> Layout:
    """`layout` has the cells' dimensions, and `ends` are the first and the last chunk's layers, if given.

    It is refused only if no framework would start it, with whatever flags the table may have left out.
    """
    layout = without_idle_settings(workload, layout)
    layout = _with_split(
        workload, layout.replace(vpp=DIMENSIONS["vpp"].completed(workload, layout)), args, ends
    )
    layout = completed(layout, workload, layout.world_size)
    for name in _OF_THE_RING:
        layout = layout.with_settings({name: layout.setting(name) or DIMENSIONS[name].read(args, layout)})
    if workload.micro_batches(layout) >= layout.pp:
        args = args.with_(GROUP_SIZE_FLAGS[0], layout.pp)
    if reason := why_illegal(workload, layout, ("mindspeed", args)):
        raise InputError(reason)
    return layout
