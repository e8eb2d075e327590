"""Tunes a job several times, then measures every one of its legal layouts, and compares.

    python experiments/every_layout.py experiments/small-model.yaml

The cluster must hold the whole job. Each round runs all the layouts in a new random order on ranks that
stay warm, for the least number of steps, which is the cheapest way to measure them all.
The least of many noisy times is too low, so the picks then meet the fastest few again, in a play-off.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import find_pool
from raysearch.cluster.rank_code import warm_ranks
from raysearch.cluster.start import ray_session
from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, Job, Layout
from raysearch.journal.records import Estimate, Outcome, TrainingProbe, TrainingReport
from raysearch.journal.result import Result
from raysearch.journal.store import JOURNAL_NAME, read_journal
from raysearch.profiling.trainer import Trainer
from raysearch.space.legal import Space

PLAY_OFF_RIVALS = 4
PLAY_OFF_ROUNDS = 15


def tune(job_file: Path, work_dir: Path, *options: str) -> tuple[Result, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "raysearch.run", job_file, *options, "--work-dir", work_dir, "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Result.model_validate_json(output), time.perf_counter() - start


def measure(
    job: Job, layouts: list[Layout], rounds: int, trainer: Trainer | None = None
) -> tuple[list[list[Outcome]], list[list[float]]]:
    """Each layout's outcome in each round, and the seconds that each took."""
    trainer = trainer or Trainer(warm_ranks(), None)
    outcomes, costs_s = ({layout: [] for layout in layouts} for _ in range(2))
    with ray_session():
        pool = find_pool(job.hardware.device, 300).trimmed(job.devices, None)
        with reserve(pool, "every layout") as group:
            gang = Gang(pool, group, range(pool.nodes), "every layout", trainer.ranks)
            for seed in range(rounds):
                # With no memory limit, so that a layout which is too large still shows its true peak.
                for layout in random.Random(seed).sample(layouts, len(layouts)):
                    probe = TrainingProbe(
                        workload=job.workload, layout=layout, devices_per_node=pool.per_node
                    )
                    start = time.perf_counter()
                    outcomes[layout].append(trainer.train(gang, probe, 0, 1, "trial")[0])
                    costs_s[layout].append(time.perf_counter() - start)
                print(f"round {seed + 1} has ended", file=sys.stderr)
            gang.close()
    return list(outcomes.values()), list(costs_s.values())


def figure(outcome: Outcome, name: str) -> float:
    """Infinite for a run that was too large for the device itself."""
    if not isinstance(outcome, TrainingReport) and outcome.status != "oom":
        raise SystemExit(f"a run failed: {outcome.cause}\n{outcome.log}")
    return getattr(outcome, name, np.inf)


def play_off(job: Job, layouts: list[Layout]) -> dict[Layout, float]:
    """How much slower than the best each one is."""
    outcomes, _ = measure(job, layouts, PLAY_OFF_ROUNDS)
    logs = np.log([[figure(outcome, "step_time_s") for outcome in row] for row in outcomes])
    # Each time is taken against its own round, which the machine's drift moves as a whole.
    relative = np.exp(np.median(logs - np.median(logs, 0), 1))
    return dict(zip(layouts, relative / relative.min() - 1, strict=True))


