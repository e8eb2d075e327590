"""A gang of ranks, one on each device of some nodes, under a watchdog."""

import math
import os
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import TypeVar

from ray.util.placement_group import PlacementGroup

from raysearch.cluster.command import Command, Ended, Host, RankEnd
from raysearch.cluster.node import RankEvent
from raysearch.cluster.plans import work_of
from raysearch.cluster.pool import Pool
from raysearch.cluster.ranks import Ranks, RanksError
from raysearch.errors import ClusterError
from raysearch.frameworks.failures import explained, how_it_ended
from raysearch.frameworks.secrets import Secrets
from raysearch.journal.messages import EVENTS, Died, Done, Event, Measured, Ready, Working
from raysearch.journal.records import Failure, Outcome, Probe
from raysearch.worker.protocol import CheckProbe, Task

P = TypeVar("P", bound=Probe | CheckProbe)

START_TIMEOUT_S = 300
_POLL_S = 1.0
# After one rank dies the others report a broken connection. This long lets the true cause arrive too.
_GRACE_S = 0.3
_WARM_TAIL_BYTES, _COMMAND_TAIL_BYTES = 2**14, 2**20


class StartError(ClusterError):
    """The ranks never became ready."""

    def __init__(self, failure: Failure) -> None:
        last_line = failure.log.strip().rpartition("\n")[2]
        detail = f" ({last_line})" if "the process exited" in failure.cause else ""
        super().__init__(f"the ranks did not start: {failure.cause}{detail}")
        self.failure = failure


