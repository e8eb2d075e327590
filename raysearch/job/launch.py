"""How the user starts their own training code, without the launcher around it."""

from pathlib import Path

from pydantic import Field

from raysearch.job.value import Value


class Launch(Value):
    entry_point: str
    """The Python file that each rank runs, or with `module` its module."""
    module: bool = False
    args: tuple[str, ...]
    """What the entry point is given, as the script wrote it."""
    directory: Path
    """Where it runs. Absolute."""
    variables: dict[str, str] = Field(default_factory=dict, exclude=True, repr=False)
    """What the script exports. It may hold secrets, so it is never written out."""
    python: str | None = None
    """The interpreter of the ranks; null for the one that runs raysearch on that node."""
    setup: str | None = None
    """A shell command of the user's that comes first in each rank, such as sourcing CANN's set_env.sh."""
