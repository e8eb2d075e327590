"""Learns from the profile that a crop brings back, and takes a disturbed crop again."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from raysearch.errors import InputError
from raysearch.journal.records import Outcome, Probe, TrainingProbe
from raysearch.search.trainer import Files
from raysearch.traces import learning
from raysearch.traces.analysis import Analysis, analysed

_TAKES = 2


def _read(files: Files) -> Analysis:
    with tempfile.TemporaryDirectory(prefix="raysearch-trace-") as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return analysed(Path(folder))


def undisturbed(
    crop: TrainingProbe, take: Callable[[], tuple[Outcome, Files]], say: Callable[[str], None]
) -> tuple[Outcome, list[tuple[Probe, Outcome]]]:
    """The crop's outcome, and its kernels' timings.

    What disturbs every take is part of the program, so its step times count. Its kernels' do not.
    """
    for left in reversed(range(_TAKES)):
        outcome, files = take()
        try:
            analysis = _read(files) if files else None
        except InputError as error:
            say(f"probe {crop}: its profile is not used: {error}")
            break
        if not analysis:
            break
        if not (cause := learning.disturbance(analysis)):
            return outcome, list(learning.operators(analysis.ranks, crop.workload.dtype))
        say(
            f"probe {crop} was disturbed: {cause}. {'Taking it again' if left else 'Its profile is not used'}"
        )
    return outcome, []
