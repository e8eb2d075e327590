"""The fit of a few constants to whole runs, which the experiments on the presets share."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

STEP = 0.05
"""By which the logarithm of a constant is moved, to find its slopes."""


@dataclass(frozen=True)
class Linearized:
    """The runs' log errors near the present constants. A fit is one robust Gauss-Newton step from there."""

    errors: np.ndarray
    slopes: np.ndarray
    """Shape (runs, constants)."""
    usual_errors: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    """The logarithm of each constant over what is expected of it before any whole run."""
    spreads: np.ndarray

    def step(self, seen):
        """How far these runs move the logarithm of each constant."""

        def residuals(step):
            misses = ((self.errors + self.slopes @ step) / self.usual_errors)[seen]
            softened = np.sign(misses) * np.sqrt(2 * np.log1p(misses**2))
            return np.concatenate([self.weights[seen] * softened, (step + self.offsets) / self.spreads])

        return least_squares(residuals, np.zeros(len(self.offsets))).x

    def left_out(self, families, teaches):
        """Each run's log error, with constants that were fitted without its family."""
        errors = np.zeros(len(families))
        for own in (families == name for name in set(families)):
            errors[own] = self.errors[own] + self.slopes[own] @ self.step(teaches & ~own)
        return errors
