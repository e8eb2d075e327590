"""Random SIGKILLs in every phase of a run, on a cluster that holds two copies of the job.

    python experiments/kills.py [--kills 20] [--seed 0] [--phase 'real runs' ...] [--victim raylet ...]

One run takes kill after kill, and is resumed whenever its driver ends early. Kills whose phase it had passed
are left for another run. After each kill, the journal must still have every line that it had, and whatever
ran under the victim must end. Whenever a driver ends, nothing of raysearch may stay on the cluster.
"""

import argparse
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group_table

from raysearch.cluster.autoscaler import live_nodes
from raysearch.cluster.start import environment, loopback_variables
from raysearch.journal.checks import QUICK_CHECK
from raysearch.journal.records import Measurement
from raysearch.journal.result import RESULT_NAME
from raysearch.journal.store import JOURNAL_NAME, parse_journal

JOB = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "job.yaml"
MARK = secrets.token_hex(8)
NODES = 2
VICTIMS = ("driver", "raylet", "rank", "node actor", "trial actor")
PHASES = {
    # Who is there to be killed, and the longest wait in seconds before the kill.
    "start": (VICTIMS[:4], 6),
    "device check": (VICTIMS[:4], 1),
    "probes": (VICTIMS[:4], 5),
    "proxy runs": (VICTIMS[:4], 1),
    "real runs": (VICTIMS, 12),
    "repeated rounds": (VICTIMS, 2),
    "closing": (VICTIMS[:2], 0.5),
}
FAULTS = ("lines lost", "processes left", "groups left", "probes repeated", "probes given up", "tracebacks")
END_S, STUCK_S = 45, 180
"""How long a process may take to end, and a run may go without a new line in its journal."""
IDLE_RUNS = 3
"""After this many runs in a row with no kill, the phases that are left are taken never to come."""


@dataclass(eq=False)
class Kill:
    phase: str
    victim: str
    delay_s: float


def plan(count: int, phases: list[str], victims: list[str], generator: random.Random) -> list[Kill]:
    """The phases in turn, each with a victim among those that have been chosen least."""
    kills: list[Kill] = []
    for number in range(count):
        phase = phases[-1 - number % len(phases)]
        present, longest_s = PHASES[phase]
        if not (choices := [victim for victim in present if victim in victims]):
            raise SystemExit(f"in the phase '{phase}' there is only: {', '.join(present)}")
        chosen = Counter(kill.victim for kill in kills)
        victim = min(choices, key=lambda each: chosen[each] + generator.random())
        kills.append(Kill(phase, victim, generator.uniform(0, longest_s)))
    return generator.sample(kills, count)


