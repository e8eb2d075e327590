"""What a rule reports."""

from dataclasses import dataclass

MS = 1_000_000
"""Nanoseconds."""
NOTICEABLE = 0.01
"""Of the time that was profiled."""


@dataclass(frozen=True)
class Finding:
    kind: str
    cost_ns: float
    """About how much of the profiled time it takes on the worst rank. Findings may overlap."""
    evidence: str
    remedy: str
    ranks: tuple[int, ...] = ()
    """The worst first."""

    @property
    def message(self) -> str:
        return f"{self.evidence}. {self.remedy}."


def ms(nanoseconds: float) -> str:
    return f"{nanoseconds / MS:,.1f} ms"
