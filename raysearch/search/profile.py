"""Runs probes on the cluster, in parallel, and puts each result into the journal as it arrives."""

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from ray.util.placement_group import PlacementGroup

from raysearch.cluster.gang import Gang
from raysearch.cluster.pool import Pool, reserve
from raysearch.cost.estimator import Estimator
from raysearch.errors import ClusterError
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Measurement, Outcome, Probe, TrainingProbe
from raysearch.journal.store import Journal, log_path
from raysearch.report.progress import Progress
from raysearch.search.probes import Probes

SECONDS_PER_CROP = 0.6
_OPERATORS_PER_TASK_AND_DEVICE = 32
_FAILURES_IN_A_ROW = 5


class Profiler:
    """One gang on each node. Devices time operators side by side; links serve one probe at a time."""

    def __init__(self, pool: Pool, group: PlacementGroup, gangs: Sequence[Gang], device: Ready) -> None:
        self.pool, self._group, self._gangs, self.device = pool, group, gangs, device

    def run(self, probes: Probes, prior: Estimator, journal: Journal, progress: Progress) -> None:
        known = {m.probe for m in journal.on(self.device.setup) if m.settled}
        new = [probe for probe in dict.fromkeys(probes) if probe not in known]
        step_s: dict[Probe, float] = {crop: prior.estimate_probe(crop).step_time_s for crop in probes.crops}
        progress.say(f"{len(new)} probes to run, {len(set(probes)) - len(new)} already in the journal")
        effort = {probe: _effort_s(probe, step_s, self.pool) for probe in new}
        failures = 0
        with progress.phase("profiling", sum(effort.values())) as advance:
            for probe, outcome in self._outcomes(new, max(step_s.values(), default=0)):
                measurement = Measurement(setup=self.device.setup, probe=probe, outcome=outcome)
                journal.append(measurement)
                advance(effort[probe], str(probe))
                failures = 0 if measurement.settled else failures + 1
                if isinstance(outcome, Failure):
                    log = log_path(journal.work_dir, measurement)
                    progress.say(f"probe {probe} failed ({outcome.status}): {outcome.cause}. Log: {log}")
                    if failures == _FAILURES_IN_A_ROW:
                        raise ClusterError(f"{failures} probes failed in a row. The last: {outcome.cause}")

    def _outcomes(self, probes: Sequence[Probe], step_s: float) -> Iterator[tuple[Probe, Outcome]]:
        operators, collectives, crops = (
            [probe for probe in probes if probe.kind == kind]
            for kind in ("operator", "collective", "training")
        )
        inside = [probe for probe in collectives if getattr(probe, "nodes", 1) == 1]
        across = [probe for probe in collectives if probe not in inside]
        nodes, size = len(self._gangs), _OPERATORS_PER_TASK_AND_DEVICE * self.pool.per_node
        shares = max(nodes, -(-len(operators) // size))
        tasks = [operators[i::shares] for i in range(shares)] + [inside[i::nodes] for i in range(nodes)]
        yield from _in_parallel(self._gangs, [*filter(None, tasks), *([crop] for crop in crops)], step_s)
        if across:
            # These share the network, so they run alone, after everything else.
            for gang in self._gangs:
                gang.close()
            with _closing([Gang(self.pool, self._group, range(nodes))]) as (gang,):
                yield from gang.measure(across)


def _effort_s(probe: Probe, step_s: dict[Probe, float], pool: Pool) -> float:
    """A rough time for the progress bar."""
    if isinstance(probe, TrainingProbe):
        return 1 + 6 * step_s[probe]
    return 0.4 if probe.kind == "collective" else 0.2 / pool.per_node


def _in_parallel(
    gangs: Sequence[Gang], tasks: Sequence[Sequence[Probe]], step_s: float
) -> Iterator[tuple[Probe, Outcome]]:
    # Each gang takes the next task from the one iterator. A closed gang measures nothing.
    waiting = iter(tasks)
    results: queue.Queue[tuple[Probe, Outcome] | None] = queue.Queue()

    def work(gang: Gang) -> None:
        try:
            for task in waiting:
                for result in gang.measure(task, SECONDS_PER_CROP, step_s):
                    results.put(result)
        finally:
            results.put(None)

    with ThreadPoolExecutor(len(gangs)) as threads:
        futures = [threads.submit(work, gang) for gang in gangs]
        try:
            for _ in futures:
                yield from iter(results.get, None)
        except BaseException:
            for gang in gangs:
                gang.close()
            raise
        for future in futures:
            future.result()


@contextmanager
def _closing(gangs: Sequence[Gang]) -> Iterator[Sequence[Gang]]:
    with ExitStack() as stack:
        for gang in gangs:
            stack.callback(gang.close)
        yield gangs


@contextmanager
def profiler_on(pool: Pool) -> Iterator[Profiler]:
    """Hold the pool's devices and start a rank on each. They are free again on the way out."""
    with (
        reserve(pool, "profiling") as group,
        ThreadPoolExecutor(pool.nodes) as threads,
        _closing([Gang(pool, group, [node]) for node in range(pool.nodes)]) as gangs,
    ):
        found = list(threads.map(Gang.start, gangs))
        if other := next((ready for ready in found if ready.setup != found[0].setup), None):
            raise ClusterError(
                f"the nodes differ, and one fit cannot cover both: {found[0].setup.device_name} "
                f"({found[0].setup.software}) and {other.setup.device_name} ({other.setup.software})"
            )
        yield Profiler(pool, group, gangs, min(found, key=lambda ready: ready.memory_gib))
