"""The regression that every predictor shares: physics gives the shape, measurements the constants."""

from typing import Any, TypeVar

import numpy as np
import scipy
from numpy.typing import ArrayLike

from predictors.likelihood import Floats, Likelihood, central_quantile
from predictors.residuals import Prior, Residuals

P = TypeVar("P", bound="PhysicalRegressor")

_MAD_TO_SIGMA = 1.4826
_PRIOR_NOISE_ROWS = 3
# Without a ceiling, a lone wild row would pass for ordinary noise.
_WIDEST_NOISE = 0.3


def p_norm(a: Floats, b: Floats, power: float) -> Floats:
    """Squares and square roots are several times quicker than other powers."""
    if power % 2 == 0:
        return np.sqrt(p_norm(a * a, b * b, power / 2))
    norm: Floats = a + b if power == 1 else (a**power + b**power) ** (1 / power)
    return norm


def smooth_maximum(
    parts: Floats, first: slice | list[int], second: slice | list[int], sharpness: float
) -> Floats:
    """Scale two groups of columns that run side by side, so that together they sum to the slower.

    The slower is a p-norm: at sharpness 1 the groups simply add, and a large one is their maximum.
    """
    groups = np.zeros((3, parts.shape[1]))
    groups[0, first] = groups[1, second] = 1
    groups[2] = 1 - groups[0] - groups[1]
    sums = groups[:2] @ parts.T
    total = np.maximum(p_norm(sums[0], sums[1], sharpness), 1e-300)
    factors = np.vstack([(sums / total) ** (sharpness - 1), np.ones_like(total)])
    scaled: Floats = (parts.T * (groups.T @ factors)).T
    return scaled


def row_sums(table: Floats) -> Floats:
    """Several times faster than `sum(1)` on a narrow table."""
    sums: Floats = table @ np.ones(table.shape[1])
    return sums


