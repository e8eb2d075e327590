"""Counts what a run has spent against its budget."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from raysearch.job.budget import Budget

# For ending the ranks and Ray, and ranking the layouts.
_CLOSING_S = 8.0


class Meter:
    def __init__(self, budget: Budget | None = None) -> None:
        self.budget, self._start = budget or Budget(), time.monotonic()
        self._lock = threading.Lock()
        self._held, self._since, self._device_s = 0, self._start, 0.0

    @property
    def limited(self) -> bool:
        return self.budget != Budget()

    @property
    def wall_s(self) -> float:
        return time.monotonic() - self._start

    @property
    def device_hours(self) -> float:
        self._add(0)
        return self._device_s / 3600

    def left_s(self, devices: int) -> float:
        """For how much longer this many devices may work. Infinite with no budget."""
        wall_s = (self.budget.seconds or math.inf) - self.wall_s - _CLOSING_S
        device_s = 3600 * ((self.budget.device_hours or math.inf) - self.device_hours)
        return max(min(wall_s, device_s / max(devices, 1) - 1), 0)

    @contextmanager
    def holding(self, devices: int) -> Iterator[None]:
        self._add(devices)
        try:
            yield
        finally:
            self._add(-devices)

    def _add(self, devices: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._device_s += self._held * (now - self._since)
            self._held, self._since = self._held + devices, now
