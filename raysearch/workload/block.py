"""The terms in which work is described: operators, collectives and tensors, in modules.

Every size is a number, or an array with one for each layout. Layers fill a block and features edit it.
After that it is only read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from raysearch.job import DTYPE_BYTES, Dtype
from raysearch.job.layouts import Num
from raysearch.job.precision import NARROW_BYTES, Narrow
from raysearch.journal.records import CollectiveKind

Precision = Dtype | Narrow | Literal["byte", "transposed"]
"""transposed: a second copy in FP8, which only devices that cannot read the first by columns make."""
_BYTES = {**DTYPE_BYTES, **NARROW_BYTES}
Lifetime = Literal[
    "saved",
    "temporary",
    "forward only",
    "buffer",
    "staging",
    "placeholder",
    "persistent",
    "update",
    "on host",
]
"""saved: from the forward pass to the backward.
temporary: only while its module runs, most often in the backward pass, which has freed all that follows.
forward only: the most that is alive in a forward pass that saves nothing.
buffer: kept for good and shared by all layers, so that only the largest counts.
staging: held for the layers that are running, as gathered weights or prefetched tensors are. A stage has one
layer's, however many layers and micro-batches it has.
placeholder: kept for good by fused kernels, and shared by the layers of one kind.
persistent: weights, gradients and the optimizer's state. In a layer, further copies of its weights.
update: from the optimizer's step until the next step begins.
on host: as saved, or in a parameter's state as persistent, but in the host's memory.
"""


class Calls(NamedTuple):
    """How often something runs in each phase of one micro-batch."""

    forward: Num = 0
    input_gradient: Num = 0
    weight_gradient: Num = 0
    recompute: Num = 0
    """Its forward form, during the backward pass."""

    def times(self, factor: Num) -> "Calls":
        return Calls(*(calls * factor if np.ndim(calls) or calls else 0 for calls in self))

    @property
    def backward(self) -> Num:
        """In the whole backward pass."""
        return self.input_gradient + self.weight_gradient + self.recompute


@dataclass
class Operator:
    kind: str
    """A key of `operators.KINDS`, which names the parts of the shape."""
    shape: tuple[Num, ...]
    precision: Precision
    """A stream in a narrow one is a cast."""
    calls: Calls
    awaited: bool = False
    """Whether the host has just read a result back, so that the device waits for each launch."""


class Group(NamedTuple):
    """Ranks that communicate: `size` of them, `stride` apart."""

    purpose: Literal["tp", "cp", "ep", "pp", "dp"]
    size: Num
    stride: Num


@dataclass
class Tensor:
    name: str
    """Saved tensors of one name in a block are one piece of memory, however many modules keep it."""
    elements: Num
    precision: Precision
    lifetime: Lifetime = "saved"
    kept: Num = True
    """In which layouts this module keeps it."""
    routed: bool = False
    """Whether its size depends on how tokens are routed."""
    replicas: Num = 1
    """How many ranks hold the same values."""

    @property
    def bytes(self) -> Num:
        return self.elements * _BYTES.get(self.precision, 1)


@dataclass
class Collective:
    kind: CollectiveKind
    group: Group
    payload: Tensor
    """The whole buffer: the output of an all-gather, the input of the others."""
    calls: Calls
    overlap_flops: Num = 0
    """The matrix work that runs while it does, and can hide it."""
    exposed_share: Num = 0
    """The part of it that nothing can hide, such as the first of the pieces that it is cut into."""
    share_sent: Callable[[Num], Num] | None = None
    """If a row goes only once to each place: the part of the payload that is sent, by the count of places."""


@dataclass
class HostWork:
    """Bytes that cross the host link, or that the host's cores read and write."""

    through: Literal["link", "memory"]
    bytes: Num
    calls: Calls
    overlap_flops: Num = 0
    overlap_passes: Num = 0
    """If nothing waits for it until a later layer: how many of its block's passes, whole, can hide it."""


class Parameter(NamedTuple):
    elements: Num
    """Of each."""
    copies: Num = 1
    of_experts: bool = False
    trained: bool = True


@dataclass
class Module:
    """A piece of a layer that a feature can act on. Its output is the tensor that has its name."""

    name: str
    kind: str
    inputs: list[Tensor] = field(default_factory=list)
    """What it has to keep in order to run again."""
    config: Any = None
    """Its sizes, where a feature needs them."""
    operators: list[Operator] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    host_work: list[HostWork] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    graphed: bool = False
    """Whether a CUDA graph replays its kernels, so that the host launches none of them."""

    @property
    def work(self) -> list[Operator | Collective | HostWork]:
        return [*self.operators, *self.collectives, *self.host_work]


class Block(list[Module]):
    """One micro-batch through one sublayer, on one rank, in forward order."""

    def named(self, *names: str) -> "Block":
        return Block(module for module in self if module.name in names)

    @property
    def operators(self) -> list[Operator]:
        return [operator for module in self for operator in module.operators]

    @property
    def collectives(self) -> list[Collective]:
        return [collective for module in self for collective in module.collectives]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for module in self for tensor in module.tensors]

    def bytes(self, lifetime: Lifetime) -> Num:
        return sum(tensor.bytes for tensor in self.tensors if tensor.lifetime == lifetime)
