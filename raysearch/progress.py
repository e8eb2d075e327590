"""Progress on standard error: bars with the time left on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from raysearch.printable import printable

Advance = Callable[[float, str], None]
"""Takes the effort just done, and what it was."""

_SECONDS_BETWEEN_LINES = 5.0
# Before that, most of the time has gone on starting the ranks.
_LEAST_PART_FOR_A_FORECAST = 0.05


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}"


class Progress:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._layouts: tuple[str, ...] = ()
        self._expected_end: float | None = None

    def say(self, text: str) -> None:
        self._console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def running(self, layouts: Sequence[str]) -> None:
        """Names the layouts that run from now on. The end of the phase clears them."""
        self._layouts = tuple(layouts)

    def expect(self, left_s: float) -> None:
        """The phase's own estimate of the time that it still needs. It outranks one from the effort done."""
        self._expected_end = time.monotonic() + left_s

    @contextmanager
    def phase(self, name: str, effort: float) -> Iterator[Advance]:
        """`effort` is the phase's total, in any unit that is about proportional to time."""
        start = last_line = time.monotonic()
        done, self._layouts, self._expected_end = 0.0, (), None

        def time_left() -> str:
            if self._expected_end is not None:
                return _clock(max(self._expected_end - time.monotonic(), 0))
            if done <= _LEAST_PART_FOR_A_FORECAST * effort:
                return "-:--"
            return _clock((time.monotonic() - start) * max(effort - done, 0) / done)

        bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn(name),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not (self._console.is_terminal and effort),
        )
        task = bar.add_task("", total=effort)

        def advance(amount: float, what: str) -> None:
            nonlocal done, last_line
            done += amount
            what = "; ".join(self._layouts) or what
            bar.update(task, completed=done, description=f"{time_left()} left  {what}")
            if not self._console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(f"{name}: {min(done / effort, 1):.0%}, {time_left()} left")

        bar.start()
        try:
            yield advance
        finally:
            if not bar.disable:
                bar.stop()
        if effort:
            self.say(f"{name}: done in {_clock(time.monotonic() - start)}")
