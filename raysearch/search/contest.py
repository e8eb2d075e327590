"""Which layout is the fastest, as far as anyone knows: joint draws of the candidates' step times."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from predictors.likelihood import DEGREES_OF_FREEDOM, central_quantile
from raysearch.cost.estimator import Estimator
from raysearch.job import Layout, Workload
from raysearch.job.layouts import Floats, Layouts
from raysearch.search.ranking import Standing

NEAR_THE_BEST = 1.02
"""A layout that takes at most this many times the best's step time is as good an answer."""
TIE_SIGMAS = 1.645
"""Two step times differ if they are this many standard errors apart: a two-sided 90% test."""
# The search aims closer than it has to come.
_AIM = 1.01
_DRAWS = 4000


def within_noise(one: Standing, other: Standing) -> bool:
    """Whether runs of the two would not tell them apart."""
    if not (one.step_time_s and other.step_time_s):
        return False
    return abs(math.log(one.step_time_s / other.step_time_s)) < TIE_SIGMAS * math.hypot(
        one.noise, other.noise
    )


class Contest:
    """A layout that was timed has its own error. The others err together, as far as they share causes."""

    def __init__(self, estimator: Estimator, workload: Workload, standings: Sequence[Standing]) -> None:
        """Those that cannot win are left out."""
        entrants = [each for each in standings if each.step_time_s]
        self._place = {each.layout: place for place, each in enumerate(entrants)}
        self._log_s = np.log([each.step_time_s or math.nan for each in entrants])
        self._is_predicted = np.array([not each.was_timed for each in entrants], bool)
        self._covariance = np.diag([each.noise**2 for each in entrants])
        self._unexplained = np.diag(self._is_predicted * estimator.step_time.noise_**2)
        if predicted := [each.layout for each in entrants if not each.was_timed]:
            costs = estimator.costs(workload, Layouts.of(predicted))
            self._covariance[np.ix_(self._is_predicted, self._is_predicted)] = estimator.log_covariance(costs)

    def _draws(self, covariance: Floats) -> Floats:
        """Log step times, shape (draws, entrants). The seed is fixed, so that a search can be repeated."""
        generator, count = np.random.default_rng(0), len(covariance)
        root = np.linalg.cholesky(covariance + 1e-9 * np.eye(count))
        errors = generator.standard_normal((_DRAWS, count)) @ root.T
        # Predictions have the heavy tails of their intervals.
        tails = np.sqrt(DEGREES_OF_FREEDOM / generator.chisquare(DEGREES_OF_FREEDOM, (_DRAWS, 1)))
        return np.asarray(self._log_s + errors * np.where(self._is_predicted, tails, 1))

    def _places(self, layouts: Collection[Layout]) -> list[int]:
        return [self._place[layout] for layout in layouts if layout in self._place]

    def chance_near_best(self, layout: Layout) -> float:
        log_s = self._draws(self._covariance)
        return float(np.mean(log_s[:, self._place[layout]] <= log_s.min(1) + math.log(NEAR_THE_BEST)))

    def ties(self, one: Standing, other: Standing) -> bool:
        """Whether they are within the noise, or the odds on their order are closer than two to one."""
        places = self._places([one.layout, other.layout])
        if len(places) < 2 or within_noise(one, other):
            return within_noise(one, other)
        signs = np.array([1, -1])
        sigma = math.sqrt(signs @ self._covariance[np.ix_(places, places)] @ signs)
        return bool(abs(self._log_s[places] @ signs) < central_quantile(1 / 3) * sigma)

    def chance_of_an_upset(self, untried: Collection[Layout], tried: Collection[Layout]) -> float:
        """The best chance that any one of `untried` has to be clearly faster than all of `tried`."""
        log_s = self._draws(self._covariance)
        bar = log_s[:, self._places(tried)].min(1, initial=np.inf, keepdims=True) - math.log(NEAR_THE_BEST)
        return float((log_s[:, self._places(untried)] < bar).mean(0).max(initial=0))

    def most_promising(self, untried: Collection[Layout], taken: Collection[Layout]) -> Layout:
        """The likeliest to be the best where none of `taken` is. Of equals, the one predicted fastest.

        The winner must be a layout that was run, so a run is worth the chance that it finds the winner. A
        near-copy of one that is taken adds little to that, and one that other causes favour adds much.
        """
        # Scatter with no cause would share the chance out among near-copies, and so favour the odd one out.
        log_s = self._draws(self._covariance - self._unexplained)
        is_good = log_s <= log_s.min(1, keepdims=True) + math.log(_AIM)
        chances = is_good[~is_good[:, self._places(taken)].any(1)].sum(0)
        return max(untried, key=lambda x: (chances[self._place[x]], -self._log_s[self._place[x]]))
