"""Whether a layout fits, and its estimate once runs of that very layout have had their say."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from predictors.likelihood import central_quantile
from raysearch.cost.own_runs import WholeRun
from raysearch.job import GIB
from raysearch.job.layouts import Floats
from raysearch.journal.records import Estimate, Verdict

# Running out of memory does not show by how much.
_JUST_ABOVE = 1.01


class Peaks(NamedTuple):
    """Bytes, each of shape (columns, layouts) or else a number."""

    predicted: Floats
    high: Floats
    """The 99% upper bound of `most`."""
    low: Floats
    """The prediction with all that the features which are not modelled may save."""
    most: Floats
    """The same with all that they may add."""


def verdict(peaks: Peaks, usable_bytes: float) -> Verdict:
    if peaks.high <= usable_bytes:
        return "fits"
    if peaks.most <= usable_bytes:
        return "tight"
    return "too_large" if peaks.low > usable_bytes else "unknown"


def with_measured_time(
    estimate: Estimate, runs: Sequence[WholeRun], fitted_s: float, noise: float
) -> Estimate:
    """It is carried over as a ratio to the fit, since the runs may have had other options."""
    if not (slowdowns := [run.slowdown for run in runs if run.slowdown]):
        return estimate
    time_s, margin = fitted_s * statistics.median(slowdowns), math.exp(central_quantile(0.9) * noise)
    return estimate.replace(
        step_time_s=time_s, step_time_low_s=time_s / margin, step_time_high_s=time_s * margin
    )


def with_measured_memory(
    estimate: Estimate, runs: Sequence[WholeRun], fitted: Peaks, usable: float
) -> Estimate:
    """A layout that ran fits and one that ran out of memory does not. One that did both is tight.

    Its bounds are moved to agree. A peak that was seen above the limit shows that the device has that much.
    """
    outcomes = {run.out_of_memory for run in runs if run.settles(float(fitted.low), usable)}
    if excesses := [run.excess for run in runs if run.excess and not run.out_of_memory]:
        low = peak = float(fitted.predicted) * max(excesses)
        high = peak * float(fitted.high / fitted.most)
        found = verdict(Peaks._make(np.array([peak, high, peak, peak])), usable)
    elif outcomes:
        peak, high, low = map(float, fitted[:3])
    else:
        return estimate
    if outcomes == {False}:
        found, peak = "fits", peak if excesses else min(peak, usable)
        usable = max(usable, peak)
        low, high = min(low, peak), min(high, usable)
    elif outcomes == {True}:
        found = "too_large"
        low, peak, high = (max(size, usable * _JUST_ABOVE) for size in (low, peak, high))
    elif outcomes:
        found, usable = "tight", max(usable, peak) if excesses else usable
        low, peak, high = min(low, usable), min(peak, usable), max(high, usable * _JUST_ABOVE)
    return estimate.replace(
        peak_allocated_gib=peak / GIB,
        peak_allocated_low_gib=low / GIB,
        peak_allocated_high_gib=high / GIB,
        limit_gib=usable / GIB,
        fits=found == "fits",
        verdict=found,
    )
