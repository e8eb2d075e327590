"""The time and the memory of one layer of each kind, for one micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from weakref import WeakKeyDictionary

import numpy as np

from raysearch.cost.terms import HOST, LOSS, PURPOSES, TERMS, link_terms
from raysearch.cost.timing import Described, Timing
from raysearch.job.layouts import SELECTIVE, Floats, Ints, Layouts
from raysearch.job.submodels import submodels
from raysearch.workload.corrected import Corrected, Excess, corrected
from raysearch.workload.description import Description, Sublayer
from raysearch.workload.features import SAVERS_IN_LAYERS
from raysearch.workload.footprint import Footprint, footprint
from raysearch.workload.layers.vocabulary import Loss


class _Known:
    """A table over one sublayer's layouts that grows. A search asks about the same ones again and again."""

    def __init__(self) -> None:
        self._places, self._table = dict[bytes, int](), np.zeros(0)

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        return [row for row, key in enumerate(keys) if key not in self._places]

    def add(self, keys: Sequence[bytes], table: Floats) -> None:
        first = self._table.shape[-1]
        self._places |= {key: place for place, key in enumerate(keys, first)}
        self._table = np.concatenate([self._table, table], -1) if first else table

    def __getitem__(self, keys: Sequence[bytes]) -> Floats:
        return self._table.take([self._places[key] for key in keys], -1)


_KNOWN = WeakKeyDictionary[Timing, dict[tuple[str, Sublayer, int], _Known]]()


