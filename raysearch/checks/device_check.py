"""Runs check cases on gangs of warm ranks."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from raysearch.checks.files import TENSORS_FOLDER
from raysearch.checks.verdicts import compared, failed, failing_everywhere, judged, suspects
from raysearch.cluster.command import Host
from raysearch.cluster.gang import Gang, StartError
from raysearch.journal.checks import CheckedCase, CheckReport, Reading, Readings
from raysearch.journal.records import Failure, Outcome, Setup
from raysearch.worker.protocol import Case, CheckProbe, Depth

T = TypeVar("T")

# A device is slow only if it is slow again after each of these waits, which outlast a busy spell.
_PAUSES_S = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)
_CRASHES_IN_A_ROW = _ATTEMPTS_AFTER_A_LOSS = 3
# The ranks name the one that hangs just before the gang's watchdog, which cannot, would end them.
_PATIENCE_PART = 0.8


def on_each(gangs: Sequence[Gang], work: Callable[[Gang], T]) -> list[T]:
    """In parallel. An error or an interrupt ends them all."""
    with ThreadPoolExecutor(len(gangs) or 1) as threads:
        futures = [threads.submit(work, gang) for gang in gangs]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            for gang in gangs:
                gang.close()
            raise
    return [future.result() for future in futures]


def _tasks(cases: Sequence[Case]) -> list[list[Case]]:
    """Operators and collectives need different process groups, and a file of tensors is large."""
    plain = [case for case in cases if not case.tensors]
    kinds = [[case for case in plain if case.collective == each] for each in (False, True)]
    return [*filter(None, kinds), *([case] for case in cases if case.tensors)]


def _is_bad_luck(outcome: Outcome, attempts: int) -> bool:
    """That a rank was killed or its node lost says nothing of a device, unless it keeps happening."""
    is_lost = isinstance(outcome, Failure) and outcome.fault in ("killed", "node_lost")
    return is_lost and attempts < _ATTEMPTS_AFTER_A_LOSS


class DeviceCheck:
    """Collects the results of any number of gangs. Its methods may be called from several threads."""

    def __init__(
        self, work_dir: Path | None, quick: bool, seed: int = 0, earlier: Sequence[CheckedCase] = ()
    ) -> None:
        self._work_dir, self._quick, self._seed, self._earlier = work_dir, quick, seed, earlier
        self._lock = threading.Lock()
        self._rows: dict[tuple[str, str], CheckedCase] = {}
        self._cases: dict[str, Case] = {}
        self._nodes: dict[str, str] = {}
        self._setups: dict[str, Setup] = {}
        self._notes: list[str] = []

    def _node_name(self, host: Host) -> str:
        """The host's name, and a number where several of Ray's nodes are on one machine."""
        with self._lock:
            twins = sum(name.partition("#")[0] == host.name for name in self._nodes.values())
            return self._nodes.setdefault(host.node_id, f"{host.name}#{twins + 1}" if twins else host.name)

    def devices(self, gang: Gang) -> list[str]:
        """Their names, by rank."""
        return [row.device for row in self._blanks(gang, "")]

    def start(self, gang: Gang) -> StartError | None:
        """A node whose ranks do not start fails a case of its own."""
        try:
            setup = gang.start().setup
        except StartError as error:
            blanks, cause = self._blamed(gang, "start", error.failure)
            self._add([failed(blank, "error", f"the ranks did not start: {cause}") for blank in blanks])
            return error
        with self._lock:
            self._setups |= {host.node_id: setup for host in gang.hosts}
        return None

    def run(self, gang: Gang, cases: Sequence[Case], done: Callable[[Case], None] | None = None) -> None:
        """Run the cases on every device of a gang that has been started."""
        with self._lock:
            self._cases |= {case.name: case for case in cases}
        for case, rows in self._results(gang, cases, "quick" if self._quick else "full"):
            self._add(rows)
            if done:
                done(case)

    def confirm(self, gangs: Sequence[Gang], cases: Sequence[Case]) -> None:
        """Time again what looks slow, and keep each device's best time."""
        for pause_s in _PAUSES_S:
            slow = {(row.name, row.device) for row in self.rows() if row.fault == "slow"}
            again = {
                gang: found
                for gang, devices in ((gang, self.devices(gang)) for gang in gangs)
                if (found := [case for case in cases if any((case.name, d) in slow for d in devices)])
            }
            if not again:
                return
            time.sleep(pause_s)
            on_each(list(again), lambda gang: self._time_again(gang, again[gang]))  # noqa: B023

    def rows(self) -> list[CheckedCase]:
        with self._lock:
            rows, setups = list(self._rows.values()), list(self._setups.values())
            collectives = {name for name, case in self._cases.items() if case.collective}
            order = {name: number for number, name in enumerate(self._cases)}
        rows.sort(key=lambda row: (order.get(row.name, -1), row.node))
        return compared(rows, setups[0].device if setups else "cpu", collectives, self._earlier)

    def report(self) -> CheckReport:
        rows, notes = self.rows(), list(self._notes)
        if general := failing_everywhere(rows) - {"start"}:
            notes.append(
                f"no device passed {len(general)} case(s), so the cause may be the software or the case"
            )
        if self._earlier and not any(row.earlier_time_s for row in rows):
            notes.append("the earlier check shares no case and kind of device with this one")
        passed = sum(row.passed for row in rows)
        return CheckReport(
            passed=0 < passed == len(rows),
            pass_rate=passed / max(len(rows), 1),
            quick=self._quick,
            software="; ".join(dict.fromkeys(setup.software for setup in self._setups.values())),
            devices=len({row.device for row in rows}),
            seed=self._seed,
            suspects=tuple(suspects(rows)),
            notes=tuple(notes),
            work_dir=str(self._work_dir) if self._work_dir else None,
            cases=tuple(rows),
        )

    def _add(self, rows: Sequence[CheckedCase]) -> None:
        with self._lock:
            self._rows |= {(row.name, row.device): row for row in rows}

    def _time_again(self, gang: Gang, cases: Sequence[Case]) -> None:
        for _, rows in self._results(gang, cases, "time"):
            for row in rows:
                before = self._rows.get((row.name, row.device))
                if before and before.time_s and row.time_s:
                    self._add([before.replace(time_s=min(before.time_s, row.time_s))])
                elif not row.passed:
                    self._add([row])

    def _blanks(self, gang: Gang, name: str) -> list[CheckedCase]:
        blanks = []
        for host in gang.hosts:
            node, setup = self._node_name(host), self._setups.get(host.node_id)
            model = setup.device_name if setup else host.kind
            blanks += [
                CheckedCase(name=name, device=f"{node}/{host.kind}:{index}", node=node, device_name=model)
                for index in host.device_ids or range(gang.pool.per_node)
            ]
        lost = CheckedCase(name=name, device=gang.purpose, node="unknown", device_name=gang.pool.kind)
        return blanks or [lost]

    def _blamed(self, gang: Gang, name: str, failure: Failure) -> tuple[list[CheckedCase], str]:
        """The device that ended the gang, or all of them if that is not known, and the cause."""
        blanks = self._blanks(gang, name)
        # A rank that waited in vain names the other one.
        if named := re.match(r"(?:rank (\d+): )+", failure.cause):
            return [blanks[int(named[1])]], failure.cause[named.end() :]
        return blanks, failure.cause

    def _probe(self, gang: Gang, case: Case, depth: Depth) -> CheckProbe:
        place = self._node_name(gang.hosts[0]) if len(gang.hosts) == 1 else "across-nodes"
        name = re.sub(r"[^\w.-]", "-", place)
        folder = str(self._work_dir / TENSORS_FOLDER / name) if self._work_dir else None
        patience_s = _PATIENCE_PART * gang.pool.stall_timeout_s
        return CheckProbe(case=case, depth=depth, seed=self._seed, keep_in=folder, patience_s=patience_s)

    def _results(
        self, gang: Gang, cases: Sequence[Case], depth: Depth
    ) -> Iterator[tuple[Case, list[CheckedCase]]]:
        crashes, tasks, attempts = 0, _tasks(cases), Counter[str]()
        while tasks:
            left = tasks.pop(0)
            for probe, outcome in gang.measure([self._probe(gang, case, depth) for case in left]):
                assert isinstance(probe, CheckProbe)
                case = probe.case
                attempts[case.name] += 1
                if _is_bad_luck(outcome, attempts[case.name]):
                    tasks.insert(0, left)
                    break
                left.remove(case)
                if isinstance(outcome, Readings):
                    crashes, pairs = 0, zip(self._blanks(gang, case.name), outcome.by_rank, strict=True)
                    yield case, [judged(blank, case, reading) for blank, reading in pairs if reading]
                    continue
                assert isinstance(outcome, Failure)
                rows, cause = self._blamed(gang, case.name, outcome)
                yield case, [judged(row, case, Reading(raised=cause)) for row in rows]
                if case.by_user:
                    continue
                # Each crash costs a start of the ranks, and each hang the whole time-out.
                crashes += 1
                waiting = [*left, *(each for task in tasks for each in task)]
                kept = [c for c in waiting if crashes < _CRASHES_IN_A_ROW and (c.by_user or c.op != case.op)]
                if skipped := len(waiting) - len(kept):
                    self._notes.append(
                        f"{skipped} case(s) were not run on {rows[0].node} after {case.name} crashed"
                    )
                tasks = _tasks(kept)
                break
