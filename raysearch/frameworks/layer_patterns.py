"""Each layer's kind as the flags give it, and the flags that keep the kinds when the layers move."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import TypeVar

from raysearch.errors import InputError
from raysearch.frameworks.hybrid import read_pattern
from raysearch.frameworks.layers import layer_numbers, padded_count, pattern, real_layers
from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.versions import version_of_flags
from raysearch.job.arguments import Arguments, Flags, whole_numbers
from raysearch.job.layer_kinds import LayerKind, Mixer, repeated

DELTA_NET = "experimental-attention-variant=gdn|gated_delta_net linear-attention-type=gated_delta_net"
SPARSE = "experimental-attention-variant=dsa enable-dsa-indexer"
"""These two are in the notation of `frameworks.switches`."""
INTERVAL, INTERLEAVED = "full-attention-interval", "interleave-sliding-window"
_DENSE, _EXPERTS = "first-k-dense-replace", "moe-layer-freq"
_LINEAR, _WINDOWS, _SHARED = "linear-attention-freq", "window-attn-skip-freq", "index-topk-pattern"
_SHARING = ("dsa-indexer-topk-freq", "dsa-indexer-skip-topk-offset")
_LLM_SHARING = ("index-topk-freq", "index-skip-topk-offset")
_LISTS = (_EXPERTS, _LINEAR, _WINDOWS, "no-rope-freq")
_RATIOS = "compress-ratios"
"""DeepSeek-V4's, which has a word for each layer."""
T = TypeVar("T")


def _by_list_or(args: Arguments, flag: str, rule: Callable[[int, int], bool]) -> list[bool]:
    """The flag lists all layers, or is a number that `rule` takes after a layer's place."""
    every, count = pattern(args, flag), padded_count(args)
    if isinstance(every, int):
        if not every:
            raise InputError(f"--{flag} is 0: should be above 0, or a list of 0 and 1")
        return [rule(place, every) for place in real_layers(args)]
    if len(every) != count:
        raise InputError(f"--{flag} lists {len(every)} layers, and --num-layers is {count}")
    return [bool(every[place]) for place in real_layers(args)]


def _for_all(args: Arguments, value: object) -> list[bool]:
    return [bool(value)] * len(real_layers(args))


def _has_experts(args: Arguments) -> list[bool]:
    if not args.number("num-experts"):
        return _for_all(args, False)
    every, first = pattern(args, _EXPERTS), args.number(_DENSE, default=0)
    if first and isinstance(every, int):
        return [number >= first and number % (every or 1) == 0 for number in layer_numbers(args)]
    # MindSpeed-LLM looks at the frequency only beside --first-k-dense-replace.
    if every in (0, 1) or version_of_flags(args.without("num-layer-list", _DENSE)).runs_mindspeed_llm:
        return _for_all(args, True)
    return _by_list_or(args, _EXPERTS, lambda place, n: place % n == 0)


def _is_linear(args: Arguments) -> list[bool]:
    if interval := args.number(INTERVAL):
        return [(number + 1) % interval != 0 for number in layer_numbers(args)]
    if not switched_on(args, DELTA_NET):
        return _for_all(args, False)
    if not args.has(_LINEAR):
        raise InputError(f"the gated delta net needs --{_LINEAR}, which the training command lacks")
    return _by_list_or(args, _LINEAR, lambda place, n: (place + 1) % n != 0)


def window_of(args: Arguments) -> int | None:
    """In tokens. Megatron's flag counts only those before the query's own."""
    if not switched_on(args, "window-size"):
        return max(args.number("sliding-window", INTERLEAVED, default=0), 0) or None
    return max(whole_numbers(args.text("window-size").strip("()"), "window-size")[0] + 1, 0) or None


def _has_window(args: Arguments) -> list[bool]:
    window = window_of(args)
    if window and args.has(INTERLEAVED) and not args.has("sliding-window"):
        return [number % 2 == 0 for number in layer_numbers(args)]
    if window and args.has(_WINDOWS):
        return _by_list_or(args, _WINDOWS, lambda place, n: (place + 1) % n != 0)
    return _for_all(args, window)


def _shares_keys(args: Arguments) -> list[bool]:
    """Whether a layer of sparse attention would take the keys that an earlier one chose."""
    if args.has(_SHARED):
        marks = [mark for mark in args.text(_SHARED).upper() if mark in "CFS"]
        if len(marks) != (count := padded_count(args)):
            raise InputError(f"--{_SHARED} marks {len(marks)} layers, and --num-layers is {count}")
        return [marks[place] == "S" for place in real_layers(args)]
    (every, offset), usual = (_LLM_SHARING, 2) if args.has("enable-dsa-indexer") else (_SHARING, 0)
    n, first = max(args.number(every, default=1), 1), max(args.number(offset, default=usual), 1)
    return [max(place + 1 - first, 0) % n != 0 for place in real_layers(args)]


def has_latent_attention(args: Arguments) -> bool:
    hybrid = read_pattern(args)
    is_implied = bool(hybrid and hybrid.has_latent_attention)
    return is_implied or args.has("multi-latent-attention", "multi-head-latent-attention")


