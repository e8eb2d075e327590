"""Megatron's hybrid stack, in which each symbol of a pattern is a layer with one norm and one module."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import MappingProxyType

from raysearch.errors import InputError
from raysearch.frameworks.switches import real_number, switched_on
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layer_kinds import LayerKind
from raysearch.job.model import MAX_LAYERS, Model

PATTERN, OLD_PATTERN = "hybrid-layer-pattern", "hybrid-override-pattern"
MTP_PATTERN, _SWITCH = "mtp-hybrid-override-pattern", "is-hybrid-model"
_RATIOS = ("hybrid-attention-ratio", "hybrid-mlp-ratio")
SWITCHES = (
    rf"{PATTERN} {OLD_PATTERN} {_SWITCH} {_RATIOS[0]}!=0(\.0)? {_RATIOS[1]}!=0(\.0)? "
    r"spec=\S*\.(mamba|hybrid)_(layer_specs|spec)\b.*"
)
"""What shows a hybrid stack, in the notation of `frameworks.switches`."""
KINDS = MappingProxyType(
    {
        "M": LayerKind("mamba", "none"),
        "G": LayerKind("delta_net", "none"),
        "*": LayerKind("attention", "none"),
        "+": LayerKind("attention", "none"),
        "D": LayerKind("sparse", "none"),
        "-": LayerKind("none", "dense"),
        "E": LayerKind("none", "experts"),
    }
)
_STAND_IN = LayerKind("attention", "dense")
"""For a symbol of the user's own."""
_WELL_FORMED = re.compile(r"\|*[\w*+-][\w*+|-]*(/[\w*+-]*)*", re.ASCII)


@dataclass(frozen=True)
class Pattern:
    chunks: tuple[str, ...]
    """The symbols between the bars. There is one string if other flags split the layers."""
    mtp: tuple[str, ...] = ()
    """The symbols of each depth of multi-token prediction."""

    @property
    def symbols(self) -> str:
        return "".join(self.chunks)

    @property
    def kinds(self) -> list[LayerKind]:
        return [KINDS.get(symbol, _STAND_IN) for symbol in self.symbols]

    @property
    def has_latent_attention(self) -> bool:
        return bool({"+", "D"} & set(self.symbols))

    def with_layers(self, kinds: Sequence[LayerKind]) -> "Pattern":
        """A proxy run's: each layer by the symbol that the script has for its kind."""
        symbol_of = {_plain(kind): symbol for kind, symbol in zip(self.kinds, self.symbols, strict=True)}
        return Pattern(("".join(symbol_of[_plain(kind)] for kind in kinds),))

    def split(self, sizes: Sequence[int]) -> "Pattern":
        ends = zip(accumulate(sizes), sizes, strict=True)
        return Pattern(tuple(self.symbols[end - size : end] for end, size in ends), self.mtp)

    def __str__(self) -> str:
        return "/".join(("|".join(self.chunks), *self.mtp))


def _plain(kind: LayerKind) -> LayerKind:
    """Other flags say which layers have a window, or share an indexer."""
    if kind.mixer == "window":
        return kind._replace(mixer="attention")
    return kind._replace(mixer="sparse") if kind.mixer == "sparse_shared" else kind


def is_hybrid(args: Arguments) -> bool:
    return bool(switched_on(args, SWITCHES))


def needs_hybrid_stack(model: Model) -> bool:
    """Whether each layer is one module, as only the hybrid stack builds them."""
    return all("none" in kind for kind in model.layer_kinds)


def _spread(symbols: list[str], symbol: str, gap: float) -> None:
    """Replaces a Mamba layer after every `gap` of them, rounding as Megatron does."""
    due = gap
    for place in (place for place, each in enumerate(symbols) if each == "M"):
        if due < 0.5:
            symbols[place], due = symbol, due + gap
        else:
            due -= 1


def _from_ratios(args: Arguments) -> str:
    count, ratios = args.number("num-layers", default=0), [real_number(args, flag, 0) for flag in _RATIOS]
    if not 0 < count <= MAX_LAYERS:
        raise InputError(f"a hybrid model needs --{PATTERN}, or --num-layers of 1 to {MAX_LAYERS}")
    if min(ratios) < 0 or sum(ratios) > 1:
        raise InputError(f"--{' and --'.join(_RATIOS)} should be 0 or more, and add up to 1 at most")
    symbols, (attention, mlps) = ["M"] * count, (round(count * ratio) for ratio in ratios)
    _spread(symbols, "*", (count - attention) / (attention + 1))
    if mlps:
        _spread(symbols, "-", (count - attention - mlps) / mlps)
    return "".join(symbols)


def _flag_of(args: Arguments) -> str | None:
    return next(iter(switched_on(args, f"{PATTERN} {OLD_PATTERN}")), None)


def read_pattern(args: Arguments) -> Pattern | None:
    """None unless the model is a hybrid. The pattern overrides --num-layers."""
    if not is_hybrid(args):
        return None
    if not (flag := _flag_of(args)):
        return Pattern((_from_ratios(args),))
    if not _WELL_FORMED.fullmatch(text := args.text(flag)):
        raise InputError(f"--{flag} is {text[:60]!r}: should be symbols such as M*-E, with | between stages")
    layers, *depths = text.split("/")
    if not depths and switched_on(args, MTP_PATTERN):
        depths = [args.text(MTP_PATTERN)] * min(args.number("mtp-num-layers", default=0), MAX_LAYERS)
    pattern = Pattern(tuple(layers.split("|")), tuple(filter(None, depths)))
    if len(pattern.symbols) > MAX_LAYERS:
        raise InputError(f"--{flag} has {len(pattern.symbols)} layers, and the limit is {MAX_LAYERS}")
    return pattern


def pattern_of(kinds: Sequence[LayerKind], mtp: Sequence[LayerKind], is_latent: bool) -> Pattern:
    """For a model that comes without a script. `mtp` has each depth's layer."""

    def symbols(kind: LayerKind) -> str:
        halves = (_plain(kind._replace(mlp="none")), kind._replace(mixer="none"))
        skipped = "*" if is_latent else "+"
        return "".join(s for half in halves for s, each in KINDS.items() if each == half and s != skipped)

    return Pattern(("".join(map(symbols, kinds)),), tuple(map(symbols, mtp)))


def pattern_flags(args: Arguments, pattern: Pattern) -> Flags:
    """What has to change for the flags to give this pattern."""
    if pattern == read_pattern(args):
        return {}
    return {_flag_of(args) or OLD_PATTERN: str(pattern)} | dict.fromkeys((*_RATIOS, MTP_PATTERN))
