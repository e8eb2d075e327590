"""The base of every value: frozen, hashable, and strict about unknown keys."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

V = TypeVar("V", bound="Value")


class Value(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def replace(self: V, **changes: Any) -> V:
        """A validated copy with some fields changed."""
        return self.model_validate({**dict(self), **changes})


def omit_when_unset(*names: str) -> Any:
    """A serializer for a class's body, which leaves these fields out while they are None, zero or empty.

    `Field(exclude_if=...)` does the same, but needs pydantic 2.12.
    """

    def serialize(self: Value, handler: SerializerFunctionWrapHandler) -> Any:
        fields = handler(self)
        for name in names:
            if not getattr(self, name):
                fields.pop(name, None)
        return fields

    return model_serializer(mode="wrap")(serialize)


def reason_of(problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors, worded to follow a name and a colon."""
    if problem["type"] == "tuple_type":
        return "should be a list"
    return str(problem["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def _not_a_boolean(value: object) -> object:
    # YAML reads `yes` and `on` as true, which pydantic would take for 1.
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_boolean)]
Size = Annotated[Whole, Field(ge=1, le=2**24)]
Positive = Annotated[float, BeforeValidator(_not_a_boolean), Field(gt=0)]
