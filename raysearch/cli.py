"""The command line: arguments in, text or JSON out. A command imports only what it needs, to start fast."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from raysearch.errors import InputError, RaysearchError

if TYPE_CHECKING:
    from raysearch.inputs.request import Request
    from raysearch.journal.result import Result

_INTERRUPTED = 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

app = typer.Typer(
    help="Find the fastest parallel layout that fits, for Megatron-LM and MindSpeed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_INPUT = "A YAML job file, or a Hugging Face config: its file, its folder or its hub name."
Input = Annotated[str, Argument(metavar="INPUT", help=_INPUT)]
Devices = Annotated[str | None, Option(metavar="N", help="The target world size. plan compares N,N,...")]
PerNode = Annotated[int | None, Option(metavar="N", min=1, help="Devices in one node.")]
HardwareName = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE", help="cpu, a100, h100, h200, b200, ascend-910b, ascend-910c, or a YAML file."
    ),
]
MemoryGib = Annotated[float | None, Option(metavar="X", help="Memory of one device.")]
SeqLength = Annotated[int | None, Option(metavar="N", help="Tokens in a sequence.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Sequences in an optimizer step.")]
Dtype = Annotated[
    str | None, Option(metavar="NAME", help="fp32, bf16 or fp16. [default: bf16; fp32 on a CPU]")
]
Framework = Annotated[
    str | None, Option(metavar="NAME", help="megatron or mindspeed. [default: by hardware]")
]
Fix = Annotated[
    list[str] | None, Option(metavar="DIM=A,B", help="Limit a dimension, as in tp=2,4. Repeatable.")
]
Compare = Annotated[
    list[str] | None,
    Option(metavar="LAYOUT", help="Explain a layout such as 'tp=8 pp=2' beside the winner, or give two."),
]
Measured = Annotated[
    list[str] | None, Option(metavar="PATH", help="A run table or an earlier work directory. Repeatable.")
]
Confirm = Annotated[
    int | None,
    Option(metavar="K", help="Confirm K finalists' memory with a shape-only step of megatron-core."),
]
Top = Annotated[int | None, Option(metavar="K", help="Candidates to list. [default: 10]")]
WorkDir = Annotated[str | None, Option(metavar="DIR", help="Where the results go: a path or a URI.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]


@app.command()
def run(
    source: Annotated[
        str | None, Argument(metavar="[INPUT]", help=f"{_INPUT} [default: raysearch.yaml, else an example]")
    ] = None,
    devices: Devices = None,
    devices_per_node: PerNode = None,
    hardware: HardwareName = None,
    memory_gib: MemoryGib = None,
    seq_length: SeqLength = None,
    global_batch_size: BatchSize = None,
    dtype: Dtype = None,
    framework: Framework = None,
    fix: Fix = None,
    compare: Compare = None,
    measured: Measured = None,
    validate: Annotated[
        int | None, Option(metavar="K", help="At most K candidates really run. [default: 3]")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="At most this long (45m, 2h), or these device-hours (8dh).")
    ] = None,
    max_nodes: Annotated[
        int | None, Option(metavar="N", help="Use, and let the autoscaler add, at most N nodes.")
    ] = None,
    resource: Annotated[
        str | None, Option(metavar="NAME", help="Ray's name for the devices. [default: NPU, GPU or CPU]")
    ] = None,
    confirm: Confirm = None,
    top: Top = None,
    work_dir: WorkDir = None,
    as_json: AsJson = False,
) -> None:
    """Profile this cluster, fit the predictors, search, and really run the best candidates."""
    arguments = dict(locals())
    from raysearch.inputs.request import default_input
    from raysearch.report.progress import Progress

    progress = Progress()
    if source is None:
        arguments["source"], which = default_input()
        progress.say(which)
    request, notes = _request(arguments)
    with _without_rays_output():
        from raysearch.run import run

        result = run(request, notes, progress)
    _show(result, as_json)
    if result.every_run_failed:
        raise RaysearchError("every candidate that was run failed. The result names each cause and its log.")


@app.command()
def plan(
    source: Input,
    devices: Devices = None,
    devices_per_node: PerNode = None,
    hardware: HardwareName = None,
    memory_gib: MemoryGib = None,
    seq_length: SeqLength = None,
    global_batch_size: BatchSize = None,
    dtype: Dtype = None,
    framework: Framework = None,
    fix: Fix = None,
    compare: Compare = None,
    measured: Measured = None,
    confirm: Confirm = None,
    top: Top = None,
    work_dir: WorkDir = None,
    as_json: AsJson = False,
) -> None:
    """Rank layouts with no cluster, from a preset and whatever --measured adds."""
    request, notes = _request(locals())
    from raysearch.plan import plan

    _show(plan(request, notes), as_json)


@app.command()
def predict(
    table: Annotated[Path, Argument(metavar="TABLE", help="A run table: .csv or .xlsx.")],
    hardware: HardwareName = None,
    devices_per_node: PerNode = None,
    memory_gib: MemoryGib = None,
    measured: Measured = None,
    as_json: AsJson = False,
) -> None:
    """Predict time and memory for each row of a run table."""
    from raysearch.inputs.request import read_hardware
    from raysearch.predict import predict
    from raysearch.report.terminal import show_predictions, stdout_console

    if memory_gib is not None and not 0 < memory_gib < 1e9:
        raise InputError(f"--memory-gib is {memory_gib}: should be a positive number")
    device = read_hardware(hardware) if hardware else None
    answer = predict(table, device, [Path(path) for path in measured or ()], devices_per_node, memory_gib)
    if as_json:
        print(json.dumps(answer.rows, indent=2))
    else:
        show_predictions(stdout_console(), answer.rows)
    for note in answer.notes:
        _say(note)


@app.command()
def inspect(
    source: Input,
    devices: Devices = None,
    seq_length: SeqLength = None,
    global_batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> None:
    """Show what was understood of an input."""
    request, notes = _request(locals())
    from raysearch.inspection import inspect
    from raysearch.report.terminal import show_inspection, stdout_console

    if as_json:
        print(json.dumps(inspect(request, notes), indent=2))
    else:
        show_inspection(stdout_console(), inspect(request, notes))


def _request(arguments: dict[str, Any]) -> tuple["Request", tuple[str, ...]]:
    """A command's arguments are named as the job file's keys, apart from these four."""
    from raysearch.inputs.request import read_request

    flags = {name: value for name, value in arguments.items() if name != "as_json"}
    source, fix, compare = flags.pop("source"), flags.pop("fix", None), flags.pop("compare", None)
    return read_request(source, flags, fix or (), compare or ())


def _show(result: "Result", as_json: bool) -> None:
    from raysearch.report.terminal import show_result, stdout_console

    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        show_result(stdout_console(), result)


def _say(text: str) -> None:
    print("".join(c if c.isprintable() else " " for c in text), file=sys.stderr)


@contextmanager
def _without_rays_output() -> Iterator[None]:
    """Ray prints pages about a node that dies, and of that raysearch says what matters in a line."""
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        yield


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
