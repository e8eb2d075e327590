"""A launch script or a training command, as the fields of a request."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile
from os.path import isfile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raysearch.errors import InputError
from raysearch.frameworks import mm_shape
from raysearch.frameworks.architectures import refuse_unreadable
from raysearch.frameworks.bash.shell import SCRIPT_SUFFIXES
from raysearch.frameworks.flag_classes import unknown_flags_note
from raysearch.frameworks.layers import chunks
from raysearch.frameworks.not_modelled import ignored_in_script
from raysearch.frameworks.options import dtype_of
from raysearch.frameworks.own_layout import batch_sizes, global_batch_size, read_layout, why_refused
from raysearch.frameworks.reader import WORLD_UNKNOWN, read_launch
from raysearch.frameworks.secrets import masked
from raysearch.frameworks.shape import model_fields
from raysearch.frameworks.versions import framework_of, version_of
from raysearch.inputs.vocabulary import read_vocabulary
from raysearch.job import Layout, Model, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.model import MAX_LAYERS
from raysearch.text_files import read_json, read_text, validated
from raysearch.workload.features import FEATURES

_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?(#!.*\b(ba|z|da)?sh\b|#SBATCH)")
_NO_VOCABULARY = 1024
"""Stands in the model until the real size is given. Nothing is worked out from it."""


def is_script(reference: str, base: Path = Path()) -> bool:
    if reference.lower().endswith(SCRIPT_SUFFIXES):
        return " --" not in reference or isfile(base / reference)
    if not isfile(base / reference):
        return False
    try:
        with (base / reference).open("rb") as file:
            return bool(_SHEBANG.match(file.readline(200)))
    except OSError:
        return False


def script_words(value: object, base: Path) -> list[str]:
    """A job file's `script`: a path, a command line, or a list of words."""
    if isinstance(value, str) and not isfile(base / value):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise InputError(f"script: {error}") from error
    words = [value] if isinstance(value, str) else value
    if not (isinstance(words, list | tuple) and words and all(isinstance(word, str) for word in words)):
        raise InputError("script should be a launch script with its arguments, or a training command")
    first = str(Path(words[0]).expanduser()) if words[0].startswith("~/") else words[0]
    return [str(base / first) if is_script(first, base) else first, *words[1:]]


def read_variables(value: object) -> dict[str, str]:
    """`env`: a mapping, or a list of NAME=VALUE."""
    pairs = [f"{name}={text}" for name, text in value.items()] if isinstance(value, dict) else value
    variables = {}
    for pair in pairs if isinstance(pairs, list | tuple) else [pairs]:
        name, equals, text = str(pair).partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InputError(f"env takes NAME=VALUE, not {name[:40]!r}")
        variables[name] = text
    return variables


