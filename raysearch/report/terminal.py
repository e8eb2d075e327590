"""Results as text."""

import json
import shlex
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raysearch.journal.records import Estimate
from raysearch.journal.result import Candidate, DaysAndCost, Explained, Result
from raysearch.printable import printable
from raysearch.report import planning
from raysearch.report.wording import (
    basis_sentence,
    changes,
    figure,
    fit,
    fit_of,
    gain_sentence,
    interval,
    job_sentence,
    limit_sentence,
    set_aside_lines,
    split_sentence,
    verdict,
)

_PROXIES = {"fewer_replicas": "fewer replicas", "fewer_stages": "fewer stages", "one_rank": "one rank"}
_WIDTH_OFF_A_TERMINAL = 200
# `layers` counts the kinds that the model lists layer by layer.
_NOT_IN_THE_TABLE = ("notes", "model.mixers", "model.mlps")


def stdout_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_OFF_A_TERMINAL
    return console


def print_line(console: Console, text: str = "") -> None:
    console.print(printable(text), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """The first columns are text, and the others numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, header in enumerate(headers):
        grid.add_column(Text(header), justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def _row(number: str, candidate: Candidate, own: bool) -> list[str]:
    run, memory = candidate.seen, figure(candidate.predicted.peak_allocated_gib)
    measured: str = run.status if run else ""
    if run and run.step_time_s:
        spread = (
            "(recorded)" if candidate.recorded else f"±{(run.step_time_stdev_s or 0) / run.step_time_s:.0%}"
        )
        measured = f"{figure(run.step_time_s)} {spread}" + (f", {run.runs} runs" if run.runs > 1 else "")
    if run and run.peak_allocated_gib:
        memory += f" / {figure(run.peak_allocated_gib)}"
    if candidate.agreement and candidate.agreement.verdict == "diverges":
        measured += " diverges"
    if run and run.crop:
        measured += f" (proxy run: {_PROXIES[run.crop.kind]})"
    return [
        "tie" if candidate.ties_with_best else number,
        str(candidate.layout) + " (yours)" * own,
        interval(candidate.predicted),
        measured,
        figure(candidate.tokens_per_s) if candidate.tokens_per_s else "",
        f"{candidate.mfu:.1%}" if candidate.mfu else "",
        memory,
        fit_of(candidate),
    ]


def _comparison(pair: Sequence[Explained]) -> Table:
    first, second = pair
    rows = []
    for unit, left, right in (
        ("s", first.seconds, second.seconds),
        ("GiB", first.memory_gib, second.memory_gib),
    ):
        parts = [(name, left[name], right[name]) for name in left if left[name] + right[name] > 1e-6]
        for name, a, b in [*parts, ("total", sum(left.values()), sum(right.values()))]:
            rows.append([f"{name}, {unit}", f"{a:.3f}", f"{b:.3f}", f"{b - a:+.3f}"])
    a, b = (each.predicted.host_memory_gib or 0 for each in pair)
    if a or b:
        rows.append(["on a node's host, GiB", f"{a:.3f}", f"{b:.3f}", f"{b - a:+.3f}"])
    rows.append(["verdict, GiB", *(fit(each.predicted) for each in pair), ""])
    return table(["", str(first.layout), str(second.layout), "change"], rows)


def show_result(console: Console, result: Result) -> None:
    job, hardware = result.job, result.job.hardware

    say = partial(print_line, console)
    say(job_sentence(result))
    say()
    headers = ["#", "layout", "predicted s (90%)", "measured s", "tokens/s", "MFU", "peak GiB", "verdict"]
    own = result.baseline and result.baseline.candidate
    rows = [
        _row(str(n), each, bool(own and own.layout == each.layout))
        for n, each in enumerate(result.candidates, 1)
    ]
    unlisted = [own] if own and own.layout not in (each.layout for each in result.candidates) else []
    rows += [_row("", each, own=True) for each in unlisted]
    if any(candidate.seen for candidate in (*result.candidates, *unlisted)):
        headers[-2] += " predicted / measured"
    else:
        headers, *rows = ([*row[:3], *row[4:]] for row in [headers, *rows])
    for header, shown in (("days", figure), ("cost", planning.short)):
        if any(values := [getattr(each, header) for each in (*result.candidates, *unlisted)]):
            headers.append(header)
            rows = [[*row, shown(value) if value else ""] for row, value in zip(rows, values, strict=True)]
    console.print(table(headers, rows, text_columns=2))
    if result.comparison:
        say()
        console.print(_comparison(result.comparison))
    if result.sizes:
        say()
        console.print(table(*planning.sizes_table(result), text_columns=2))
        for line in planning.sizes_lines(result):
            say(line)
    say()
    for candidate in (*result.candidates, *unlisted):
        if (run := candidate.measured) and run.cause:
            say(f"{candidate.layout} failed ({run.status}): {run.cause}. Log: {run.log}")
        if (agreement := candidate.agreement) and agreement.verdict == "diverges":
            say(f"{candidate.layout} trains differently, so it cannot win: {agreement.reason}.")
        if trace := candidate.traced:
            say(
                f"{candidate.layout}: memory confirmed. A shape-only step of the built-in trainer peaks at "
                f"{figure(trace.peak_allocated_gib)} GiB, and {figure(trace.described_gib)} were expected."
            )
    for proxy in result.failed_proxy_runs:
        say(f"The proxy run of {proxy.what} failed ({proxy.status}): {proxy.cause}. Log: {proxy.log}")
    for note in result.notes:
        say(f"Note: {note}")
    for line in set_aside_lines(result):
        say(f"Set aside: {line}")
    say(limit_sentence(result))
    say(basis_sentence(result.basis, hardware.name, job.devices > hardware.devices_per_node))
    say(verdict(result))
    if result.baseline and result.has_winner:
        say(gain_sentence(result.baseline))
    if days := planning.days_sentence(result):
        say(days)
    if split := result.split:
        say(split_sentence(split))
    if script := result.script:
        for line in ("", *changes(script)):
            say(line)
        for line in script.by_hand:
            say(f"Change by hand: {line}")
        if script.checkpoint_warning:
            say(f"Warning: {script.checkpoint_warning}")
        if script.diff and result.work_dir:
            say(f"Launch it with {result.work_dir}/best.sh")
        elif script.diff:
            say("--work-dir DIR writes best.sh")
    elif result.has_winner:
        say()
        say("  " + shlex.join(result.candidates[0].args))
    if result.mm_model and not result.script:
        say(f"  In MindSpeed-MM's model JSON: {json.dumps(result.mm_model)}")
        if "dist_config" in result.mm_model:
            say("  MindSpeed's dist_train accepts only InternVL. For other models: --fix placement=pipeline")
    if result.work_dir:
        say()
        say(f"Results are in {result.work_dir}. The report is report.html.")


def show_predictions(console: Console, predictions: Sequence[dict[str, Any]]) -> None:
    rows = []
    for row in predictions:
        if "refused" in row:
            rows.append([row["run_id"], f"refused: {row['refused']}", "", "", ""])
        else:
            estimate = Estimate(**{name: row[name] for name in Estimate.model_fields})
            remark = "not modelled: " + ", ".join(row["not_modelled"]) if row["not_modelled"] else ""
            peak = figure(estimate.peak_allocated_gib)
            rows.append([row["run_id"], remark, interval(estimate), peak, fit(estimate)])
    headers = ["run", "", "step s (90%)", "peak GiB", "verdict"]
    planned = [
        DaysAndCost(**{name: row.get(name) for name in DaysAndCost.model_fields}) for row in predictions
    ]
    for header, shown in (("days (90%)", planning.days_interval), ("cost (90%)", planning.cost_interval)):
        if any(cells := list(map(shown, planned))):
            headers.append(header)
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    console.print(table(headers, rows, text_columns=2))
    if any(each.days for each in planned):
        print_line(console, planning.LEFT_OUT)


def show_inspection(console: Console, understood: dict[str, Any]) -> None:
    def lines(fields: dict[str, Any], prefix: str = "") -> Iterable[list[str]]:
        for name, value in fields.items():
            if isinstance(value, dict):
                yield from lines({key: part for key, part in value.items() if part}, f"{prefix}{name}.")
            elif prefix + name in _NOT_IN_THE_TABLE:
                continue
            elif isinstance(value, list | tuple):
                yield [prefix + name, " ".join(map(str, value)) or "none"]
            elif value is None:
                yield [prefix + name, "not given"]
            else:
                yield [prefix + name, f"{value:,}" if name == "parameters" else str(value)]

    console.print(table(["field", "value"], lines(understood), text_columns=2))
    for note in understood["notes"]:
        print_line(console, f"Note: {note}")


def _kind(probe: dict[str, Any]) -> str:
    return "proxy run" if probe["kind"] == "crop" else str(probe["kind"])


def show_dry_run(console: Console, foreseen: dict[str, Any]) -> None:
    rows = [[_kind(each), each["what"], figure(each["device_seconds"])] for each in foreseen["probes"]]
    console.print(table(["kind", "what", "device-seconds"], rows, text_columns=2))
    lines = [
        f"\n{_kind(each)}, {each['what']}:\n  {each['command']}"
        for each in foreseen["probes"]
        if each["kind"] in ("crop", "trial")
    ]
    lines += ["", *(f"Note: {note}" for note in foreseen["notes"])]
    lines += [f"In all about {figure(foreseen['device_hours'])} device-hours. Nothing was started."]
    for line in "\n".join(lines).split("\n"):
        print_line(console, line)
