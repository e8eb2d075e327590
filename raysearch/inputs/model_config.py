"""A Hugging Face config.json, its folder or its hub name, as a Model."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysearch.errors import InputError
from raysearch.inputs.families.config import MEASURE_IT, Config
from raysearch.inputs.families.language import LANGUAGE_FAMILIES, read_language
from raysearch.inputs.families.vision import VISION_FAMILIES
from raysearch.job import Model
from raysearch.text_files import read_json, validated

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".sh", ".csv")


@dataclass(frozen=True)
class NamedModel:
    name: str
    model: Model
    notes: tuple[str, ...] = ()


def read_model(reference: str, base: Path = Path()) -> NamedModel:
    """`base` is the folder against which a relative path is read."""
    path = base / Path(reference).expanduser()
    if path.is_dir():
        path = path / "config.json"
    name = path.resolve().parent.name if path.name == "config.json" else path.stem
    # A mistyped path must not become a request to the hub.
    on_hub = _HUB_NAME.fullmatch(reference) and not reference.endswith(_FILE_SUFFIXES)
    if on_hub and not path.parent.exists():
        path, name = _download(reference), reference.rpartition("/")[2]
    config = Config(read_json(path), source=reference if on_hub else str(path))
    family = config.fields.get("model_type")
    if not isinstance(family, str):
        raise InputError(f"{config.source} has no model_type, so it is not a Hugging Face model config")
    model = _model(config, _fields(config, family))
    if config.defaulted:
        defaults = ", ".join(f"{key}={json.dumps(value)}" for key, value in config.defaulted.items())
        config.notes.insert(
            0, f"the config omits fields, so the {family} family's defaults are used: {defaults}"
        )
    return NamedModel(name, model, tuple(config.notes))


def _fields(config: Config, family: str) -> dict[str, Any]:
    if family in LANGUAGE_FAMILIES:
        return read_language(config, family)
    if family in VISION_FAMILIES:
        return VISION_FAMILIES[family](config)
    raise InputError(
        f"{config.source}: {family!r} is an architecture that raysearch does not model. {MEASURE_IT}. "
        "Or describe its layers under `model:` in a job file"
    )


def _model(config: Config, fields: dict[str, Any]) -> Model:
    """A config with no size at all names its family's default model. Any other has to give every size."""
    if not (config.given and config.missing):
        return validated(Model, fields, config.source)
    lack = config.lacks(*config.missing)
    try:
        validated(Model, fields, "")
    except InputError as error:
        raise InputError(f"{lack}. With its family's defaults, {error}") from error
    raise InputError(lack)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    # The hub's errors share no base class: they come from it, from its HTTP client and from the system.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a path here, and the Hugging Face hub did not give it: {reason}"
        ) from error
