"""How layers are dealt to the pp x vpp chunks of a pipeline.

The first and the last chunk, which also carry the embedding and the loss, may have sizes of their own.
The others are equal, unless the layout lists them all. Their schedule says which stage has which. A job with
a vision encoder has one chunk on each stage, and its stages may all differ: the encoder's layers come
first, and then the language model's.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from raysearch.job.layout import LISTS, Layout
from raysearch.job.layouts import FULL, Ints, Layouts, Num, padded
from raysearch.job.model import Model

SPLIT = ("first_stage_layers", "last_stage_layers", *LISTS)
"""The fields of a layout that say how many layers each chunk has, and of those recomputes."""


def chunk_sizes(num_layers: int, x: Layouts) -> tuple[Ints, Ints, Ints]:
    """Layers in the first chunk, in each middle one, and in the last. Of listed middles, the largest."""
    chunks, uneven = x.pp * x.vpp, x.first_stage_layers > 0
    even = num_layers // chunks
    first = np.where(uneven, x.first_stage_layers, even)
    last = np.where(uneven, x.last_stage_layers, even)
    middle = np.where(chunks > 2, (num_layers - first - last) // np.maximum(chunks - 2, 1), first)
    if (listed := x.language_layers).shape[1]:
        place = np.arange(listed.shape[1])
        is_last = place == chunks[:, None] - 1
        own = listed[:, 0], (listed * ((place > 0) & ~is_last)).max(1), (listed * is_last).sum(1)
        first, middle, last = np.where(x.lists_stages, own, (first, middle, last))
    return first, middle, last


def largest_chunk(model: Model, x: Layouts) -> Ints:
    """In layers of the language model."""
    sizes = stage_sizes(model, x)[0].T if model.vision else chunk_sizes(model.num_layers, x)
    return np.asarray(np.max(sizes, 0))


def chunk_ends(model: Model, x: Layouts) -> Ints:
    """How many layers lie in each chunk and before it, shape (layouts, chunks). An encoder's count too."""
    if model.vision:
        ends: Ints = np.add(*stage_sizes(model, x)).cumsum(1)
        return ends
    (first, middle, _), chunks = chunk_sizes(model.num_layers, x), (x.pp * x.vpp)[:, None]
    chunk = np.arange(chunks.max(initial=1))
    ends = np.where(chunk < chunks - 1, first[:, None] + chunk * middle[:, None], model.num_layers)
    if x.language_layers.shape[1]:
        ends = np.where(x.lists_stages[:, None], padded(x.language_layers, len(chunk)).cumsum(1), ends)
    return ends


def layers_in_chunks(model: Model, x: Layouts) -> Ints:
    """Shape (layouts, chunks)."""
    return np.diff(chunk_ends(model, x), prepend=0)


def layers_by_chunk(model: Model, layout: Layout) -> list[int]:
    return list(map(int, layers_in_chunks(model, Layouts.of([layout]))[0]))


def recompute_counts(model: Model, x: Layouts, chunks: int) -> Ints:
    """How many of its first layers each chunk recomputes if it has so many, shape (layouts, chunks)."""
    count = np.where(x.recompute_num_layers > 0, x.recompute_num_layers, model.num_layers)
    counts: Ints = np.broadcast_to((count * (x.recompute == FULL))[:, None], (len(x), chunks))
    if (listed := x.recomputed_layers).any():
        counts = np.where(listed.any(1, keepdims=True), padded(listed, chunks), counts)
    return counts


def with_sizes(layout: Layout, sizes: Sequence[int]) -> Layout:
    """With these layers in its chunks: named by the two ends where those say it, and else listed."""
    first, *middles, last = sizes if len(sizes) > 1 else (*sizes, *sizes)
    layout = layout.replace(first_stage_layers=None, last_stage_layers=None, language_layers=())
    if len(set(sizes)) == 1:
        return layout
    ends_are_shorter = layout.vpp == 1 or max(first, last) <= middles[0]
    if len(set(middles)) <= 1 and min(sizes) > 0 and ends_are_shorter:
        return layout.replace(first_stage_layers=first, last_stage_layers=last)
    return layout.replace(language_layers=tuple(sizes))


def with_recomputed(layout: Layout, sizes: Sequence[int], counts: Sequence[int]) -> Layout:
    """With so many layers recomputed in chunks of these sizes: by one count if that says it, or listed."""
    most = max(counts)
    is_one_count = all(count == min(most, size) for count, size in zip(counts, sizes, strict=True))
    return layout.replace(
        recompute="full" if most else "none",
        recompute_num_layers=None if not most or list(counts) == list(sizes) else most,
        recomputed_layers=() if is_one_count else tuple(counts),
    )