class LayerCosts:
    """Its tables run over the layouts whose layers differ, and `row` is each given layout's among those.

    Each sublayer is described and timed once for each combination of the few dimensions that it reads.
    """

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
        self._own, self._rows, self._variants = list[Layouts](), list[Ints](), list[int]()
        self._described = dict[tuple[int, tuple[int, ...]], Described]()
        for sublayer in description.sublayers:
            view, names = views[sublayer.submodel], (*sublayer.dimensions, "devices")
            rows, row = view.distinct(*names)
            own = Layouts(len(view), {name: view.columns[name] for name in names if name in view.columns})
            own = own.take(rows)
            for name, values in (least_over or {}).items():
                own = own.times(**{name: values}) if name in sublayer.dimensions else own
            self._own.append(own)
            self._rows.append(row)
            self._variants.append(len(own) // len(rows))

    def capped(self, name: str, most: int) -> "LayerCosts":
        """Of the same layouts, with at most this value of a dimension."""
        other = self._of(self.layouts.with_(**{name: np.minimum(self.layouts.column(name), most)}))
        other.row = other.row[self.row]
        return other

    def _of(self, x: Layouts) -> "LayerCosts":
        return LayerCosts(self._timing, self._description, x, self._devices_per_node)

    @property
    def sublayers(self) -> list[Described]:
        return [self._describe(n, range(len(own))) for n, own in enumerate(self._own)]

    def _describe(self, sublayer: int, rows: Sequence[int]) -> Described:
        # Memory and time mostly lack the same rows.
        if (key := (sublayer, tuple(rows))) not in self._described:
            own = self._own[sublayer].take(rows)
            block = self._description.sublayers[sublayer].block(own)
            self._described[key] = Described(block, own.column("devices"))
        return self._described[key]

    @cached_property
    def _keys(self) -> list[list[bytes]]:
        """Of each sublayer's rows."""
        found = []
        for sublayer, own in zip(self._description.sublayers, self._own, strict=True):
            table = np.column_stack([own.column(name) for name in (*sublayer.dimensions, "devices")])
            found.append(table.astype(float).view(f"V{8 * table.shape[1]}").ravel().tolist())
        return found

    def _tables(
        self, name: str, work_out: Callable[[dict[int, Described]], Sequence[Floats]]
    ) -> list[Floats]:
        """For each sublayer, with its rows as the last axis."""
        remembered = _KNOWN.setdefault(self._timing, {})
        known = [
            remembered.setdefault((name, sublayer, self._devices_per_node), _Known())
            for sublayer in self._description.sublayers
        ]
        missing = {n: rows for n, each in enumerate(known) if (rows := each.missing(self._keys[n]))}
        tables = work_out({n: self._describe(n, rows) for n, rows in missing.items()})
        for (n, rows), table in zip(missing.items(), tables, strict=True):
            known[n].add([self._keys[n][row] for row in rows], table)
        return [each[keys] for each, keys in zip(known, self._keys, strict=True)]

    def _by_row(self, sublayer: int, table: Floats) -> Floats:
        variants = self._variants[sublayer]
        least: Floats = reduce(np.minimum, (table[..., n::variants] for n in range(variants)))
        return least.take(self._rows[sublayer], -1)

    @cached_property
    def footprints(self) -> Footprint:
        """Each field has shape (kinds of layer, rows)."""
        sizes = self._described_footprints
        if (excess := self._excess) is None:
            return sizes
        plain, x = sizes, self.layouts
        has_savers = any(map(x.may_have, SAVERS_IN_LAYERS)) or (x.recompute == SELECTIVE).any()
        if has_savers and not self._description.workload.stack.black_box:
            others = self._of(x.without("recompute", *SAVERS_IN_LAYERS))
            plain = Footprint._make(each.take(others.row, 1) for each in others._described_footprints)
        return corrected(sizes, excess, plain)

    @cached_property
    def _excess(self) -> Excess | None:
        return self._description.excess(self.layouts) if isinstance(self._description, Corrected) else None

    @cached_property
    def _described_footprints(self) -> Footprint:
        def work_out(blocks: dict[int, Described]) -> list[Floats]:
            return [
                np.array(np.broadcast_arrays(*footprint(b), rows)[:-1], float) for b, rows in blocks.values()
            ]

        own = [
            Footprint._make(self._by_row(*each)) for each in enumerate(self._tables("footprint", work_out))
        ]
        layers = [
            reduce(Footprint.then, (own[n] for n in kind.sublayers)) for kind in self._description.kinds
        ]
        return Footprint._make(map(np.array, zip(*layers, strict=True)))

    @cached_property
    def _sublayer_seconds(self) -> list[Floats]:
        def work_out(blocks: dict[int, Described]) -> list[Floats]:
            tables = self._timing.of(list(blocks.values()), self._devices_per_node)
            has_mtp = self._description.workload.model.mtp_layers
            for n, table in zip(blocks, tables, strict=True):
                if isinstance(self._description.sublayers[n].describe, Loss) and not has_mtp:
                    table[:, LOSS], table[:, :LOSS] = table[:, :LOSS].sum(1), 0
            return tables

        return self._tables("seconds", work_out)

    def _seconds_by_row(self, sublayer: int) -> Floats:
        """Shape (passes, terms, rows)."""
        table = self._by_row(sublayer, self._sublayer_seconds[sublayer])
        if (excess := self._excess) is not None:
            place = next(n for n, kind in enumerate(self._description.kinds) if sublayer in kind.sublayers)
            passes = np.array([excess.forward_s[place], excess.backward_s[place]])
            table[:, [*range(LOSS + 1), HOST]] *= 1 + passes[:, None]
            for purpose in PURPOSES:
                table[:, link_terms(purpose)] *= 1 + getattr(excess, f"{purpose}_bytes")[place]
        return table

    def by_sublayer(self, weights: Floats) -> list[Floats]:
        """Sums of the terms, each of shape (passes, sums, rows). `weights` is (sums, terms)."""
        if self._excess is not None:
            return [weights @ self._seconds_by_row(n) for n in range(len(self._own))]
        return [self._by_row(n, weights @ table) for n, table in enumerate(self._sublayer_seconds)]

    def weighted_seconds(self, weights: Floats) -> Floats:
        """The same for whole layers, shape (kinds of layer, passes, sums, rows)."""
        own = self.by_sublayer(weights)
        return np.array([sum(own[n] for n in kind.sublayers) for kind in self._description.kinds])

    def seconds(self, calls: Floats) -> Floats:
        """The terms of these calls, shape (terms, layouts). `calls` is (kinds of layer, passes, layouts)."""
        total = np.zeros((len(TERMS), len(self.row)))
        for kind, own in zip(self._description.kinds, calls, strict=True):
            table = sum(map(self._seconds_by_row, kind.sublayers))
            add_terms(total, np.asarray(table), self.row, own)
        return total


def add_terms(total: Floats, table: Floats, row: Ints, calls: Floats) -> None:
    """`table` is (passes, terms, rows), and `calls` (passes, layouts). Most terms of most blocks are zero."""
    for during, term in np.argwhere(table.any(2)).tolist():
        total[term] += table[during, term].take(row) * calls[during]