def read_script(words: Sequence[str], given: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The fields, and notes. What the user has `given` need not be known from the script."""
    script = is_script(words[0]) and not re.search(r"(^|/)(torchrun|msrun|deepspeed)$", words[0])
    if not script and (started := _started_script(words)):
        # So that best.sh is an edit of that script, and not of the command that starts it.
        launch, notes = read_launch(started[1], True, started[0] | given.get("env", {}), read_text)
    else:
        launch, notes = read_launch(words, script, given.get("env", {}), read_text)
    launch = launch.replace(python=given.get("python") or launch.python, setup=given.get("setup"))
    try:
        fields = _fields(launch, given, notes)
    except InputError as error:
        named = script and words[0] not in str(error)
        raise InputError(masked(f"{words[0]}: {error}" if named else str(error), launch.secrets)) from None
    fields["name"] = Path(words[0] if script else launch.entry_point).stem
    return fields, tuple(masked(note, launch.secrets) for note in notes)


def _started_script(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]] | None:
    """The variables, and the script with its arguments, of a command such as `TP=2 bash train.sh 8B`."""
    assignments = list(takewhile(re.compile(r"[A-Za-z_][A-Za-z0-9_]*=").match, words))
    rest = words[len(assignments) :]
    rest = rest[1:] if rest and rest[0] in ("bash", "sh", "sbatch") else rest
    return (read_variables(assignments), rest) if rest and isfile(rest[0]) and is_script(rest[0]) else None


def _fields(launch: Launch, given: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    args, launcher = Arguments(launch.args, launch.unknowns), launch.launcher
    unsaid: dict[str, str] = {}
    world_size = launcher.world_size
    if not world_size:
        causes = [note for note in notes if note.startswith(WORLD_UNKNOWN)]
        unsaid["devices"] = causes[0] if causes else f"{WORLD_UNKNOWN} Pass --devices"

    unknown = args.unknown_in("seq-length")
    if given.get("seq_length") and unknown and unknown == args.unknown_in("max-position-embeddings"):
        args = args.with_("max-position-embeddings", given["seq_length"])
        launch = launch.replace(args=args.words)
    if args.has("mm-model"):
        launch, model, layout = _multimodal(launch, args, world_size)
    else:
        refuse_unreadable(launch.entry_point, args)
        model = _text_model(launch, args, given, unsaid, notes)
        layout = read_layout(args, world_size)
    fields = {
        "launch": launch,
        "unsaid": unsaid,
        "model": model,
        "layout": layout,
        "dtype": dtype_of(args),
        "framework": framework_of(launch),
        "seq_length": given.get("seq_length") or args.number("seq-length", "encoder-seq-length"),
        "global_batch_size": given.get("global_batch_size") or global_batch_size(args, world_size),
        "devices": [world_size] if world_size else [],
    }
    hardware = given.get("hardware")
    # A job on one node may use only a part of it.
    if launcher.per_node and (
        launcher.nodes != 1 or (hardware and launcher.per_node > hardware.devices_per_node)
    ):
        fields["devices_per_node"] = launcher.per_node

    if batch_sizes(args):
        notes.append(
            f"the batch grows during training. Layouts are compared at {fields['global_batch_size']}"
        )
    notes += filter(None, [*(feature.note(args) for feature in FEATURES), unknown_flags_note(args)])
    if ignored := ignored_in_script(args, framework_of(launch) or "megatron"):
        notes.append(f"not modelled, so the intervals are wider: {'; '.join(map(str, ignored))}")
    try:
        workload = Workload(
            **{name: fields[name] for name in ("model", "seq_length", "global_batch_size", "dtype")},
            stack={"fused_kernels": True},
        )
    except ValidationError:
        return fields
    is_decidable = not model.vision and (world_size or not chunks(args, layout.pp).sizes)
    version = version_of(launch, framework_of(launch) or "megatron")
    if is_decidable and (reason := why_refused(args, workload, world_size or layout.world_size, version)):
        notes.append(f"the script's own layout is illegal at its world size of {world_size}: {reason}")
    return fields


def _text_model(
    launch: Launch, args: Arguments, given: Mapping[str, Any], unsaid: dict[str, str], notes: list[str]
) -> Model:
    shape = model_fields(args)
    vocabulary, doubt = given.get("vocab_size"), None
    if "vocab_size" not in given:
        vocabulary, doubt = read_vocabulary(launch, args)
    if doubt:
        notes.append(doubt)
        if vocabulary is None:
            unsaid["vocab_size"] = doubt
    return validated(Model, shape | {"vocab_size": vocabulary or _NO_VOCABULARY}, "")


def _multimodal(launch: Launch, args: Arguments, world_size: int | None) -> tuple[Launch, Model, Layout]:
    path = launch.directory / args.text("mm-model")
    document = read_json(path)
    try:
        model = validated(Model, mm_shape.model_fields(document), str(path))
        flags = read_layout(args.with_("num-layers", MAX_LAYERS), world_size)
        layout = mm_shape.placed(flags, document, args.has("dist-train"))
    except (TypeError, LookupError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(f"{path} has a size, a stage list or a dist_config that cannot be read") from error
    return launch.replace(mm_model=json.dumps(document)), model, layout
