"""The GPU presets beside their microbenchmarks, and each model's error without its own runs.

    python experiments/gpu_presets.py DATA

The presets are set from the microbenchmarks. The second part refits all that was chosen with whole runs in
view, as `ascend_presets.py` does, without the family of models that it then predicts.
"""

import csv
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from preset_fit import STEP, Linearized
from scipy.optimize import brentq

from raysearch.commands.predict import estimate_runs
from raysearch.cost.estimator import Estimator
from raysearch.cost.timing import FORWARD, Timing
from raysearch.inputs.run_table import parse_run, read_rows
from raysearch.job.presets import PRESETS, chip_named_in
from raysearch.workload.layers import routing

TABLES = ("simumax_b200", "nvidia_dgxc", "megatron_bridge", "moe_zoo")
USUAL_ERROR = 0.08
# SimuMax's node is a quarter slower than NVIDIA's B200s, in products of every size, for no cause that its
# scripts show. So it gets a clock of its own here, and teaches the presets only what does not depend on that.
SIMUMAX = PRESETS["b200"].replace(name="simumax", sustained_clock=0.68)
MACHINES = {**PRESETS, SIMUMAX.name: SIMUMAX}
BLACKWELLS = ("b200", "b300", "gb200", "gb300", "simumax")
GPUS = ("h100", *BLACKWELLS)
# A field, the presets that share it, what is expected before any whole run, and the logarithm of the factor
# by which that may be off.
OF_PRESETS = (
    ("sustained_clock", ("simumax",), 0.88, 0.5),
    ("sustained_clock", ("b200", "b300"), 0.88, 0.07),  # the longest products
    ("sustained_clock", ("gb200",), 0.84, 0.07),  # the same
    ("sustained_clock", ("gb300",), 0.88, 0.1),
    ("compute_efficiency", ("h100",), 0.74, 0.04),  # the longest products
    ("attention_efficiency", ("h100",), 0.5, 0.2),  # the A100's attention
    ("attention_efficiency", BLACKWELLS, 0.5, 0.2),
    ("network_efficiency", GPUS, 0.85, 0.1),  # DeepEP's benchmark
    ("exchange_efficiency", GPUS, 0.7, 0.3),
    ("host_link_gb_per_s", ("gb200", "gb300"), 185, 0.3),
    ("overlap_cost", GPUS, 0.3, 0.5),
    ("launch_us", GPUS, 35, 0.5),
)
# The same for constants of the description, with their modules.
OF_MODULES = (("_ALIKE_IN_A_SEQUENCE", routing, 0.05, 1),)

LARGE, LONG_S = 4096, 0.01


def table(*rows):
    lines = [
        " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) for row in rows
    ]
    print(*(f"| {line} |" for line in lines[:1]), "|---" * len(rows[0]) + "|", sep="\n")
    print(*(f"| {line} |" for line in lines[1:]), sep="\n", end="\n\n")


def columns(path, kind, wanted, *names):
    with path.open() as file:
        return np.array([[row[n] for n in names] for row in csv.DictReader(file) if row[kind] == wanted]).T


def matrix_efficiencies(folder, gpu):
    """Those at which the median large product is predicted right: of the short ones, and of the long."""
    path = min(folder.glob(f"{gpu}_gemm*.csv"))
    *shape, ms = columns(path, "gemm_dtype", "bfloat16", "m", "k", "n", "latency").astype(float)
    shapes, seconds = np.transpose(shape), ms / 1e3

    def error(efficiency, rows):
        bursts = {"compute_efficiency": efficiency, "sustained_clock": 1}
        timing = Timing(PRESETS[gpu].model_copy(update=bursts))
        X = timing.features("linear", "bf16", shapes[rows])[FORWARD]
        return np.median(np.log(timing.operator("linear", "bf16", FORWARD).predict(X) / seconds[rows]))

    for rows in ((shapes.min(1) >= LARGE) & ((seconds > LONG_S) == is_long) for is_long in (False, True)):
        yield f"{brentq(error, 0.1, 1.5, args=(rows,)):.2f} ({rows.sum()})" if rows.any() else ""


def link_figures(folder, gpu):
    """The smallest call between two devices in microseconds, and the preset's error on calls of 32 MiB up."""
    names = ("op_name", "num_gpus", "message_size", "latency")
    ops, *numbers = columns(folder / f"{gpu}_nccl.csv", "nccl_dtype", "half", *names)
    ranks, elements, ms = np.array(numbers, float)
    hardware, predictor = PRESETS[gpu], Timing(PRESETS[gpu]).collectives
    kinds = [predictor.KINDS.index(op.replace("alltoall", "all_to_all")) for op in ops]
    X = np.column_stack([kinds, 2 * elements, *[ranks] * len(hardware.network())])
    ratios = (predictor.predict(X) / (ms / 1e3))[2 * elements >= 2**25]
    return 1e3 * np.median(ms[(ranks == 2) & (elements <= 1024)]), f"{np.median(ratios) - 1:+.0%}"


