"""Where the marks of the report's charts go. Positions are percentages, so a chart takes any width."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raysearch.job.layouts import Floats
from raysearch.journal.result import Candidate, ClusterSize
from raysearch.report.overview import ScoredSpace, TimedStep
from raysearch.report.planning import cost_interval, days_interval, short
from raysearch.report.wording import figure

# Layouts that would cover each other are drawn once, which bounds the page's size.
_CELLS_ACROSS, _CELLS_DOWN = 250, 100
_SLOWEST_SHOWN, _LARGEST_SHOWN = 10, 4
_MOST_TRADE_OFFS = 60
_LEAST_BETWEEN_TICKS = 6
# The page's colours, in an order in which the first few are easy to tell apart.
_FAR_APART = (0, 8, 2, 10, 5, 4, 1, 9, 3, 6, 7, 11)


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "LogAxis":
        ends = sorted(values)
        margin = max((ends[-1] / ends[0]) ** 0.05, 1.03)
        return cls(ends[0] / margin, ends[-1] * margin)

    def at(self, values: ArrayLike) -> Floats:
        place: Floats = np.round(
            100 * np.log(np.divide(values, self.low)) / math.log(self.high / self.low), 2
        )
        return place

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The finest round values of which there are at most seven."""
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        even = (tuple(np.arange(1, 10, step).tolist()) for step in (0.1, 0.2, 0.5, 1))
        for steps in (*even, (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            values = [v for n in decades for step in steps if self.low <= (v := step * 10.0**n) <= self.high]
            if len(values) <= 7:
                break
        places = [float(self.at(v)) for v in values]
        # Just under a power of ten the values are ten times as dense as above it.
        rows = zip(values, places, [*places[1:], math.inf], strict=False)
        return [(at, _tick(v)) for v, at, following in rows if following - at > _LEAST_BETWEEN_TICKS]


def _tick(value: float) -> str:
    return short(value) if value >= 100 else f"{value:.3g}"


def scatter(scored: ScoredSpace, marked: int, limit_gib: float) -> dict[str, Any]:
    """The first `marked` rows are never left off the chart."""
    time_s, memory = scored.step_time_s, scored.memory_gib
    near = (time_s <= _SLOWEST_SHOWN * time_s[0]) & (memory <= _LARGEST_SHOWN * limit_gib)
    near[:marked] = True
    # A limit far above every layout would squeeze them into a corner.
    has_limit = limit_gib <= _LARGEST_SHOWN * memory[near].max()
    across = LogAxis.around([memory[near].min(), memory[near].max(), *([limit_gib] if has_limit else [])])
    down = LogAxis.around([time_s[near].min(), time_s[near].max()])
    x, y = across.at(memory), 100 - down.at(time_s)

    def dots(rows: Any) -> str:
        grid = np.array([_CELLS_ACROSS, _CELLS_DOWN]) / 100
        cells = np.unique(np.round(np.stack([x[rows], y[rows]], 1) * grid), axis=0) / grid
        return "".join(f"M{left:g} {top:g}h0" for left, top in cells.tolist())

    def mark(row: int) -> dict[str, Any]:
        label = f"{scored.layouts[row]}: {figure(time_s[row])} s, {figure(memory[row])} GiB"
        return {"x": x[row], "y": round(y[row], 2), "label": label}

    front = [row for row in scored.best_trade_offs() if near[row]]
    return {
        "across": across.ticks,
        "down": down.ticks,
        "fitting": dots(near & scored.fits),
        "too_large": dots(near & ~scored.fits),
        "limit": across.at(limit_gib) if has_limit else None,
        "front": [mark(row) for row in front[:: -math.ceil(len(front) / _MOST_TRADE_OFFS) or 1]],
        "marks": [mark(row) for row in range(marked)],
        "scored": len(time_s) - marked,
        "off_chart": int((~near).sum()),
    }


def days_against_cost(sizes: Sequence[ClusterSize]) -> dict[str, Any] | None:
    """A line of device counts for each hardware. Unless each has a price, the cost is in device-hours.

    Days and cost err together, so an interval is a slanted line.
    """
    planned = sorted((size for size in sizes if size.days), key=lambda size: size.devices)
    if not planned:
        return None
    has_cost = all(size.cost for size in planned)
    days = np.array([[size.days_low, size.days, size.days_high] for size in planned])
    if has_cost:
        cost = np.array([[size.cost_low, size.cost, size.cost_high] for size in planned])
    else:
        cost = days * [[24 * size.devices] for size in planned]
    across, down = LogAxis.around(days.flat), LogAxis.around(cost.flat)
    lines: dict[str | None, list[dict[str, Any]]] = {size.hardware: [] for size in sizes if size.days}
    for size, x, y in zip(planned, across.at(days), (100 - down.at(cost)).round(2), strict=True):
        label = f"{size.devices} x {size.hardware}: {days_interval(size)} days"
        label += f", {cost_interval(size)}" if size.cost else ""
        lines[size.hardware].append({"devices": size.devices, "x": x, "y": y, "label": label})
    return {
        "across": across.ticks,
        "down": down.ticks,
        "unit": "cost" if has_cost else "device-hours",
        "legend": list(zip(cycle(_FAR_APART), lines, strict=False)),
        "lines": list(lines.values()),
    }


def stacked(rows: Sequence[tuple[str, Mapping[str, float]]], limit: float = 0) -> dict[str, Any]:
    """Bars on one scale. A part keeps its colour by its place among the keys."""
    widest = max(sum(parts.values()) for _, parts in rows)
    limit = limit if limit <= 3 * widest else 0
    full = max(widest, limit)
    used = [(n, name) for n, name in enumerate(rows[0][1]) if any(p[name] > full / 1000 for _, p in rows)]
    return {
        "legend": used,
        "limit": limit and round(100 * limit / full, 2),
        "bars": [
            {
                "label": label,
                "total": sum(parts.values()),
                "parts": [(n, name, parts[name], round(100 * parts[name] / full, 2)) for n, name in used],
            }
            for label, parts in rows
        ],
    }


def gantt(schedule: TimedStep) -> dict[str, Any]:
    """SVG paths, 1,000 wide and one unit high for each stage. Micro-batches alternate in shade."""
    total_s = schedule.pipeline_s + schedule.step_end_s

    def box(stage: int, start_s: float, end_s: float) -> str:
        width = 1000 * (end_s - start_s) / total_s
        return f"M{1000 * start_s / total_s:.2f} {stage}.08h{width:.2f}v.84h-{width:.2f}z"

    boxes: dict[str, list[str]] = {f"{way}{shade}": [] for way in ("forward", "backward") for shade in (0, 1)}
    for each in schedule.passes:
        kind = f"{'forward' if each.forward else 'backward'}{each.micro_batch % 2}"
        boxes[kind].append(box(each.stage, each.start_s, each.end_s))
    boxes["end"] = [box(stage, schedule.pipeline_s, total_s) for stage in range(schedule.stages)]
    return {"paths": {kind: "".join(each) for kind, each in boxes.items()}, "total_s": total_s}


def against_measured(candidates: Iterable[Candidate]) -> list[dict[str, Any]]:
    """Each run beside the prediction that was made before it. A proxy run is set beside the proxy run's."""
    pairs = [
        (each.layout, run.crop.predicted if run.crop else each.predicted, run)
        for each in candidates
        if (run := each.measured) and run.step_time_s
    ]
    full = 1.02 * max((max(p.step_time_high_s, run.step_time_s or 0) for _, p, run in pairs), default=0)
    return [
        {
            "layout": layout,
            "predicted": p,
            "run": run,
            "at": [
                round(100 * (value or 0) / full, 2)
                for value in (p.step_time_low_s, p.step_time_s, p.step_time_high_s, run.step_time_s)
            ],
        }
        for layout, p, run in pairs
    ]