class Gang:
    """Its ranks stay alive between tasks, and are started afresh after a failure."""

    def __init__(
        self,
        pool: Pool,
        group: PlacementGroup,
        bundles: Sequence[int],
        purpose: str,
        program: Command,
    ) -> None:
        """`purpose` names its actors. `program` is what serves `measure`."""
        self.pool, self.purpose, self._group, self._bundles = pool, purpose, group, bundles
        self._program, self._world_size = program, pool.per_node * len(bundles)
        self.hosts: list[Host] = []
        """Where its ranks last ran, in their order."""
        self._ranks: Ranks | None = None
        self._ready: Ready | None = None
        self._secrets = Secrets()
        self._closed = threading.Event()
        self._stopping = threading.Lock()

    def start(self) -> Ready:
        """Start the ranks unless they are running, and say what they run on."""
        try:
            return self._start()
        except RanksError as error:
            raise StartError(self._ended_by(error)) from error

    def measure(
        self,
        probes: Sequence[P],
        seconds: float = 0,
        step_s: float = 0,
        idle_ranks: Sequence[int] = (),
        traced: bool = False,
    ) -> Iterator[tuple[P, Outcome]]:
        """An outcome for every probe, as each arrives. The timeout grows with `step_s`, a step's time."""
        left = list(probes)
        while left and not self._closed.is_set():
            sent, at = tuple(left), dict[int, P]()
            task = Task(tuple(map(work_of, sent)), seconds, tuple(idle_ranks), traced)
            try:
                self._start()
                self._running().send(task.to_line())
                for rank, event in self._events(Done, self.pool.stall_timeout_s + 5 * step_s):
                    if isinstance(event, Working):
                        at[rank] = sent[event.probe_index]
                    elif isinstance(event, Measured):
                        left.remove(sent[event.probe_index])
                        yield sent[event.probe_index], event.outcome
            except RanksError as error:
                failure = self._ended_by(error)
                suspects = [at.get(error.rank or 0), *at.values(), *left]
                blamed = next((probe for probe in suspects if probe in left), None)
                if blamed and not self._closed.is_set():
                    left.remove(blamed)
                    yield blamed, failure

    def files(self) -> dict[str, bytes]:
        """The warm ranks' last profile. Nothing, if they have failed since."""
        return ranks.files() if (ranks := self._ranks) else {}

    def follow(self, command: Command, stall_s: float) -> Generator[tuple[int, str] | Ended, None, None]:
        """Run a command once on each device, in place of the warm ranks. The first failure ends them all.

        Some rank must write a line to its pipe within START_TIMEOUT_S, and after that every `stall_s`.
        It yields each rank's lines as they come, and last how they ended. Closing it early ends the ranks.
        """
        self._stop()
        size = self._world_size
        lines = [list[str]() for _ in range(size)]
        statuses = dict[int, int]()
        stopped = None
        try:
            self._launch(command)
            for rank, what in self._watch(max(START_TIMEOUT_S, stall_s), stall_s):
                if isinstance(what, str):
                    lines[rank].append(what)
                    yield rank, what
                    continue
                statuses[rank] = what
                if len(statuses) == size and not any(statuses.values()):
                    break
        except RanksError as error:
            stopped = error
        except GeneratorExit:
            self._stop()
            raise
        outputs, files = self._stop(_COMMAND_TAIL_BYTES, with_files=True)
        shown = [self._secrets.hide(outputs.get(rank, "")) for rank in range(size)]
        ends = tuple(RankEnd(statuses.get(rank), tuple(lines[rank]), shown[rank]) for rank in range(size))
        yield Ended(ends, self._explained(stopped, outputs) if stopped else None, files)

    def close(self) -> None:
        """End the ranks for good. May be called from another thread."""
        self._closed.set()
        self._stop()

    def _running(self) -> Ranks:
        if (ranks := self._ranks) is None or self._closed.is_set():
            raise RanksError(Failure(status="error", cause="the gang was closed"))
        return ranks

    def _launch(self, command: Command) -> None:
        flags = tuple(dropwhile(lambda word: not word.startswith("--"), command.argv))
        self._secrets = Secrets(os.environ, command.variables, arguments=flags, shell=[command.setup or ""])
        with self._stopping:
            if not self._closed.is_set():
                self._ranks = Ranks(self.pool, self._group, self._bundles, self.purpose)
        self.hosts = self._running().hosts(max(min(START_TIMEOUT_S, self.pool.ends_at - time.time()), 30))
        self._running().start(command)

    def _start(self) -> Ready:
        if self._ready:
            return self._ready
        self._launch(self._program)
        ready = [event for _, event in self._events(Ready, START_TIMEOUT_S) if isinstance(event, Ready)]
        if other := next((each.setup for each in ready if each.setup != ready[0].setup), None):
            cause = f"the devices differ, and one fit cannot cover both {ready[0].setup} and {other}"
            raise RanksError(Failure(status="error", cause=cause))
        self._ready = min(ready, key=lambda event: event.memory_gib)
        return self._ready

    def _events(self, last: type, stall_s: float) -> Iterator[tuple[int, Event]]:
        """The warm ranks' events, until every one has sent a `last`."""
        waiting, deaths = set(range(self._world_size)), dict[int, Died]()
        try:
            for rank, what in self._watch(stall_s, stall_s, exits_fail=True):
                event = EVENTS.validate_json(what) if isinstance(what, str) else None
                if isinstance(event, Died):
                    deaths[rank] = event
                elif event:
                    yield rank, event
                if isinstance(event, last):
                    waiting.discard(rank)
                    if not waiting:
                        return
        except RanksError as error:
            any_oom = any(death.status == "oom" for death in deaths.values())
            if not deaths or (error.failure.fault != "other" and not any_oom):
                raise
            rank, death = max(deaths.items(), key=lambda item: item[1].status == "oom")
            failure = Failure(status=death.status, cause=f"rank {rank}: {death.cause}")
            raise RanksError(failure, rank, error.exits) from error

    def _watch(self, first_s: float, stall_s: float, exits_fail: bool = False) -> Iterator[RankEvent]:
        """All that happens, until the caller has seen enough. A failed rank or a silence raises."""
        allowed_s, failed = first_s, dict[int, int]()
        deadline = time.monotonic() + allowed_s
        while time.monotonic() < deadline:
            if time.time() > self.pool.ends_at:
                raise RanksError(Failure(status="timeout", fault="budget", cause="the budget ran out"))
            for rank, what in self._running().poll(_GRACE_S if failed else _POLL_S):
                if isinstance(what, int) and (what or exits_fail):
                    deadline = min(deadline if failed else math.inf, time.monotonic() + _GRACE_S)
                    failed[rank] = what
                yield rank, what
                # Only now, as the time that the caller took is no silence of the ranks.
                if not failed:
                    allowed_s, deadline = stall_s, time.monotonic() + stall_s
        if not failed:
            raise RanksError(Failure(status="timeout", cause=f"no progress for {allowed_s:.0f} s"))
        rank, status = max(failed.items(), key=lambda item: item[1] < 0)
        raise RanksError(how_it_ended(rank, status).failure(), rank, failed)

    def _ended_by(self, error: RanksError) -> Failure:
        return self._explained(error, self._stop()[0])

    def _explained(self, error: RanksError, outputs: Mapping[int, str]) -> Failure:
        failure = error.failure
        # The ranks that are left notice a lost node before Ray does, as a broken connection.
        some_lost = 0 < len(outputs) < self._world_size
        if some_lost and failure.fault in ("other", "stall"):
            failure = failure.replace(fault="node_lost", cause=f"a node was lost ({failure.cause})")
        return explained(failure, outputs, error.exits, self._secrets)

    def _stop(
        self, tail_bytes: int = _WARM_TAIL_BYTES, with_files: bool = False
    ) -> tuple[dict[int, str], dict[str, bytes]]:
        with self._stopping:
            ranks, self._ranks, self._ready = self._ranks, None, None
            if ranks is None:
                return {}, {}
            try:
                return ranks.stop(tail_bytes), ranks.files() if with_files else {}
            finally:
                ranks.close()
