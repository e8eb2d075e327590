"""The job file as a JSON Schema, for editors."""

import json
from typing import Any

from raysearch.inputs.request import Request
from raysearch.job.presets import PRESETS
from raysearch.space.dimensions import DIMENSIONS

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer", "minimum": 0}
_SCALAR = {"type": ["string", "number", "boolean"]}
# Pydantic leaves a bound under its own name when a validator comes before it.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def job_schema() -> dict[str, Any]:
    """`Request` describes the values once read. A file may also use the short forms that are added here."""
    schema: dict[str, Any] = json.loads(json.dumps(Request.model_json_schema()), object_hook=_with_bounds)
    keys, definitions = schema["properties"], schema["$defs"]
    named, price = _TEXT | {"examples": list(PRESETS)}, {"type": ["string", "number"]}
    short_forms: dict[str, list[Any]] = {
        **{key: [_TEXT] for key in ("model", "script", "features", "measured", "freeze", "budget", "layout")},
        "compare": [_TEXT, {"type": "array", "items": _TEXT}],
        **{key: [_WHOLE, _TEXT] for key in ("devices", "image_size", "profile_ranks", "profile_steps")},
        "hardware": [named, {"type": "array", "items": {"anyOf": [named, {"$ref": "#/$defs/Hardware"}]}}],
        "tokens": [_TEXT],
        "price": [
            _TEXT,
            {"type": "array", "items": price},
            {"type": "object", "additionalProperties": price},
        ],
        "env": [{"type": "object", "additionalProperties": _SCALAR}, {"type": "array", "items": _TEXT}],
    }
    for key, forms in short_forms.items():
        about = {name: keys[key].pop(name) for name in ("title", "description") if name in keys[key]}
        keys[key] = about | {"anyOf": [*forms, keys[key]]}
    keys["fix"] |= {
        "additionalProperties": {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]},
        "propertyNames": {"examples": list(DIMENSIONS)},
    }
    hardware = definitions["Hardware"]
    hardware["properties"]["base"] = {"enum": list(PRESETS), "description": "The preset to start from."}
    hardware["anyOf"] = [{"required": ["base"]}, {"required": hardware.pop("required")}]
    # The model may come from a script, or from the command line.
    del schema["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "raysearch job"}


def _with_bounds(node: dict[str, Any]) -> dict[str, Any]:
    bounds = {_BOUNDS[key]: value for key, value in node.items() if key in _BOUNDS}
    return bounds | {key: value for key, value in node.items() if key not in _BOUNDS}