class PhysicalRegressor:
    """A positive quantity as physical parts, each times a learned multiplier.

    The multipliers start at 1 and are fitted on relative error with a heavy-tailed loss. A Gaussian
    process takes up smooth departures from the physics. Fitted on no rows, it is its prior.

    Attributes:
        multipliers_: one for each part.
        noise_: the relative scatter that nothing explains.
        n_samples_: rows that it was fitted on.
    """

    # The Gaussian process also moves the multipliers. To first order that is the more accurate, but a
    # search that bounds a prediction by its parts needs it to be the parts times `multipliers_`.
    _boundable = False

    def _prior(self) -> Prior:
        raise NotImplementedError

    def _parts(self, X: Floats) -> Floats:
        """What the physics says each part costs, shape (n, parts)."""
        raise NotImplementedError

    def _coordinates(self, X: Floats) -> Floats:
        """Where a row lies, for the Gaussian process, shape (n, d)."""
        return X[:, :0]

    def _combine(self, parts: Floats) -> Floats:
        """Rescale parts that overlap, so that each row sums to its prediction."""
        return parts

    def _starts(self, offset: float, parts: int) -> list[Floats]:
        """Log multipliers to start the search from. `offset` is the median log error of the prior."""
        return [np.zeros(parts), np.full(parts, offset)]

    def fit(self: P, X: ArrayLike, y: ArrayLike, bound: ArrayLike = 0, noise: ArrayLike = 0) -> P:
        """Fit on X (n, features) and positive y (n,).

        `bound` is 1 where the truth is only known to be above y, and -1 below. `noise` is a row's own
        relative standard deviation, beyond that of the others.
        """
        X, y = np.asarray(X, np.float64), np.asarray(y, np.float64)
        if X.ndim != 2 or y.shape != (len(X),):
            raise ValueError(f"X must be (n, features) and y (n,), not {X.shape} and {y.shape}")
        if not (np.isfinite(X).all() and np.isfinite(y).all() and (y > 0).all()):
            raise ValueError("X must be finite, and y finite and positive")
        prior, parts = self._prior(), self._parts(X)
        bounds, own_noise = (np.broadcast_to(np.asarray(a, np.float64), y.shape) for a in (bound, noise))
        self._logs, target, variance = np.zeros(parts.shape[1]), y, y
        if len(y):
            likelihood = self._fit_multipliers(prior, parts, np.log(y), bounds, own_noise)
            target, variance = likelihood.as_gaussian(np.log(y) - self._shares(parts, self._logs)[0])
        shares = self._shares(parts, self._logs)[1]
        self._residuals = Residuals(
            prior, shares, self._coordinates(X), target + shares @ self._logs, variance + own_noise**2
        )
        if self._boundable:
            self._logs = self._residuals.shift
        self.multipliers_, self.noise_ = np.exp(self._logs), self._residuals.noise
        self.n_features_in_, self.n_samples_ = X.shape[1], len(y)
        return self

    def _shares(self, parts: Floats, logs: Floats) -> tuple[Floats, Floats]:
        """The log prediction, and each part's share of it, which is also its gradient in `logs`."""
        combined = self._combine(parts * np.exp(logs) if logs.any() else parts)
        total = np.maximum(row_sums(combined), 1e-300)
        return np.log(total), combined / total[:, None]

    def _fit_multipliers(
        self, prior: Prior, parts: Floats, log_y: Floats, bound: Floats, own_noise: Floats
    ) -> Likelihood:
        root = np.linalg.cholesky(prior.covariance)
        values, scatter = bound == 0, np.hypot(prior.noise, prior.wiggle)

        def loss(z: Floats, likelihood: Likelihood) -> tuple[float, Floats]:
            log_prediction, shares = self._shares(parts, root @ z)
            value, slope = likelihood.loss(log_y - log_prediction)
            return value + float(z @ z) / 2, z - slope @ shares @ root

        error = (log_y - self._shares(parts, self._logs)[0])[values]
        starts = self._starts(float(np.median(error)) if len(error) else 0.0, parts.shape[1])
        # The scale of the loss narrows from generous to that of the residuals.
        sigma = 2 * scatter
        for _ in range(3):
            likelihood = Likelihood(bound, np.hypot(sigma, own_noise))
            options: dict[str, Any] = {"args": (likelihood,), "jac": True, "method": "L-BFGS-B"}
            limits = [(-20, 20)] * len(root)
            fits = [
                scipy.optimize.minimize(loss, np.linalg.solve(root, s), bounds=limits, **options)
                for s in starts
            ]
            self._logs = root @ min(fits, key=lambda fit: fit.fun).x
            starts = [self._logs]
            error = (log_y - self._shares(parts, self._logs)[0])[values]
            seen = _MAD_TO_SIGMA * np.median(np.abs(error)) if len(error) else 0.0
            rows = len(error) + _PRIOR_NOISE_ROWS
            sigma = min(
                np.sqrt((len(error) * seen**2 + _PRIOR_NOISE_ROWS * scatter**2) / rows), _WIDEST_NOISE
            )
        return Likelihood(bound, np.hypot(sigma, own_noise))

    def _checked(self, X: ArrayLike) -> Floats:
        if not hasattr(self, "multipliers_"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"fit this {type(self).__name__} first; no rows at all gives its prior")
        return np.asarray(X, np.float64)

    def contributions(self, X: ArrayLike) -> Floats:
        """The prediction split among the parts, shape (n, parts)."""
        X = self._checked(X)
        if not self.n_samples_:
            return self._combine(self._parts(X))
        log_prediction, shares = self._shares(self._parts(X), self._logs)
        log_prediction += shares @ (self._residuals.shift - self._logs)
        return shares * (np.exp(log_prediction) * self.correction(self._coordinates(X)))[:, None]

    def correction(self, coordinates: Floats) -> Floats:
        """The Gaussian process's factor at these coordinates (n, d), shape (n,)."""
        return np.exp(self._residuals.smooth_part(coordinates))

    def uncorrected_total(self, X: ArrayLike) -> Floats:
        """The prediction of the multipliers alone, without the Gaussian process, shape (n,)."""
        return np.exp(self._shares(self._parts(np.asarray(X, np.float64)), self._logs)[0])

    def predict(self, X: ArrayLike) -> Floats:
        """The median prediction, shape (n,)."""
        return row_sums(self.contributions(X))

    def predict_log_std(self, X: ArrayLike) -> Floats:
        """The standard deviation of the log of a new measurement, shape (n,)."""
        X = np.asarray(X, np.float64)
        return self._residuals.std(self._shares(self._parts(X), self._logs)[1], self._coordinates(X))

    def predict_interval(self, X: ArrayLike, coverage: float = 0.9) -> tuple[Floats, Floats]:
        """Low and high ends of a central interval for a new measurement, with the heavy tails of the fit."""
        middle = self.predict(X)
        factor = np.exp(central_quantile(coverage) * self.predict_log_std(X))
        return middle / factor, middle * factor

    def predict_log_covariance(self, X: ArrayLike) -> Floats:
        """Of the logs of new measurements, shape (n, n). Rows with the same causes err together."""
        X = self._checked(X)
        return self._residuals.covariance(self._shares(self._parts(X), self._logs)[1], self._coordinates(X))

    def predict_log_ratio_margin(self, X: ArrayLike, coverage: float = 0.9) -> Floats:
        """Half the width of the interval for the log of each row over the first, shape (n,)."""
        joint = self.predict_log_covariance(X)
        variance = joint.diagonal() + joint[0, 0] - 2 * joint[0]
        # The first row stands for another measurement of itself.
        variance[0] = 2 * self.noise_**2
        return np.asarray(central_quantile(coverage) * np.sqrt(variance))


def covariance(shared: float, own: ArrayLike) -> Floats:
    """Of multipliers that move together by `shared` and each apart by `own`, as standard deviations."""
    matrix: Floats = shared**2 + np.diag(np.square(np.asarray(own, np.float64)))
    return matrix
