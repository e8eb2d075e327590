"""Many layouts as columns of integers, so that NumPy can judge and score them all at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysearch.job.layout import LISTS, WORDS, Layout, feature_settings, feature_words

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Num = Any
"""A number, or an array with one for each layout."""

NO_RECOMPUTE, SELECTIVE, FULL = range(3)
_DEFAULTS = {name: value for name, value in Layout() if name != "features"}


def coded(name: str, value: Any) -> int:
    """A dimension's value in its column. Null is 0, and a word is its index in WORDS."""
    return WORDS[name].index(value) if name in WORDS else int(value or 0)


@dataclass(frozen=True)
class Layouts:
    """`x.tp` is that field of every layout, coded, with shape (layouts,). A missing column has its default.

    The LISTS have shape (layouts, stages), filled up with zeros. Each of `Layout.features` is a column too.
    """

    count: int
    columns: Mapping[str, Ints] = field(default_factory=dict)
    _reads: dict[str, None] | None = None

    @classmethod
    def of(cls, layouts: Iterable[Layout]) -> "Layouts":
        rows: list[dict[str, Any]] = [vars(layout) | feature_settings(layout.features) for layout in layouts]
        names = {name: None for row in rows for name in row if name not in ("features", *LISTS)}
        columns = {name: np.array([coded(name, row.get(name)) for row in rows], np.int64) for name in names}
        if width := max((len(row[name]) for row in rows for name in LISTS), default=0):
            for name in LISTS:
                columns[name] = np.array([row[name] + (0,) * (width - len(row[name])) for row in rows])
        return cls(len(rows), columns)

    @classmethod
    def joined(cls, parts: Sequence["Layouts"]) -> "Layouts":
        width = max(part.column(name).shape[1] for part in parts for name in LISTS)
        columns = {}
        for name in {name: None for part in parts for name in part.columns}:
            pieces = [part.column(name) for part in parts]
            columns[name] = np.concatenate([padded(p, width) if name in LISTS else p for p in pieces])
        return cls(sum(map(len, parts)), columns)

    def column(self, name: str) -> Ints:
        if self._reads is not None:
            self._reads[name] = None
        if name in self.columns:
            return self.columns[name]
        if name in LISTS:
            return np.zeros((self.count, 0), np.int64)
        return np.full(self.count, coded(name, _DEFAULTS.get(name)))

    def may_have(self, name: str) -> bool:
        """Whether any has this feature. While `columns_read` watches, any may."""
        return self._reads is not None or (name in self.columns and bool(self.columns[name].any()))

    def __getattr__(self, name: str) -> Ints:
        if name not in _DEFAULTS:
            raise AttributeError(name)
        return self.column(name)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> Layout:
        values: dict[str, Any] = {name: column[row].tolist() for name, column in self.columns.items()}
        fields = _DEFAULTS | {
            name: WORDS[name][value] if name in WORDS else value or _DEFAULTS[name]
            for name, value in values.items()
            if name in _DEFAULTS
        }
        chunks = fields["encoder_pp"] + fields["pp"] * fields["vpp"]
        fields |= {name: fields[name][:chunks] if any(fields[name]) else () for name in LISTS}
        others = {name: value for name, value in values.items() if name not in _DEFAULTS}
        return Layout(**fields, features=feature_words(others))

    def __iter__(self) -> Iterator[Layout]:
        return (self[row] for row in range(len(self)))

    def with_(self, **columns: Any) -> "Layouts":
        """With these columns replaced. A number holds for every row."""
        new = {name: np.full(self.count, c) if np.ndim(c) == 0 else c for name, c in columns.items()}
        return replace(self, columns={**self.columns, **new})

    def without(self, *names: str) -> "Layouts":
        return replace(self, columns={name: c for name, c in self.columns.items() if name not in names})

    def take(self, rows: Any) -> "Layouts":
        """The rows that a mask, a slice or an index array selects."""
        if isinstance(rows, slice):
            count = len(range(self.count)[rows])
            return replace(self, count=count, columns={n: c[rows] for n, c in self.columns.items()})
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp, copy=False)
        return replace(self, count=len(rows), columns={n: c.take(rows, 0) for n, c in self.columns.items()})

    def times(self, **columns: Any) -> "Layouts":
        """Every row once for each of the given values. Several columns vary together."""
        given = {name: np.asarray(values, np.int64) for name, values in columns.items()}
        count = len(next(iter(given.values())))
        tiled = {name: np.tile(values, len(self)) for name, values in given.items()}
        return self.take(np.arange(len(self)).repeat(count)).with_(**tiled)

    def distinct(self, *names: str) -> tuple[Ints, Ints]:
        """One row for each combination of these columns or properties, sorted, and every row's among them."""
        key, span = np.zeros(len(self), np.int64), 1
        for name in names:
            is_property = hasattr(Layouts, name)
            if not is_property and name not in self.columns:
                continue
            for column in np.atleast_2d((getattr(self, name) if is_property else self.columns[name]).T):
                size = int(column.max(initial=0)) + 1
                if size == 1:
                    continue
                if size > 4 and span * size > 4 * len(self):
                    column, size = _renumbered(column, size)
                if span * size > 4 * len(self):
                    key, span = _renumbered(key, span)
                key, span = key * size + column, span * size
        key, span = _renumbered(key, span)
        rows = np.empty(span, np.int64)
        rows[key] = np.arange(len(self))
        return rows, key

    def groups(self, *names: str) -> list[Ints]:
        """The rows of each combination of these columns or properties."""
        group = self.distinct(*names)[1]
        return np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum())[:-1]

    @cached_property
    def world_size(self) -> Ints:
        return np.add(self.encoder_devices, self.tp * self.cp * self.dp * self.pp, dtype=np.int64)

    @property
    def encoder_devices(self) -> Ints:
        return self.encoder_pp * self.encoder_tp * self.encoder_dp

    @cached_property
    def stages(self) -> Ints:
        return self.encoder_pp + self.pp

    @property
    def separate_encoder(self) -> Mask:
        """Whether the encoder has devices of its own."""
        return self.encoder_pp > 0

    @property
    def lists_stages(self) -> Mask:
        """Whether the layers of each stage are spelled out."""
        return np.asarray(self.language_layers.any(1) | self.encoder_layers.any(1))

    @property
    def encoder_replicas(self) -> Ints:
        """How many replicas of the encoder share the images of one micro-batch."""
        return (self.encoder_dp // self.dp).clip(1)

    @property
    def expert_tp(self) -> Ints:
        return np.where(self.etp > 0, self.etp, self.tp)

    @property
    def expert_dp(self) -> Ints:
        return np.asarray(self.tp * self.cp * self.dp // (self.expert_tp * self.ep), np.int64)

    def of_encoder(self, tiles: int, where: Mask | bool = True) -> "Layouts":
        """As the encoder's ranks see them. A sample has `tiles` tiles, and each is a sequence of its own."""
        tp = np.where(self.separate_encoder, self.encoder_tp, self.tp)
        own: dict[str, Num] = {
            **dict.fromkeys(("encoder_pp", "etp", "recompute_num_layers"), 0),
            "tp": tp,
            "pp": np.where(self.separate_encoder, self.encoder_pp, self.pp),
            "dp": self.dp * self.encoder_replicas,
            "ep": 1,
            "micro_batch_size": -(-self.micro_batch_size * tiles // self.encoder_replicas),
            "sequence_parallel": self.sequence_parallel * (tp > 1),
            "recompute": self.encoder_recompute * FULL,
        }
        if where is not True:
            own = {name: np.where(where, values, self.column(name)) for name, values in own.items()}
        return self.with_(**own)


def columns_read(function: Callable[[Layouts], object]) -> tuple[str, ...]:
    """The columns that a function of layouts depends on. It must not choose by their values what to read."""
    reads: dict[str, None] = {}
    with np.errstate(all="ignore"):
        function(Layouts(1, _reads=reads))
    return tuple(reads)


def padded(table: Ints, stages: int) -> Ints:
    """Cut or filled up with zeros to this many columns."""
    return np.pad(table[:, :stages], ((0, 0), (0, max(stages - table.shape[1], 0))))


def _renumbered(values: Ints, span: int) -> tuple[Ints, int]:
    """Values below `span` as 0, 1, 2 and so on in the same order, and how many differ."""
    if span > 32 * len(values):
        found, numbers = np.unique(values, return_inverse=True)
        return numbers, len(found)
    # Several times faster than sorting.
    table = np.zeros(span, bool)
    table[values] = True
    found = np.flatnonzero(table)
    numbers = np.empty(span, np.int64)
    numbers[found] = np.arange(len(found))
    return numbers.take(values), len(found)
