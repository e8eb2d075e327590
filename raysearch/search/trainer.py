"""What trains in a crop or a trial. `own_trainer` has the same for a user's script."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from raysearch.cluster.command import Command
from raysearch.cluster.gang import WARM_RANKS, Gang
from raysearch.inputs.request import Request
from raysearch.journal.records import Failure, Outcome, TrainingProbe

Files = Mapping[str, bytes]
Purpose = Literal["crop", "traced crop", "trial"]


@dataclass(frozen=True, repr=False)
class Trainer:
    """The built-in one, which the warm ranks hold."""

    COMMAND_LINE = shlex.join(["python", *WARM_RANKS.argv])

    program: str | None = None
    """See `TrainingProbe.program`."""
    ranks: Command = WARM_RANKS
    python: str | None = None
    notes: tuple[str, ...] = ()

    def identified(self, gang: Gang) -> "Trainer":
        """With its `program`, as a node sees it."""
        return self

    def command_line(self, probe: TrainingProbe, seconds: float, step_s: float) -> str:
        return self.COMMAND_LINE

    def train(
        self, gang: Gang, probe: TrainingProbe, seconds: float, step_s: float, purpose: Purpose
    ) -> tuple[Outcome, Files]:
        """Time steps for about `seconds`. `step_s` is the expected step time. The files are a profile."""
        closed = Failure(status="error", fault="killed", cause="the gang was closed")
        traced = purpose == "traced crop"
        outcome = dict(gang.measure([probe], seconds, step_s, traced=traced)).get(probe, closed)
        return outcome, gang.files() if traced else {}


def warm_ranks(request: Request) -> Command:
    return replace(WARM_RANKS, setup=request.setup)
