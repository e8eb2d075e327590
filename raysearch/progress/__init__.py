"""One figure for how far a command has come, with the time left."""

from raysearch.progress.display import Advance, Progress
from raysearch.progress.timeline import Reading

__all__ = ["Advance", "Progress", "Reading"]
