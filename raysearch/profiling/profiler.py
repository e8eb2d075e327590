"""Runs probes on the cluster, in parallel, within the budget."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from raysearch.checks.cases import quick_cases
from raysearch.checks.quick_check import QuickCheck
from raysearch.cluster.autoscaler import live_nodes
from raysearch.cluster.command import Command
from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import Pool
from raysearch.cluster.racks import RACK_LABEL, Racks
from raysearch.cluster.worker_pool import WorkerPool
from raysearch.cost.estimator import Estimator
from raysearch.errors import ClusterError, NoDevicesError
from raysearch.job import Hardware
from raysearch.job.presets import preset_for
from raysearch.journal.messages import Ready
from raysearch.journal.records import (
    BUILT_IN,
    CollectiveProbe,
    Failure,
    Measurement,
    Outcome,
    Probe,
    Setup,
    TrainingProbe,
)
from raysearch.journal.result import ProxyFailure, Skipped
from raysearch.journal.store import log_path
from raysearch.profiling.backlog import Backlog
from raysearch.profiling.probes import SECONDS_PER_PROXY_RUN, Probes, rough_time_s
from raysearch.profiling.recorder import Recorder
from raysearch.profiling.tracer import Tracer
from raysearch.profiling.trainer import Trainer
from raysearch.worker.protocol import MEGATRONS_OPERATORS

P = TypeVar("P", bound=Probe)

_START_S = 15
# Even the smallest budget waits this long for the first ranks, since only they can say what the devices are.
_FIRST_START_S = 45
# Of the nodes for the probes between them, as each loss of a node ends one.
_RESERVATIONS = 3


class Profiler:
    """One gang on each node. Devices time operators side by side; links serve one probe at a time."""

    def __init__(self, workers: WorkerPool, recorder: Recorder) -> None:
        self._workers, self._recorder = workers, recorder
        self._quick_check: QuickCheck | None = None
        self._notes: list[str] = []
        self._step_s: Mapping[Probe, float] = {}
        self._failed_proxy_runs: dict[Probe, ProxyFailure] = {}
        try:
            self.device = self._first_ranks()
        except BaseException:
            self.close()
            raise

    def _first_ranks(self) -> Ready:
        """What they run on, or a guess at it if the budget ends before they are up."""
        pool = self._workers.pool
        try:
            return self._workers.start()
        except ClusterError as error:
            if time.time() < pool.ends_at:
                raise
            self.close()
            name = _device_model(pool)
            self._notes.append(f"the devices were not seen, so the answer assumes their preset: {error}")
        setup = Setup(device=pool.kind, device_name=name, software="", busy_devices=pool.per_node)
        self._workers = WorkerPool(
            pool, self._recorder.meter, self._recorder.progress.say, self._workers.program
        )
        self._workers.resume(
            device := Ready(setup=setup, memory_gib=preset_for(pool.kind, name)[0].memory_gib)
        )
        return device

    def close(self) -> None:
        self._workers.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The devices are free inside it, and the ranks start again afterwards."""
        old = self._workers
        old.close()
        yield
        self._workers = WorkerPool(old.pool, self._recorder.meter, self._recorder.progress.say, old.program)
        self._workers.notes, self._workers.why_left_out = old.notes, old.why_left_out
        self._workers.resume(self.device)

    @property
    def pool(self) -> Pool:
        """What the job can use of the cluster as it is now."""
        pool = self._workers.pool.resized()
        return replace(pool, nodes=max(pool.nodes, 1))

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            *(self._quick_check.notes if self._quick_check else ()),
            *self._workers.notes,
            *dict.fromkeys(self._notes),
        )

    @property
    def device_fault(self) -> Skipped | None:
        """Why nothing may train, if every node has a device that failed the quick check."""
        if self._quick_check and self._quick_check.no_sound_node:
            cause = "every node has a device that failed the quick check. --no-check trains on them anyway"
            return Skipped(cause=cause, by_fault=True)
        return None

    @property
    def failed_proxy_runs(self) -> tuple[ProxyFailure, ...]:
        return tuple(self._failed_proxy_runs.values())

    def check_devices(self, probes: Probes, hardware: Hardware) -> None:
        """Check each device quickly on these probes' operators."""
        if self._recorder.meter.left_s(self._workers.pool.devices) < _START_S:
            self._notes.append("the budget left out the quick check of the devices")
            return
        cases = quick_cases(self._runnable(probes.operators), hardware)
        with self._recorder.progress.phase("checking devices", 1), _unhurried(self._workers.idle_gangs()):
            check = self._quick_check = QuickCheck(self._workers, self._recorder.journal, cases)

        def why_left_out(gang: Gang) -> str | None:
            with _unhurried([gang]):
                return check.why_left_out(gang)

        self._workers.why_left_out = why_left_out

    def run(
        self,
        probes: Probes,
        prior: Estimator,
        trainer: Trainer,
        budget_share: float = 1,
        is_refused: Callable[[TrainingProbe], bool] = lambda run: False,
    ) -> None:
        """Measure what the journal lacks. The nodes are given back as they run out of work."""
        recorder, workers = self._recorder, self._workers
        self._step_s = {run: prior.estimate_probe(run).step_time_s for run in probes.proxy_runs}
        wanted: list[Probe] = list(dict.fromkeys(probes.operators if self.device_fault else probes))
        if problem := self.device.megatron_problem:
            wanted = self._runnable(wanted)
            self._notes.append(f"Megatron's own operators were not probed: {problem}")
        wanted = self._within_reach(wanted, prior.hardware)
        new = self.missing(wanted)
        recorder.progress.say(f"{len(new)} probes to run, {len(wanted) - len(new)} already in the journal")
        if others := Counter(m.setup for m in recorder.journal.elsewhere(self.device.setup)):
            counts = "; ".join(f"{count} from {setup}" for setup, count in others.items())
            self._notes.append(f"measurements from other hardware or software were not used: {counts}")

        seconds = budget_share * recorder.meter.left_s(workers.most_nodes * workers.pool.per_node)
        if recorder.meter.limited:
            recorder.progress.say(f"The budget leaves {seconds:.0f} s for them")
            new = _coarse_to_fine(new)
        elif workers.most_nodes > 1:
            # The longest first, so that no node is left with one at the end.
            new.sort(key=lambda probe: probe.kind != "training")
        effort_s = {probe: rough_time_s(probe, prior, workers.pool.per_node) for probe in new}
        across = {probe: s for probe, s in effort_s.items() if _nodes(probe) > 1}
        inside = {probe: s for probe, s in effort_s.items() if probe not in across}
        ends_at, done = time.time() + seconds, set(wanted) - set(new)
        recorder.metrics.probes(len(done), len(new))
        measure = partial(self._measure, trainer, Tracer(prior.hardware, recorder.progress.say))

        with recorder.progress.phase("profiling", sum(effort_s.values())) as advance:

            def finished(probe: Probe) -> None:
                advance(0 if probe in done else effort_s[probe], str(probe))
                done.add(probe)
                recorder.metrics.probes(len(done), len(wanted) - len(done))

            def backlog(part: Mapping[Probe, float]) -> Backlog:
                setup, per_node = self.device.setup, workers.pool.per_node
                return Backlog(
                    part, per_node, setup, recorder, measure, finished, workers.leave_out, is_refused
                )

            kept_s = min(_START_S + sum(across.values()), seconds / 2) if across else 0
            workers.serve(backlog(inside), ends_at - kept_s)
            workers.close()
            if across:
                self._between_nodes(across, backlog, ends_at, prior.hardware)
        recorder.metrics.probes(len(done), 0)
        if recorder.meter.limited and (skipped := len(wanted) - len(done)):
            rest = "and the preset stands in for them" if done else "so the answer rests on the preset"
            self._notes.append(
                f"the budget left out {skipped} of {len(wanted)} probes, {rest}. "
                + ("A second run adds more" if len(done) > len(wanted) - len(new) else "Allow a few minutes")
            )

    def _runnable(self, probes: Sequence[P]) -> list[P]:
        lacking = MEGATRONS_OPERATORS if self.device.megatron_problem else ()
        return [probe for probe in probes if getattr(probe, "op", None) not in lacking]

    def missing(self, probes: Sequence[Probe]) -> list[Probe]:
        measurements = self._recorder.journal.on(self.device.setup)
        known = {m.probe for m in measurements if m.settled and not m.traced_in}
        return [probe for probe in probes if probe not in known]

    def _measure(
        self, trainer: Trainer, tracer: Tracer, gang: Gang, task: Sequence[Probe]
    ) -> Iterator[tuple[Probe, Outcome]]:
        if isinstance(run := task[0], TrainingProbe):
            train = partial(trainer.train, gang, run, SECONDS_PER_PROXY_RUN, self._step_s[run])
            outcome, timings = tracer.undisturbed(run, train)
            self._record_traced(timings, run.program or BUILT_IN)
            self._failed_proxy_runs.pop(run, None)
            if isinstance(outcome, Failure) and outcome.fault != "budget":
                measurement = Measurement(setup=self.device.setup, probe=run, outcome=outcome)
                log = str(log_path(self._recorder.journal.work_dir, measurement))
                self._failed_proxy_runs[run] = ProxyFailure(
                    what=str(run), status=outcome.status, fault=outcome.fault, cause=outcome.cause, log=log
                )
            yield run, outcome
        else:
            idle_ranks = self._quick_check.idle_ranks(gang) if self._quick_check else ()
            yield from gang.measure(task, idle_ranks=idle_ranks)

    def _record_traced(self, timings: Sequence[tuple[Probe, Outcome]], program: str) -> None:
        """Each shape once, so that those which every proxy run has do not outweigh the rest."""
        setup, recorder = self.device.setup, self._recorder
        known = {m.probe for m in recorder.journal.on(setup) if m.traced_in == program}
        for probe, timing in timings:
            if probe not in known:
                recorder.record(Measurement(setup=setup, probe=probe, outcome=timing, traced_in=program))

    def _within_reach(self, probes: Sequence[Probe], hardware: Hardware) -> list[Probe]:
        """Without those across a tier that the job would cross, and of which the cluster has only one."""
        pool = self.pool
        racks = Racks(pool.suitable_nodes(), hardware)
        to_come = pool.nodes * hardware.devices_per_node if pool.up() < pool.nodes else 0
        lacking = {
            beyond
            for beyond in set(map(_beyond, probes)) - {0}
            if len(racks.apart(beyond)) < 2 and to_come <= beyond
        }
        self._notes += [_not_probed(beyond) for beyond in sorted(lacking)]
        return [probe for probe in probes if _beyond(probe) not in lacking]

    def _between_nodes(
        self,
        effort_s: Mapping[Probe, float],
        backlog: Callable[[Mapping[Probe, float]], Backlog],
        ends_at: float,
        hardware: Hardware,
    ) -> None:
        """These share the network, so they run alone, after everything else, and one tier at a time."""
        purpose = "links between nodes"
        for _ in range(_RESERVATIONS):
            left = [probe for probe in self.missing(list(effort_s)) if _nodes(probe) <= self.pool.nodes]
            if not left or time.time() > ends_at:
                break
            pool, unfinished = replace(self.pool, ends_at=ends_at), False
            # Ray chooses the nodes. Where that matters, all of the job's are taken, to choose among them.
            if not (any(map(_beyond, left)) or Racks(pool.suitable_nodes(), hardware).are_several):
                pool = replace(pool, nodes=max(map(_nodes, left)))
            try:
                with reserve(pool, purpose) as group, self._recorder.meter.holding(pool.devices):
                    racks = Racks(pool.suitable_nodes(), hardware)
                    self._note_assumed(racks, hardware)
                    for beyond in sorted(set(map(_beyond, left))):
                        bundles, most = racks.bundles_across(beyond, group)
                        own = [probe for probe in left if _beyond(probe) == beyond and _nodes(probe) <= most]
                        if not own:
                            self._notes.append(_not_probed(beyond))
                        work = backlog({probe: effort_s[probe] for probe in own})
                        with closing(Gang(pool, group, bundles, purpose, self._workers.program)) as gang:
                            while work.do_some(gang, 1):
                                pass
                        if unfinished := bool(work.nodes_wanted()):
                            break
            except NoDevicesError as error:
                self._notes.append(f"links between nodes were not probed: {error}")
                break
            if not unfinished:
                break

    def _note_assumed(self, racks: Racks, hardware: Hardware) -> None:
        if racks.are_several and not racks.are_labelled:
            self._notes.append(
                f"nodes were taken to fill tiers of {hardware.tiers[0].devices} devices in the order of "
                f"their addresses. If they do not, give each node the Ray label {RACK_LABEL}"
            )


