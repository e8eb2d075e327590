"""The probes that are still to run, shared out among whichever nodes are there."""

import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from raysearch.cluster.gang import Gang
from raysearch.errors import ClusterError
from raysearch.journal.records import Failure, Measurement, Outcome, Probe, Setup, TrainingProbe
from raysearch.profiling.recorder import Recorder

Measure = Callable[[Gang, Sequence[Probe]], Iterator[tuple[Probe, Outcome]]]

_FAILURES_IN_A_ROW = 5
_MOST_PER_DEVICE_AND_TASK = 32


class Backlog:
    """Each result goes into the journal as it arrives. What a lost node had not finished goes to another."""

    def __init__(
        self,
        effort_s: Mapping[Probe, float],
        per_node: int,
        setup: Setup,
        recorder: Recorder,
        measure: Measure,
        finished: Callable[[Probe], None],
        leave_out: Callable[[Gang, str], None],
        is_refused: Callable[[TrainingProbe], bool] = lambda run: False,
    ) -> None:
        """`effort_s` holds the probes, in their order, each with a rough time.

        `is_refused` is asked of each proxy run when its turn comes.
        """
        self._is_refused = is_refused
        self._effort_s, self._per_node, self._setup, self._recorder = effort_s, per_node, setup, recorder
        self._measure, self._finished, self._leave_out = measure, finished, leave_out
        self._waiting, self._at_work = list(effort_s), 0
        self._attempts = Counter[Probe]()
        self._failed_in_a_row = defaultdict[Gang, list[Probe]](list)
        self._healthy = set[Gang]()
        self._lock = threading.Lock()

    def nodes_wanted(self) -> int:
        with self._lock:
            kinds = Counter(probe.kind for probe in self._waiting)
            return self._at_work + sum(
                -(-count // self._smallest_task(kind)) for kind, count in kinds.items()
            )

    def do_some(self, gang: Gang, nodes: int) -> bool:
        with self._lock:
            left = self._take(nodes, gang.pool.ends_at - time.time())
            self._at_work += 1
        try:
            if not left:
                return False
            for probe, outcome in self._measure(gang, tuple(left)):
                left.remove(probe)
                if not self._record(gang, Measurement(setup=self._setup, probe=probe, outcome=outcome)):
                    return False
            return True
        finally:
            with self._lock:
                self._waiting[:0] = left
                self._at_work -= 1

    def _smallest_task(self, kind: str) -> int:
        return {"operator": self._per_node, "collective": 2}.get(kind, 1)

    def _take(self, nodes: int, seconds_left: float) -> list[Probe]:
        """Probes of one kind. Tasks shrink towards the end, so that the nodes finish together."""
        self._waiting = [probe for probe in self._waiting if self._effort_s[probe] < seconds_left]
        while self._waiting and isinstance(run := self._waiting[0], TrainingProbe) and self._is_refused(run):
            self._finished(self._waiting.pop(0))
        if not self._waiting:
            return []
        kind = self._waiting[0].kind
        alike = len(list(itertools.takewhile(lambda probe: probe.kind == kind, self._waiting)))
        share = max(-(-alike // (2 * nodes - 1)), self._smallest_task(kind))
        count = 1 if kind == "training" else min(share, alike, _MOST_PER_DEVICE_AND_TASK * self._per_node)
        task, self._waiting = self._waiting[:count], self._waiting[count:]
        return task

    def _record(self, gang: Gang, measurement: Measurement) -> bool:
        """Whether the gang can go on."""
        probe, outcome = measurement.probe, measurement.outcome
        failure = outcome if isinstance(outcome, Failure) else None
        if failure and failure.fault == "budget":
            with self._lock:
                self._waiting.clear()
            return False
        self._attempts[probe] += 1
        will_retry = bool(failure and self._attempts[probe] < failure.attempts)
        self._recorder.record(measurement, will_retry)
        with self._lock:
            if will_retry:
                self._waiting.append(probe)
            else:
                self._finished(probe)
            # That the user's code refuses a proxy run says nothing of the node.
            if failure and getattr(probe, "program", None):
                return failure.fault != "node_lost"
            if not failure or measurement.settled:
                self._healthy.add(gang)
                self._failed_in_a_row[gang].clear()
                return True
            (failed := self._failed_in_a_row[gang]).append(probe)
            if len(failed) < _FAILURES_IN_A_ROW:
                return failure.fault != "node_lost"
            why = f"{len(failed)} probes failed in a row. The last: {failure.cause}"
            if len(gang.hosts) != 1 or not any(not self._failed_in_a_row[each] for each in self._healthy):
                raise ClusterError(why)
            # Other nodes work, so it is this one's fault.
            self._waiting += [each for each in dict.fromkeys(failed) if each not in self._waiting]
        self._leave_out(gang, why)
        return False
