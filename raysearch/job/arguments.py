"""An argument list as an ordered set of flags. Names are given with or without their dashes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import overload

from raysearch.errors import InputError
from raysearch.job.launch import Unknown

_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_LARGEST_SIZE = 2**24

Flags = dict[str, object]
"""Flag names with their values: True for a switch, and False, None or 0 to leave one out."""


@lru_cache(maxsize=4096)
def flag_name(word: str) -> str | None:
    """`seq-length` for `--seq_length=8`; None for a word that is not a flag."""
    match = _FLAG.fullmatch(word)
    return match and match[1].replace("_", "-")


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


class Arguments:
    """Immutable. As with argparse, the last use of a flag counts, and `--a=b` is `--a b`."""

    def __init__(self, words: Iterable[str], unknowns: Iterable[Unknown] = ()) -> None:
        self.words = tuple(words)
        self._unknowns = tuple(unknowns)
        self._uses: list[tuple[str, list[str]]] = [("", [])]
        for word in self.words:
            if name := flag_name(word):
                self._uses.append((name, []))
            self._uses[-1][1].append(word)
        self._last = dict(self._uses[1:])

    def __iter__(self) -> Iterator[str]:
        """The names of the flags, each once."""
        return iter(self._last)

    def has(self, *names: str) -> bool:
        """Whether any of them is given."""
        return any(_plain(name) in self._last for name in names)

    def values(self, name: str) -> tuple[str, ...]:
        first, *rest = self._last.get(_plain(name), [""])
        return (first.partition("=")[2], *rest) if "=" in first else tuple(rest)

    def get(self, name: str, default: str | None = None) -> str | None:
        """A flag's first value."""
        return next(iter(self.values(name)), default)

    def unknown_in(self, name: str) -> Unknown | None:
        """What a flag's values depend on that is not known."""
        return next((u for u in self._unknowns if any(u.text in word for word in self.values(name))), None)

    def text(self, name: str, default: str = "") -> str:
        """As `get`, for a value that matters: it is an error if that is missing or unknown."""
        if not self.has(name):
            return default
        if unknown := self.unknown_in(name):
            raise InputError(f"--{_plain(name)} is not known. {unknown}")
        if not (value := self.get(name)):
            raise InputError(f"--{_plain(name)} is given no value")
        return value

    @overload
    def number(self, *names: str, default: int) -> int: ...
    @overload
    def number(self, *names: str) -> int | None: ...
    def number(self, *names: str, default: int | None = None) -> int | None:
        """The whole number of the first of these flags that is given."""
        name = next(filter(self.has, names), None)
        return default if name is None else whole_number(self.text(name), name)

    def size(self, *names: str, default: int = 1) -> int:
        """As `number`, for what counts ranks, samples or layers."""
        if not 0 < (size := self.number(*names, default=default)) <= _LARGEST_SIZE:
            raise InputError(f"--{next(filter(self.has, names))} is {size}: should be 1 to {_LARGEST_SIZE}")
        return size

    def without(self, *names: str) -> "Arguments":
        """Every use of these flags goes, with its values."""
        if not (gone := self._last.keys() & map(_plain, names)):
            return self
        return self._of(words for name, words in self._uses if name not in gone)

    def only(self, *names: str) -> "Arguments":
        kept = set(map(_plain, names))
        return self._of(words for name, words in self._uses if name in kept)

    def with_(self, name: str, *values: object) -> "Arguments":
        """The flag set to these values, in the place where it stood or else at the end."""
        name, texts = _plain(name), tuple(map(str, values))
        if not (last := self._last.get(name)):
            return self._of([self.words, [f"--{name}", *texts]])
        new = last if self.values(name) == texts else [last[0].partition("=")[0], *texts]
        return self._of(new if w is last else w for n, w in self._uses if n != name or w is last)

    def updated(self, flags: Mapping[str, object]) -> "Arguments":
        """True sets a switch; False, None and 0 remove a flag; anything else is its value or values."""
        args = self
        for name, value in flags.items():
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            args = args.with_(name, *values) if value else args.without(name)
        return args

    def by_flag(self) -> list[tuple[str, ...]]:
        """The words, each flag with its values."""
        return [tuple(words) for _, words in self._uses if words]

    def _of(self, groups: Iterable[Iterable[str]]) -> "Arguments":
        return Arguments((word for words in groups for word in words), self._unknowns)


def whole_number(text: str, flag: str) -> int:
    try:
        return int(text if len(text) < 20 else "")
    except ValueError:
        raise InputError(f"--{_plain(flag)} is {text[:40]!r}: should be a whole number") from None


def whole_numbers(text: str, flag: str) -> list[int]:
    return [whole_number(part, flag) for part in text.split(",")]