@contextmanager
def _unhurried(gangs: Sequence[Gang]) -> Iterator[None]:
    """A check that the budget cut short would count as failed, so one that has begun may end."""
    pools = {gang: gang.pool for gang in gangs}
    for gang, pool in pools.items():
        gang.pool = replace(pool, ends_at=math.inf)
    yield
    for gang, pool in pools.items():
        gang.pool = pool


def _device_model(pool: Pool) -> str:
    """As Ray names it, where it does."""
    nodes = [node["Resources"] for node in live_nodes() if pool.resource in node["Resources"]]
    named = (name for each in nodes for name in each if name.startswith("accelerator_type:"))
    return (pool.model or next(named, pool.resource)).removeprefix("accelerator_type:")


def _nodes(probe: Probe) -> int:
    return probe.nodes if isinstance(probe, CollectiveProbe) else 1


def _beyond(probe: Probe) -> int:
    return probe.beyond if isinstance(probe, CollectiveProbe) else 0


def _not_probed(beyond: int) -> str:
    if beyond:
        return f"links beyond a tier of {beyond} devices are the preset's, as the run had nodes in only one"
    return "links inside a tier are the preset's, as too few of the run's nodes share one"


def _coarse_to_fine(probes: Sequence[Probe]) -> list[Probe]:
    """Every fourth probe of each sort, then every second, then the rest: any start covers the space."""
    seen, rounds = Counter[tuple[str, str, int]](), {}
    for probe in probes:
        sort = (probe.kind, getattr(probe, "op", ""), _beyond(probe))
        rounds[probe] = (0, 2, 1, 2)[seen[sort] % 4]
        seen[sort] += 1
    return sorted(probes, key=rounds.__getitem__)


def profiler_on(pool: Pool, recorder: Recorder, ranks: Command) -> closing[Profiler]:
    """Start ranks on the pool's nodes. The devices are free again on the way out."""
    recorder.progress.say(
        f"Starting ranks on {replace(pool, nodes=pool.nodes * pool.copies)} of {recorder.which_ray}"
    )
    seconds = max(recorder.meter.left_s(pool.devices), _FIRST_START_S)
    within_budget = replace(pool, ends_at=time.time() + seconds)
    workers = WorkerPool(within_budget, recorder.meter, recorder.progress.say, ranks)
    return closing(Profiler(workers, recorder))
