"""What a gang runs on each of its devices, and how that ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raysearch.job import DeviceKind
    from raysearch.journal.records import Failure

NODES_PYTHON = "$RAYSEARCH_PYTHON"
"""As a word of `argv`, the interpreter that runs raysearch on that node."""


@dataclass(frozen=True, repr=False)
class Command:
    """Each rank also gets torchrun's variables, and these:

    RAYSEARCH_DEVICE     cpu, cuda or npu
    RAYSEARCH_SCRATCH    a folder on its node, removed afterwards. What is left in out/ there comes back
    RAYSEARCH_EVENTS_FD  a pipe. Each line written to it comes back, and is a sign of life
    """

    argv: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    """They cannot change a rank's place in the gang, or which devices it sees."""
    directory: str | None = None
    """By default the scratch folder."""
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """Written under the scratch folder first."""
    setup: str | None = None
    """Shell text that comes first. What it sets reaches the rank, but for its place and its devices."""
    inherits_store: bool = False
    """Whether MASTER_PORT is already open, in rank 0's RAYSEARCH_STORE_FD, so that nothing can take it."""


@dataclass(frozen=True)
class Host:
    """The node under one share of a gang."""

    node_id: str
    name: str
    address: str
    kind: DeviceKind
    device_ids: tuple[str, ...]
    """As the node numbers them, by local rank. Empty for CPU cores."""

    def __str__(self) -> str:
        return f"{self.name} (node {self.node_id[:8]}..{self.node_id[-4:]})"


@dataclass(frozen=True)
class RankEnd:
    status: int | None
    """The exit status, negative for a signal. None if the rank was still running when all were ended."""
    lines: tuple[str, ...]
    """What it wrote to its pipe."""
    output: str
    """The end of its standard output and error."""


@dataclass(frozen=True)
class Ended:
    ranks: tuple[RankEnd, ...]
    failure: Failure | None
    """None if every rank exited with 0."""
    files: Mapping[str, bytes]
    """What the ranks left in out/, by relative path."""