def layer_kinds(args: Arguments) -> list[LayerKind]:
    """Of the real layers. A model has no place for a window beside latent attention, so that is left out."""
    if hybrid := read_pattern(args):
        kinds = hybrid.kinds
    else:
        usual: Mixer = "sparse" if switched_on(args, SPARSE) else "attention"
        kinds = [
            LayerKind("delta_net" if is_linear else usual, "experts" if has_experts else "dense")
            for is_linear, has_experts in zip(_is_linear(args), _has_experts(args), strict=True)
        ]
    for place, (has_window, shares) in enumerate(zip(_has_window(args), _shares_keys(args), strict=True)):
        if has_window and kinds[place].mixer == "attention" and not has_latent_attention(args):
            kinds[place] = kinds[place]._replace(mixer="window")
        elif shares and kinds[place].mixer == "sparse":
            kinds[place] = kinds[place]._replace(mixer="sparse_shared")
    return kinds


def _as_list(args: Arguments, values: Sequence[int]) -> str:
    """A no-op layer takes after the real one before it."""
    real = {place: int(value) for place, value in zip(real_layers(args), values, strict=True)}
    listed = [int(values[0])]
    for place in range(padded_count(args)):
        listed.append(real.get(place, listed[-1]))
    return f"[{','.join(map(str, listed[1:]))}]"


def _experts_spelt(args: Arguments, wanted: list[bool]) -> Iterator[Flags]:
    if not args.number(_DENSE) or isinstance(pattern(args, _EXPERTS), list):
        yield {}
        yield {_EXPERTS: _as_list(args, wanted)}
        return
    # MindSpeed-LLM takes no list, and a negative count for no leading dense layers.
    dense = wanted.index(True) if any(wanted) else len(wanted)
    first = real_layers(args)[dense - 1] + 1 if dense else None
    if first or args.number(_DENSE, default=0) < 0:
        yield {_DENSE: first or -1}
    elif all(wanted):
        yield {_DENSE: None} | ({_EXPERTS: 1} if args.has(_EXPERTS) else {})
    yield {}
    for n in range(1, len(wanted) + 1):
        yield {_DENSE: first or -1, _EXPERTS: n}


def _linear_spelt(args: Arguments, wanted: list[bool]) -> Iterator[Flags]:
    yield {}
    if args.number(INTERVAL):
        for n in range(1, len(wanted) + 2):
            yield {INTERVAL: n}
    else:
        yield {_LINEAR: _as_list(args, wanted)}


def _windows_spelt(args: Arguments, wanted: list[bool]) -> Iterator[Flags]:
    yield {}
    yield {INTERLEAVED: None} if args.has(INTERLEAVED) else {_WINDOWS: _as_list(args, wanted)}


def _shared_marks(args: Arguments, wanted: list[bool]) -> Flags:
    """A no-op layer is marked as if it had an indexer, so that no group ends in one."""
    shared = {place for place, shares in zip(real_layers(args), wanted, strict=True) if shares}
    return {_SHARED: "".join("S" if place in shared else "C" for place in range(padded_count(args)))}


def _sharing_spelt(args: Arguments, wanted: list[bool]) -> Iterator[Flags]:
    yield {}
    if args.has("enable-dsa-indexer"):
        yield _shared_marks(args, wanted)
    else:
        firsts = range(1, wanted.index(True) + 1) if any(wanted) else (1,)
        for sharing in product(range(1, len(wanted) + 1), firsts):
            yield dict(zip(_SHARING, sharing, strict=True))


_SPELLINGS = (
    ("experts", _experts_spelt),
    ("delta_net", _linear_spelt),
    ("window", _windows_spelt),
    ("sparse_shared", _sharing_spelt),
)
"""A part of a layer, and the ways to say which layers have it, the least change first."""


def _last_period(entries: Sequence[T], count: int) -> tuple[T, ...]:
    """The first layers are often unlike the rest. These start where they would if the model repeated them."""
    start = max(len(entries) // count - 1, 0) * count
    return repeated(entries[start:], count)


def with_lists_carried(old: Arguments, new: Arguments) -> Arguments:
    """Each list of layers as long as the new ones, described or not. A proxy run keeps late entries."""
    places, count = real_layers(old), len(real_layers(new))
    for flag in filter(old.has, _LISTS):
        if isinstance(listed := pattern(old, flag), list) and len(listed) == padded_count(old):
            text = _as_list(new, _last_period([listed[place] for place in places], count))
            if text != str(listed).replace(" ", ""):
                new = new.with_(flag, text)
    if count < len(places) and len(ratios := old.values(_RATIOS)) > places[-1]:
        new = new.with_(_RATIOS, *_last_period([ratios[place] for place in places], count))
    return new


def with_kinds(args: Arguments, kinds: Sequence[LayerKind]) -> Arguments | None:
    """With the flags that give the real layers these kinds. None if the framework has no such flags."""
    if args.has(_SHARED):
        args = args.updated(_shared_marks(args, ["sparse_shared" in kind for kind in kinds]))
    for part, spellings in _SPELLINGS:
        wanted = [part in kind for kind in kinds]
        tried = map(args.updated, spellings(args, wanted))
        args = next((a for a in tried if [part in k for k in layer_kinds(a)] == wanted), args)
    return args if layer_kinds(args) == list(kinds) else None
