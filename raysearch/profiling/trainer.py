"""What trains in a proxy run or a trial. `script_trainer` has the same for a user's script."""

import shlex
import sys
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raysearch.cluster import rank_code
from raysearch.cluster.command import NODES_PYTHON, Command
from raysearch.cluster.gang import Gang
from raysearch.errors import ClusterError
from raysearch.job.settings import RankSettings
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Outcome, TrainingProbe

Files = Mapping[str, bytes]
Purpose = Literal["proxy run", "traced proxy run", "trial", "heat"]


class Seen(NamedTuple):
    outcome: Outcome
    files: Files
    """A profile."""
    has_ended: bool = True
    """Otherwise the outcome is a report of the steps so far."""


@dataclass(frozen=True, repr=False)
class Trainer:
    """The built-in one, which the warm ranks hold."""

    ranks: Command
    """The warm ranks, which take every probe and check."""
    python: str | None
    """The ranks' interpreter; None for the `python` that the set-up command activates."""
    program: str | None = None
    """See `TrainingProbe.program`."""
    notes: tuple[str, ...] = ()

    @property
    def worker_command_line(self) -> str:
        return shlex.join([self.python or "python", "-m", rank_code.MODULE])

    def identified(self, device: Ready) -> "Trainer":
        """With its `program`, from what the ranks found. Raises ClusterError if it cannot train there."""
        if device.megatron_problem:
            raise ClusterError(
                f"the built-in trainer cannot run in {self.python or 'the activated python'}: "
                f"{device.megatron_problem}. Install it there, or add its checkout to PYTHONPATH in --setup."
            )
        return self

    def command_line(self, probe: TrainingProbe, seconds: float, step_s: float) -> str:
        return self.worker_command_line

    def train(
        self, gang: Gang, probe: TrainingProbe, seconds: float, step_s: float, purpose: Purpose
    ) -> tuple[Outcome, Files]:
        """Time steps for about `seconds`. `step_s` is the expected step time."""
        *_, last = self.follow(gang, probe, seconds, step_s, purpose)
        return last.outcome, last.files

    def follow(
        self, gang: Gang, probe: TrainingProbe, seconds: float, step_s: float, purpose: Purpose
    ) -> Generator[Seen, None, None]:
        """`train`, for a caller that may want to stop it. These ranks take longer to restart than to end."""
        closed = Failure(status="error", fault="killed", cause="the gang was closed")
        traced = purpose == "traced proxy run"
        outcome = dict(gang.measure([probe], seconds, step_s, traced=traced)).get(probe, closed)
        yield Seen(outcome, gang.files() if traced else {})


def on_a_node(python: str | None) -> str:
    """The interpreter as a word of a command. raysearch's own may lie elsewhere on each node."""
    return NODES_PYTHON if python == sys.executable else python or "python"


def warm_ranks(settings: RankSettings) -> Command:
    return rank_code.warm_ranks(on_a_node(settings.interpreter), settings.setup, settings.launch)
