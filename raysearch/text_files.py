"""Reads text files as people really save them, and turns every fault into one clear message."""

import difflib
import json
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from raysearch.errors import InputError
from raysearch.job.value import reason_of

M = TypeVar("M", bound=BaseModel)

MAX_CONFIG_BYTES = 2**20
_MAX_YAML_NODES, _MAX_YAML_DEPTH = 20_000, 20
# Tried in this order, after a byte-order mark. Mac Roman has a printable character for every byte above
# 127, so nothing is left to a guess, and comments in any other code page do no harm.
_ENCODINGS = ("utf-8", "cp1252", "mac-roman")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    return data


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """UTF-8, UTF-16 or a Windows code page, with any line ends."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(read_bytes(path, max_bytes), user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ").rstrip("\x1a")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or holds too long a number") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} should hold a JSON object")
    return document


def read_fields(path: Path) -> dict[str, Any]:
    """A file of YAML or of JSON, read alike."""
    if path.suffix.lower() != ".json":
        return read_yaml(path)
    # YAML would take most JSON as it is, but its errors would mislead, and it splits a pair of \\u escapes.
    return read_yaml(path, json.dumps(read_json(path), ensure_ascii=False))


def read_yaml(path: Path, text: str | None = None) -> dict[str, Any]:
    """Scalars stay text, for the field's own type to read: to YAML 1.1, `010` is 8 and `no` is false."""
    nodes_left = _MAX_YAML_NODES

    def build(node: yaml.Node, depth: int, own_keys: bool = False) -> Any:
        nonlocal nodes_left
        nodes_left -= 1
        if nodes_left < 0 or depth > _MAX_YAML_DEPTH:
            raise InputError(f"{path} has over {_MAX_YAML_NODES:,} values or {_MAX_YAML_DEPTH} levels")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value.strip()
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            name = str(build(key, depth + 1))
            name = name if own_keys else name.lower().replace("-", "_")
            if name in mapping:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice")
            mapping[name] = build(value, depth + 1, own_keys=name == "env")
        merged = mapping.pop("<<", {})
        given = {name: value for name, value in mapping.items() if value is not None}
        return {**merged, **given} if isinstance(merged, dict) else {"<<": merged}

    try:
        documents = list(yaml.compose_all((text or read_text(path)).expandtabs(2), yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from error
    found = [built for document in documents if (built := build(document, 0)) is not None]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InputError(f"{path} should hold one YAML mapping of keys to values")
    return found[0]


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests what was meant."""
    names = list(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def validated(model: type[M], values: Mapping[str, Any], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        *parents, last = [str(part) for part in problem["loc"]] or [""]
        where = ".".join([*parents, last])
        reason = reason_of(problem)
        if problem["type"] == "extra_forbidden":
            message = f"unknown key {where!r}. {nearest(last, _keys_at(model, parents))}"
        elif problem["type"] == "missing":
            message = f"{where} is missing"
        elif problem["type"] == "value_error" and isinstance(problem["input"], Mapping):
            message = f"{where}: {reason}" if where else reason
        else:
            message = f"{where} is {reprlib.repr(problem['input'])}: {reason}"
        raise InputError(f"{source}: {message}" if source else message) from error


def _keys_at(model: type[BaseModel], parents: list[str]) -> list[str]:
    # A place in a list has the keys of the list's items.
    for name in (name for name in parents if not name.isdecimal()):
        annotation = model.model_fields[name].annotation
        options = (annotation, *get_args(annotation))
        model = next(kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel))
    return list(model.model_json_schema()["properties"])
