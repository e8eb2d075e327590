"""The fields of a Hugging Face config, read so that a missing size is never guessed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from raysearch.errors import InputError

T = TypeVar("T")

MEASURE_IT = "Give the launch script to `raysearch run`, which measures the model as a black box"

# Names that transformers takes for one another, or has changed between versions.
_SAME = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "moe_topk"),
    ("n_shared_experts", "num_shared_experts"),
    ("num_hidden_layers", "num_layers", "n_layer"),
    ("num_attention_heads", "num_heads", "n_head"),
    ("num_key_value_heads", "num_kv_heads"),
    ("head_dim", "attention_head_dim"),
    ("hidden_size", "n_embd", "n_embed"),
    ("n_positions", "max_position_embeddings"),
    ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
    ("n_groups", "mamba_n_groups"),
    ("conv_kernel", "mamba_d_conv"),
)


@dataclass
class Config:
    """A config's fields. Remembers each default that had to stand in for one."""

    fields: Mapping[str, Any]
    source: str
    default_sizes: Mapping[str, int] = field(default_factory=dict)
    """Those of the family's default model, if it has one."""
    defaulted: dict[str, Any] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
    """The sizes that were there."""
    missing: list[str] = field(default_factory=list)
    """The sizes that were not, and for which a default would be a guess."""
    notes: list[str] = field(default_factory=list)
    _prefix: str = ""

    def section(self, name: str) -> "Config":
        """A nested config, whose defaults and notes are reported with this one's."""
        if not isinstance(fields := self.fields.get(name) or {}, dict):
            raise self.error(name, "should be a JSON object")
        return replace(self, fields=fields, default_sizes={}, _prefix=f"{name}.")

    def has(self, name: str) -> bool:
        return bool(self._under_any_name(name))

    def is_null(self, name: str) -> bool:
        return name in self.fields and self.fields[name] is None

    def get(self, name: str, default: Any) -> Any:
        if self.fields.get(name) is None:
            self.defaulted[self._prefix + name] = default
            return default
        return self.fields[name]

    def switch(self, name: str, default: bool | None = None) -> bool:
        """Off when it is absent. A `default` is reported whenever it is used."""
        value = self.fields.get(name) if default is None else self.get(name, default)
        if value not in (True, False, None):
            raise self.error(name, f"is {value!r}: should be true or false")
        return bool(value)

    def number(self, name: str, default: int | None = None, implied: bool = False) -> int:
        """A size, under any of its names. The default is `implied` if the size's absence means just that."""
        found = self._under_any_name(name)
        for each, value in found.items():
            if not _is_whole(value):
                raise self.error(each, f"is {value!r}: should be a whole number")
        if len(set(found.values())) > 1:
            said = " and ".join(f"{each}={value}" for each, value in found.items())
            raise InputError(f"{self.source}: {said} name the same size. Remove the wrong one")
        if found:
            self.given.append(name)
            return int(next(iter(found.values())))
        default = self.default_sizes.get(name) if default is None else default
        if default is None:
            raise InputError(self.lacks(*self.missing, self._prefix + name))
        # Of a nested config, transformers saves only what differs from the defaults.
        is_abridged = self._prefix and self.fields
        if not (implied or is_abridged):
            self.missing.append(self._prefix + name)
        return int(self.get(name, default))

    def optional(self, name: str) -> int | None:
        """The size of a part that the model need not have."""
        return self.number(name) if self.has(name) else None

    def nullable(self, name: str) -> int | None:
        """The size of a part that the model has unless the config says null."""
        return None if self.is_null(name) and not self.has(name) else self.number(name)

    def interval(self, name: str, default: int | None = None) -> int:
        """The period of a kind of layer. Its absence means the default, if there is one."""
        if (layers := self.number(name, default, implied=True)) < 1:
            raise self.error(name, f"is {layers}: should be at least 1")
        return layers

    def indices(self, name: str) -> list[int]:
        """Some of the layers, counted from 0."""
        listed = self.fields.get(name) or []
        if not isinstance(listed, list) or not all(map(_is_whole, listed)):
            raise self.error(name, "should be a list of layers' numbers")
        return listed

    def each_layer(self, name: str, meanings: Mapping[Any, T], num_layers: int | None) -> list[T]:
        """A field with an entry or a letter for each layer. Empty if it is absent."""
        if not (entries := self.fields.get(name)):
            return []
        if not isinstance(entries, list | str):
            raise self.error(name, "should have an entry for each layer")
        for entry in entries:
            if isinstance(entry, list | dict) or entry not in meanings:
                raise self.not_described(f"{entry!r} in {self._prefix}{name}")
        if num_layers not in (None, len(entries)):
            raise self.error(name, f"lists {len(entries)} layers, but num_hidden_layers is {num_layers}")
        return [meanings[entry] for entry in entries]

    def require(self, name: str, *allowed: Any) -> None:
        """Refuses a variant that has any other value. With none allowed, the field has to be null."""
        if (value := self.fields.get(name)) is not None and value not in allowed:
            raise self.not_described(f"{self._prefix}{name}={value!r}")

    def not_described(self, what: str) -> InputError:
        return InputError(f"{self.source}: raysearch does not model {what}. {MEASURE_IT}")

    def error(self, name: str, fault: str) -> InputError:
        return InputError(f"{self.source}: {self._prefix}{name} {fault}")

    def lacks(self, *sizes: str) -> str:
        return f"{self.source} has no {', '.join(dict.fromkeys(sizes))}, and a size is never guessed. Add it"

    def _under_any_name(self, name: str) -> dict[str, Any]:
        names = next((same for same in _SAME if name in same), (name,))
        return {each: value for each in names if (value := self.fields.get(each)) is not None}


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not value % 1
