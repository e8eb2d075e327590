"""Reads the user's limits on the space, and layouts as they are typed or printed: `tp=2 pp=4 sp`."""

import difflib
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import get_args

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from raysearch.errors import InputError
from raysearch.job import Job, Layout
from raysearch.job.layout import LISTS, CpMethod, feature_words
from raysearch.job.layouts import FULL, Ints, Layouts, coded
from raysearch.job.stages import SPLIT, layers_by_chunk, splits
from raysearch.job.value import reason_of
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.encoder import MAX_ENCODER_STAGES

_ALIASES = {each.short_name: name for name, each in DIMENSIONS.items() if each.short_name}
_ALIASES |= {"encoder": "encoder_layers", "language": "language_layers"}
_SHORT_WORDS = {"zero1": ("zero_stage", "1")} | {word: ("cp_method", word) for word in get_args(CpMethod)}
_ENDS = SPLIT[:2]
_DEFAULT = "default"
_LISTED, _RECOMPUTED = "language_layers", "recomputed_layers"
PLACEMENTS = MappingProxyType({"pipeline": (0,), "separate": tuple(range(1, MAX_ENCODER_STAGES + 1))})
"""`placement` is shorthand for these values of encoder_pp."""


def dimension(name: str, allowed: Iterable[str]) -> str:
    key = name.strip().lower().replace("-", "_")
    key, names = _ALIASES.get(key, key), list(allowed)
    if key not in names:
        nearest = difflib.get_close_matches(key, names, n=1, cutoff=0.5)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"They are: {', '.join(names)}."
        raise InputError(f"{name!r} is not a dimension that can be set. {hint}")
    return key


def _settings(text: str) -> list[tuple[str, str]]:
    """Names with their values, with the short words of a printed layout spelled out."""
    text = re.sub(r"\s*([=,+])\s*", r"\1", text.lower().replace("(yours)", ""))
    text = re.sub(
        r"encoder\(([^)]*)\)", lambda m: re.sub(r"(\w+=)", r"encoder_\1", f"tp=1 pp=1 {m[1]}"), text
    )
    text = re.sub(r"\bends=(\d+),(\d+)", r"first_stage_layers=\1 last_stage_layers=\2", text)
    text = re.sub(r"\brecompute=full:(?=\d+\+)", f"recompute=full {_RECOMPUTED}=", text)
    text = re.sub(r"\brecompute=full:", "recompute=full recompute_num_layers=", text)
    text = re.sub(r"(?<!\S)([a-z][\w-]*)(=\d+)?:(?=\d)", r"\1\2 \1_num_layers=", text)
    return [_setting(word) for word in re.split(r"\s+|,(?=[\w-]+=)", text.strip())]


def _setting(word: str) -> tuple[str, str]:
    key = word.replace("-", "_")
    name = _ALIASES.get(key, key)
    # A feature whose value is 1 is printed without it.
    if name in DIMENSIONS and (DIMENSIONS[name].is_switch or name not in Layout.model_fields):
        return name, "1"
    if name in _SHORT_WORDS:
        return _SHORT_WORDS[name]
    name, equals, values = word.partition("=")
    if not equals:
        raise InputError(f"{word!r} should look like tp=2")
    return name, values


def fix_pairs(text: str) -> list[tuple[str, str]]:
    """Of one `--fix`. Several settings with `mbs` among them are a whole layout, in which the rest is off."""
    pairs = _settings(text)
    given = dict(pairs)
    if len(pairs) == 1 or "mbs" not in given:
        return pairs
    # The replicas take the devices that are left.
    left_open = {"dp", "encoder_dp", "encoder_tp"}
    if "encoder" in given:
        # An encoder's split is chosen again.
        pairs = [pair for pair in pairs if _ALIASES.get(pair[0]) not in LISTS]
    elif "language" in given:
        left_open |= set(_ENDS)
    rest = [(name, _DEFAULT) for name in (*DIMENSIONS, *_ENDS) if name not in left_open]
    return [*rest, ("etp", given.get("tp", "1")), *pairs]


