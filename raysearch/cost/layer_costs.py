"""The time and the memory of one layer of each kind, for one micro-batch."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

import numpy as np

from raysearch.cost.terms import LOSS, TERMS
from raysearch.cost.timing import Described, Timing
from raysearch.job.layouts import Floats, Ints, Layouts
from raysearch.job.submodels import submodels
from raysearch.workload.description import Description
from raysearch.workload.footprint import Footprint, footprint
from raysearch.workload.layers.vocabulary import Loss


class LayerCosts:
    """Its tables run over the layouts whose layers differ, and `row` is each given layout's among those.

    Each sublayer is described and timed once for each combination of the few dimensions that it reads.
    """

    _like: "LayerCosts | None"
    _changed: Sequence[int]
    """The sublayers that differ from those of `_like`."""

    def __init__(
        self,
        timing: Timing,
        description: Description,
        x: Layouts,
        devices_per_node: int,
        least_over: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """With `least_over`, the tables hold the least that any of those values of those dimensions give."""
        self._timing, self._description, self._devices_per_node = timing, description, devices_per_node
        rows, self.row = x.distinct(*description.dimensions, "world_size")
        self.layouts = x.take(rows)
        x = self.layouts.with_(devices=self.layouts.world_size)
        views = {submodel: submodel.layouts(x) for submodel in submodels(description.workload)}
        self.sublayers, self._rows, self._variants = list[Described](), list[Ints](), list[int]()
        self._own, self._like, self._changed = list[Layouts](), None, range(len(description.sublayers))
        for sublayer in description.sublayers:
            rows, row = views[sublayer.submodel].distinct(*sublayer.dimensions, "devices")
            own = views[sublayer.submodel].take(rows)
            for name, values in (least_over or {}).items():
                own = own.times(**{name: values}) if name in sublayer.dimensions else own
            self.sublayers.append(Described(sublayer.block(own), own.column("devices")))
            self._own.append(own)
            self._rows.append(row)
            self._variants.append(len(own) // len(rows))

    def capped(self, name: str, most: int) -> "LayerCosts":
        """With the same rows, and at most this value of a dimension."""
        other, sublayers = copy.copy(self), self._description.sublayers
        for cached in ("footprints", "_sublayer_footprints", "_sublayer_seconds"):
            vars(other).pop(cached, None)
        other._like, other.sublayers = self, list(self.sublayers)
        other._changed = [n for n, sublayer in enumerate(sublayers) if name in sublayer.dimensions]
        for n in other._changed:
            own = self._own[n].with_(**{name: np.minimum(self._own[n].column(name), most)})
            other.sublayers[n] = Described(sublayers[n].block(own), own.column("devices"))
        return other

    def _by_row(self, sublayer: int, table: Floats) -> Floats:
        variants = self._variants[sublayer]
        least: Floats = reduce(np.minimum, (table[..., n::variants] for n in range(variants)))
        return least.take(self._rows[sublayer], -1)

    @cached_property
    def _sublayer_footprints(self) -> dict[int, Footprint]:
        found = dict(self._like._sublayer_footprints) if self._like else {}
        for n in self._changed:
            block, devices = self.sublayers[n]
            table = np.array(np.broadcast_arrays(*footprint(block), devices)[:-1], float)
            found[n] = Footprint._make(self._by_row(n, table))
        return found

    @cached_property
    def footprints(self) -> Footprint:
        """Each field has shape (kinds of layer, rows)."""
        own = self._sublayer_footprints
        layers = [
            reduce(Footprint.then, (own[n] for n in kind.sublayers)) for kind in self._description.kinds
        ]
        return Footprint._make(map(np.array, zip(*layers, strict=True)))

    @cached_property
    def _sublayer_seconds(self) -> dict[int, Floats]:
        found = dict(self._like._sublayer_seconds) if self._like else {}
        tables = self._timing.of([self.sublayers[n] for n in self._changed], self._devices_per_node)
        has_mtp = self._description.workload.model.mtp_layers
        for n, table in zip(self._changed, tables, strict=True):
            if isinstance(self._description.sublayers[n].describe, Loss) and not has_mtp:
                table[:, LOSS], table[:, :LOSS] = table[:, :LOSS].sum(1), 0
            found[n] = table
        return found

    def weighted_seconds(self, weights: Floats) -> Floats:
        """Sums of the terms, shape (kinds of layer, passes, sums, rows). `weights` is (sums, terms)."""
        own = [self._by_row(n, weights @ table) for n, table in self._sublayer_seconds.items()]
        return np.array([sum(own[n] for n in kind.sublayers) for kind in self._description.kinds])

    def seconds(self, calls: Floats) -> Floats:
        """The terms of these calls, shape (terms, layouts). `calls` is (kinds of layer, passes, layouts)."""
        total = np.zeros((len(TERMS), len(self.row)))
        for kind, own in zip(self._description.kinds, calls, strict=True):
            table = sum(self._by_row(n, self._sublayer_seconds[n]) for n in kind.sublayers)
            add_terms(total, np.asarray(table), self.row, own)
        return total


def add_terms(total: Floats, table: Floats, row: Ints, calls: Floats) -> None:
    """`table` is (passes, terms, rows), and `calls` (passes, layouts). Most terms of most blocks are zero."""
    for during, term in np.argwhere(table.any(2)).tolist():
        total[term] += table[during, term].take(row) * calls[during]
