"""Peak memory of one rank."""

import numpy as np
from numpy.typing import ArrayLike

from predictors.base import PhysicalRegressor
from predictors.likelihood import Floats
from predictors.residuals import Prior

# How far each part's description may be off. Counting parameters is exact; temporaries are not.
_PARTS = {"state": 0.005, "activations": 0.06, "routed": 0.15, "temporaries": 0.2, "workspace": 0.7}


class MemoryRegressor(PhysicalRegressor):
    """The bytes of live tensors at their peak.

    X has the columns, in bytes: weights, gradients and optimizer state; activations; activations of
    routed experts, which depend on the routing; temporaries; the libraries' workspace. y is in bytes.

    Args:
        noise: relative scatter expected between the description and the truth.
        spread: a factor on how far each part may be off.
        doubts: further standard deviations of each part's logarithm, for what its description leaves out.
    """

    PARTS = tuple(_PARTS)
    _boundable = True

    def __init__(self, noise: float = 0.01, spread: float = 1.0, doubts: ArrayLike = 0.0) -> None:
        self.noise = noise
        self.spread = spread
        self.doubts = doubts

    def _prior(self) -> Prior:
        variances = np.square(list(_PARTS.values())) * self.spread**2 + np.square(self.doubts)
        return Prior(np.diag(variances), noise=self.noise)

    def _parts(self, X: Floats) -> Floats:
        return X
