"""Step time on a cluster that the starting hardware never saw, after a few of its runs."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from sweeps import SEEDS, Table, load

from raysearch.cost.estimator import Estimator
from raysearch.inputs.measured import as_measurement
from raysearch.job import Hardware
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS, chip_named_in

SEEN = 4
TABLES = (
    *(("vtrain_one_node", "a100"), ("vtrain_many_nodes", "a100"), ("simumax_b200", "b200")),
    *(("ascend_modellink", "ascend-910b"), ("ascend_ci_times", "ascend-910b"), ("mosaic_fsdp", "h100")),
    *(("nvidia_dgxc", "h100"), ("nanotron_noisy", "h100")),
)


def of_device(path: Path, preset: str) -> Table:
    """The rows in 16 bits that ran on this device, and have nothing that is not modelled."""
    runs = [run for run in load(path).runs if not (run.workload.is_narrow or run.not_modelled)]
    return Table([run for run in runs if chip_named_in(run.device).preset.name == preset], [])


def after_a_few_runs(table: Table, preset: str, start: Hardware, of_one_job: bool) -> dict[str, float]:
    """Means over the seeds. The runs seen and those scored are of one sweep, or else of the whole table."""
    prior, true_s, figures = Estimator(start, "bf16"), table.times_s, defaultdict(list)
    costs = {}
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        sweeps = table.sweeps() if of_one_job else [np.arange(len(true_s))]
        rows = sweeps[generator.integers(len(sweeps))]
        seen, jobs = generator.choice(rows, SEEN, replace=False), defaultdict(list)
        estimator = prior.refitted([as_measurement(table.runs[row], PRESETS[preset]) for row in seen])
        for row in rows:
            jobs[table.runs[row].workload, table.runs[row].devices_per_node].append(row)
        found = []
        for (workload, per_node), own in jobs.items():
            if (key := tuple(own)) not in costs:
                costs[key] = prior.costs(workload, Layouts.of(table.runs[i].layout for i in own), per_node)
            found += [
                (true_s[row], each.step_time_s, each.step_time_low_s, each.step_time_high_s)
                for row, each in zip(own, estimator.estimates(costs[key]), strict=True)
                if row not in seen
            ]
        measured, middle, low, high = np.transpose(found)
        figures["error"].append(np.abs(middle / measured - 1).mean())
        figures["median error"].append(np.median(np.abs(middle / measured - 1)))
        figures["intervals that hold"].append(((low <= measured) & (measured <= high)).mean())
        figures["top over bottom"].append(np.median(high / low))
    return {name: float(np.mean(values)) for name, values in figures.items()}