def accuracy(job: Job, predicted: list[Estimate], true_s: np.ndarray, true_gib: np.ndarray) -> dict:
    ran, fits = np.isfinite(true_s), true_gib <= job.hardware.usable_bytes() / GIB
    guess_s, low_s, high_s, guess_gib, said_to_fit = (
        np.array([getattr(estimate, name) for estimate in predicted])
        for name in ("step_time_s", "step_time_low_s", "step_time_high_s", "peak_allocated_gib", "fits")
    )
    time_error, memory_error = (
        np.abs(a[ran] / b[ran] - 1) for a, b in ((guess_s, true_s), (guess_gib, true_gib))
    )
    ratios = guess_s[ran] / true_s[ran]
    common = np.median(ratios)
    baselines = [np.abs(np.median(true[ran]) / true[ran] - 1).mean() for true in (true_s, true_gib)]
    return {
        "step time error": f"mean {time_error.mean():.1%}, worst {time_error.max():.1%}",
        "without the common factor": f"{np.abs(ratios / common - 1).mean():.1%} (the factor: {common:.2f})",
        "inside the 90% interval": f"{((low_s <= true_s) & (true_s <= high_s))[ran].mean():.0%}",
        "peak memory error": f"mean {memory_error.mean():.2%}, worst {memory_error.max():.2%}",
        "the median for every layout": f"time {baselines[0]:.1%}, memory {baselines[1]:.1%}",
        "called fitting but too large": f"{(said_to_fit & ~fits).sum()} of {(~fits).sum()}",
        "called too large but fitting": f"{(~said_to_fit & fits).sum()} of {fits.sum()}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job_file", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument(
        "--keep", type=Path, help="a new folder for the work directories and every layout's figures"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [(arguments.keep or Path(scratch)) / str(n) for n in range(arguments.searches)]
        searches = [tune(arguments.job_file, folder, "--validate", "3") for folder in folders]
        journals = [read_journal(folder / JOURNAL_NAME) for folder in folders]
    job, picks = searches[0][0].job, [result.candidates[0].layout for result, _ in searches]
    legal = list(Space(job).layouts())
    layouts = list(dict.fromkeys([*legal, *picks]))
    outcomes, costs_s = measure(job, layouts, arguments.rounds)
    round_s = np.sum(costs_s, 0).mean()

    times_s, peaks_gib = (
        np.array([[figure(outcome, name) for outcome in row] for row in outcomes])
        for name in ("step_time_s", "peak_allocated_gib")
    )
    if arguments.keep:
        rows = zip(layouts, times_s.tolist(), peaks_gib.tolist(), strict=True)
        (arguments.keep / "layouts.json").write_text(
            json.dumps([(x.model_dump(), *rest) for x, *rest in rows])
        )
    true_s, true_gib = np.median(times_s, 1), peaks_gib.max(1)
    ran, fits = np.isfinite(true_s), true_gib <= job.hardware.usable_bytes() / GIB
    fastest = [layouts[i] for i in true_s.argsort() if fits[i]][:PLAY_OFF_RIVALS]
    regrets = play_off(job, list(dict.fromkeys([*picks, *fastest])))
    setup, noise = journals[0][0].setup, np.sqrt(np.log(times_s[ran]).var(1, ddof=1).mean())
    print(f"device: {job.devices} x {setup.device_name}, {setup.software}")
    print(f"legal layouts: {len(legal)}, of which {fits[: len(legal)].sum()} fit; {arguments.rounds} rounds")
    print(f"repeat noise: {noise:.1%} (standard deviation of one layout between rounds)")
    print("the play-off:", *(f"  {x}: +{regret:.1%}" for x, regret in regrets.items()), sep="\n")
    for pick, (_, tuning_s), journal in zip(picks, searches, journals, strict=True):
        before = Estimator(job.hardware, job.workload.dtype, [m for m in journal if m.proposal is None])
        report = {
            **accuracy(job, [before.estimate(job.workload, x) for x in layouts], true_s, true_gib),
            "pick": f"{pick}, {regrets[pick]:.1%} slower than the best in the play-off",
            "heats": len({m.heat for m in journal} - {0}),
            "tuning / one round": f"{tuning_s / round_s:.2f} ({tuning_s:.0f} s / {round_s:.0f} s)",
        }
        print("", *(f"{name}: {value}" for name, value in report.items()), sep="\n")
    print(f"\nthe median pick: {np.median([regrets[pick] for pick in picks]):.1%} slower than the best")


if __name__ == "__main__":
    main()