def _layout(words: Mapping[str, str]) -> Layout:
    fields = {name: word for name, word in words.items() if name in Layout.model_fields}
    try:
        others = {
            name: TypeAdapter(bool if DIMENSIONS[name].is_switch else NonNegativeInt).validate_python(word)
            for name, word in words.items()
            if name not in fields
        }
        return Layout.model_validate({**fields, "features": feature_words(others)})
    except ValidationError as error:
        first = error.errors()[0]
        name = next(iter(first["loc"] or set(words) - set(fields)))
        raise InputError(f"{name}={first['input']}: {reason_of(first)}") from error


def read_fix(pairs: Iterable[tuple[str, str | list[str]]]) -> dict[str, tuple[int, ...]]:
    """Dimensions with their allowed values, coded as in `Layouts`. A later pair replaces an earlier one."""
    fix = {}
    for name, values in pairs:
        key = dimension(name, ["placement", *DIMENSIONS, *_ENDS, _LISTED, _RECOMPUTED])
        if key in LISTS:
            fix[key] = _layout({key: values if isinstance(values, str) else "+".join(values)}).setting(key)
            continue
        words = values.split(",") if isinstance(values, str) else values
        if not words:
            raise InputError(f"fix gives no values for {key}")
        if key == "placement":
            if wrong := [word for word in words if word.strip().lower() not in PLACEMENTS]:
                raise InputError(f"placement={wrong[0]}: should be {' or '.join(PLACEMENTS)}")
            fix["encoder_pp"] = tuple(sorted({n for word in words for n in PLACEMENTS[word.strip().lower()]}))
            continue
        layouts = [_layout({key: word.strip().lower()} if word != _DEFAULT else {}) for word in words]
        fix[key] = tuple(sorted({coded(key, layout.setting(key)) for layout in layouts}))
    if _RECOMPUTED in fix:
        fix |= {"recompute": (FULL,), "recompute_num_layers": (max(fix[_RECOMPUTED]),)}
    return fix


def read_layout(text: str) -> Layout:
    return _layout({dimension(name, [*DIMENSIONS, *SPLIT]): value for name, value in _settings(text)})


def allowed_ends(job: Job, splits: Ints) -> Ints:
    """The (first, last) pairs that `--fix` allows. Its 0 is the most even split, which comes first."""
    allowed = np.ones(len(splits), bool)
    for name, sizes in zip(_ENDS, splits.T, strict=True):
        if name in job.fix:
            allowed &= np.isin(sizes, job.fix[name]) if any(job.fix[name]) else np.arange(len(sizes)) == 0
    return np.asarray(splits[allowed])


def allowed_splits(job: Job, pipeline: Layouts) -> Layouts:
    """One layout of the space with each split that `--fix` allows. A list of layers leaves only its own."""
    if _LISTED in job.fix:
        return pipeline
    pairs = splits(job.workload.model.num_layers, int(pipeline.pp[0]), int(pipeline.vpp[0]))
    return pipeline.times(**dict(zip(_ENDS, allowed_ends(job, pairs).T, strict=True)))


def with_fixed_ends(job: Job, x: Layouts) -> Layouts:
    """Each layout with each split that `--fix` names, if it names any."""
    if job.workload.model.vision or not any(any(job.fix.get(name, ())) for name in _ENDS):
        return x
    found = [x.take(slice(0))]
    for own in map(x.take, x.groups("pp", "vpp")):
        ends = allowed_ends(job, splits(job.workload.model.num_layers, int(own.pp[0]), int(own.vpp[0])))
        found.append(own.times(**dict(zip(_ENDS, ends.T, strict=True))))
    return Layouts.joined(found)


def allowed_by_fix(job: Job, layout: Layout) -> bool:
    row, fixed, model = Layouts.of([layout]), job.fix.keys() & DIMENSIONS.keys(), job.workload.model
    if job.fix.keys() & set(_ENDS) and not model.vision:
        ends = allowed_ends(job, splits(model.num_layers, layout.pp, layout.vpp)).tolist()
        if layout.language_layers or [layout.setting(name) or 0 for name in _ENDS] not in ends:
            return False
    if _LISTED in job.fix and list(job.fix[_LISTED]) != layers_by_chunk(model, layout):
        return False
    if job.fix.keys() & {_RECOMPUTED, "recompute_num_layers"} and (
        job.fix.get(_RECOMPUTED, ()) != layout.recomputed_layers
    ):
        return False
    return all(DIMENSIONS[name].is_among(row, job.fix[name])[0] for name in fixed)
