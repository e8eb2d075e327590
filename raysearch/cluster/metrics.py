"""What a run exports to Ray's metrics, where each name gets the prefix `ray_`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ray.util.metrics import Counter, Gauge

from raysearch.journal.records import Failure, Measurement, TrainingReport
from raysearch.progress import Reading

_REPEAT_S = 1.0


class Metrics:
    def __init__(self, job_name: str) -> None:
        def gauge(name: str, description: str) -> Gauge:
            made = Gauge(f"raysearch_{name}", description, ("name",))
            made.set_default_tags(tags)
            return made

        tags = {"name": "".join(c if c.isascii() and c.isprintable() else "_" for c in job_name)[:100]}
        self._fraction = gauge("progress", "The part of the run's wall time that has passed, from 0 to 1")
        self._left = gauge("time_left_seconds", "How much longer the run is expected to take")
        self._done = gauge("probes_done", "Probes of this job that are in the journal")
        self._pending = gauge("probes_pending", "Probes still to run")
        self._best = gauge("best_step_time_seconds", "The fastest step time measured at full size")
        self._error = gauge(
            "prediction_error", "The last real run's predicted time over its measured, less 1"
        )
        self._failures = Counter("raysearch_failures", "Failed probes and trials", ("name", "fault"))
        self._failures.set_default_tags(tags)
        self._best_s = float("inf")
        self._values: dict[Gauge, float] = {}

    @contextmanager
    def exported(self) -> Iterator["Metrics"]:
        """Ray drops a gauge that is not set again."""
        ended = threading.Event()

        def repeat() -> None:
            while not ended.wait(_REPEAT_S):
                for gauge, value in list(self._values.items()):
                    gauge.set(value)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            ended.set()
            thread.join()

    def progress(self, reading: Reading) -> None:
        self._values[self._fraction] = reading.fraction
        if reading.left_s is not None:
            self._values[self._left] = reading.left_s

    def probes(self, done: int, pending: int) -> None:
        self._values[self._done] = done
        self._values[self._pending] = pending

    def record(self, measurement: Measurement) -> None:
        outcome, proposal = measurement.outcome, measurement.proposal
        if isinstance(outcome, Failure):
            self._failures.inc(tags={"fault": outcome.fault})
        elif proposal and isinstance(outcome, TrainingReport):
            self._values[self._error] = proposal.probe_predicted.step_time_s / outcome.step_time_s - 1
            if measurement.is_whole:
                self._best_s = min(self._best_s, outcome.step_time_s)
                self._values[self._best] = self._best_s
