"""The progress figure, on a clock that the tests move."""

import io
import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest
from rich.console import Console

from raysearch.progress import Progress, display
from raysearch.report.wording import figure

PLAN = {"profiling": 40, "searching": 40, "closing": 10}


class Run:
    def __init__(self, terminal):
        self.now, self.readings, self.output = 0.0, [], io.StringIO()
        self.progress = Progress(
            Console(file=self.output, force_terminal=terminal, width=100), lambda: self.now
        )

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.progress.tick()
        return self.readings[-1]


@pytest.fixture(autouse=True)
def no_real_ticks(monkeypatch):
    monkeypatch.setattr(display, "_TICK_S", 3600)
    monkeypatch.setenv("TERM", "xterm")


@contextmanager
def started(terminal=False):
    """Ten seconds in. Whatever happens, the figure never falls and never reaches 100%."""
    run = Run(terminal)
    with run.progress.watched(run.readings.append), run.progress.shown("starting"):
        assert run.wait(10).left_s is None
        yield run, run.progress
    fractions = [reading.fraction for reading in run.readings]
    assert fractions == sorted(fractions) and fractions[-1] < 1


def test_a_run_that_keeps_to_its_plan_is_followed_through_every_step():
    with started() as (run, progress):
        for step, seconds in PLAN.items():
            progress.begin(step, PLAN)
            halfway = run.wait(seconds // 2)
            assert (halfway.fraction, halfway.left_s) == pytest.approx(
                (run.now / 100, 100 - run.now), rel=0.05
            )
            run.wait(seconds // 2)
    assert run.output.getvalue().endswith("100%, done in 1:40\n")


def test_a_silent_step_that_overruns_keeps_the_figure_moving_and_time_left():
    with started() as (run, progress):
        progress.begin("searching", PLAN)
        assert run.wait(400).left_s == pytest.approx(0.2 * 400 + 10)
    assert all(a.fraction < b.fraction for a, b in pairwise(run.readings))
    assert run.readings[-1].fraction < 0.9


def test_the_pace_of_a_phase_replaces_the_plans():
    with started() as (run, progress):
        progress.begin("profiling", PLAN)
        with progress.phase("profiling", 100) as advance:
            for _ in range(80):
                run.wait(4)
                advance(1, "a probe")
            # 80 s are left of it, where the plan's pace would leave 8.
            assert 60 < run.wait(1).left_s - 50 < 80


def test_a_search_that_knows_its_time_is_believed_and_may_end_early():
    with started() as (run, progress):
        progress.begin("searching", PLAN)
        with progress.phase("searching", 4) as advance:
            progress.expect(200)
            advance(3, "a layout")
            assert run.wait(20).left_s == 190
        progress.begin("closing")
        assert run.wait(5).fraction == pytest.approx(35 / 40)


def test_a_budget_bounds_all_but_the_last_step():
    with started() as (run, progress):
        progress.keep_within(lambda: max(50 - run.now, 0))
        progress.begin("profiling", PLAN | {"searching": 10}, most_s=20)
        assert run.wait(5).left_s == 15 + 10 + 10
        progress.begin("searching", PLAN | {"searching": 4000})
        assert run.wait(15).fraction == pytest.approx(30 / 60, abs=0.03)
        assert run.wait(25).left_s == 10


def test_a_log_names_the_running_layouts_and_repeats_itself_once_a_minute():
    with started() as (run, progress):
        progress.begin("searching", {"searching": 36_000, "closing": 0})
        with progress.phase("searching", 4):
            progress.running(["tp=2", "pp=2"])
            run.wait(61)
            with progress.phase("validating", 1) as advance:
                advance(1, "")
                run.wait(3)
        assert run.wait(3).layouts == ()
    assert run.output.getvalue().splitlines()[-5:-1] == [
        "1%, about 9:59:59 left, searching: tp=2; pp=2",
        "1%, about 9:58:59 left, searching: tp=2; pp=2",
        "1%, about 9:58:56 left, validating: tp=2; pp=2",
        "1%, about 9:58:53 left, searching",
    ]


def test_a_terminal_gets_a_bar_and_a_line_for_each_layout():
    streams = sys.stdout, sys.stderr
    with started(terminal=True) as (run, progress):
        assert (sys.stdout, sys.stderr) == streams
        progress.begin("searching", PLAN)
        with progress.phase("searching", 4):
            progress.running(["[a] tp=2", "pp=2"])
            run.wait(20)
    text = run.output.getvalue()
    assert "━" in text and "50%, about 0:30 left, searching" in text and "\n  [a] tp=2\n  pp=2" in text


def test_a_failure_does_not_claim_to_be_done():
    with pytest.raises(KeyboardInterrupt), started() as (run, _):
        raise KeyboardInterrupt
    assert "100%" not in run.output.getvalue()


def test_a_phase_by_itself_has_a_figure_of_its_own():
    run = Run(terminal=False)
    with run.progress.watched(run.readings.append), run.progress.phase("reading", 4) as advance:
        run.wait(9)
        advance(1, "a file")
        assert run.wait(3).fraction == pytest.approx(12 / 36)


def test_figures_have_three_digits_and_no_exponent():
    assert list(map(figure, (0.5, 12.34, 99.97, 1234567.8, 0.00002))) == [
        "0.500",
        "12.3",
        "100",
        "1,234,568",
        "0.000020",
    ]