def microbenchmarks(folder):
    rows = []
    for gpu in ("a100", "h100", "b200", "gb200", "gb300"):
        own = PRESETS[gpu]
        efficiencies = (own.compute_efficiency, own.compute_efficiency * own.sustained_clock)
        links = (own.collective_us, *link_figures(folder, gpu))
        rows.append((gpu, *efficiencies, *matrix_efficiencies(folder, gpu), *links))
    products = ("matrix efficiency", "sustained", "products under 10 ms", "longer ones")
    table(("preset", *products, "smallest collective, us", "measured", "error on large ones"), *rows)


def family(run):
    """Such as `llama` for all its generations and sizes."""
    return re.match("[a-z]+", run.row.cells["model"].lower().replace("deepseekv", "deepseek"))[0]


def machine(run):
    return SIMUMAX if run.row.text("source") == "simumax" else chip_named_in(run.device).preset


def estimates(runs, moved=None):
    """With one of the constants a step higher."""
    hardware, found = [run.network_of(machine(run)) for run in runs], {}
    name, owners = moved[:2] if moved else ("", ())
    with ExitStack() as stack:
        if moved in OF_MODULES:
            stack.enter_context(patch.object(owners, name, getattr(owners, name) * np.exp(STEP)))
        for preset in set(hardware):
            own = [i for i, each in enumerate(hardware) if each == preset]
            is_moved = moved in OF_PRESETS and preset.name in owners
            changes = {name: getattr(preset, name) * np.exp(STEP)} if is_moved else {}
            estimator = Estimator(preset.model_copy(update=changes), "bf16")
            found |= zip(own, estimate_runs(estimator, [runs[i] for i in own]), strict=True)
    return [found[i] for i in range(len(runs))]


def whole_runs(folder):
    listed = [(name, parse_run(row)) for name in TABLES for row in read_rows(folder / f"{name}.csv")]
    tables, runs = zip(*listed, strict=True)
    true_s = np.array([run.row.real("step_time_s") for run in runs])

    def log_errors(found):
        return np.log([each.step_time_s for each in found] / true_s)

    constants, now = (*OF_PRESETS, *OF_MODULES), estimates(runs)
    owners = [*(MACHINES[each[1][0]] for each in OF_PRESETS), *(each[1] for each in OF_MODULES)]
    current = np.array(
        [getattr(owner, each[0]) for owner, each in zip(owners, constants, strict=True)], float
    )
    expected, spreads = np.array([each[2:] for each in constants], float).T
    errors = log_errors(now)
    slopes = np.transpose([log_errors(estimates(runs, each)) - errors for each in constants]) / STEP
    # A layout that was run again, or on more replicas, is little news.
    jobs = [(run.device, run.workload.model, run.workload.stack, run.layout.replace(dp=1)) for run in runs]
    weights = np.array([jobs.count(job) ** -0.5 for job in jobs])
    fit = Linearized(errors, slopes, USUAL_ERROR, weights, np.log(current / expected), spreads)
    teaches = np.array([not run.not_modelled for run in runs])
    left_out = fit.left_out(np.array([family(run) for run in runs]), teaches)

    low, high = np.log([(each.step_time_low_s, each.step_time_high_s) for each in now] / true_s[:, None]).T
    holds = (low <= errors - left_out) & (errors - left_out <= high)
    has_experts, rows = np.array([bool(run.workload.model.experts) for run in runs]), []
    for name in TABLES:
        for part, of_part in (("all", True), ("dense", ~has_experts), ("experts", has_experts)):
            own = (np.array(tables) == name) & of_part
            if 0 < own.sum() < tables.count(name) or part == "all":
                figures = [
                    *(np.abs(np.expm1(each[own])).mean() for each in (errors, left_out)),
                    holds[own].mean(),
                ]
                label = f"{name}, at its own clock" if name == TABLES[0] else name
                rows.append((label, part, own.sum(), *(f"{each:.1%}" for each in figures)))
    table(("data", "rows", "count", "preset", "family left out", "its intervals that hold"), *rows)
    names = [
        *(f"{name} of {', '.join(of)}" for name, of, *_ in OF_PRESETS),
        *(each[0] for each in OF_MODULES),
    ]
    fitted = zip(names, expected, current, current * np.exp(fit.step(teaches)), strict=True)
    table(("constant", "expected", "in use", "fitted"), *fitted)


if __name__ == "__main__":
    microbenchmarks(Path(sys.argv[1]) / "microbench")
    whole_runs(Path(sys.argv[1]) / "runs")
