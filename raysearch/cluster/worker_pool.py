"""One gang on each node, each in a placement group of its own, so that nodes come and go one by one."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

from raysearch.cluster.command import Command
from raysearch.cluster.gang import Gang, StartError
from raysearch.cluster.meter import Meter
from raysearch.cluster.placement import check_wait, is_placed, requested
from raysearch.cluster.pool import Pool
from raysearch.errors import ClusterError
from raysearch.journal.messages import Ready

_POLL_S = 0.25
_START_ATTEMPTS = 3


class Work(Protocol):
    """What the nodes share out. Its methods are called from several threads."""

    def nodes_wanted(self) -> int:
        """How many nodes it could keep busy, those at work included. 0 once it is done."""

    def do_some(self, gang: Gang, nodes: int) -> bool:
        """Do the next part, as one of `nodes` nodes. False gives this node back."""


@dataclass(eq=False)
class _Worker:
    gang: Gang | None = None
    ready: Ready | None = None


class WorkerPool:
    """A request for a node makes the autoscaler add one. A node is given back as soon as it has no work."""

    def __init__(self, pool: Pool, meter: Meter, say: Callable[[str], None], program: Command) -> None:
        self.pool, self._meter, self._say, self.program = pool, meter, say, program
        self.most_nodes = pool.max_nodes or pool.copies * (pool.job_nodes or pool.nodes)
        self.notes: tuple[str, ...] = ()
        self.why_left_out: Callable[[Gang], str | None] = lambda gang: None
        """Asked of each node before it gets any work."""
        self._threads = ThreadPoolExecutor(self.most_nodes)
        self._workers: dict[Future[None], _Worker] = {}
        self._lock = threading.Lock()
        self._serving = threading.Event()
        self._closed = threading.Event()
        self._changed = threading.Event()
        """A worker has become ready, or has ended."""
        self._work: Work | None = None
        self._device: Ready | None = None
        self._failed_starts: list[StartError] = []

    def start(self) -> Ready:
        """Start ranks on the nodes that are up, or on the first to come, and say what most of them are."""

        def wanted() -> int:
            placed = [worker for worker in self._workers.values() if worker.gang]
            return 0 if placed and all(worker.ready for worker in placed) else max(self.pool.up(), 1)

        self._supervise(wanted)
        found = [worker.ready for worker in self._workers.values() if worker.ready]
        counts = Counter(ready.setup for ready in found)
        setup = max(sorted(counts, key=str), key=counts.__getitem__)
        self._device = min((each for each in found if each.setup == setup), key=lambda each: each.memory_gib)
        with self._lock:
            self.pool = replace(
                self.pool, kind=setup.device, named_resource=self.pool.resource, kind_is_a_guess=False
            )
        return self._device

    def resume(self, device: Ready) -> None:
        """In place of `start`, where an earlier worker pool has said what the devices are."""
        self._device = device

    def idle_gangs(self) -> list[Gang]:
        """Those of the chosen kind, between `start` and `serve`."""
        assert self._device
        workers = list(self._workers.values())
        return [w.gang for w in workers if w.gang and w.ready and w.ready.setup == self._device.setup]

    def serve(self, work: Work, ends_at: float) -> None:
        """Until the work is done, and only once."""
        self._work = work
        with self._lock:
            self.pool = replace(self.pool, ends_at=ends_at)
        self._serving.set()
        self._supervise(work.nodes_wanted)

    def leave_out(self, gang: Gang, why: str) -> None:
        """For the rest of the run."""
        with self._lock:
            self.pool = self.pool.without(gang.hosts[0].node_id)
            self.notes += (f"{gang.hosts[0]} was left out: {why}",)
            self._say(self.notes[-1])

    def close(self) -> None:
        self._closed.set()
        self._serving.set()
        gangs = [worker.gang for worker in self._workers.values() if worker.gang]
        with ThreadPoolExecutor(max(len(gangs), 1)) as threads:
            list(threads.map(Gang.close, gangs))
        self._threads.shutdown()

    def _supervise(self, wanted: Callable[[], int]) -> None:
        last_held, asked = time.monotonic(), 0
        while True:
            self._changed.clear()
            for future in [future for future in self._workers if future.done()]:
                del self._workers[future]
                future.result()
            if not (count := wanted()):
                return
            if any(worker.gang for worker in self._workers.values()):
                last_held = time.monotonic()
            elif self._work and time.time() > self.pool.ends_at:
                return
            elif self._failed_starts and not self.pool.within_reach():
                raise self._failed_starts[-1]
            else:
                check_wait(self._one_node(), time.monotonic() - last_held)
            # Listing a large cluster's nodes is slow, so it is left out while there are workers enough.
            if (count := min(count, self.most_nodes)) > len(self._workers):
                count = min(count, self.pool.within_reach())
                if count > max(up := self.pool.up(), asked):
                    asked = count
                    self._say(f"Asking the autoscaler for {count - up} more node(s)")
                while len(self._workers) < count:
                    self._add_worker()
            self._changed.wait(_POLL_S)

    def _add_worker(self) -> None:
        worker = _Worker()
        future = self._threads.submit(self._run_worker, worker)
        self._workers[future] = worker
        future.add_done_callback(lambda _: self._changed.set())

    def _one_node(self) -> Pool:
        return replace(self.pool.held_by_one_of(self.most_nodes), nodes=1)

    def _run_worker(self, worker: _Worker) -> None:
        held = self._one_node()
        with requested(held, "profiling") as group:
            while not is_placed(group):
                if self._closed.is_set() or held.avoided != self.pool.avoided:
                    return
            gang = worker.gang = Gang(self.pool, group, [0], "profiling", self.program)
            with closing(gang), self._meter.holding(held.per_node):
                if not self._closed.is_set() and self._admit(worker, gang):
                    assert self._work
                    while not self._closed.is_set() and self._work.do_some(gang, len(self._workers)):
                        pass

    def _admit(self, worker: _Worker, gang: Gang) -> bool:
        try:
            ready = gang.start()
        except StartError as error:
            self._start_failed(gang, error)
            return False
        worker.ready = ready
        self._changed.set()
        self._serving.wait()
        if self._closed.is_set() or not self._device:
            return False
        if ready.setup != self._device.setup:
            self.leave_out(gang, f"it is {ready.setup}, and one fit cannot also cover {self._device.setup}")
            return False
        gang.pool = self.pool
        if why := self.why_left_out(gang):
            self.leave_out(gang, why)
        return not why

    def _start_failed(self, gang: Gang, error: StartError) -> None:
        if self._closed.is_set() or (error.failure.fault == "budget" and self._device):
            return
        self._failed_starts.append(error)
        others = any(worker.ready for worker in list(self._workers.values()))
        hopeless = len(self._failed_starts) >= _START_ATTEMPTS + self.most_nodes // 2 and not others
        if hopeless or error.failure.fault == "budget":
            raise ClusterError(str(error)) from error
        if error.failure.worth_retrying or not gang.hosts:
            self._say(f"{error}. Trying again")
        elif self.most_nodes == 1:
            raise error
        else:
            self.leave_out(gang, str(error))
