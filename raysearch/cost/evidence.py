"""Whole runs from the journal, arranged as rows for the step-time and memory predictors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from predictors.memory import MemoryRegressor
from raysearch.cost.costs import Costs
from raysearch.cost.memory import memory_parts
from raysearch.job import GIB, Hardware, Workload
from raysearch.job.layout import feature_settings, feature_words
from raysearch.job.layouts import Floats, Layouts
from raysearch.job.lengths import Lengths
from raysearch.journal.records import (
    Failure,
    Measurement,
    Outcome,
    RecordedRun,
    RecordedStage,
    TrainingProbe,
    TrainingReport,
)
from raysearch.workload.features import FEATURES

# How loosely a figure other than the peak of live tensors is tied to that peak.
_RESERVED_NOISE, _CAPACITY_NOISE = 0.1, 0.03


@dataclass(frozen=True)
class RunGroup:
    """Runs that can be costed in one go."""

    workload: Workload
    devices_per_node: int
    fake_stage: int | None
    kernels_only: bool
    """Whether its times are a profile's, of kernels alone."""
    layouts: Layouts
    runs: Sequence[tuple[TrainingProbe, Outcome]]

    @property
    def step_time_s(self) -> Floats:
        """NaN where a run has none."""
        return np.array(
            [
                getattr(outcome, "compute_s" if self.kernels_only else "step_time_s", None) or np.nan
                for _, outcome in self.runs
            ]
        )

    @property
    def has_peaks(self) -> bool:
        return any(getattr(outcome, "peak_allocated_gib", None) for _, outcome in self.runs)

    @property
    def has_watched_memory(self) -> bool:
        return any(layer.saved_bytes for _, outcome in self.runs for layer in getattr(outcome, "layers", ()))


def teaches(run: Workload, precision: str) -> bool:
    """A run in FP8 or FP4 teaches only jobs in the same. Its fit would move the terms that they share too."""
    return not run.is_narrow or run.precision == precision


def _as_it_ran(workload: Workload, outcome: Outcome) -> Workload:
    kept = feature_settings(workload.stack.features)
    dropped = {each.name: 0 for each in FEATURES if each.is_off_in_trials and each.name in kept}
    if not (dropped and isinstance(outcome, TrainingReport)):
        return workload
    return workload.replace(stack=workload.stack.replace(features=feature_words(kept | dropped)))


def group_runs(measurements: Iterable[Measurement]) -> list[RunGroup]:
    groups = defaultdict(list)
    for measurement in measurements:
        probe = measurement.probe
        if isinstance(probe, TrainingProbe) and measurement.settled:
            key = (
                _as_it_ran(probe.workload, measurement.outcome),
                probe.devices_per_node,
                probe.fake_stage,
                isinstance(measurement.outcome, RecordedStage),
                probe.layout.stages,
            )
            groups[key].append((probe, measurement.outcome))
    return [
        RunGroup(
            workload, per_node, fake_stage, kernels_only, Layouts.of(probe.layout for probe, _ in runs), runs
        )
        for (workload, per_node, fake_stage, kernels_only, _), runs in groups.items()
    ]


def _observations(
    probe: TrainingProbe, outcome: Outcome, fullest: int, hardware: Hardware
) -> Iterator[tuple[int, float, int, float]]:
    """(stage, bytes, bound, noise) for all that one run says about memory."""
    stage = fullest if probe.fake_stage is None else probe.fake_stage
    usable = hardware.usable_bytes(probe.memory_gib)
    if isinstance(outcome, Failure):
        yield stage, usable, 1, _CAPACITY_NOISE
    elif isinstance(outcome, TrainingReport) and probe.fake_stage is not None:
        yield stage, outcome.peak_bytes[0], 0, 0
    elif isinstance(outcome, TrainingReport):
        for stage in range(probe.layout.stages):
            if peak := max(outcome.peak_bytes[rank] for rank in probe.layout.ranks_of(stage)):
                yield stage, peak, 0, 0
    elif isinstance(outcome, RecordedStage) and outcome.peak_bytes:
        yield stage, outcome.peak_bytes, 0, 0
    elif isinstance(outcome, RecordedRun):
        if outcome.peak_allocated_gib:
            yield stage, outcome.peak_allocated_gib * GIB, 0, 0
        elif outcome.peak_reserved_gib:
            yield stage, outcome.peak_reserved_gib * GIB / (1 + hardware.fragmentation), 0, _RESERVED_NOISE
        else:
            yield stage, usable, -1, _CAPACITY_NOISE


def memory_rows(
    groups: Sequence[tuple[RunGroup, Costs]], hardware: Hardware
) -> tuple[Floats, Floats, Floats, Floats]:
    """X, y, bound and noise for `MemoryRegressor.fit`. The costs must have a column for every stage."""
    rows = []
    for group, costs in groups:
        # A run need not have met the longest batch, so its peak shows only the least that is needed.
        may_be_short = Lengths.of(group.workload).vary
        for parts, (probe, outcome) in zip(memory_parts(costs).T, group.runs, strict=True):
            for stage, *observed in _observations(probe, outcome, int(parts.sum(1).argmax()), hardware):
                size, bound, _ = observed
                if not may_be_short:
                    rows.append([*parts[stage], *observed])
                elif bound >= 0:
                    rows.append([*parts[stage], size, 1, _CAPACITY_NOISE])
    table = np.reshape(rows, (-1, len(MemoryRegressor.PARTS) + 3))
    return table[:, :-3], table[:, -3], table[:, -2], table[:, -1]
