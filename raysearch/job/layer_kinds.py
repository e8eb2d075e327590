"""What a layer is made of, and the patterns in which a model repeats its kinds of layer."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Mixer = Literal["attention", "window", "sparse", "sparse_shared", "delta_net", "mamba", "none"]
Mlp = Literal["dense", "experts", "none"]
SIZES_OF_MIXER: dict[Mixer, str] = {
    "window": "sliding_window",
    "sparse": "sparse_attention",
    "sparse_shared": "sparse_attention",
    "delta_net": "delta_net",
    "mamba": "mamba",
}
"""The field of a model that each mixer needs."""


class LayerKind(NamedTuple):
    """A token mixer and then an MLP, each with a norm before it. One of the two may be missing."""

    mixer: Mixer
    mlp: Mlp

    @property
    def attends(self) -> bool:
        """Whether the mixer is softmax attention of any kind."""
        return self.mixer in ("attention", "window", "sparse", "sparse_shared")

    @property
    def name(self) -> str:
        """It starts with the MLP, by which alone the usual layers go."""
        mixer = self.mixer.replace("_", " ")
        if "none" in self:
            return f"{mixer if self.mlp == 'none' else self.mlp} only"
        return self.mlp if mixer == "attention" else f"{self.mlp} with {mixer}"


def repeated(pattern: Sequence[T], length: int) -> tuple[T, ...]:
    return tuple(islice(cycle(pattern), length))


def shortest_pattern(items: Sequence[T]) -> tuple[T, ...]:
    """The shortest start of the items that gives them all when it is repeated."""
    items = tuple(items)
    return items[: next((n for n in range(1, len(items)) if items[n:] == items[:-n]), len(items))]


def sample(kinds: Sequence[LayerKind], length: int) -> tuple[LayerKind, ...]:
    """One of each kind as far as the length allows, over and over.

    The commonest come first, after the commonest with experts, without which a layout's ep means nothing.
    """
    common = [kind for kind, _ in Counter(kinds).most_common()]
    with_experts = [kind for kind in common if kind.mlp == "experts"]
    chosen = list(dict.fromkeys(with_experts[:1] + common))[:length]
    if not any(kind.mixer == "sparse" for kind in chosen):
        # Some layer has to choose the keys that the others share.
        chosen = [k._replace(mixer="sparse") if k.mixer == "sparse_shared" else k for k in chosen]
    # Otherwise in the model's order.
    chosen.sort(key=lambda kind: (kind.mixer == "sparse_shared", kinds.index(kind) if kind in kinds else 0))
    return repeated(chosen, length)
