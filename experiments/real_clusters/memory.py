"""Memory against recorded figures, from the presets alone: no row is fitted."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sweeps import Table, load

from raysearch.cost.costs import Costs
from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import resident_bytes, state_bytes
from raysearch.inputs.run_table import TableRun, read_rows
from raysearch.inputs.sheet import Row
from raysearch.job import GIB
from raysearch.job.layouts import Layouts
from raysearch.job.presets import chip_named_in

_SIZES = (
    *("vocab_size", "head_dim", "mtp_layers", "shared_ffn_hidden_size"),
    *("q_lora_rank", "kv_lora_rank", "rope_head_dim", "v_head_dim", "features"),
)
"""What mindspeed_ci.csv may lack, and the timed table has of the same run."""


@dataclass(frozen=True)
class Comparison:
    errors: dict[str, float]
    """Relative, by run."""
    baseline_errors: list[float]
    """Of weights, gradients and optimizer state at 18 bytes a parameter, split evenly over tp x pp."""
    left_out: Counter[str]


def _compare(
    table: Table,
    true_gib: Callable[[TableRun], float],
    predicted_bytes: Callable[[Estimator, Costs], float],
    why_not: Callable[[TableRun], str | None],
) -> Comparison:
    left_out = Counter(re.sub(r"^(cell|row) \w+:? ", "", reason) for reason in table.refused)
    errors, baseline = {}, []
    for run in table.runs:
        if reason := why_not(run):
            left_out[reason] += 1
            continue
        estimator = Estimator(chip_named_in(run.device).preset, run.workload.dtype)
        costs = estimator.costs(run.workload, Layouts.of([run.layout]), all_stages=True)
        errors[f"{run.row.number} {run.row.text('run_id')}"] = (
            predicted_bytes(estimator, costs) / GIB / true_gib(run) - 1
        )
        baseline.append(9 * state_bytes(costs)["weights"].mean() / GIB / true_gib(run) - 1)
    return Comparison(errors, baseline, left_out)


def _peak(run: TableRun) -> float:
    return run.row.real("peak_allocated_gib")


def _not_modelled(run: TableRun) -> str | None:
    return f"uses {run.not_modelled[0]}" if run.not_modelled else None


def simumax_peaks(runs: Path) -> Comparison:
    table = load(runs / "simumax_b200.csv", "peak_allocated_gib")
    return _compare(table, _peak, lambda estimator, costs: estimator.peaks(costs)[0].max(), _not_modelled)


def megatron_peaks(runs: Path) -> Comparison:
    """These are the last rank's."""

    def why_not(run: TableRun) -> str | None:
        if "config edited after golden" in run.row.text("notes"):
            return "its config was edited after the figure was recorded"
        return _not_modelled(run)

    table = load(runs / "megatron_ci.csv", "peak_allocated_gib")
    return _compare(table, _peak, lambda e, costs: e.peaks(costs)[0][-1, 0], why_not)


def mindspeed_resident(runs: Path) -> Comparison:
    """The figure is the fullest rank's, as the per-rank records in mindspeed_ci_flags.json show."""
    timed = {row.text("run_id"): row for row in read_rows(runs / "ascend_ci_times.csv")}

    def with_sizes(row: Row) -> Row:
        same_run = timed.get(row.text("run_id"), row)
        sizes = {name: same_run.text(name) for name in _SIZES if same_run.text(name) and not row.text(name)}
        return replace(row, cells=row.cells | sizes)

    def resident_gib(run: TableRun) -> float:
        return float(re.search(r"resident_gib=([\d.]+)", run.row.text("notes"))[1])

    def why_not(run: TableRun) -> str | None:
        return f"no sizes for the layers of {run.unknown[0]}" if run.unknown else None

    table = load(runs / "mindspeed_ci.csv", "peak_allocated_gib", with_sizes)
    return _compare(table, resident_gib, lambda e, costs: resident_bytes(costs).max(), why_not)


def largest_errors(comparison: Comparison, above: float = 0.1) -> list[tuple[str, int, float]]:
    """Each test that is this far off, with how many of its rows are and their mean error."""
    by_test = defaultdict(list)
    for name, error in comparison.errors.items():
        if abs(error) > above:
            by_test[name.partition(" ")[2].partition("@")[0]].append(error)
    found = [(name, len(errors), float(np.mean(errors))) for name, errors in by_test.items()]
    return sorted(found, key=lambda each: -abs(each[2]))


def summary(comparison: Comparison) -> dict[str, float]:
    errors = np.abs(list(comparison.errors.values()))
    return {
        "rows": len(errors),
        "mean": errors.mean(),
        "median": np.median(errors),
        "baseline": np.median(np.abs(comparison.baseline_errors)),
    }
