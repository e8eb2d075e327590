"""Many layouts as columns of integers, so that NumPy can judge and score them all at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysearch.job import CP_METHODS, RECOMPUTE_MODES, Layout, Model

Ints = NDArray[np.int64]
NO_RECOMPUTE, SELECTIVE, FULL = range(3)
ALL_GATHER, RING, ULYSSES = range(1, 4)
NAMED = MappingProxyType({"recompute": RECOMPUTE_MODES, "cp_method": (None, *CP_METHODS)})
_NULLABLE = ("recompute_num_layers", "first_stage_layers", "last_stage_layers", "etp")
_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Layouts:
    """The fields of `Layout`, each of shape (n,). Null is 0, and a word is its index in NAMED."""

    tp: Ints
    pp: Ints
    vpp: Ints
    cp: Ints
    ep: Ints
    dp: Ints
    micro_batch_size: Ints
    sequence_parallel: Ints
    zero_stage: Ints
    recompute: Ints
    recompute_num_layers: Ints
    first_stage_layers: Ints
    last_stage_layers: Ints
    etp: Ints
    cp_method: Ints
    tp_overlap: Ints
    fused_permute: Ints

    @classmethod
    def of(cls, layouts: Iterable[Layout]) -> "Layouts":
        rows = [
            vars(row) | {name: words.index(getattr(row, name)) for name, words in NAMED.items()}
            for row in layouts
        ]
        return cls(*(np.array([row[f.name] or 0 for row in rows], dtype=np.int64) for f in fields(cls)))

    @classmethod
    def joined(cls, parts: Sequence["Layouts"]) -> "Layouts":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.tp)

    def __getitem__(self, row: int) -> Layout:
        values: dict[str, Any] = {name: int(column[row]) for name, column in vars(self).items()}
        values |= {name: words[values[name]] for name, words in NAMED.items()}
        return Layout(**values | {name: values[name] or None for name in _NULLABLE})

    def __iter__(self) -> Iterator[Layout]:
        return (self[row] for row in range(len(self)))

    def take(self, rows: Any) -> "Layouts":
        """The rows that a mask, a slice or an index array selects."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return Layouts(**{name: column[rows] for name, column in vars(self).items()})

    def times(self, **columns: Any) -> "Layouts":
        """Every row once for each of the given values. Several columns vary together."""
        count = len(next(iter(columns.values())))
        tiled = {name: np.tile(np.asarray(values, np.int64), len(self)) for name, values in columns.items()}
        return replace(self.take(np.repeat(np.arange(len(self)), count)), **tiled)

    def distinct(self, *names: str) -> tuple[Ints, Ints]:
        """The first row of each combination of these columns, and every row's place among those."""
        key, span = np.zeros(len(self), np.int64), 1
        for name in names:
            column = getattr(self, name)
            size = int(column.max(initial=0)) + 1
            if span * size > 2**62:
                key, span = np.unique(key, return_inverse=True)[1], len(self)
            key, span = key * size + column, span * size
        _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
        return first, inverse

    @property
    def world_size(self) -> Ints:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def interleaved(self) -> NDArray[np.bool_]:
        return self.vpp > 1

    @property
    def selective(self) -> NDArray[np.bool_]:
        return np.equal(self.recompute, SELECTIVE)

    @property
    def expert_tp(self) -> Ints:
        return np.where(self.etp > 0, self.etp, self.tp)

    @property
    def expert_dp(self) -> Ints:
        return np.asarray(self.tp * self.cp * self.dp // (self.expert_tp * self.ep), np.int64)


def padded_vocab_size(model: Model, tp: Any) -> Any:
    """Megatron pads the vocabulary so that each rank's part is a multiple of 128."""
    multiple = _VOCAB_MULTIPLE * tp
    return -(-model.vocab_size // multiple) * multiple
