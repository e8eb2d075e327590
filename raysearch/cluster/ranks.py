"""One command, running once on each device of some nodes: the driver's side of the node actors."""

import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raysearch.cluster.command import Command, Host
from raysearch.cluster.node import Node, RankEvent
from raysearch.cluster.pool import Pool
from raysearch.journal.records import Failure

MAX_FILE_BYTES = 2**30
"""Of all the files that one command leaves. Those past it stay behind."""
_CALL_TIMEOUT_S = 60
_CHUNK_BYTES = 2**24
# The wait for events has a thread of its own. Otherwise a task, or the order to stop, would queue behind it.
_NODE = cast(Any, ray.remote)(concurrency_groups={"events": 1})(Node)


class RanksError(Exception):
    """`failure` has no log yet, since the ranks must be ended first. `rank` is the one to blame."""

    def __init__(
        self, failure: Failure, rank: int | None = None, exits: Mapping[int, int] | None = None
    ) -> None:
        self.failure, self.rank, self.exits = failure, rank, exits or {}


class Ranks:
    """Used once. Ranks are numbered node by node, so that Megatron's fastest dimensions stay in a node."""

    def __init__(self, pool: Pool, group: PlacementGroup, bundles: Sequence[int], purpose: str) -> None:
        self._pool, self._group, self._world_size = pool, group, pool.per_node * len(bundles)
        self._shares = [range(i * pool.per_node, (i + 1) * pool.per_node) for i in range(len(bundles))]
        resources, self._nodes = pool.bundles[0], list[Any]()
        for bundle, share in zip(bundles, self._shares, strict=True):
            label = f"raysearch {purpose}, ranks {share[0]}-{share[-1]} of {self._world_size}"
            actor = _NODE.options(
                name=f"{label} ({secrets.token_hex(3)})",
                num_cpus=resources.get("CPU", 0),
                num_gpus=resources.get("GPU", 0),
                resources={name: n for name, n in resources.items() if name not in ("CPU", "GPU")},
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                # The dashboard's count of tasks is the run's progress: see `dashboard`.
                enable_task_events=False,
            )
            self._nodes.append(actor.remote())
        self._polls: dict[Any, Any] = {}
        self._started: list[Any] = []
        """The actors that were given a command. One that never came up would keep a caller waiting."""

    def hosts(self, timeout_s: float) -> list[Host]:
        """Waits for the actors, unless one of their nodes is gone for good."""
        calls = [node.find_devices.remote(self._pool.resource, self._pool.adapters) for node in self._nodes]
        deadline = time.monotonic() + timeout_s
        while ray.wait(calls, num_returns=len(calls), timeout=1)[1] and time.monotonic() < deadline:
            if self._has_lost_a_node():
                cause = "a node has left the cluster"
                raise RanksError(Failure(status="error", fault="node_lost", cause=cause))
        return _get(calls, 1, f"a node's actor did not start in {timeout_s:.0f} s")

    def _has_lost_a_node(self) -> bool:
        """Ray would move the bundle to another node, but other gangs may hold all of those."""
        if placement_group_table(self._group)["state"] != "RESCHEDULING":
            return False
        # A gang of one node has nothing to keep while the autoscaler brings another.
        may_wait = self._pool.autoscaler.grows and len(self._nodes) > 1
        return not may_wait or self._pool.within_reach() < len(self._nodes)

    def start(self, command: Command) -> None:
        self._started = self._nodes
        (ports,) = _get([self._nodes[0].open_ports.remote(len(self._nodes) == 1)])
        shares = zip(self._nodes, self._shares, strict=True)
        _get([node.start.remote(command, share, self._world_size, ports) for node, share in shares])

    def send(self, line: str) -> None:
        _get([node.send.remote(line) for node in self._nodes])

    def poll(self, wait_s: float) -> list[RankEvent]:
        for node in self._nodes:
            if node not in self._polls.values():
                events = node.events.options(concurrency_group="events", enable_task_events=False)
                self._polls[events.remote(wait_s)] = node
        finished, _ = ray.wait(list(self._polls), timeout=2 * wait_s)
        for call in finished:
            del self._polls[call]
        return [event for batch in _get(finished) for event in batch]

    def stop(self, tail_bytes: int) -> dict[int, str]:
        """End the ranks, and return the end of the output of those whose node still answers."""
        outputs: dict[int, str] = {}
        for call in [node.stop.remote(tail_bytes) for node in self._started]:
            # An actor that cannot answer has lost its ranks already, or loses them when it is killed.
            with suppress(RanksError):
                outputs.update(*_get([call]))
        return outputs

    def files(self) -> dict[str, bytes]:
        found, room = {}, MAX_FILE_BYTES
        for node in self._started:
            with suppress(RanksError):
                for name, size in sorted(_get([node.left_files.remote()])[0].items(), key=lambda x: x[1]):
                    if (room := room - size) >= 0:
                        chunks = (
                            node.read.remote(name, at, _CHUNK_BYTES) for at in range(0, size, _CHUNK_BYTES)
                        )
                        found[name] = b"".join(_get([chunk])[0] for chunk in chunks)
        return found

    def close(self) -> None:
        with suppress(RanksError):
            _get([node.close.remote() for node in self._started], timeout_s=5)
        for node in self._nodes:
            ray.kill(node)


def _get(calls: list[Any], timeout_s: float = _CALL_TIMEOUT_S, timeout_cause: str = "") -> list[Any]:
    try:
        return list(ray.get(calls, timeout=timeout_s))
    except GetTimeoutError as error:
        cause = timeout_cause or f"a node did not answer for {timeout_s:.0f} s"
        raise RanksError(Failure(status="timeout", fault="node_lost", cause=cause)) from error
    except RayTaskError as error:
        cause = f"a node could not start its ranks: {error.cause}"
        raise RanksError(Failure(status="error", cause=cause, log=str(error))) from error
    except RayError as error:
        cause = f"a node's actor failed: {str(error).strip().splitlines()[-1]}"
        raise RanksError(Failure(status="error", fault="node_lost", cause=cause)) from error
