"""Learns from the profile that a proxy run brings back, and repeats a disturbed proxy run."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from raysearch.errors import InputError
from raysearch.job import Hardware
from raysearch.journal.records import Failure, Outcome, Probe, TrainingProbe
from raysearch.profiling.trainer import Files, Purpose
from raysearch.traces import learning
from raysearch.traces.analysis import Analysis, analysed

_ATTEMPTS = 2


def _read(files: Files) -> Analysis:
    if not files:
        raise InputError("the profiler wrote nothing")
    with tempfile.TemporaryDirectory(prefix="raysearch-trace-") as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return analysed(Path(folder))


class Tracer:
    """A profiler that fails once is left off, since each failure may cost a start of the ranks."""

    def __init__(self, hardware: Hardware, say: Callable[[str], None]) -> None:
        self._hardware, self._say, self._works = hardware, say, True

    def undisturbed(
        self, run: TrainingProbe, train: Callable[[Purpose], tuple[Outcome, Files]]
    ) -> tuple[Outcome, list[tuple[Probe, Outcome]]]:
        """The proxy run's outcome, and the timings in its profile.

        What disturbs every attempt is part of the program, so its step times count. Its kernels' do not.
        """
        # The hook times a black box's layers, and a profile would only disturb that.
        if not self._works or run.workload.stack.black_box:
            return train("proxy run")[0], []
        for left in reversed(range(_ATTEMPTS)):
            outcome, files = train("traced proxy run")
            if isinstance(outcome, Failure):
                break
            try:
                analysis = _read(files)
            except InputError as error:
                self._works = False
                self._say(f"probe {run} has no usable profile, so the other proxy runs take none: {error}")
                break
            if not (cause := learning.disturbance(analysis)):
                return outcome, self._timings(run, analysis)
            then = "Taking it again" if left else "Its profile is not used"
            self._say(f"probe {run} was disturbed: {cause}. {then}")
        return outcome, []

    def _timings(self, run: TrainingProbe, analysis: Analysis) -> list[tuple[Probe, Outcome]]:
        found = list(learning.operators(analysis.ranks, run.workload.dtype, bool(run.workload.model.vision)))
        # A profile gives a collective's time without waiting, and with gloo the waiting is most of its cost.
        if self._hardware.device != "cpu" and run.fake_rank is None:
            as_run = self._hardware.replace(devices_per_node=run.devices_per_node)
            found += learning.collectives(analysis.ranks, as_run)
        return found
