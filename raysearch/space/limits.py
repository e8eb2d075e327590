"""A job's limits as rules."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType

import numpy as np

from raysearch.job import Job, Layout, Model, Workload
from raysearch.job.dimension import Rule
from raysearch.job.layout import WORDS
from raysearch.job.layouts import Ints, Layouts, Mask, Num, coded, columns_read
from raysearch.job.limit import Limit
from raysearch.job.stages import SPLIT, chunk_ends, chunk_sizes, layers_in_chunks, leading_no_ops, splits


def _shortfalls(w: Workload, x: Layouts) -> tuple[Num, Num]:
    """How many layers fewer than the others the first and the last interleaved chunk have."""
    first, middle, last = chunk_sizes(w.model.num_layers, x)
    if x.lists_stages.any():
        # Of listed chunks, the shortest before the last stands for the first.
        before_last = np.arange(x.language_layers.shape[1]) < (x.pp * x.vpp - 1)[:, None]
        shortest = np.where(before_last, x.language_layers, w.model.num_layers).min(1)
        first, middle = np.where(x.lists_stages, (shortest, x.language_layers.max(1)), (first, middle))
    return (x.vpp > 1) * abs(middle - first), (x.vpp > 1) * abs(middle - last)


def dense_layers_first(model: Model) -> int:
    """Those before the first layer of experts, which --first-k-dense-replace counts. 0 with no experts."""
    return [kind.mlp for kind in model.layer_kinds].index("experts") if model.experts else 0


def _stage_beyond_dense(w: Workload, x: Layouts) -> Num:
    """A stage's mean layers less the leading dense ones, both with the no-op layers that fill a chunk."""
    first, middle, last = chunk_sizes(w.model.num_layers, x)
    dense, mean = dense_layers_first(w.model), w.model.num_layers // x.pp
    padded = middle * x.vpp - dense - (dense > first) * (middle - first)
    is_padded = (x.vpp > 1) | ((mean <= dense) & (np.maximum(first, last) <= middle))
    beyond = np.where(is_padded, padded, mean - dense)
    if (listed := _has_lists(x)).any():
        sizes, first, size = _with_no_ops(w, x)
        chunk, row = (sizes.cumsum(1) < dense).sum(1), np.arange(len(x))
        place = chunk * size + first[row, chunk] + dense - (sizes.cumsum(1) - sizes)[row, chunk]
        is_padded = (x.vpp > 1) | (mean <= dense) | x.recomputed_layers.any(1)
        beyond = np.where(listed, np.where(is_padded, size * x.vpp - place, mean - dense), beyond)
    return beyond


def _first_end(w: Workload, x: Layouts) -> Num:
    """To a limit, a listed split is uneven, and none of those that two ends name."""
    return np.where(x.lists_stages & (not w.model.vision), w.model.num_layers, x.first_stage_layers)


def _has_lists(x: Layouts) -> Mask:
    return np.asarray(x.lists_stages | x.recomputed_layers.any(1))


def _with_no_ops(w: Workload, x: Layouts) -> tuple[Ints, Ints, Ints]:
    """Each chunk's layers, the no-ops before them, and the size to which no-ops would fill every chunk."""
    sizes = layers_in_chunks(w.model, x)
    first = leading_no_ops(x, sizes)
    return sizes, first, (first + sizes).max(1)


def _no_ops_of_lists(w: Workload, x: Layouts) -> Num:
    if not _has_lists(x).any():
        return np.zeros(len(x), np.int64)
    _, first, size = _with_no_ops(w, x)
    return (size * x.pp * x.vpp - w.model.num_layers) * (x.lists_stages | first.any(1))


def _uses_layer_list(w: Workload, x: Layouts) -> Mask:
    """Whether an uneven split is written for MindSpeed-LLM as --num-layer-list, and not with no-op layers."""
    is_long_enough = w.model.num_layers // x.pp > dense_layers_first(w.model)
    return np.asarray((x.vpp == 1) & is_long_enough & ~x.recomputed_layers.any(1))


def _dense_layers_lost(w: Workload, x: Layouts) -> Num:
    """MindSpeed-LLM numbers the second stage's layers as if the first were of the mean size."""
    first, _, _ = chunk_sizes(w.model.num_layers, x)
    return np.maximum(dense_layers_first(w.model) - first, 0) * _uses_layer_list(w, x)


