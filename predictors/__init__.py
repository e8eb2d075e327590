"""scikit-learn estimators that start from physics and learn its constants. Numbers in, numbers out."""

from predictors.calibration import StepTimePredictor
from predictors.communication import CommunicationTimePredictor
from predictors.memory import MemoryPredictor
from predictors.operators import OperatorTimePredictor

__all__ = ["CommunicationTimePredictor", "MemoryPredictor", "OperatorTimePredictor", "StepTimePredictor"]
