"""Microseconds as text, to whole nanoseconds. A float64 would resolve today's date to only 0.25 us."""

from collections.abc import Sequence
from decimal import Decimal, DecimalException
from typing import Any

import numpy as np

from raysearch.traces.events import UNKNOWN, Ints

LATEST_NS = 2**62
LONGEST_NS = 10**15
_PLAIN = b"0123456789.,"
_MOST_WHOLE_DIGITS = 16


def nanoseconds(microseconds: str) -> int:
    """UNKNOWN if it is not a time."""
    whole, _, part = microseconds.strip().partition(".")
    try:
        if len(part) == 3 and part.isdigit():
            value = int(whole + part)
        else:
            exact = Decimal(microseconds) * 1000
            value = round(exact) if abs(exact) < LATEST_NS else UNKNOWN
    except (ValueError, DecimalException):
        return UNKNOWN
    return value if 0 <= value < LATEST_NS else UNKNOWN


def all_nanoseconds(microseconds: Sequence[Any]) -> Ints:
    """The same for many JSON values, as bytes, quoted or not."""
    text = b",".join([*microseconds, b""]).replace(b'"', b"")
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == ord(","))
    points = np.flatnonzero(characters == ord("."))
    if len(ends) == len(microseconds) > 0 and not text.translate(None, _PLAIN):
        owners = np.searchsorted(ends, points)
        point = ends.copy()
        point[owners] = points
        decimals = np.maximum(ends - point - 1, 0)
        digits = point - np.concatenate([[0], ends[:-1] + 1])
        plain = 0 < digits.min() <= digits.max() <= _MOST_WHOLE_DIGITS and decimals.max() <= 3
        if plain and np.diff(owners).all():
            values = np.fromstring(text.replace(b".", b"")[:-1], np.uint64, sep=",")
            values *= (10 ** (3 - decimals)).astype(np.uint64)
            return np.where(values < LATEST_NS, values.astype(np.int64), UNKNOWN)
    return np.array(
        [nanoseconds(bytes(each).decode("latin-1").strip('"')) for each in microseconds], np.int64
    )
