"""A gang of ranks, one on each device of some nodes, under a watchdog."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raysearch.cluster.node import Node
from raysearch.cluster.pool import Pool
from raysearch.errors import ClusterError
from raysearch.journal.messages import EVENTS, Died, Done, Event, Measured, Ready, Task, Working
from raysearch.journal.records import Failure, FailureStatus, Outcome, Probe

_START_TIMEOUT_S = 300
_CALL_TIMEOUT_S = 60
_POLL_S = 1.0
# After one rank dies the others report a broken connection. This long lets the true cause arrive too.
_GRACE_S = 0.3


class _GangError(Exception):
    def __init__(self, status: FailureStatus, cause: str, rank: int | None = None) -> None:
        self.status, self.cause, self.rank = status, cause, rank


class Gang:
    """Its ranks stay alive between tasks, and are started afresh after a failure."""

    def __init__(self, pool: Pool, group: PlacementGroup, bundles: Sequence[int]) -> None:
        self.pool, self._group, self._bundles = pool, group, bundles
        self._world_size = pool.per_node * len(bundles)
        self._nodes: list[Any] = []
        self._polls: dict[Any, Any] = {}
        self._ready: Ready | None = None
        self._closed = False

    def start(self) -> Ready:
        """Start the ranks unless they are running, and say what they run on."""
        try:
            return self._start()
        except _GangError as error:
            log = self._stop()
            last_line = log.strip().rpartition("\n")[2]
            detail = f" ({last_line})" if "the process" in error.cause else ""
            raise ClusterError(f"the ranks did not start: {error.cause}{detail}") from error

    def measure(
        self, probes: Sequence[Probe], seconds: float = 0, step_s: float = 0
    ) -> Iterator[tuple[Probe, Outcome]]:
        """An outcome for every probe, as each arrives. `step_s`, the expected step time, adds patience."""
        left = list(probes)
        while left and not self._closed:
            task, at = Task(probes=tuple(left), seconds=seconds), {}
            try:
                self._start()
                self._call("send", task.model_dump_json())
                for rank, event in self._events(Done, self.pool.stall_timeout_s + 5 * step_s):
                    if isinstance(event, Working):
                        at[rank] = task.probes[event.probe_index]
                    elif isinstance(event, Measured):
                        left.remove(task.probes[event.probe_index])
                        yield task.probes[event.probe_index], event.outcome
            except _GangError as error:
                log = self._stop()
                suspects = [at.get(error.rank or 0), *at.values(), *left]
                blamed = next((probe for probe in suspects if probe in left), None)
                if blamed and not self._closed:
                    left.remove(blamed)
                    yield blamed, Failure(status=error.status, cause=error.cause, log=log)

    def close(self) -> None:
        """End the ranks for good. May be called from another thread."""
        self._closed = True
        self._stop()

    def _start(self) -> Ready:
        if self._ready:
            return self._ready
        if self._closed:
            raise _GangError("error", "the gang was closed")
        pool, resources = self.pool, self.pool.bundles[0]
        self._nodes = [
            ray.remote(Node)
            .options(
                num_cpus=resources.get("CPU", 0),
                num_gpus=resources.get("GPU", 0),
                resources={name: n for name, n in resources.items() if name not in ("CPU", "GPU")},
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            )
            .remote()
            for bundle in self._bundles
        ]
        (store,) = _get([self._nodes[0].listen.remote(len(self._nodes) == 1)], _START_TIMEOUT_S)
        shares = (range(first, first + pool.per_node) for first in range(0, self._world_size, pool.per_node))
        starts = [
            node.start.remote(pool.kind, ranks, self._world_size, store)
            for node, ranks in zip(self._nodes, shares, strict=False)
        ]
        _get(starts, _START_TIMEOUT_S)
        ready = [event for _, event in self._events(Ready, _START_TIMEOUT_S) if isinstance(event, Ready)]
        self._ready = min(ready, key=lambda event: event.memory_gib)
        return self._ready

    def _call(self, method: str, *arguments: object) -> list[Any]:
        return _get([getattr(node, method).remote(*arguments) for node in self._nodes], _CALL_TIMEOUT_S)

    def _events(self, last: type, patience_s: float) -> Iterator[tuple[int, Event]]:
        """Events until every rank has sent a `last`. Silence from all of them for too long is a stall."""
        waiting, deadline = set(range(self._world_size)), time.monotonic() + patience_s
        deaths: list[tuple[int, Died]] = []
        while waiting and time.monotonic() < deadline and not self._closed:
            for rank, event in self._poll(_GRACE_S if deaths else _POLL_S):
                if isinstance(event, Died):
                    deadline = deadline if deaths else time.monotonic() + _GRACE_S
                    deaths.append((rank, event))
                    continue
                if isinstance(event, last):
                    waiting.discard(rank)
                deadline = deadline if deaths else time.monotonic() + patience_s
                yield rank, event
        if deaths:
            rank, death = max(deaths, key=lambda item: (item[1].status == "oom", item[1].by_signal))
            raise _GangError(death.status, f"rank {rank}: {death.cause}", rank)
        if waiting:
            raise _GangError("timeout", f"no progress for {patience_s:.0f} s", min(waiting))

    def _poll(self, wait_s: float) -> list[tuple[int, Event]]:
        for node in self._nodes:
            if node not in self._polls.values():
                self._polls[node.events.remote(wait_s)] = node
        finished, _ = ray.wait(list(self._polls), timeout=2 * wait_s) if self._polls else ([], [])
        for call in finished:
            self._polls.pop(call, None)
        batches = _get(finished, _CALL_TIMEOUT_S)
        return [(rank, EVENTS.validate_json(line)) for batch in batches for rank, line in batch]

    def _stop(self) -> str:
        nodes, logs = self._nodes, []
        self._nodes, self._polls, self._ready = [], {}, None
        for node, call in [(node, node.stop.remote()) for node in nodes]:
            # An actor that cannot answer has lost its ranks already, or loses them when it is killed.
            with suppress(_GangError):
                logs += _get([call], _CALL_TIMEOUT_S)
            ray.kill(node)
        return "".join(logs)


def _get(calls: list[Any], timeout_s: float) -> list[Any]:
    try:
        return list(ray.get(calls, timeout=timeout_s))
    except GetTimeoutError as error:
        raise _GangError("timeout", f"a node did not answer for {timeout_s:.0f} s") from error
    except RayError as error:
        raise _GangError("error", f"a node's actor failed: {str(error).strip().splitlines()[-1]}") from error