def marked() -> dict[psutil.Process, str]:
    """Every live process that descends from this benchmark, with its command line."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAYSEARCH_MARK") == MARK:
                found[process] = " ".join(process.cmdline())
    return found


def named(words: str) -> list[psutil.Process]:
    return [process for process, line in marked().items() if words in line]


def not_rays_own() -> list[psutil.Process]:
    own = (str(Path(ray.__file__).parent), "ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")
    return [process for process, line in marked().items() if not any(words in line for words in own)]


def ranks() -> list[psutil.Process]:
    return [process for process, line in marked().items() if line.endswith(" raysearch.worker")]


def raylet_of(process: psutil.Process) -> psutil.Process:
    return next(parent for parent in process.parents() if parent.name() == "raylet")


def has_process_group(rank: psutil.Process) -> bool:
    with suppress(OSError):
        return any("gloo" in name.read_text() for name in Path(f"/proc/{rank.pid}/task").glob("*/comm"))
    return False


def groups() -> list[str]:
    return [group["name"] for group in placement_group_table().values() if group["state"] != "REMOVED"]


def remaining(find: Callable[[], list]) -> list:
    """What is still found once it has had time to end."""
    deadline = time.monotonic() + END_S
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


def killed_if_left(find: Callable[[], list[psutil.Process]]) -> int:
    for process in (left := remaining(find)):
        with suppress(psutil.Error):
            print(f"left: {process.cmdline()[:3]}", file=sys.stderr)
            process.kill()
    return len(left)


def refill(cluster: Cluster) -> None:
    """Replace the nodes that Ray has found dead."""
    for _ in range(1 + NODES - len(live_nodes())):
        cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=10**8, wait=False)
    if remaining(lambda: [None] * (1 + NODES - len(live_nodes()))):
        raise SystemExit("a new node did not come up")


class Run:
    """One work directory, and the driver that is working on it. Its phase is told from outside."""

    def __init__(self, cluster: Cluster, work_dir: Path, lines: list[bytes]) -> None:
        self.cluster, self.work_dir = cluster, work_dir
        work_dir.mkdir(parents=True)
        (work_dir / JOURNAL_NAME).write_bytes(b"".join(lines))
        self._parsed: dict[bytes, list[Measurement]] = {}
        self.resume()

    def resume(self) -> None:
        refill(self.cluster)
        self._started, self._inherited = time.time(), len(self.journal())
        self._checking = self._trials_began = False
        command = [sys.executable, "-m", "raysearch.run", JOB, "--validate=4", f"--work-dir={self.work_dir}"]
        with (self.work_dir / "output").open("a") as log:
            variables = os.environ | {"RAY_ADDRESS": self.cluster.address}
            self.driver = subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)

    def lines(self) -> list[bytes]:
        lines = (self.work_dir / JOURNAL_NAME).read_bytes().splitlines(keepends=True)
        return [line for line in lines if line.endswith(b"\n")]

    def journal(self) -> list[Measurement]:
        for line in (lines := self.lines()):
            if line not in self._parsed:
                self._parsed[line] = parse_journal(line, JOURNAL_NAME)
        return [measurement for line in lines for measurement in self._parsed[line]]

    def phase(self) -> str | None:
        """None between two."""
        held, journal = groups(), self.journal()
        if any("validation" in name for name in held):
            self._trials_began = True
            runs = [m.probe for m in journal if m.proposal and m.settled]
            return "repeated rounds" if len(set(runs)) < len(runs) else "real runs"
        if self._trials_began:
            return "closing"
        report = self.work_dir / f"{QUICK_CHECK}.json"
        if not report.exists() or report.stat().st_mtime < self._started:
            self._checking = self._checking or any(map(has_process_group, ranks()))
            return "device check" if self._checking else "start"
        if not held or len(journal) == self._inherited:
            return None
        return "proxy runs" if journal[-1].probe.kind == "training" or journal[-1].traced_in else "probes"

    def progress(self) -> tuple[object, ...]:
        self.phase()
        return self._checking, sum(m.settled for m in self.journal())

    def strike(self, victim: str, generator: random.Random) -> list[psutil.Process] | None:
        """Kill one, if there is one. Returns the processes that must end because of it."""
        with suppress(psutil.Error, IndexError, StopIteration):
            if victim == "driver":
                self.driver.kill()
                return [] if self.driver.wait() < 0 else None
            if victim == "raylet":
                # Not the head's, which comes first: its loss is the driver's.
                raylets = [process for process in marked() if process.name() == "raylet"]
                workers = sorted(raylets, key=psutil.Process.create_time)[1:]
                target = generator.choice([raylet_of(rank) for rank in ranks()] or workers)
                doomed = target.children(recursive=True)
            elif victim == "trial actor":
                target = generator.choice(named("ray::ValidationTrial"))
                doomed = [rank for rank in ranks() if raylet_of(rank) == raylet_of(target)]
            else:
                actor = (rank := generator.choice(ranks())).parent()
                target, doomed = rank if victim == "rank" else actor, actor.children(recursive=True)
            target.kill()
            return doomed
        return None

    def after_kill(self, kill: Kill, doomed: list[psutil.Process]) -> tuple[str, Counter[str]]:
        """Waits until the run has gone on or ended."""
        faults = Counter({"processes left": killed_if_left(lambda: [p for p in marked() if p in doomed])})
        if kill.victim == "raylet":
            remaining(lambda: live_nodes()[NODES:])
        before, deadline = self.progress(), time.monotonic() + STUCK_S
        while self.driver.poll() is None and self.progress() == before and time.monotonic() < deadline:
            time.sleep(0.2)
        if self.driver.poll() is None and self.progress() != before:
            refill(self.cluster)
            return "went on", faults
        if is_stuck := self.driver.poll() is None:
            self.driver.kill()
        faults += self.after_driver()
        if not self.driver.returncode:
            return "went on", faults
        self.resume()
        return "stuck" if is_stuck else "resumed" if kill.victim == "driver" else "failed, resumed", faults

    def after_driver(self) -> Counter[str]:
        self.driver.wait()
        return Counter(
            {"processes left": killed_if_left(not_rays_own), "groups left": len(remaining(groups))}
        )

    def audit(self) -> Counter[str]:
        """Of a run that has ended."""
        probes = [m for m in self.journal() if not m.proposal and not m.traced_in]
        settled = [m.probe for m in probes if m.settled]
        result = json.loads((self.work_dir / RESULT_NAME).read_text()) if not self.driver.returncode else None
        winner = result and result["candidates"][0]["measured"]
        return Counter(
            {
                "runs": 1,
                "runs with a measured winner": bool(winner and winner["status"] == "ok"),
                "probes repeated": len(settled) - len(set(settled)),
                "probes given up": len({m.probe for m in probes} - set(settled)),
                "tracebacks": (self.work_dir / "output").read_text().count("Traceback"),
            }
        )


def follow(run: Run, kills: list[Kill], generator: random.Random, totals: Counter[str]) -> None:
    """To its end. The kills that are made are taken from the list."""
    due: tuple[Kill, float] | None = None
    seen, lost = list[bytes](), set[bytes]()
    last_change, lines = time.monotonic(), 0
    while run.driver.poll() is None:
        phase, now = run.phase(), time.monotonic()
        if lines != (lines := len(run.lines())):
            last_change = now
        if now - last_change > STUCK_S:
            totals["stuck"] += 1
            run.driver.kill()
        if due and due[0].phase != phase:
            due[0].delay_s, due = due[0].delay_s / 2, None
        due = due or next(((kill, now + kill.delay_s) for kill in kills if kill.phase == phase), None)
        if due and now >= due[1]:
            kill, seen, trials = due[0], [*seen, *run.lines()], len(named("ray::ValidationTrial"))
            if (doomed := run.strike(kill.victim, generator)) is not None:
                outcome, faults = run.after_kill(kill, doomed)
                faults["lines lost"] = len(missing := set(seen) - set(run.lines()) - lost)
                lost |= missing
                took = f"after {time.monotonic() - now:.0f} s"
                found = ", ".join(f"{count} {name}" for name, count in (+faults).items()) or "none"
                print(
                    f"| {phase} | {kill.victim} | {lines} | {trials} | {outcome} {took} | {found} |",
                    file=sys.__stdout__,
                    flush=True,
                )
                totals.update(faults + Counter(["kills", outcome]))
                kills.remove(kill)
                due, last_change = None, time.monotonic()
        time.sleep(0.2)
    totals.update(run.after_driver() + run.audit())
    totals["lines lost"] += len(set(seen) - set(run.lines()) - lost)


def head_start(run: Run, kills: list[Kill]) -> list[bytes]:
    """For the next run, this one's lines from the phases in which no kill is left to make."""
    wanted = {kill.phase for kill in kills}

    def is_spared(measurement: Measurement) -> bool:
        is_proxy = measurement.probe.kind == "training" or measurement.traced_in
        return not measurement.proposal and ("proxy runs" if is_proxy else "probes") not in wanted

    return [line for line in run.lines() if all(map(is_spared, parse_journal(line, JOURNAL_NAME)))]


