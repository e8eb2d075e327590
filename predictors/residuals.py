"""A Gaussian process over what the physics leaves unexplained. It also gives the intervals.

scikit-learn's own has no prior on its hyperparameters, which a fit to three rows cannot do without.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from predictors.likelihood import Floats

_ROWS_FOR_HYPERPARAMETERS = 200
# Standard deviations of the logs of the noise, the wiggle and each length.
_NOISE_SPREAD, _WIGGLE_SPREAD, _LENGTH_SPREAD = 0.6, 0.8, 0.7


@dataclass(frozen=True)
class Prior:
    """What is believed before any measurement. All in natural logs, so 0.1 is about 10%."""

    covariance: Floats
    """Of the multipliers on the physical parts, shape (parts, parts)."""
    noise: float
    """Scatter that nothing explains."""
    wiggle: float = 0.0
    """Size of the smooth departure from the physics."""
    length: float = 3.0
    """Distance in coordinates over which that departure holds."""


def _matern(distance: Floats) -> Floats:
    scaled = np.sqrt(3) * distance
    kernel: Floats = (1 + scaled) * np.exp(-scaled)
    return kernel


class Residuals:
    """log error = shares . (change in multipliers) + smooth(coordinates) + noise."""

    def __init__(
        self, prior: Prior, shares: Floats, coordinates: Floats, target: Floats, extra_variance: Floats
    ) -> None:
        """Shapes: shares (n, parts), coordinates (n, d), target and extra_variance (n,)."""
        self._covariance, self._coordinates = prior.covariance, coordinates
        self._smooth = prior.wiggle > 0 and coordinates.shape[1] > 0
        self.noise, self.wiggle = prior.noise, prior.wiggle
        self.lengths = np.full(coordinates.shape[1], prior.length)
        self._projection = prior.covariance @ shares.T
        self.shift = np.zeros(shares.shape[1])
        """The posterior mean of the log multipliers."""
        self._weights = np.zeros(0)
        if len(target):
            known = shares @ self._projection + np.diag(extra_variance)
            self._learn_hyperparameters(known, target)
            kernel = known + self._smooth_kernel(coordinates) + self.noise**2 * np.eye(len(target))
            self._factor = scipy.linalg.cholesky(kernel, lower=True)
            self._weights = scipy.linalg.cho_solve((self._factor, True), target)
            self.shift = self._projection @ self._weights
            self._pull = shares.T @ self._weights
            self._information = shares.T @ scipy.linalg.cho_solve((self._factor, True), shares)

    def smooth_part(self, coordinates: Floats) -> Floats:
        if not (self._smooth and len(self._weights)):
            return np.zeros(len(coordinates))
        return self._smooth_kernel(coordinates) @ self._weights

    def std(self, shares: Floats, coordinates: Floats) -> Floats:
        """Of the log of a new measurement."""
        variance = np.einsum("ij,ij->i", shares @ self._covariance, shares) + self.wiggle**2
        if len(self._weights):
            if self._smooth:
                cross = shares @ self._projection + self._smooth_kernel(coordinates)
                explained = scipy.linalg.solve_triangular(self._factor, cross.T, lower=True).T
            else:
                basis = scipy.linalg.solve_triangular(self._factor, self._projection.T, lower=True)
                explained = shares @ np.linalg.qr(basis).R.T
            variance = variance - (explained**2).sum(1)
        std: Floats = np.sqrt(np.maximum(variance, 0) + self.noise**2)
        return std

    def likeness(self, coordinates: Floats, others: Floats) -> Floats:
        """The correlation of the smooth part between two sets of rows."""
        # Importing scipy.spatial would take a fifth of a whole `plan`.
        a, b = coordinates / self.lengths, others / self.lengths
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        return _matern(np.sqrt(np.maximum(squares, 0)))

    def smooth_explained(self, coordinates: Floats) -> Floats:
        """E of shape (rows seen, n), such that the rows take E.T @ E from the smooth part's `likeness`."""
        if not (self._smooth and len(self._weights)):
            return np.zeros((0, len(coordinates)))
        cross = self._smooth_kernel(coordinates).T / self.wiggle
        return np.asarray(scipy.linalg.solve_triangular(self._factor, cross, lower=True))

    def covariance(self, shares: Floats, coordinates: Floats) -> Floats:
        """Of the logs of new measurements, shape (n, n)."""
        joint = shares @ self._covariance @ shares.T + self.noise**2 * np.eye(len(shares))
        joint += self.wiggle**2 * self.likeness(coordinates, coordinates)
        if len(self._weights):
            cross = shares @ self._projection + self._smooth_kernel(coordinates)
            explained = scipy.linalg.solve_triangular(self._factor, cross.T, lower=True)
            joint -= explained.T @ explained
        return np.asarray(joint)

    def log_evidence(self, covariance: Floats) -> float:
        """The log of how much likelier the rows would be with this prior on the multipliers."""
        change = covariance - self._covariance
        widened = np.eye(len(change)) + self._information @ change
        fit = self._pull @ change @ np.linalg.solve(widened, self._pull)
        return float(fit - np.linalg.slogdet(widened)[1]) / 2

    def _smooth_kernel(self, coordinates: Floats) -> Floats:
        if not (self._smooth and len(self._coordinates)):
            return np.zeros((1, 1))
        return self.wiggle**2 * self.likeness(coordinates, self._coordinates)

    def _learn_hyperparameters(self, known: Floats, target: Floats) -> None:
        """Maximise the marginal likelihood times log-normal priors."""
        rows = np.unique(np.linspace(0, len(target) - 1, _ROWS_FOR_HYPERPARAMETERS).astype(int))
        known, target, identity = known[np.ix_(rows, rows)], target[rows], np.eye(len(rows))
        gaps = (self._coordinates[rows, None] - self._coordinates[None, rows]) ** 2
        start = np.log([self.noise, *([self.wiggle, *self.lengths] if self._smooth else [])])
        spread = np.array([_NOISE_SPREAD, _WIGGLE_SPREAD, *[_LENGTH_SPREAD] * len(self.lengths)])[
            : len(start)
        ]

        def loss(logs: Floats) -> tuple[float, Floats]:
            squares = np.exp(2 * logs)
            kernel = known + squares[0] * identity
            if self._smooth:
                distance = np.sqrt(gaps @ (1 / squares[2:]))
                smooth = squares[1] * _matern(distance)
                kernel = kernel + smooth
            factor = scipy.linalg.cholesky(kernel, lower=True)
            inverse = scipy.linalg.cho_solve((factor, True), identity)
            weights = inverse @ target
            outer = inverse - np.outer(weights, weights)
            slope = [squares[0] * np.trace(outer)]
            if self._smooth:
                falling = 1.5 * squares[1] * outer * np.exp(-np.sqrt(3) * distance)
                slope += [(outer * smooth).sum(), *(np.tensordot(falling, gaps, 2) / squares[2:])]
            z = (logs - start) / spread
            return target @ weights / 2 + np.log(np.diag(factor)).sum() + z @ z / 2, slope + z / spread

        bounds = list(zip(start - 4 * spread, start + 6 * spread, strict=True))
        found = np.exp(
            scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-5).x
        )
        self.noise = float(found[0])
        if self._smooth:
            self.wiggle, self.lengths = float(found[1]), found[2:]
