"""The command line: arguments in, text or JSON out. A command imports only what it needs, to start fast."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from raysearch import api
from raysearch.errors import RaysearchError
from raysearch.options import ALL, JOB, MODEL, PLANNING, with_options
from raysearch.printable import printable

if TYPE_CHECKING:
    from raysearch.journal.result import Result

_INTERRUPTED = 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_INPUT_HELP = (
    "A job file, in YAML or JSON; a Hugging Face config, its folder or its hub name; a launch script with "
    "its arguments; a training log, or a folder of them; or -- and a training command."
)
Input = Annotated[list[str], Argument(metavar="INPUT", help=_INPUT_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]

app = typer.Typer(
    help="Find the fastest parallel layout that fits, for Megatron-LM and MindSpeed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"raysearch {version('raysearch')}")
        raise typer.Exit


@app.callback()
def _flags_of_no_command(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@with_options(*ALL)
def run(
    source: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]", help=f"{_INPUT_HELP} [default: raysearch.yaml, else an example]"),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would run, and start nothing.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Profile this cluster, search, and really run the best layouts."""
    if dry_run:
        foreseen = api.dry_run(source, **options)
        from raysearch.report.terminal import show_dry_run

        _show(foreseen, show_dry_run, as_json)
        return
    result = api.run(source, **options)
    _show_result(result, as_json)
    if result.every_run_failed:
        raise RaysearchError("every candidate that was run failed. The result names each cause and its log.")
    if (skipped := result.validation_skipped) and skipped.by_fault:
        raise RaysearchError(
            f"no candidate was validated, so the result is only a prediction: {skipped.cause}"
        )


@app.command()
@with_options(
    *JOB,
    "framework",
    "features",
    "fix",
    "compare",
    "measured",
    *PLANNING,
    *MODEL,
    "python",
    "setup",
    "black_box",
    "confirm",
    "top",
    "work_dir",
)
def plan(source: Input, as_json: AsJson = False, **options: Any) -> None:
    """Rank layouts with no cluster, from a preset and past runs."""
    _show_result(api.plan(source, **options), as_json)


@app.command()
@with_options("hardware", "devices_per_node", "memory_gib", "precision", "features", "measured", *PLANNING)
def predict(
    table: Annotated[
        Path,
        Argument(metavar="TABLE", help="A run table (.csv or .xlsx), a training log, or a folder of logs."),
    ],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Predict time and memory for each row of a run table, or each run in some logs."""
    from raysearch.report.terminal import show_predictions

    _show(api.predict(table, **options), show_predictions, as_json)


@app.command()
@with_options("devices", "seq_length", "global_batch_size", "precision", "features", *MODEL)
def inspect(source: Input, as_json: AsJson = False, **options: Any) -> None:
    """Show what was understood of an input."""
    understood = api.inspect(source, **options)
    from raysearch.report.terminal import show_inspection

    _show(understood, show_inspection, as_json)


@app.command()
def trace(
    path: Annotated[
        Path, Argument(metavar="PATH", help="A trace, a rank's profiler directory, or a folder of them.")
    ],
    step: Annotated[int | None, Option(metavar="N", min=0, help="Only this step. [default: all]")] = None,
    as_json: AsJson = False,
) -> None:
    """Say where a profiled step's time went, and what is wrong."""
    from raysearch.report.traces import show_trace

    _show(api.trace(path, step=step), show_trace, as_json)


@app.command()
@with_options(*JOB, "features", "fix", *MODEL, "python", "setup", "resource")
def check(
    source: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]", help="The job, as for run, or a YAML file of cases to run alone."),
    ] = None,
    cases: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A YAML file of cases to add. Repeatable.")
    ] = None,
    measured: Annotated[
        Path | None, Option(metavar="DIR", help="An earlier work directory to compare speed and memory with.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**31, help="Of the inputs.")] = 0,
    work_dir: Annotated[str | None, Option(metavar="DIR", help="Where check.json and check.csv go.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Check that every device computes correctly and at full speed."""
    options["work_dir"] = work_dir
    outcome = api.check(source, cases=cases or (), earlier=measured, seed=seed, **options)
    from raysearch.report.checks import show_check

    _show(outcome.model_dump(mode="json") if as_json else outcome, show_check, as_json)
    raise typer.Exit(0 if outcome.passed else 1)


@app.command()
def report(
    work_dir: Annotated[
        str, Argument(metavar="WORK_DIR", help="Of a finished run or plan: a path or a URI.")
    ],
    as_json: AsJson = False,
) -> None:
    """Write the HTML report again."""
    page = api.report(work_dir)
    print(json.dumps({"report": page}) if as_json else printable(page))


@app.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    print(json.dumps(api.job_schema(), indent=2))


def _show(answer: Any, as_text: Callable[[Any, Any], None], as_json: bool) -> None:
    from raysearch.report.terminal import stdout_console

    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        as_text(stdout_console(), answer)


def _show_result(result: "Result", as_json: bool) -> None:
    from raysearch.report.terminal import show_result

    _show(result.model_dump(mode="json") if as_json else result, show_result, as_json)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def _termination_interrupts() -> Iterator[None]:
    """SIGTERM, which `ray job stop` sends, cleans up as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _suit_numpy() -> None:
    """The scorer makes many short-lived arrays of a few MiB, and multiplies only narrow matrices."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 nothing fits or a run failed, 2 bad input, 130 interrupted."""
    _suit_numpy()
    try:
        with _termination_interrupts():
            app(arguments, prog_name="raysearch")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            _say("interrupted. What had finished is in the journal, and the same command goes on from there.")
        return int(stop.code or 0)
    except RaysearchError as error:
        _say(f"error: {error}")
        return error.exit_status
    return 0
