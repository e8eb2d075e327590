"""The shapes and element types of an operator's tensors, from each profiler's notation."""

import json
import re
from types import MappingProxyType
from typing import Any

Shape = tuple[int, ...]

_DTYPES = MappingProxyType(
    {
        **dict.fromkeys(("float", "float32", "fp32"), "fp32"),
        **dict.fromkeys(("half", "float16", "fp16"), "fp16"),
        **dict.fromkeys(("bfloat16", "bf16", "bfp16"), "bf16"),
        **dict.fromkeys(("double", "float64", "fp64"), "fp64"),
        **dict.fromkeys(("long", "long int", "int64", "uint64"), "int64"),
        **dict.fromkeys(("int", "int32", "uint32"), "int32"),
        **dict.fromkeys(("short", "short int", "int16", "uint16"), "int16"),
        **dict.fromkeys(("bool", "byte", "char", "signed char", "unsigned char", "int8", "uint8"), "int8"),
    }
)
_SHAPE = re.compile(r"\d{1,12}(,\d{1,12}){0,15}")


def dtype_named(name: str) -> str:
    """Such as bf16 or int64; empty if it is not a tensor's type."""
    plain = name.strip().lower().removeprefix("dt_").removeprefix("c10::")
    narrow = re.match("(?:hi)?float([48])", plain)
    return f"fp{narrow[1]}" if narrow else _DTYPES.get(plain, "")


def element_bytes(dtype: str) -> int:
    """Of a type that `dtype_named` gave; 0 if unknown."""
    return int(dtype.lstrip("fpbint") or 0) // 8


def slots(written: str | bytes) -> list[str]:
    """One text for each input. Ascend separates them with semicolons, and Kineto writes JSON lists."""
    value: Any = json.loads(written.decode(errors="replace")) if isinstance(written, bytes) else written
    if isinstance(value, list):
        return [
            str(each).strip("[]").replace(" ", "") if isinstance(each, list) else str(each) for each in value
        ]
    if not isinstance(value, str) or value in ("", "N/A"):
        return []
    return [each.strip().replace(", ", ",") for each in value.strip().strip('"').split(";")]


def shapes_in(written: str | bytes) -> tuple[Shape, ...]:
    """A scalar, a list of tensors and an absent input are all ()."""
    return tuple(
        tuple(map(int, each.split(","))) if _SHAPE.fullmatch(each) else () for each in slots(written)
    )


def dtypes_in(written: str | bytes) -> tuple[str, ...]:
    return tuple(map(dtype_named, slots(written)))
