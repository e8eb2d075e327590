"""Fits the Ascend presets' few constants to the published runs, and scores each model without its own runs.

    python experiments/ascend_presets.py DATA/runs

The fit is one robust Gauss-Newton step from the presets, on the logarithms of the constants. It is held near
values that do not come from these runs. Where it moves the constants, put them in the presets and run again.
`launch_us` is not fitted: a step's time bends where the host takes over, so its slope does not reach far.
`micro_batch_us` is read from the recorded Qwen3 profile.
"""

import csv
import re
import sys
from pathlib import Path

import numpy as np
from preset_fit import STEP, Linearized

from raysearch.commands.predict import estimate_runs
from raysearch.cost.estimator import Estimator
from raysearch.inputs.run_table import parse_run, read_rows
from raysearch.inputs.sheet import CellError
from raysearch.job.presets import chip_named_in
from raysearch.workload.description import model_flops

# Each with the usual error of its times. The CI's are of a job's first steps, on machines that changed.
TABLES = {"ascend_modellink": 0.06, "ascend_ci_times": 0.12, "ascend_2026": 0.06}
# What is expected before any whole run, and the logarithm of the factor by which that may be off.
PRIORS = {
    "compute_efficiency": (0.88, 0.1),  # the products of the recorded profiles
    "attention_efficiency": (0.4, 0.3),  # the Qwen3 profile
    "attention_tile": (512, 0.7),
    "memory_efficiency": (0.72, 0.05),  # the elementwise kernels of the recorded profiles
    "link_efficiency": (0.7, 0.1),  # the Qwen3 profile's transfers
    "indexed_efficiency": (0.3, 1),
    "overlap_cost": (0.3, 0.5),
    "collective_us": (50, 0.7),
}


LAST_STAGE = "profiles/ascend/qwen3_pp2_dp2/rank_2_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"


def micro_batch_waits_us(path):
    """How long a last stage runs nothing in each micro-batch: while its host gets the batch, and the loss."""
    with path.open() as file:
        rows = [
            (float(r["Start Time(us)"]), float(r["Duration(us)"]), r["Name"]) for r in csv.DictReader(file)
        ]
    starts, durations, names = map(np.array, zip(*sorted(rows), strict=True))
    idle = np.maximum(starts - np.maximum.accumulate([starts[0], *(starts + durations)[:-1]]), 0)

    def places(word):
        return np.flatnonzero(np.char.find(names, word) >= 0)

    # The first kernel after a receive is RoPE's. The loss is checked between its division and its all-reduce.
    firsts = np.intersect1d(places("batchSendRecv") + 1, places("Arange"))
    for first in firsts:
        division = next(i for i in places("RealDiv") if i > first)
        reduction = next(i for i in places("hcom_allReduce") if i > division)
        yield idle[first], idle[division + 1 : reduction + 1].sum()


def load(folder):
    for table in TABLES:
        for row in read_rows(folder / f"{table}.csv"):
            try:
                yield table, parse_run(row)
            except CellError as error:
                print(f"{table}: refused: {error}")


def family(run):
    """Such as `llama` for all its generations and sizes."""
    name = re.sub(r"^(tune|pretrain)_|^(code|chat)", "", run.row.cells["model"].lower())
    return re.match("[a-z]+", name)[0]


def estimates(runs, **factors):
    presets, found = [chip_named_in(run.device).preset for run in runs], {}
    for preset in set(presets):
        hardware = preset.model_copy(update={name: getattr(preset, name) * f for name, f in factors.items()})
        own = [i for i, each in enumerate(presets) if each == preset]
        found |= zip(own, estimate_runs(Estimator(hardware, "bf16"), [runs[i] for i in own]), strict=True)
    return [found[i] for i in range(len(runs))]


def main(folder):
    tables, runs = zip(*load(folder), strict=True)
    tables, families = np.array(tables), np.array([family(run) for run in runs])
    true_s = np.array([run.row.real("step_time_s") for run in runs])

    def log_errors(found):
        return np.log([each.step_time_s for each in found] / true_s)

    now, preset = estimates(runs), chip_named_in("910B").preset
    errors = log_errors(now)
    moved = [log_errors(estimates(runs, **{name: np.exp(STEP)})) for name in PRIORS]
    slopes = (np.transpose(moved) - errors[:, None]) / STEP
    expected, spreads = np.transpose(list(PRIORS.values()))
    current = np.array([getattr(preset, name) for name in PRIORS])
    # What is not modelled would be blamed on the constants, and a layout that was run again is no more news.
    teaches = np.array([not run.not_modelled for run in runs])
    jobs = [(run.workload.model, run.workload.seq_length, run.layout) for run in runs]
    weights = np.array([jobs.count(job) ** -0.5 for job in jobs])

    usual_errors = np.array([TABLES[table] for table in tables])
    fit = Linearized(errors, slopes, usual_errors, weights, np.log(current / expected), spreads)

    work = np.array([model_flops(run.workload) / run.layout.world_size for run in runs])
    left_out, baseline = fit.left_out(families, teaches), np.zeros(len(runs))
    for own in (families == name for name in set(families)):
        baseline[own] = np.log(work / true_s)[own] - np.median(np.log(work / true_s)[~own])

    # The same job was often run again on newer software, and no prediction can tell those runs apart.
    same_job = [np.array([(o.workload, o.layout) == (r.workload, r.layout) for o in runs]) for r in runs]
    floor = np.log([np.median(true_s[same]) for same in same_job] / true_s)

    low_s, high_s = np.transpose([(each.step_time_low_s, each.step_time_high_s) for each in now])
    is_inside, fits = (low_s <= true_s) & (true_s <= high_s), np.array([each.fits for each in now])
    print("| data | rows | preset | family left out | one FLOP/s for all | each job's median", end="")
    print(" | in interval | not `fits` |\n" + "|---" * 8 + "|")
    for table in TABLES:
        for name, own in ((table, tables == table), ("  all modelled", (tables == table) & teaches)):
            if own.any():
                means = [np.abs(np.expm1(each[own])).mean() for each in (errors, left_out, baseline, floor)]
                cells = " | ".join(f"{each:.1%}" for each in (*means, is_inside[own].mean()))
                print(f"| {name} | {own.sum()} | {cells} | {(~fits[own]).sum()} |")
    print("\n| constant | expected | in the preset | fitted |\n|---|---|---|---|")
    for row in zip(PRIORS, expected, current, current * np.exp(fit.step(teaches)), strict=True):
        print("| {} | {:.4g} | {:.4g} | {:.4g} |".format(*row))
    batch_us, loss_us = np.mean(list(micro_batch_waits_us(folder.parent / LAST_STAGE)), 0)
    print(f"\nmicro_batch_us is {preset.micro_batch_us:.0f}. In the profile the device waits", end=" ")
    print(f"{batch_us:.0f} for the batch and {loss_us:.0f} for the loss.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
