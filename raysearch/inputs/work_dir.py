"""Where a run keeps its results."""

import re
from pathlib import Path

from raysearch.journal.store import local_path

_FOLDER = "raysearch-out"
# Under `ray job submit --working-dir`, a job runs in a folder below this one, which Ray deletes.
_RAYS_PACKAGES = "runtime_resources"


def lasting_work_dir(given: str | Path | None, name: str | None) -> str | Path:
    """A path that would vanish with a Ray job moves under the home directory."""
    usual = Path(_FOLDER, re.sub(r"[^\w.-]+", "-", name or "").strip(".-")[:100] or "job")
    if (path := local_path(given or usual)) is None:
        return str(given)
    if _RAYS_PACKAGES not in path.parts:
        return path
    inside = path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else (path.name,)
    return Path.home().joinpath(_FOLDER, *(part for part in inside if part not in (_FOLDER, "..")))
