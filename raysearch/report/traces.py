"""A profile's analysis as text."""

from functools import partial
from typing import Any

from rich.console import Console

from raysearch.report.terminal import print_line, table
from raysearch.report.wording import figure

_RANKS_IN_DETAIL, _OPERATORS, _MOST_STEPS, _WIDEST = 2, 8, 64, 60


def _ms(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds / 1e3:,.1f}"


def _some(value: float | None) -> str:
    return figure(value) if value else ""


def show_trace(console: Console, document: dict[str, Any]) -> None:
    say = partial(print_line, console)
    ranks, times = document["ranks"], ("compute", "communication", "overlap", "idle")
    memory = ("peak_allocated", "peak_reserved", "outside_allocator")
    by_step = sum(len(rank["steps"]) for rank in ranks) <= _MOST_STEPS
    rows = [
        [
            str(rank["rank"]),
            str(step.get("step") if step.get("step") is not None else "all"),
            *(_ms(step[f"{name}_us"]) for name in times),
            *(_some(rank[f"{name}_mib"]) for name in memory),
        ]
        for rank in ranks
        for step in (rank["steps"] if by_step else []) or [rank]
    ]
    headers = [
        "rank",
        "step",
        *(f"{name} ms" for name in times),
        "allocated MiB",
        "reserved MiB",
        "outside MiB",
    ]
    console.print(table(headers, rows, text_columns=2))
    fullest = max(ranks, key=lambda rank: sum(rank["outside_by_module_mib"].values()))
    if modules := sorted(fullest["outside_by_module_mib"].items(), key=lambda item: -item[1]):
        parts = ", ".join(f"{name} {figure(size)}" for name, size in modules)
        say(f"MiB outside the allocator on rank {fullest['rank']}: {parts}")

    busiest = sorted(ranks, key=lambda rank: (not rank["operators"], -(rank["compute_us"] or 0)))
    for rank in list({each["stage"]: each for each in reversed(busiest)}.values())[::-1][:_RANKS_IN_DETAIL]:
        operators = [
            [
                op["name"][:_WIDEST],
                op["shapes"][:_WIDEST],
                str(op["calls"]),
                _ms(op["time_us"]),
                _some(op["tflops"]),
            ]
            for op in rank["operators"][:_OPERATORS]
        ]
        calls = [
            [
                each["group"] or "?",
                each["kind"],
                str(each["calls"]),
                _ms(each["time_us"]),
                *(
                    "~" * (each["estimated"] and each[n] is not None) + _ms(each[n])
                    for n in ("transfer_us", "wait_us")
                ),
                _some(each["gb_per_s"]),
            ]
            for each in rank["collectives"][:_OPERATORS]
        ]
        for headers, rows in (
            ([f"rank {rank['rank']}: operator", "shapes", "calls", "ms", "TFLOP/s"], operators),
            (
                [
                    f"rank {rank['rank']}: group",
                    "collective",
                    "calls",
                    "ms",
                    "transfer ms",
                    "wait ms",
                    "GB/s",
                ],
                calls,
            ),
        ):
            if rows:
                say()
                console.print(table(headers, rows, text_columns=2))
    say()
    for number, finding in enumerate(document["findings"], 1):
        where = ", ".join(map(str, finding["ranks"][:8])) + ", ..." * (len(finding["ranks"]) > 8)
        say(f"{number}. {_ms(finding['cost_us'])} ms, rank {where}: {finding['evidence']}.")
        say(f"   {finding['remedy']}.")
    if not document["findings"]:
        say("No rule found anything wrong.")
    for warning in document["warnings"]:
        say(f"Warning: {warning}")
