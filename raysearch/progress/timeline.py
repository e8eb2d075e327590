"""The part of a command's wall time that has passed, from what its steps are expected to take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_MOST_BEFORE_THE_END = 0.99
# Long, as a figure that lags can catch up and one that leads cannot go back.
_UNPLANNED_S = 900
# A step's expected time counts as much as having seen this part of it.
_PLAN_WEIGHT = 0.2
# The longer a step has been silent, the longer it is likely to stay so.
_LEFT_PER_SILENT_S = 0.2
_BRAKING = 8


@dataclass(frozen=True)
class Reading:
    fraction: float
    left_s: float | None
    """None while nothing is known of the work to come."""
    doing: str = ""
    layouts: tuple[str, ...] = ()

    @property
    def activity(self) -> str:
        return ": ".join(filter(None, (self.doing, "; ".join(self.layouts))))


class Timeline:
    """Steps follow each other. The last of the plan always runs, and a budget bounds all the others."""

    def __init__(self, step: str, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._start = self._read_at = self._step_start = self._heard_at = clock()
        self._fraction = 0.0
        self.step = step
        self._took_s: dict[str, float] = {}
        self.budget_left_s: Callable[[], float] = lambda: math.inf
        self._later_s: dict[str, float] = {}
        self._expected_s: float | None = None
        self._ends_at: float | None = None
        self._ends_by = math.inf

    @property
    def took_s(self) -> dict[str, float]:
        """Of each step so far."""
        return self._took_s | {self.step: self._clock() - self._step_start}

    def begin(self, step: str, plan_s: Mapping[str, float] | None = None, most_s: float = math.inf) -> None:
        """`plan_s` has each step's expected time, in their order. Without it the earlier plan holds."""
        now, self._took_s = self._clock(), self.took_s
        self.step, self._step_start, self._heard_at, self._ends_by = step, now, now, now + most_s
        plan_s = plan_s or self._later_s
        self._expected_s = plan_s.get(step)
        if self._expected_s is not None:
            self._later_s = dict(list(plan_s.items())[list(plan_s).index(step) + 1 :])
            self._ends_at = now + self._expected_s

    def reach(self, part: float) -> None:
        """This much of the step's work is done, so its own pace gradually replaces the plan's."""
        spent_s, weight = self._clock() - self._step_start, _PLAN_WEIGHT if self._expected_s else 0
        if part + weight > 0:
            whole_s = (spent_s + weight * (self._expected_s or 0)) / (part + weight)
            self.expect(max(1 - part, 0) * whole_s)

    def expect(self, left_s: float) -> None:
        self._heard_at = self._clock()
        self._ends_at = self._heard_at + left_s

    def read(self) -> tuple[float, float | None]:
        """The fraction, which never falls, and the seconds left."""
        now, left_s = self._clock(), self._left_s()
        spent_s, since_s, self._read_at = now - self._start, now - self._read_at, now
        if since_s > 0:
            to_go, truly_to_go = 1 - self._fraction, left_s / (spent_s + left_s)
            if to_go < truly_to_go:
                # The estimate has grown. The figure does not stand still, but the further ahead, the slower.
                to_go *= 1 - since_s / (since_s + left_s) * (to_go / truly_to_go) ** _BRAKING
            self._fraction = min(1 - min(to_go, truly_to_go), _MOST_BEFORE_THE_END)
        return self._fraction, None if self._ends_at is None else left_s

    def _left_s(self) -> float:
        now = self._clock()
        least_s = _LEFT_PER_SILENT_S * (now - self._heard_at)
        if self._ends_at is None:
            # The first ranks are waited for even once the budget is spent.
            return max(min(_UNPLANNED_S, self.budget_left_s()), now - self._start, 1)
        step_s = min(max(self._ends_at - now, least_s), max(self._ends_by - now, 0))
        if not self._later_s:
            return step_s
        *between_s, last_s = self._later_s.values()
        return min(step_s + sum(between_s), self.budget_left_s()) + last_s
