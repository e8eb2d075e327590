"""Step time: whole runs correct what the timing of single operators misses."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import scipy
from numpy.typing import ArrayLike

from predictors.base import PhysicalRegressor, p_norm, smooth_maximum
from predictors.likelihood import Floats
from predictors.residuals import Prior

S = TypeVar("S", bound="StepTimeRegressor")

# How much of a fault there may be, in standard deviations, and the chance of each before any run.
_WRONGNESS, _CHANCES = np.array([0, 0.3, 1]), np.array([0.85, 0.1, 0.05])


class StepTimeRegressor(PhysicalRegressor):
    """The terms of a step's critical path, each corrected by whole runs.

    X has one column of seconds for each term: first those that the device spends during the pipeline,
    then the host's time to launch that work, then those after the pipeline. Any further columns say
    where the run lies among the others. y is in seconds.

    Args:
        covariance: prior of the terms' log multipliers, shape (terms, terms).
        host_column: which term is the host's.
        sharpness: 1 if the host's time adds to the device's; more if they run side by side.
        noise: relative scatter expected between identical runs.
        wiggle: relative size expected of what the terms cannot express.
        faults: what is added to `covariance` for each way in which it may be plainly wrong. The runs decide.
        scatter: for each term, how much it varies between layouts for no known cause, relative to itself.

    Attributes:
        wrongness_: for each fault, from 0 if the runs rule it out to 1 if they need all of it.
    """

    _boundable = True

    def __init__(
        self,
        covariance: Sequence[Sequence[float]] | Floats = ((0.09, 0.0), (0.0, 0.49)),
        host_column: int = 1,
        sharpness: float = 4.0,
        noise: float = 0.02,
        wiggle: float = 0.06,
        faults: Sequence[Floats] = (),
        scatter: Sequence[float] | Floats | float = 0.0,
    ) -> None:
        self.covariance = covariance
        self.host_column = host_column
        self.sharpness = sharpness
        self.noise = noise
        self.wiggle = wiggle
        self.faults = faults
        self.scatter = scatter

    def _prior(self) -> Prior:
        return Prior(self._covariance(self.wrongness_), noise=self.noise, wiggle=self.wiggle, length=1.5)

    def _covariance(self, wrongness: Floats) -> Floats:
        added = (each**2 * np.asarray(fault) for each, fault in zip(wrongness, self.faults, strict=True))
        return sum(added, np.asarray(self.covariance))

    def fit(self: S, X: ArrayLike, y: ArrayLike, bound: ArrayLike = 0, noise: ArrayLike = 0) -> S:
        """A first fit allows for every fault. It shows which of them the runs need."""
        self.wrongness_ = np.full(len(self.faults), float(np.size(y) > 0))
        self._first_logs: list[Floats] = []
        super().fit(X, y, bound, noise)
        if not self.n_samples_:
            return self
        # Faults compete to explain a surprise, so each is weighed again once the others have been.
        for is_weighed in [*np.eye(len(self.faults), dtype=bool)] * 2:
            priors = (self._covariance(np.where(is_weighed, each, self.wrongness_)) for each in _WRONGNESS)
            log_chances = np.log(_CHANCES) + [self._residuals.log_evidence(each) for each in priors]
            self.wrongness_[is_weighed] = scipy.special.softmax(log_chances) @ _WRONGNESS
        self._first_logs = [self._logs]
        return super().fit(X, y, bound, noise)

    def _scattered(self, X: ArrayLike) -> Floats:
        """What each term's scatter does to each row, shape (n, terms)."""
        shares = self._shares(self._parts(self._checked(X)), self._logs)[1]
        return np.asarray(shares * np.asarray(self.scatter))

    def predict_log_std(self, X: ArrayLike) -> Floats:
        """The standard deviation of the log of a new measurement, shape (n,)."""
        explained = self._residuals.smooth_explained(self._coordinates(self._checked(X)))
        scatter = (self._scattered(X) ** 2).sum(1) * (1 - (explained**2).sum(0))
        return np.asarray(np.sqrt(super().predict_log_std(X) ** 2 + scatter))

    def predict_log_covariance(self, X: ArrayLike) -> Floats:
        """Of the logs of new measurements, shape (n, n). Layouts that are alike also scatter alike."""
        scattered, coordinates = self._scattered(X), self._coordinates(self._checked(X))
        explained = self._residuals.smooth_explained(coordinates)
        likeness = self._residuals.likeness(coordinates, coordinates) - explained.T @ explained
        return super().predict_log_covariance(X) + scattered @ scattered.T * likeness

    def _parts(self, X: Floats) -> Floats:
        return X[:, : len(self.covariance)]

    def _coordinates(self, X: Floats) -> Floats:
        return X[:, len(self.covariance) :]

    def _combine(self, parts: Floats) -> Floats:
        host = self.host_column
        return smooth_maximum(parts, slice(0, host), slice(host, host + 1), self.sharpness)

    def predict(self, X: ArrayLike) -> Floats:
        """The median prediction, shape (n,). It is the sum of `contributions`, found without them."""
        X, host = self._checked(X), self.host_column
        side = np.sign(np.arange(len(self.covariance)) - host) == np.array([[-1], [0], [1]])
        device_s, host_s, after_s = (side * self.multipliers_) @ self._parts(X).T
        total_s: Floats = p_norm(device_s, host_s, self.sharpness) + after_s
        return total_s * self.correction(self._coordinates(X))

    def _starts(self, offset: float, parts: int) -> list[Floats]:
        if self._first_logs:
            return [np.zeros(parts), *self._first_logs]
        # While one of the device and the host is the slower, the other has no gradient to follow.
        slow_host = np.eye(parts)[self.host_column]
        return [*super()._starts(offset, parts), 0.8 * slow_host, 1.6 * slow_host, 1.6 * (1 - slow_host)]
