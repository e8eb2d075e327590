"""Every figure on published measurements, as Markdown tables.

    python experiments/real_clusters DATA [PART ...]

DATA holds runs/, microbench/ and models/. The replay needs optuna, and the speed part llm-analysis.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import kernels
import memory
import numpy as np
import replay
import speed
import starts
import sweeps
import unseen
import vendors


def table(*rows: tuple[object, ...]) -> None:
    for number, row in enumerate(rows):
        print(
            "| " + " | ".join(f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
        if number == 0:
            print("|---" * len(row) + "|")
    print(flush=True)


def step_time(data: Path) -> None:
    cases = [("vtrain_one_node", "a100", 24), ("vtrain_many_nodes", "a100", 12), ("korthikanti", "a100", 0)]
    cases += [("simumax_b200", "b200", 8), ("nanotron_noisy", "h100", 24)]
    cases += [(name, preset, 0) for name, preset, seen in cases if seen]
    columns = (
        "error",
        "median error",
        "regret",
        "coverage",
        "gain coverage",
        "half width",
        "baseline error",
        "baseline regret",
    )
    rows, held, scored = [], 0.0, 0
    for name, preset, seen in cases:
        runs = sweeps.load(data / "runs" / f"{name}.csv")
        figures = sweeps.held_out(runs, preset, seen)
        rows.append((name, seen, len(runs.runs) - seen, *(figures[column] for column in columns)))
        if name.startswith("vtrain") and seen:
            held, scored = held + figures["coverage"] * rows[-1][2], scored + rows[-1][2]
    table(("data", "seen", "scored", *columns), *rows)
    print(f"The 90% intervals hold {held / scored:.1%} of the unseen rows of the two vtrain tables.\n")


def memory_figures(data: Path) -> None:
    parts = (memory.simumax_peaks, memory.mindspeed_resident, memory.megatron_peaks)
    results = {part.__name__: part(data / "runs") for part in parts}
    rows = [(name, *memory.summary(result).values()) for name, result in results.items()]
    table(("data", "rows", "mean error", "median error", "baseline's median"), *rows)
    left_out = [
        (name, n, why) for name, result in results.items() for why, n in result.left_out.most_common()
    ]
    table(("data", "rows left out", "why"), *left_out)
    table(("MindSpeed test", "rows", "mean error"), *memory.largest_errors(results["mindspeed_resident"]))


def vendor_figures(data: Path) -> None:
    found = {name: vendors.answers(data / "runs" / f"{name}.csv") for name in vendors.TABLES}
    figures = {name: vendors.summary(answers) for name, answers in found.items()}
    columns = next(iter(figures.values()))
    table(("data", *columns), *((name, *each.values()) for name, each in figures.items()))
    print("All of these really fitted. Any verdict but `fits` counts as not fitting.\n")
    table((", ".join(vendors.TODAYS), "rows", "figure", "target"), *vendors.targets(found))
    verdicts = ("fits", "tight", "unknown", "too_large", "refused")
    statuses = {"oom": "ran out of memory", "error": "crashed or ran out of memory"}
    rows = [
        (statuses[status], counts.total(), *(counts[verdict] for verdict in verdicts))
        for status, counts in vendors.failed_runs(data / "runs").items()
    ]
    table(("runs of all tables that", "rows", *verdicts), *rows)


def kernel_figures(data: Path) -> None:
    rows = [
        (name, count, len(points) - count, *kernels.held_out(preset, count, points).values())
        for name, preset, count, points in kernels.tables(data / "microbench")
    ]
    table(("data", "seen", "scored", "random points", "spread points", "nearest seen point"), *rows)


def replay_figures(data: Path) -> None:
    rows, answers = [], []
    for name, preset in (
        ("vtrain_one_node", "a100"),
        ("vtrain_many_nodes", "a100"),
        ("nanotron_noisy", "h100"),
    ):
        runs = sweeps.load(data / "runs" / f"{name}.csv")
        others = [f"{count:.2f}" for count in replay.unguided(runs).values()]
        for start, hardware in starts.starts(preset).items():
            found = replay.searched(runs, preset, hardware, with_answers=start in ("right", "withheld"))
            needed = (f"{np.mean(found[search]):.2f}" for search in ("raysearch", "fixed order"))
            rows.append((name, len(runs.sweeps()), start, *needed, *others))
            answers += [(name, command, *each) for command in ("plan", "run") for each in found[command]]
    table(("data", "sweeps", "preset", "raysearch", "fixed order", "random", "TPE"), *rows)

    groups = defaultdict(list)
    for name, command, chance, regret, count in answers:
        band = "under 50%" if chance < 0.5 else "50% to 75%" if chance < 0.75 else "75% or more"
        for group in (name, f"chance of {band}"):
            groups[command, group].append((count, regret, chance, regret <= 0.02))
    means = {key: np.mean(each, 0) for key, each in sorted(groups.items())}
    rows = [(*key, len(groups[key]), f"{each[0]:.2f}", *each[1:]) for key, each in means.items()]
    table(("command", "of", "searches", "runs", "regret", "chance given", "within 2%"), *rows)


def unseen_figures(data: Path) -> None:
    rows = []
    for name, preset in unseen.TABLES:
        runs = unseen.of_device(data / "runs" / f"{name}.csv", preset)
        other = "a100" if preset == "h100" else "h100"
        for start in ("withheld", f"wrong: {other}"):
            for of_one_job in (False, True) if runs.sweeps() else (False,):
                found = unseen.after_a_few_runs(runs, preset, starts.starts(preset)[start], of_one_job)
                *shares, ratio = found.values()
                rows.append(
                    (name, "one job" if of_one_job else len(runs.runs), start, *shares, f"{ratio:.2f}")
                )
    table(("data", "rows", "preset", *found), *rows)


def speed_figures(data: Path) -> None:
    rates = speed.scoring_rates()
    ratio = f"{rates['raysearch'] / rates['llm-analysis']:.0f}"
    table((*rates, "ratio"), (*(f"{value:,.0f}" for value in rates.values()), ratio))
    rows = []
    for job in ((2048, 15360, False), (2048, 15360, True), (20480, 153600, False)):
        cost = speed.plan_cost(speed.deepseek(data / "models" / "DeepSeek-V3.json", *job[:2]), job[2])
        rows.append((*job, *(f"{round(value, 2):,}" for value in cost.values())))
    table(("devices", "global batch", "--work-dir", *cost), *rows)


def saver_speed_figures(data: Path) -> None:
    examples = speed.REPOSITORY / "experiments"
    jobs = {
        "DeepSeek-V3 on 2,048 H100s": speed.deepseek(data / "models" / "DeepSeek-V3.json", 2048, 15360),
        "llama-3-70b.yaml": [str(examples / "llama-3-70b.yaml")],
        "pretrain-qwen3-8b.sh": [str(examples / "pretrain-qwen3-8b.sh"), "--hardware", "ascend-910b"],
    }
    costs = {name: speed.plan_cost(job, commit=speed.WITHOUT_SAVERS) for name, job in jobs.items()}
    rows = [(name, *(f"{round(value, 2):,}" for value in cost.values())) for name, cost in costs.items()]
    table(("job", *next(iter(costs.values()))), *rows)


PARTS = {
    "time": step_time,
    "memory": memory_figures,
    "vendors": vendor_figures,
    "kernels": kernel_figures,
    "replay": replay_figures,
    "unseen": unseen_figures,
    "speed": speed_figures,
    "savers": saver_speed_figures,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; by default all")
arguments = parser.parse_args()
for part in arguments.parts or PARTS:
    PARTS[part](arguments.data)
