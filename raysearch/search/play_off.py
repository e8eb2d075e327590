"""The play-off: layouts whose first runs were too close to call run again, in turn, on the same devices.

One turn of all the rivals is a heat. What slows a whole heat, such as a busy network, then cancels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from raysearch.job.layouts import Floats
from raysearch.journal.records import Measurement, Probe, TrainingReport

PLAY_OFF_S = 45
"""It lasts about this long, or else one heat of two rivals."""
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = 1.253
# The noise that was expected counts as this many runs, beside the scatter that the heats show.
_PRIOR_RUNS = 2
_OUTLIER_SIGMAS = 1.345
# A run that misses by more than this many times the usual miss was disturbed.
_WILD_MISS = 4


class Timed(NamedTuple):
    step_time_s: float
    noise: float
    """Relative standard error, without what all the layouts share."""


def likely_play_off_s(run_s: float, copies: int) -> float:
    """Before it is known whether there is one: half of the longest."""
    return max(PLAY_OFF_S / copies, 2 * run_s) / 2


def heat_runs(evidence: Iterable[Measurement]) -> Mapping[Probe, Sequence[Measurement]]:
    """Each probe's runs in heats, failed ones too."""
    found = defaultdict(list)
    for run in evidence:
        if run.heat:
            found[run.probe].append(run)
    return found


def _report(run: Measurement) -> TrainingReport:
    assert isinstance(run.outcome, TrainingReport)
    return run.outcome


def _error_of_median(report: TrainingReport) -> float:
    return _MEDIAN_ERROR * report.step_time_stdev_s / report.step_time_s / math.sqrt(len(report.step_times_s))


def timed_once(report: TrainingReport, noise: float) -> Timed:
    """`noise` is the relative scatter between identical runs."""
    return Timed(report.step_time_s, math.hypot(noise, _error_of_median(report)))


def timed_in_heats(rivals: Sequence[Sequence[Measurement]], noise: float) -> list[Timed]:
    """From all the runs of each rival, as log time = the rival's own + its heat's slowdown + scatter.

    A first run is a heat by itself.
    """
    runs = [(rival, run) for rival, own in enumerate(rivals) for run in own]
    heats = np.array([run.heat or -1 - rival for rival, run in runs])
    whose, when = _indicators([rival for rival, _ in runs]), _indicators(heats)
    log_s = np.log([_report(run).step_time_s for _, run in runs])
    errors = np.array([_error_of_median(_report(run)) for _, run in runs])

    _, residuals = _fit(log_s, whose, when, np.hypot(noise, errors), noise)
    in_heat = heats > 0
    freedom = max(in_heat.sum() - len(set(heats[in_heat])) - len(rivals) + 1, 0)
    misses = np.abs(residuals[in_heat])
    squares = (np.minimum(misses, _WILD_MISS * max(noise, np.median(misses))) ** 2).sum()
    squares += _PRIOR_RUNS * (noise**2 + np.mean(errors**2))
    scatter = math.sqrt(squares / (freedom + _PRIOR_RUNS))
    own_log_s, _ = _fit(log_s, whose, when, np.full(len(runs), scatter), max(noise, scatter))
    weights = 1 / np.where(in_heat, scatter**2, max(noise, scatter) ** 2 + errors**2)
    return list(map(Timed, np.exp(own_log_s).tolist(), ((weights @ whose) ** -0.5).tolist()))


def _indicators(labels: Sequence[int] | Floats) -> Floats:
    return np.equal.outer(labels, np.unique(labels)).astype(np.float64)


def _fit(log_s: Floats, whose: Floats, when: Floats, scatter: Floats, drift: float) -> tuple[Floats, Floats]:
    """Each rival's log time, and each run's residual. A run that something disturbed counts for less."""
    rivals, heats = whose.shape[1], when.shape[1]
    runs = np.hstack([whose, when])
    design = np.vstack([runs / scatter[:, None], np.eye(heats, rivals + heats, rivals) / drift])
    target = np.concatenate([log_s / scatter, np.zeros(heats)])
    fitted = scipy.optimize.least_squares(
        lambda x: design @ x - target,
        np.linalg.lstsq(design, target, rcond=None)[0],
        lambda _: design.copy(),
        loss="huber",
        f_scale=_OUTLIER_SIGMAS,
    ).x
    return fitted[:rivals], log_s - runs @ fitted
