"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raysearch.printable import printable
from raysearch.progress.timeline import Reading, Timeline

Advance = Callable[[float, str], None]
"""Takes the effort just done, and what it was."""
Watcher = Callable[[Reading], None]

_TICK_S = 0.5
# Between a log's lines: when the activity has changed, when only the percentage has, and when neither has.
_NEW_ACTIVITY_S, _NEW_PERCENT_S, _NOTHING_NEW_S = 3, 10, 60
_BAR_WIDTH, _MOST_LAYOUTS_SHOWN = 24, 8


@dataclass(eq=False)
class _Phase:
    name: str
    done: float = 0
    last_done: str = ""
    layouts: tuple[str, ...] = ()
    knows_its_time: bool = False


class Progress:
    """A command is a row of steps. A phase is a part of a step that counts its own work.

    Any thread may call it.
    """

    def __init__(self, console: Console | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._clock = console or Console(stderr=True), clock
        self._lock = threading.RLock()
        self._timeline, self._is_shown = Timeline("", clock), False
        self._phases: list[_Phase] = []
        self._watchers: list[Watcher] = []

    def say(self, text: str) -> None:
        self._console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextmanager
    def shown(self, first_step: str) -> Iterator[None]:
        """Around all that one figure covers."""
        start, ended = self._clock(), threading.Event()
        self._timeline, self._is_shown = Timeline(first_step, self._clock), True

        def keep_ticking() -> None:
            while not ended.wait(_TICK_S):
                self.tick()

        with ExitStack() as stack:
            stack.enter_context(
                self.watched(self._bar(stack) if self._console.is_terminal else self._lines())
            )
            ticker = threading.Thread(target=keep_ticking, daemon=True)
            ticker.start()
            try:
                yield
            finally:
                self._is_shown = False
                ended.set()
                ticker.join()
        self.say(f"100%, done in {_clock_face(self._clock() - start)}")

    @contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        """`watcher` gets every reading, and must not block."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            with self._lock:
                self._watchers.remove(watcher)

    def tick(self) -> None:
        with self._lock:
            doing = self._phases[-1].name if self._phases else self._timeline.step
            layouts = tuple(layout for phase in self._phases for layout in phase.layouts)
            reading = Reading(*self._timeline.read(), doing, layouts)
            for watcher in self._watchers:
                watcher(reading)

    def keep_within(self, budget_left_s: Callable[[], float]) -> None:
        self._timeline.budget_left_s = budget_left_s

    def begin(self, step: str, plan_s: Mapping[str, float] | None = None, most_s: float = math.inf) -> None:
        """See `Timeline.begin`."""
        with self._lock:
            self._timeline.begin(step, plan_s, most_s)

    @property
    def took_s(self) -> Mapping[str, float]:
        return self._timeline.took_s

    @contextmanager
    def phase(self, name: str, effort: float) -> Iterator[Advance]:
        """`effort` is the most that it does, in any unit that is about proportional to time.

        A phase inside another only lends it its name. One outside `shown` has a figure of its own.
        """
        phase = _Phase(name)

        def advance(amount: float, what: str) -> None:
            with self._lock:
                phase.done, phase.last_done = phase.done + amount, what
                if effort and self._phases[:1] == [phase] and not phase.knows_its_time:
                    self._timeline.reach(phase.done / effort)

        with ExitStack() as stack:
            if effort and not self._is_shown:
                stack.enter_context(self.shown(name))
            with self._lock:
                self._phases.append(phase)
            try:
                yield advance
            finally:
                with self._lock:
                    self._phases.pop()

    def running(self, layouts: Sequence[str]) -> None:
        """Names the layouts that run from now on. The end of the phase clears them."""
        with self._lock:
            for phase in self._phases[:1]:
                phase.layouts = tuple(map(printable, layouts))

    def expect(self, left_s: float) -> None:
        """The phase's own estimate of the time that it still needs. It outranks one from the effort done."""
        with self._lock:
            for phase in self._phases[:1]:
                phase.knows_its_time = True
            self._timeline.expect(left_s)

    def _bar(self, stack: ExitStack) -> Watcher:
        # Ray keeps the streams that it finds when it starts, and would use Rich's stand-ins at exit.
        live = Live(
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        stack.enter_context(live)

        def draw(reading: Reading) -> None:
            row = Table.grid(padding=(0, 1))
            last_done = self._phases[-1].last_done if self._phases and not reading.layouts else ""
            words = f"{_figures(reading)}, {reading.doing}" + (
                f" (last: {printable(last_done)})" if last_done else ""
            )
            room = max(self._console.width - _BAR_WIDTH - 1, 1)
            row.add_column(width=_BAR_WIDTH)
            row.add_column(max_width=room, no_wrap=True)
            row.add_row(ProgressBar(1, reading.fraction, _BAR_WIDTH), Text(words))
            lines = list(reading.layouts[:_MOST_LAYOUTS_SHOWN])
            if more := len(reading.layouts) - len(lines):
                lines.append(f"and {more} more")
            live.update(Group(row, *(Text(f"  {line}") for line in lines)), refresh=True)

        return draw

    def _lines(self) -> Watcher:
        last, last_at = Reading(0, None), self._clock()

        def write(reading: Reading) -> None:
            nonlocal last, last_at
            if reading.activity != last.activity:
                wait_s = _NEW_ACTIVITY_S
            else:
                wait_s = _NEW_PERCENT_S if _percent(reading) != _percent(last) else _NOTHING_NEW_S
            if self._clock() - last_at >= wait_s:
                last, last_at = reading, self._clock()
                self.say(f"{_figures(reading)}, {reading.activity}")

        return write


def _percent(reading: Reading) -> int:
    return int(100 * reading.fraction + 1e-9)


def _figures(reading: Reading) -> str:
    if reading.left_s is None:
        return f"{_percent(reading)}%, time left not yet known"
    return f"{_percent(reading)}%, about {_clock_face(max(reading.left_s, 1))} left"


def _clock_face(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"
