"""Step time on recorded sweeps: error, regret and interval coverage on rows that the fit did not see."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raysearch.commands.predict import estimate_runs
from raysearch.cost.estimator import Estimator
from raysearch.inputs.measured import as_measurement
from raysearch.inputs.run_table import TableRun, parse_run, read_rows
from raysearch.inputs.sheet import CellError, Row
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.workload.description import model_flops

SEEDS = range(10)
SWEEP_AT_LEAST = 8


@dataclass(frozen=True)
class Table:
    runs: list[TableRun]
    refused: list[str]

    @property
    def times_s(self) -> np.ndarray:
        return np.array([run.row.real("step_time_s") for run in self.runs])

    def sweeps(self) -> list[np.ndarray]:
        groups = defaultdict(list)
        for index, run in enumerate(self.runs):
            groups[run.workload, run.layout.world_size].append(index)
        return [np.array(rows) for rows in groups.values() if len(rows) >= SWEEP_AT_LEAST]


def load(path: Path, column: str = "step_time_s", completed: Callable[[Row], Row] = lambda row: row) -> Table:
    """The finished rows that have this column."""
    runs, refused = [], []
    for row in read_rows(path):
        if row.text("status") == "ok" and row.text(column):
            try:
                runs.append(parse_run(completed(row)))
            except CellError as error:
                refused.append(str(error))
    return Table(runs, refused)


def fitted(preset: str, seen: Sequence[TableRun]) -> Estimator:
    hardware = PRESETS[preset]
    return Estimator(hardware, "bf16", [as_measurement(run, hardware) for run in seen])


def _regret(table: Table, predicted_s: np.ndarray, unseen: np.ndarray) -> float:
    """How much slower the best of the top 3 is than the best, among each sweep's unseen rows."""
    true_s, regrets = table.times_s, []
    for rows in (rows[unseen[rows]] for rows in table.sweeps()):
        top = rows[np.argsort(predicted_s[rows], kind="stable")[:3]]
        regrets.append(true_s[top].min() / true_s[rows].min() - 1)
    return float(np.mean(regrets)) if regrets else np.nan


def _gain_coverage(table: Table, estimator: Estimator, predicted_s: np.ndarray, unseen: np.ndarray) -> float:
    """How often the gain of a sweep's predicted best, over each other unseen row, is inside its interval."""
    true_s, inside = table.times_s, []
    for rows in (rows[unseen[rows]] for rows in table.sweeps()):
        rows = rows[np.argsort(predicted_s[rows], kind="stable")]
        first, layouts = table.runs[rows[0]], Layouts.of(table.runs[row].layout for row in rows)
        margins = estimator.gain_margins(estimator.costs(first.workload, layouts, first.devices_per_node))
        errors = np.log(true_s[rows] / predicted_s[rows])
        inside += list(np.abs(errors - errors[0]) <= np.log(margins))[1:]
    return float(np.mean(inside)) if inside else np.nan


def held_out(table: Table, preset: str, seen_count: int) -> dict[str, float]:
    """Means over the seeds. The baseline is FLOPs over devices at the median speed of the seen rows."""
    true_s, figures = table.times_s, defaultdict(list)
    work = np.array([model_flops(run.workload) / run.layout.world_size for run in table.runs])
    for seed in SEEDS if seen_count else [0]:
        generator = np.random.default_rng(seed)
        seen = generator.choice(len(true_s), seen_count, replace=False)
        unseen = ~np.isin(np.arange(len(true_s)), seen)
        estimator = fitted(preset, [table.runs[i] for i in seen])
        estimates = estimate_runs(estimator, table.runs)
        middle, low, high = np.array(
            [(e.step_time_s, e.step_time_low_s, e.step_time_high_s) for e in estimates]
        ).T
        # With no row seen, the baseline assumes half of the peak.
        rate = np.median((work / true_s)[seen]) if seen_count else PRESETS[preset].peak_flops("bf16") / 2
        # The baseline ties within a sweep, so its top 3 are a random three.
        baseline_s = work / rate * generator.uniform(1, 1 + 1e-9, len(work))
        for name, predicted_s in (("", middle), ("baseline ", baseline_s)):
            errors = np.abs(predicted_s / true_s - 1)[unseen]
            figures[f"{name}error"].append(errors.mean())
            figures[f"{name}median error"].append(np.median(errors))
            figures[f"{name}regret"].append(_regret(table, predicted_s, unseen))
        figures["coverage"].append(((low <= true_s) & (true_s <= high))[unseen].mean())
        figures["gain coverage"].append(_gain_coverage(table, estimator, middle, unseen))
        figures["half width"].append(np.median(high / middle - 1))
    return {name: float(np.mean(values)) for name, values in figures.items()}