def _renumbering(w: Workload, x: Layouts) -> Num:
    """The greatest common divisor of how far MindSpeed-LLM's number of each layer is from its place.

    Multi-token prediction takes after the last layer, even if that is a no-op.
    """
    sizes, first, size = _with_no_ops(w, x)
    is_list = _uses_layer_list(w, x)
    stride = np.where(is_list, w.model.num_layers // x.pp, size)
    shifts = np.arange(sizes.shape[1]) * stride[:, None] + first - (sizes.cumsum(1) - sizes)
    padding = (size * x.pp * x.vpp - w.model.num_layers) * ~is_list * bool(w.model.mtp_layers)
    return np.asarray(np.gcd(np.gcd.reduce(shifts * (sizes > 0), axis=1), padding))


def _chunks_without_indexer(w: Workload, x: Layouts) -> Num:
    """How many chunks have a layer that shares the keys which a layer of an earlier chunk chose."""
    needs_earlier = [False]
    for kind in reversed(w.model.layer_kinds):
        needs_earlier.append(kind.mixer == "sparse_shared" or (kind.mixer != "sparse" and needs_earlier[-1]))
    ends = np.clip(chunk_ends(w.model, x), 0, w.model.num_layers)
    return np.asarray(np.array(needs_earlier[::-1])[ends].sum(1))


# Stored results hold these names. Those that read the split of the layers may read only the pipeline too.
_DERIVED: Mapping[str, Callable[[Workload, Layouts], Num]] = MappingProxyType(
    {
        "tp_ep": lambda w, x: x.tp * x.ep,
        "tp_cp": lambda w, x: x.tp * x.cp,
        "expert_tp": lambda w, x: x.expert_tp,
        "expert_tp_ep": lambda w, x: x.expert_tp * x.ep,
        "expert_dp": lambda w, x: x.expert_dp,
        "other_expert_dp": lambda w, x: x.expert_dp != x.dp,
        "etp_differs": lambda w, x: x.expert_tp != x.tp,
        "replicas": lambda w, x: x.dp * x.cp,
        "unsharded_replicas": lambda w, x: np.where(x.zero_stage, 1, x.dp * x.cp),
        "uneven_interleaving": lambda w, x: (x.vpp > 1) & ((x.first_stage_layers > 0) | x.lists_stages),
        "first_stage_layers": _first_end,
        "listed_stages": lambda w, x: x.lists_stages,
        "listed_recompute": lambda w, x: x.recomputed_layers.any(1),
        "no_ops_of_lists": _no_ops_of_lists,
        "first_chunk_shortfall": lambda w, x: _shortfalls(w, x)[0],
        "end_chunk_shortfall": lambda w, x: np.maximum(*_shortfalls(w, x)),
        "stage_beyond_dense": _stage_beyond_dense,
        "dense_layers_lost": _dense_layers_lost,
        "renumbering": _renumbering,
        "chunks_without_indexer": _chunks_without_indexer,
        "samples_at_once": lambda w, x: x.dp * x.micro_batch_size,
        "samples_in_a_round": lambda w, x: x.dp * x.micro_batch_size * x.pp,
        "micro_batches": lambda w, x: w.micro_batches(x),
        "rounds": lambda w, x: w.micro_batches(x) // x.pp,
    }
)


def _quantity(name: str, workload: Workload, x: Layouts) -> Num:
    """A derived one, or a dimension, or whether a layout has a dimension's word, such as `ring`."""
    if name in _DERIVED:
        return _DERIVED[name](workload, x)
    owner = next((dimension for dimension, words in WORDS.items() if name in words), None)
    return x.column(owner) == coded(owner, name) if owner else x.column(name)


def _outside(limit: Limit, workload: Workload, x: Layouts) -> Mask:
    values = np.asarray(_quantity(limit.quantity, workload, x), np.int64)
    outside = values < limit.least
    if limit.most is not None:
        outside |= values > limit.most
    if limit.divides is not None:
        outside |= limit.divides % np.maximum(values, 1) != 0
    if limit.multiple_of:
        outside |= values % limit.multiple_of != 0
    if limit.where:
        outside &= _within(limit.where, workload, x)
    if limit.unless:
        outside &= ~_within(limit.unless, workload, x)
    return outside


def _within(limits: Iterable[Limit], workload: Workload, x: Layouts) -> Mask:
    within = np.ones(len(x), bool)
    for limit in limits:
        within &= ~_outside(limit, workload, x)
    return within


def _as_rule(limit: Limit) -> Rule:
    return Rule(partial(_outside, limit), lambda workload, layout: limit.because)


def limit_rules(job: Job) -> list[Rule]:
    return list(map(_as_rule, job.limits))


def within_limits(job: Job, x: Layouts) -> Mask:
    return _within(job.limits, job.workload, x)


def broken_limits(limits: Iterable[Limit], workload: Workload, layout: Layout) -> list[Limit]:
    row = Layouts.of([layout])
    return [limit for limit in limits if _outside(limit, workload, row)[0]]


def with_allowed_splits(job: Job, x: Layouts) -> Layouts:
    """A layout of the space stands for all its splits, so it gets the most even one within the limits."""
    workload, count = job.workload, job.workload.model.num_layers
    limits = [
        limit for limit in job.limits if set(SPLIT) & set(columns_read(partial(_outside, limit, workload)))
    ]
    refused = np.flatnonzero(~_within(limits, workload, x) & (x.pp * x.vpp <= count))
    if not len(refused) or "language_layers" in job.fix:
        return x
    first, last = x.first_stage_layers.copy(), x.last_stage_layers.copy()
    for group in x.take(refused).groups("pp", "vpp"):
        rows = refused[group]
        pairs = splits(count, int(x.pp[rows[0]]), int(x.vpp[rows[0]]))
        options = Layouts(len(pairs)).with_(
            pp=x.pp[rows[0]],
            vpp=x.vpp[rows[0]],
            first_stage_layers=pairs[:, 0],
            last_stage_layers=pairs[:, 1],
        )
        if len(allowed := pairs[_within(limits, workload, options)]):
            first[rows], last[rows] = allowed[0]
    return x.with_(first_stage_layers=first, last_stage_layers=last)
