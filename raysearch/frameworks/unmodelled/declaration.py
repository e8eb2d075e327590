"""What is declared of a feature that is not modelled."""

from collections.abc import Callable
from dataclasses import dataclass

from raysearch.frameworks.switches import flags_of
from raysearch.job import Framework
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import USUAL_DOUBT, TimeUse

SLIGHT, LARGE = 0.05, 0.6
Bounds = tuple[float, float] | Callable[[Arguments], tuple[float, float]]


@dataclass(frozen=True)
class Unmodelled:
    """`Ignored` explains the bounds."""

    name: str
    switches: str = ""
    """In the notation of `frameworks.switches`. Any one of them turns it on."""
    settings: str = ""
    """Flags, or their patterns, that do nothing until it is on."""
    missing: str = ""
    """Flags whose absence from a whole script turns it on."""
    framework: Framework | None = None
    """The only one in which that absence counts."""
    when: Callable[[Arguments], object] = lambda args: True
    """What else has to hold."""
    state: Bounds = (1, 1)
    activations: Bounds = (1, 1)
    shrinks: tuple[TimeUse, ...] = ()
    doubt: float = USUAL_DOUBT

    @property
    def flags(self) -> list[str]:
        """All its names and patterns."""
        return [*flags_of(self.switches), *self.settings.split(), *self.missing.split()]
