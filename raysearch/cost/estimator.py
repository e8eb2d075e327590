"""Fits every predictor to the measurements, and estimates layouts with them."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from predictors.calibration import StepTimeRegressor
from predictors.likelihood import central_quantile
from predictors.memory import MemoryRegressor
from raysearch.cost.corrections import Corrections
from raysearch.cost.costs import Costs
from raysearch.cost.critical_path import CriticalPath, Pipeline, sharpness
from raysearch.cost.evidence import RunGroup, group_runs, memory_rows, teaches
from raysearch.cost.memory import host_bytes, memory_parts
from raysearch.cost.own_runs import OwnRuns, WholeRun, job_key, typical
from raysearch.cost.terms import (
    HOST,
    STEP_HOST,
    TERMS,
    faults,
    prior_covariance,
    scatter,
    with_timed_layers,
    with_users_loop,
)
from raysearch.cost.timing import Timing
from raysearch.cost.unmodelled import MeasuredFlags, reach
from raysearch.cost.verdict import Peaks, verdict, with_measured_memory, with_measured_time
from raysearch.job import GIB, Hardware, Layout, Workload
from raysearch.job.layouts import Floats, Layouts, Mask, Num
from raysearch.journal.records import Estimate, Failure, Measurement, TrainingProbe

# Memory's upper bound is this many standard deviations up: 99% of peaks lie below it.
MEMORY_SIGMAS = 2.33
_ROWS_AT_ONCE = 50_000
_LISTED_STAGES_AT_ONCE = 100_000
_COORDINATES = 13
# The median log error that a `time_spread` of 1 expects.
_MISS_WHEN_UNCHECKED = 0.135
# The rest of a host's memory is for the processes themselves, the data loaders and writing checkpoints.
_SWAPPABLE = 0.8


@dataclass(frozen=True)
class Scores:
    """One entry for each layout."""

    step_time_s: Floats
    peak_high_bytes: Floats
    fits: Mask


class Estimator:
    """With no measurements it answers from the hardware's preset alone."""

    def __init__(self, hardware: Hardware, dtype: str, measurements: Sequence[Measurement] = ()) -> None:
        """`dtype` is that of the job's products, `Workload.precision`."""
        self.hardware, self.dtype = hardware, dtype
        self.timing = Timing(hardware, measurements)
        self.probed = self.timing.probed(dtype)
        self._fit_runs(measurements)

    @property
    def run_noise(self) -> float:
        """Between identical runs: the preset's figure, or the scatter of the runs seen if that is more."""
        return max(self.hardware.run_noise, self.step_time.noise_ if self.step_time.n_samples_ > 1 else 0)

    def refitted(self, measurements: Sequence[Measurement]) -> "Estimator":
        """A copy fitted to these whole runs. The operator and collective probes are taken as unchanged."""
        other = copy.copy(self)
        other._fit_runs(measurements)
        return other

    def _fit_runs(self, measurements: Sequence[Measurement]) -> None:
        self.evidence = tuple(measurements)
        own = [each for each in group_runs(measurements) if teaches(each.workload, self.dtype)]
        self.corrections, self.flags = Corrections(self.timing, measurements), MeasuredFlags(own)
        groups = [(group, self._group_costs(group)) for group in own]
        self.memory = MemoryRegressor(spread=self.hardware.memory_spread, doubts=self.flags.doubts).fit(
            *memory_rows(groups, self.hardware)
        )
        self.step_time = self._step_time_prior()
        timed = [(group, costs) for group, costs in groups if np.isfinite(group.step_time_s).any()]
        # What is critical depends on the corrections, so a second round starts from the first's.
        for is_first in (True, False) if timed else ():
            X = np.concatenate(
                [
                    self.features(self.path(costs), "simulated", group.fake_stage, group.kernels_only)
                    for group, costs in timed
                ]
            )
            y = np.concatenate([group.step_time_s for group, _ in timed])
            X, y = X[np.isfinite(y)], y[np.isfinite(y)]
            if is_first:
                miss = np.median(np.abs(np.log(y / self.step_time.predict(X))))
                has_loop = any(probe.program for group, _ in timed for probe, _ in group.runs)
                self.step_time = self._step_time_prior(miss, has_loop)
            self.step_time.fit(X, y)

        by_job = defaultdict[Hashable, list[WholeRun]](list)
        for group, costs in groups:
            if group.fake_stage is None and not group.kernels_only:
                by_job[job_key(group.workload)] += self._beside_the_fit(group, costs)
        slowdown = typical(run.slowdown for runs in by_job.values() for run in runs if run.slowdown)
        self._own_runs = {key: OwnRuns(runs, slowdown) for key, runs in by_job.items()}

    def _step_time_prior(self, miss: float = 0, has_loop: bool = False) -> StepTimeRegressor:
        """`miss` is the runs' median log error. `has_loop` says whether any is of the user's own script."""
        # Runs that miss a preset by much are of other software than that which checked it.
        spread = max(self.hardware.time_spread, min(miss / _MISS_WHEN_UNCHECKED, 1))
        priors = [prior_covariance(self.probed, spread), *faults(self.probed).values()]
        if self.corrections.has_timed_a_black_box:
            priors, has_loop = [with_timed_layers(each) for each in priors], True
        return StepTimeRegressor(
            with_users_loop(priors[0]) if has_loop else priors[0],
            host_column=HOST,
            sharpness=sharpness(self.hardware),
            noise=max(self.hardware.run_noise, 0.02),
            faults=priors[1:],
            scatter=scatter(),
        ).fit(np.zeros((0, len(TERMS) + _COORDINATES)), [])

    def _beside_the_fit(self, group: RunGroup, costs: Costs) -> Iterator[WholeRun]:
        fitted_s = self.step_time.predict(self.features(self.path(costs), "simulated"))
        fitted = Peaks._make(np.max(self.peaks(costs), 1))
        for i, (probe, outcome) in enumerate(group.runs):
            peak_gib, memory_gib = getattr(outcome, "peak_allocated_gib", None), probe.memory_gib
            usable_bytes = self.hardware.usable_bytes(memory_gib)
            # A run that does not name its device's memory may have had more than this one has.
            if peak_gib and peak_gib > (memory_gib or self.hardware.memory_gib):
                usable_bytes = peak_gib * GIB
            yield WholeRun(
                layout=probe.layout,
                step_time_s=getattr(outcome, "step_time_s", None),
                peak_bytes=peak_gib * GIB if peak_gib else None,
                out_of_memory=isinstance(outcome, Failure),
                usable_bytes=usable_bytes,
                fitted_s=fitted_s[i],
                fitted_bytes=fitted.predicted[i],
                fitted_low_bytes=fitted.low[i],
            )

    def own_runs(self, workload: Workload) -> OwnRuns:
        return self._own_runs.get(job_key(workload)) or OwnRuns()

    def _group_costs(self, group: RunGroup) -> Costs:
        return self.costs(group.workload, group.layouts, group.devices_per_node, all_stages=True)

    def costs(
        self,
        workload: Workload,
        layouts: Layouts,
        devices_per_node: int | None = None,
        all_stages: bool = False,
    ) -> Costs:
        """`all_stages` gives every stage a column of its own, for layouts with the same pp."""
        per_node = devices_per_node or self.hardware.devices_per_node
        return Costs(self.timing, self.corrections.description(workload), layouts, per_node, all_stages)

    def in_batches(self, workload: Workload, layouts: Layouts) -> Iterator[Costs]:
        size = _ROWS_AT_ONCE
        if workload.model.vision:
            size = min(size, _LISTED_STAGES_AT_ONCE // int(layouts.stages.max(initial=1)))
        for start in range(0, len(layouts), size):
            yield self.costs(workload, layouts.take(slice(start, start + size)))

    def path(self, costs: Costs) -> CriticalPath:
        return CriticalPath(costs, self.step_time.multipliers_)

    def features(
        self, path: CriticalPath, how: Pipeline, fake_stage: int | None = None, kernels_only: bool = False
    ) -> Floats:
        """StepTimeRegressor's X."""
        terms = path.terms(how) if fake_stage is None else path.lone_stage_terms(fake_stage)
        if kernels_only:
            terms[[HOST, STEP_HOST]] = 0
        return np.vstack([terms, coordinates(path.costs.workload, path.costs.layouts, fake_stage)]).T

    def peaks(self, costs: Costs, without_temporaries: bool = False) -> Peaks:
        """Of each stage, by the fit alone."""
        parts = memory_parts(costs)
        if without_temporaries:
            parts[MemoryRegressor.PARTS.index("temporaries")] = 0
        X = parts.reshape(len(parts), -1).T
        low = most = peak = self.memory.predict(X)
        if ignored := self.flags.still_open(costs.workload).ignored:
            low, most = (self.memory.predict(X * factors) for factors in reach(ignored))
        state_saved = max(1 - self.memory.multipliers_[0], 0) * parts[0]
        in_doubt = state_saved * self.flags.may_share_less(costs.workload, costs.layouts)
        high = (most + in_doubt.ravel()) * np.exp(MEMORY_SIGMAS * self.memory.predict_log_std(X))
        return Peaks._make(each.reshape(parts.shape[1:]) for each in (peak, high, low, most))

    def peak_bounds(self, costs: Costs, without_temporaries: bool = False) -> Floats:
        """The upper bound of each stage's peak in bytes, shape (columns, layouts)."""
        factors = self.own_runs(costs.workload).memory_factors(costs.layouts)
        return np.asarray(self.peaks(costs, without_temporaries).high * factors)

    def host_bytes(self, costs: Costs) -> Floats:
        """What the fullest node swaps out, if all its ranks are of the fullest stage."""
        return np.asarray(
            host_bytes(costs).max(0) * np.minimum(costs.layouts.world_size, costs.devices_per_node)
        )

    @property
    def swappable_bytes(self) -> float:
        return _SWAPPABLE * self.hardware.host_memory_gib * GIB

    def score(self, workload: Workload, layouts: Layouts) -> Scores:
        """Time and memory of any number of layouts, with a formula for the schedule."""
        columns = []
        for costs in self.in_batches(workload, layouts):
            path = self.path(costs)
            # Where a layout lies among the runs matters only if there are any.
            X = self.features(path, "formula") if self.step_time.n_samples_ else path.terms().T
            columns.append([self.step_time.predict(X), self.peak_bounds(costs).max(0)])
        time_s, high = np.concatenate([np.zeros((2, 0)), *columns], axis=1)
        time_s *= self.own_runs(workload).time_factors(layouts)
        return Scores(time_s, high, high <= self.hardware.usable_bytes())

    def step_times_s(self, workload: Workload, layouts: Layouts, how: Pipeline) -> Floats:
        batches = self.in_batches(workload, layouts)
        fitted_s = [self.step_time.predict(self.features(self.path(c), how)) for c in batches]
        return np.asarray(np.concatenate([[], *fitted_s]) * self.own_runs(workload).time_factors(layouts))

    def busiest_stage_s(self, workload: Workload, layouts: Layouts) -> Floats:
        """A quick lower bound on each step time."""
        batches = self.in_batches(workload, layouts)
        busy_s = np.concatenate([[], *(c.micro_batches * self.path(c).stage_s.max(0) for c in batches)])
        correction = self.step_time.correction(coordinates(workload, layouts).T)
        return np.asarray(busy_s * correction * self.own_runs(workload).time_factors(layouts))

    def peak_high_bytes(self, workload: Workload, layouts: Layouts) -> Floats:
        """The upper bound of each layout's memory, without working out its time."""
        return np.concatenate([[], *(self.peak_bounds(c).max(0) for c in self.in_batches(workload, layouts))])

    def peak_ranges(self, workload: Workload, layouts: Layouts) -> Floats:
        """Each layout's peak by the fit alone, and its upper bound, in bytes: shape (2, layouts)."""
        found = [np.max(self.peaks(costs)[:2], 1) for costs in self.in_batches(workload, layouts)]
        return np.concatenate([np.zeros((2, 0)), *found], axis=1)

    def fits(self, workload: Workload, layouts: Layouts, without_temporaries: bool = False) -> Mask:
        """On the devices and on their hosts. Savers add to temporaries and to the hosts' load, so
        `without_temporaries` leaves both out: if that does not fit, nothing with fewer savers does."""
        found = [np.zeros(0, bool)]
        for costs in self.in_batches(workload, layouts):
            on_devices = self.peak_bounds(costs, without_temporaries).max(0) <= self.hardware.usable_bytes()
            found.append(on_devices & (without_temporaries or self.host_bytes(costs) <= self.swappable_bytes))
        return np.concatenate(found)

    def estimates(
        self, costs: Costs, memory_gib: float | None = None, fake_stage: int | None = None
    ) -> list[Estimate]:
        """With the simulated schedule and intervals. A layout that was run gets what was measured."""
        X = self.features(self.path(costs), "simulated", fake_stage)
        own = self.own_runs(costs.workload) if fake_stage is None else OwnRuns()
        fitted_s, (low_s, high_s) = self.step_time.predict(X), self.step_time.predict_interval(X)
        wider = np.array(self.flags.still_open(costs.workload).widening(np.log(high_s / low_s) / 2))
        times_s = np.array([fitted_s, low_s / wider, high_s * wider]) * own.time_factors(costs.layouts)
        stages = slice(None) if fake_stage is None else [fake_stage]
        fitted = np.array(self.peaks(costs))[:, stages].max(1)
        usable, found = self.hardware.usable_bytes(memory_gib), []
        on_host = self.host_bytes(costs)
        for i, factor in enumerate(own.memory_factors(costs.layouts)):
            peaks = Peaks._make(fitted[:, i] * factor)
            estimate = Estimate(
                step_time_s=times_s[0, i],
                step_time_low_s=times_s[1, i],
                step_time_high_s=times_s[2, i],
                peak_allocated_gib=peaks.predicted / GIB,
                peak_allocated_low_gib=peaks.low / GIB,
                peak_allocated_high_gib=peaks.high / GIB,
                limit_gib=usable / GIB,
                fits=bool(peaks.high <= usable),
                verdict=verdict(peaks, usable),
                host_memory_gib=on_host[i] / GIB or None,
            )
            if on_host[i] > self.swappable_bytes and estimate.verdict != "too_large":
                # The host's size is the preset's guess unless the user gave it.
                estimate = estimate.replace(fits=False, verdict="unknown")
            if runs := own.by_layout and own.by_layout.get(costs.layouts[i]):
                estimate = with_measured_time(estimate, runs, fitted_s[i], self.run_noise)
                estimate = with_measured_memory(estimate, runs, Peaks._make(fitted[:, i]), usable)
            found.append(estimate)
        return found

    def gain_margins(self, costs: Costs) -> Floats:
        """The factor that bounds a 90% interval for each layout's step time over the first layout's."""
        halves = self.step_time.predict_log_ratio_margin(self.features(self.path(costs), "simulated"))
        return np.exp(halves) * self.flags.still_open(costs.workload).widening(halves)

    def log_covariance(self, costs: Costs) -> Floats:
        """Of the logs of the layouts' step times, as the scale of Student's t: shape (layouts, layouts)."""
        joint = self.step_time.predict_log_covariance(self.features(self.path(costs), "simulated"))
        # A feature that is not modelled may bear on each layout in another way.
        (doubt,) = np.log(self.flags.still_open(costs.workload).widening([0])) / central_quantile(0.9)
        return np.asarray(joint + np.eye(len(joint)) * doubt**2 / 2)

    def estimate(self, workload: Workload, layout: Layout) -> Estimate:
        return self.estimates(self.costs(workload, Layouts.of([layout])))[0]

    def estimate_probe(self, probe: TrainingProbe) -> Estimate:
        costs = self.costs(
            probe.workload, Layouts.of([probe.layout]), probe.devices_per_node, all_stages=True
        )
        return self.estimates(costs, probe.memory_gib, probe.fake_stage)[0]


def coordinates(workload: Workload, x: Layouts, fake_stage: int | None = None) -> Floats:
    """Where a run lies among others, shape (coordinates, layouts). Near ones are expected to err alike."""
    tokens = x.micro_batch_size * workload.seq_length
    sizes: tuple[Num, ...] = (x.tp, x.stages, x.vpp, x.cp, x.ep, x.dp, tokens, workload.micro_batches(x))
    sizes += (workload.model.hidden_size**2,)
    # A lone rank is unlike a whole run, and an encoder's unlike a language model's.
    kind = 1.0 * x.separate_encoder if fake_stage is None else np.where(fake_stage < x.encoder_pp, 8.0, 4.0)
    switches = (x.sequence_parallel, x.zero_stage, x.recompute / 2 + x.encoder_recompute / 2, kind)
    return np.stack(np.broadcast_arrays(*map(np.log, sizes), *switches))