@contextmanager
def marked_cluster(home: Path) -> Iterator[Cluster]:
    # Ray renames its workers, which without SPT_NOENV overwrites the environment that /proc shows.
    with environment(loopback_variables(home) | {"RAYSEARCH_MARK": MARK, "SPT_NOENV": "1"}):
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=10**8)
            # Ray prints a dead raylet's log to every driver's standard output.
            with (home / "ray-output").open("w") as aside, redirect_stdout(aside):
                ray.init(cluster.address, log_to_driver=False, logging_level="error")
                yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            for process in marked():
                with suppress(psutil.Error):
                    process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--phase", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--victim", nargs="+", choices=VICTIMS, default=list(VICTIMS))
    parser.add_argument("--keep", type=Path, help="a folder for each run's work directory and output")
    arguments = parser.parse_args()
    generator, totals, began = random.Random(arguments.seed), Counter[str](), time.monotonic()
    kills = plan(arguments.kills, arguments.phase, arguments.victim, generator)
    print("| phase | victim | journal lines | trials up | outcome | faults |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home, marked_cluster(Path(home)) as cluster:
        lines, idle_runs = list[bytes](), 0
        while kills and idle_runs < IDLE_RUNS:
            run, before = (
                Run(cluster, (arguments.keep or Path(home)) / f"run-{totals['runs']}", lines),
                len(kills),
            )
            follow(run, kills, generator, totals)
            if run.driver.returncode:
                print((run.work_dir / "output").read_text()[-2000:], file=sys.stderr)
            lines, idle_runs = head_start(run, kills), idle_runs + 1 if len(kills) == before else 0
    print()
    for name in (
        "kills",
        "went on",
        "resumed",
        "failed, resumed",
        "stuck",
        "runs",
        "runs with a measured winner",
        *FAULTS,
    ):
        print(f"{name}: {totals[name]}")
    print(f"kills not made: {', '.join(f'{kill.victim} in {kill.phase}' for kill in kills) or 0}")
    print(f"minutes: {(time.monotonic() - began) / 60:.1f}")
    unfinished = totals["runs"] - totals["runs with a measured winner"]
    sys.exit(bool(kills or unfinished or any(totals[name] for name in ("stuck", *FAULTS))))


if __name__ == "__main__":
    main()