def across_chunks(count: Num, pp: Num, vpp: Num, sizes: Num) -> Ints:
    """What each chunk recomputes where a stage's chunks share `count` in turn, the first chunk first."""
    turn = np.arange(np.shape(sizes)[-1]) // pp
    return np.asarray(np.clip(-((turn - count) // vpp), 0, sizes))


def shared_counts(x: Layouts, sizes: Ints) -> Ints:
    """The count whose sharing gives each layout's list of recomputed layers; 0 if none does."""
    listed, pp, vpp = padded(x.recomputed_layers, sizes.shape[1]), x.pp[:, None], x.vpp[:, None]
    count = (((listed - 1) * vpp + np.arange(sizes.shape[1]) // pp + 1) * (listed > 0)).max(1, keepdims=True)
    return np.asarray(count[:, 0] * (across_chunks(count, pp, vpp, sizes) == listed).all(1))


def leading_no_ops(x: Layouts, sizes: Ints) -> Ints:
    """No-op layers use up the count of recomputed layers, so a chunk that is to recompute less starts with
    some. The shape is (layouts, chunks), as that of `sizes`."""
    listed = padded(x.recomputed_layers, sizes.shape[1])
    fewer = (listed.max(1, keepdims=True) - listed) * (listed < sizes)
    return np.asarray(fewer * (shared_counts(x, sizes) == 0)[:, None])


def evenly_dealt(layers: int, chunks: int) -> list[int]:
    """What is left over goes to the middle chunks first, since the ends have other work."""
    each, spare = divmod(layers, chunks)
    favoured = [*range(chunks - 2, 0, -1), 0, chunks - 1][:spare]
    return [each + (chunk in favoured) for chunk in range(chunks)]


def stage_sizes(model: Model, x: Layouts) -> tuple[Ints, Ints]:
    """The language model's and the encoder's layers on each stage, each of shape (layouts, stages).

    Unless they are listed, each is dealt evenly to its own stages. In one pipeline the encoder's is the
    first.
    """
    assert model.vision
    width = int(x.stages.max(initial=1))
    language_pp = np.minimum(x.pp, model.num_layers)
    before = x.stages - language_pp
    listed = x.lists_stages[:, None]
    language = _dealt(model.num_layers, before, language_pp, width)
    encoder = _dealt(model.vision.num_layers, 0 * before, np.maximum(before, 1), width)
    return (
        np.where(listed, padded(x.language_layers, width), language),
        np.where(listed, padded(x.encoder_layers, width), encoder),
    )


def _dealt(layers: int, first: Ints, count: Ints, width: int) -> Ints:
    """Layers dealt evenly to `count` stages from stage `first`. The earlier ones get what is left over."""
    place = np.arange(width) - first[:, None]
    (each, spare) = np.divmod(layers, count[:, None])
    sizes: Ints = ((place >= 0) & (place < count[:, None])) * (each + (place < spare))
    return sizes


def layers_by_stage(model: Model, layout: Layout) -> tuple[list[int], list[int]]:
    language, encoder = stage_sizes(model, Layouts.of([layout]))
    return language[0].tolist(), encoder[0].tolist()


def with_stage_ends(model: Model, x: Layouts, ends: Ints) -> Layouts:
    """The layouts with those stages. Where there is no choice, nothing is listed."""
    assert model.vision
    encoder, both = (np.diff(each, prepend=0) for each in (np.minimum(ends, model.vision.num_layers), ends))
    has_choice = ((x.pp > 1) | (x.encoder_pp > 1))[:, None]
    return x.with_(encoder_layers=encoder * has_choice, language_layers=(both - encoder) * has_choice)


@lru_cache(maxsize=256)
def splits(num_layers: int, pp: int, vpp: int) -> Ints:
    """Every legal (first, last) pair, shape (n, 2), the most even first. (0, 0) is the even split."""
    if pp == 1:
        return np.zeros((1, 2), np.int64)
    inner = pp * vpp - 2
    middles = np.arange(1, num_layers // inner + 1) if inner else np.ones(1, np.int64)
    first, middle = (grid.ravel() for grid in np.meshgrid(np.arange(1, num_layers), middles))
    last = num_layers - first - inner * middle
    # When interleaving, the ends may only be shorter: that is what no-op layers can express.
    legal = (last > 0) & ((vpp == 1) | (np.maximum(first, last) <= middle))
    sizes = np.stack([first, middle if inner else first, last], 1)[legal]
    # The last chunk also computes the loss, so among equally even splits it gets the fewest layers.
    sizes = sizes[np.lexsort((sizes[:, 2], -sizes.min(1), sizes.max(1)))]
    pairs: Ints = np.where((sizes == sizes[:, :1]).all(1, keepdims=True), 0, sizes[:, ::2])
    return pairs


def with_even_stages(num_layers: int, x: Layouts) -> Layouts:
    """Give each layout its most even legal split, where it has one."""
    rows, inverse = x.distinct("pp", "vpp")
    chosen = np.zeros((len(rows), 2), np.int64)
    for i, (pp, vpp) in enumerate(zip(x.pp[rows].tolist(), x.vpp[rows].tolist(), strict=True)):
        uneven = num_layers % (pp * vpp) and pp * vpp < num_layers
        if uneven and len(legal := splits(num_layers, pp, vpp)):
            chosen[i] = legal[0]
    return x.with_(first_stage_layers=chosen[inverse, 0], last_stage_layers=chosen[inverse, 1])
