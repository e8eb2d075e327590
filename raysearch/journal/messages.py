"""What the driver and the ranks say to each other, one JSON line at a time."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from raysearch.job import Value
from raysearch.journal.records import Outcome, Probe, Setup


class Task(Value):
    """Probes of one kind, sent to every rank of a gang."""

    probes: tuple[Probe, ...]
    seconds: float
    """About how long to spend timing a training probe, beyond its least number of steps."""
    idle_ranks: tuple[int, ...] = ()
    """Those that take no operator probe."""
    traced: bool = False
    """Whether rank 0 profiles one more step of a training probe, once it has reported the timed ones."""


class Ready(Value):
    event: Literal["ready"] = "ready"
    setup: Setup
    memory_gib: float


class Working(Value):
    """A sign of life, which also says what to blame if this rank fails."""

    event: Literal["working"] = "working"
    probe_index: int


class Measured(Value):
    event: Literal["measured"] = "measured"
    probe_index: int
    outcome: Outcome


class Done(Value):
    event: Literal["done"] = "done"


class Died(Value):
    event: Literal["died"] = "died"
    status: Literal["oom", "error"]
    cause: str


Event = Annotated[Ready | Working | Measured | Done | Died, Field(discriminator="event")]
EVENTS: TypeAdapter[Event] = TypeAdapter(Event)
