"""How many of each kind of layer the pipeline's chunks and stages hold."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Floats, Ints, Layouts
from raysearch.job.stages import SPLIT, chunk_ends, recompute_counts
from raysearch.schedules import by_schedule
from raysearch.workload.boundaries import HANDOVER, IN_ENCODER, IN_LANGUAGE
from raysearch.workload.description import Description
from raysearch.workload.feature import LayerCount

IN_ADVANCE = "recompute_in_advance"
_DIMENSIONS = (
    "encoder_pp",
    "pp",
    "vpp",
    "dualpipev",
    *SPLIT,
    "recompute",
    "recompute_num_layers",
    "encoder_recompute",
    IN_ADVANCE,
)


class Contents(NamedTuple):
    """Of chunks or of stages. Each array ends in the axes (chunks or stages, layouts)."""

    layers: Floats
    """How many of each kind."""
    recomputed: Floats
    """How many of those keep only their input, and run their forward pass again."""
    crossings: Floats
    """How often each pass pays for each kind of boundary. The first two axes are (boundaries, passes)."""
    exempt: Floats
    """For each of some layer counts, the layers that go without its saver. The second axis is kinds."""


def chunk_contents(description: Description, x: Layouts, counts: Sequence[LayerCount] = ()) -> Contents:
    """In the model's order. The chunks that a layout lacks are empty."""
    model, before = description.workload.model, description.before
    end = chunk_ends(model, x).T
    start, seam = np.pad(end, ((1, 0), (0, 0)))[:-1], model.vision.num_layers if model.vision else 0
    layers = before[:, end] - before[:, start]

    first = np.clip(seam, start, end)
    last = np.minimum(first + recompute_counts(model, x, len(end)).T, end)
    chunk, chunks = np.arange(len(end))[:, None], x.stages * x.vpp
    if x.may_have(IN_ADVANCE):
        # The model's last layer goes straight on to its backward pass.
        last = np.clip(last, first, np.maximum(model.num_layers - x.column(IN_ADVANCE), first))
    recomputed, exempt = np.zeros_like(layers), np.zeros((len(counts), *layers.shape))
    for n, kind in enumerate(description.kinds):
        if kind.role != "body" and not model.vision:
            # The end chunks hold these even if they have no layer.
            layers[n] = before[n, -1] * (chunk == (0 if kind.role == "entry" else chunks - 1))
        if kind.role == "body":
            in_encoder = kind.submodel.vision is not None
            recomputed[n] = (
                layers[n] * x.encoder_recompute if in_encoder else before[n, last] - before[n, first]
            )
            for row, count in zip(exempt, (x.column(each.name) for each in counts), strict=True):
                covered_to = np.where(count > 0, np.minimum(last + count, end), end)
                row[n] = recomputed[n] + before[n, end] - before[n, covered_to]

    # The forward pass pays for the boundary after its chunk, and the backward pass for that before it.
    # The first and the last chunk have only one, and wait at it in both passes.
    cuts = np.stack([np.where(chunk == chunks - 1, start, end), np.where(chunk == 0, end, start)])
    boundary = np.select([cuts < seam, (cuts == seam) & (seam > 0)], [IN_ENCODER, HANDOVER], IN_LANGUAGE)
    kinds = np.arange(3 if model.vision else 1).reshape(-1, 1, 1, 1)
    crossings = (boundary == kinds) * ((chunk < chunks) & (chunks > 1)).astype(float)
    return Contents(layers, recomputed, crossings, exempt)


class Stages:
    """Arrays that end in the axes (columns, layouts). A column is one stage, or a run of equal ones.

    The first stage of a run stands for it, since none of the others holds more or ends later.
    """

    def __init__(
        self,
        description: Description,
        x: Layouts,
        all_stages: bool = False,
        counts: Sequence[LayerCount] = (),
    ) -> None:
        """`all_stages` gives every stage a column of its own."""
        rows, self._row = x.distinct(*_DIMENSIONS, *(each.name for each in counts))
        x = x.take(rows)
        chunks, each = chunk_contents(description, x, counts), np.arange(len(x))
        stage = np.arange(x.stages.max(initial=1))[:, None]
        chunk = np.arange(chunks.layers.shape[1])[:, None]
        cell = (by_schedule(x, lambda schedule: schedule.stage_of(chunk, x.stages)) * len(x) + each).ravel()
        tables = np.concatenate([table.reshape(-1, cell.size) for table in chunks])
        held = np.array([np.bincount(cell, table, stage.size * len(x)) for table in tables])
        held = held.reshape(len(tables), stage.size, len(x))

        starts_a_run = (np.diff(held, axis=1, prepend=-1).any(0) | all_stages) & (stage < x.stages)
        starts = np.sort(np.where(starts_a_run, stage, x.stages), 0)[: starts_a_run.sum(0).max(initial=1)]
        self._index, self._repeats = (
            np.minimum(starts, x.stages - 1),
            np.diff(starts, axis=0, append=[x.stages]),
        )
        shapes = [table.shape[:-2] for table in chunks]
        parts = np.split(held[:, self._index, each], np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        self._contents = [
            p.reshape(*shape, *self._index.shape) for p, shape in zip(parts, shapes, strict=True)
        ]

    @cached_property
    def index(self) -> Ints:
        """A layout with too few stages for a column repeats its last there."""
        return np.asarray(self._index.take(self._row, -1))

    @cached_property
    def repeats(self) -> Ints:
        """How many stages it stands for; 0 where a layout does not need the column."""
        return self._repeats.take(self._row, -1)

    @cached_property
    def contents(self) -> Contents:
        return Contents._make(table.take(self._row, -1) for table in self._contents)
