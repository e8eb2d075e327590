"""How long the steps of a run should take: for its progress figure, and for --dry-run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.job import Layout
from raysearch.journal.records import Probe, TrainingProbe
from raysearch.profiling.probes import SECONDS_PER_RUN, rough_time_s
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.search.guide import Guide
from raysearch.search.play_off import likely_play_off_s

JOINING, STARTING, CHOOSING, CHECKING = "starting", "starting ranks", "choosing probes", "checking devices"
OWN_LAYOUT, PROFILING, FITTING = "running your layout", "profiling", "fitting the predictors"
SEARCHING, CLOSING = "searching", "writing the result"

_CHECK_S, _CLOSING_S = 5, 3
# A first start that took longer than this also waited for nodes.
_LONGEST_START_S = 60
_AMPLE_GIB = 2**14


def trial_time_s(trial: Probe, estimator: Estimator, per_node: int) -> float:
    return max(rough_time_s(trial, estimator, per_node), SECONDS_PER_RUN)


@dataclass(frozen=True)
class Work:
    """What a run has to do, beyond what its journal holds."""

    pool: Pool
    check: bool
    own_trial: TrainingProbe | None
    """Of the user's layout, if that runs before the probes."""
    probes: Sequence[Probe]
    probes_most_s: float
    """Their share of the budget."""
    likely_trial: TrainingProbe | None
    trials: int
    may_play_off: bool
    may_confirm: bool

    def steps_s(self, estimator: Estimator, took_s: Mapping[str, float]) -> dict[str, float]:
        """In their order. The steps so far say how quickly ranks start here, and the space is scored."""
        start_s, scoring_s = min(took_s[STARTING], _LONGEST_START_S), took_s[CHOOSING]
        own_s, trial_s = (
            trial_time_s(trial, estimator, self.pool.per_node) if trial else 0
            for trial in (self.own_trial, self.likely_trial)
        )
        if own_s and OWN_LAYOUT in took_s:
            trial_s *= took_s[OWN_LAYOUT] / own_s
        # The warm ranks make way for the user's layout, and start again after it.
        profiling_s = self._probes_s(estimator, start_s) + (start_s if own_s and self.probes else 0)
        # The search may stop after any of its rounds.
        rounds = (1 + math.ceil(self.trials / self.pool.copies)) / 2 if self.trials else 0
        search_s = rounds * (trial_s + scoring_s)
        if self.trials and self.may_play_off:
            search_s += likely_play_off_s(trial_s, self.pool.copies)
        has_script = bool(self.likely_trial and self.likely_trial.program)
        return {
            CHECKING: _CHECK_S if self.check else 0,
            OWN_LAYOUT: own_s,
            PROFILING: min(profiling_s, self.probes_most_s),
            # A script is loaded once to validate the finalists, and its trials' times include their start.
            FITTING: scoring_s + (start_s if has_script else 0),
            SEARCHING: search_s + (start_s if search_s and not has_script else 0),
            # A shape-only step loads what a rank loads.
            CLOSING: _CLOSING_S + 2 * scoring_s + (start_s if self.may_confirm else 0),
        }

    def _probes_s(self, estimator: Estimator, start_s: float) -> float:
        """The nodes share those inside a node. Those between nodes run alone, on new ranks."""
        inside, across = [0.0], list[float]()
        for probe in self.probes:
            seconds = rough_time_s(probe, estimator, self.pool.per_node)
            (across if getattr(probe, "nodes", 1) > 1 else inside).append(seconds)
        return max(sum(inside) / self.pool.nodes, *inside) + (start_s + sum(across) if across else 0)


def work_left(
    guide: Guide,
    fastest: Layout,
    validations: int,
    pool: Pool,
    probes: Sequence[Probe],
    probes_most_s: float,
    *,
    check: bool,
    may_confirm: bool,
) -> Work:
    """`guide` knows of the earlier real runs. `fastest` stands for the candidates that are not yet chosen."""

    def trial(layout: Layout) -> TrainingProbe | None:
        # Only its time matters here, so it need not fit without savers.
        job = guide.job.replace(hardware=guide.job.hardware.replace(memory_gib=_AMPLE_GIB))
        return largest_faithful_run(
            guide.estimator, job, layout, pool, _AMPLE_GIB, guide.program, trusted=True
        )

    own = None
    if validations and guide.program and guide.baseline and guide.baseline_is_untried:
        own = trial(guide.baseline)
    trials = max(validations - len(guide.runs) - bool(own), 0)
    likely, may_play_off = trial(fastest), validations > 1 and pool.devices >= guide.job.devices
    return Work(
        pool, check, own, probes, probes_most_s, likely, trials if likely else 0, may_play_off, may_confirm
    )
