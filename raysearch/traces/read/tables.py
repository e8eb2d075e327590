"""Ascend's CSV tables. Columns move between versions, so they are found by name."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from raysearch.errors import InputError
from raysearch.traces.events import (
    KERNEL,
    SAMPLE,
    UNKNOWN,
    Names,
    Operation,
    Totals,
    Trace,
)
from raysearch.traces.read.ascend import as_kernels
from raysearch.traces.read.clock import LONGEST_NS, nanoseconds
from raysearch.traces.read.columns import Growing, number, whole
from raysearch.traces.read.files import Advance, LimitError, blocks
from raysearch.traces.read.messages import hccl_call, is_hccl

MAX_LINE_BYTES = 2**20
_MIB = 2**20
_ROWS_AT_ONCE = 50_000
# msprof's own op_summary.csv is the kernel table under other names.
_OTHER_NAMES = (
    *(("opname", "name"), ("optype", "type"), ("tasktype", "acceleratorcore"), ("stepid", "step")),
    *(("taskstarttimeus", "starttimeus"), ("taskdurationus", "durationus")),
)
_ROUNDED = re.compile(r"\d[.,]?\d{0,11}E\+?1\d", re.IGNORECASE)


def _key(header: str) -> str:
    key = re.sub(r"[^a-z0-9]", "", header.lower())
    return dict(_OTHER_NAMES).get(key, key)


def _lines(path: Path, advance: Advance) -> Iterator[str]:
    rest = b""
    for block in blocks(path, advance):
        text = rest + block
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        rest = text[cut:]
        if len(rest) > MAX_LINE_BYTES:
            raise LimitError(f"{path} has a line over the limit of {MAX_LINE_BYTES // _MIB} MiB")
        yield from io.StringIO(text[:cut].decode(errors="replace").replace("\0", ""), newline=None)
    yield rest.decode(errors="replace").replace("\0", "")


class Sheet:
    def __init__(self, path: Path, advance: Advance) -> None:
        self.path, lines = path, _lines(path, advance)
        first = next((line for line in lines if line.strip(",; \t\n") and not line.startswith("sep=")), "")
        self._delimiter = max(",;\t", key=first.count)
        self._rows = self._parsed(chain([first], lines))
        self.columns = [_key(header) for header in next(self._rows, [])]
        self.warnings: list[str] = []

    def _parsed(self, lines: Iterator[str]) -> Iterator[list[str]]:
        try:
            yield from (row for row in csv.reader(lines, delimiter=self._delimiter) if any(row))
        except csv.Error as error:
            raise InputError(f"{self.path} is not a profiler's table: {error}") from error

    def has(self, *headers: str) -> bool:
        return all(_key(header) in self.columns for header in headers)

    def cells(self, *headers: str) -> Iterator[list[str]]:
        """These columns of each row, blank where there is none. A last row that is cut off is left out."""
        keys, width = list(map(_key, headers)), len(self.columns)
        places = [self.columns.index(key) if key in self.columns else -1 for key in keys]
        # A spreadsheet that separates cells with semicolons writes decimal commas.
        amounts = [i for i, header in enumerate(headers) if self._delimiter != "," and "Shapes" not in header]
        for row, following in _with_next(self._rows):
            if len(row) < width and following is None:
                self.warnings.append(f"{self.path} is cut off. It was read up to its last whole row.")
                return
            row += [""] * max(width + 1 - len(row), 1)
            cells = [row[place].strip() for place in places]
            for index in amounts:
                cells[index] = cells[index].replace(",", ".")
            yield cells


def _with_next(rows: Iterator[list[str]]) -> Iterator[tuple[list[str], list[str] | None]]:
    row = next(rows, None)
    while row is not None:
        following = next(rows, None)
        yield row, following
        row = following


def _kernels(sheet: Sheet, names: Names) -> Trace:
    kernels, rows, calls, untimed = Growing(KERNEL), [], [], 0
    described = ("Name", "Type", "Accelerator Core", "Input Shapes", "Input Data Types", "Input Formats")
    outputs = ("Output Shapes", "Output Data Types")
    for step_id, begin, duration, *cells in sheet.cells(
        "Step", "Start Time(us)", "Duration(us)", *described, *outputs
    ):
        start, lasts, step = nanoseconds(begin), nanoseconds(duration), whole(step_id)
        if _ROUNDED.fullmatch(begin):
            raise InputError(
                f"a spreadsheet has rounded the times in {sheet.path} to {begin}. Use the original."
            )
        if start == UNKNOWN or not 0 <= lasts < LONGEST_NS:
            untimed += 1
            continue
        operation = Operation(*("" if cell == "N/A" else cell for cell in cells))
        step = UNKNOWN if step is None else step
        if operation.core.upper() in ("HCCL", "COMMUNICATION") or is_hccl(operation.name):
            calls.append(hccl_call(operation.name, start, start + lasts)._replace(step=step))
        else:
            rows.append((start, start + lasts, UNKNOWN, UNKNOWN, names.operations[operation], step, 0))
        if len(rows) == _ROWS_AT_ONCE:
            kernels.add(np.array(rows, KERNEL))
            rows.clear()
    kernels.add(np.array(rows, KERNEL))
    kernels.add(as_kernels(calls, names))
    if untimed:
        sheet.warnings.append(f"{untimed:,} rows of {sheet.path} have no valid time")
    # The kernel that carries out a call is listed beside it.
    calls = [call for call in calls if not call.name.lower().endswith("kernel")]
    return Trace(names, kernels=kernels.table(), collectives=calls)


def _memory(sheet: Sheet, names: Names) -> Trace:
    allocated, reserved, process = [], [], []
    columns = ("Component", "Timestamp(us)", "Total Allocated(MB)", "Total Reserved(MB)", "Device Type")
    for component, moment, live, held, device in sheet.cells(*columns):
        if component == "APP":
            process.append((nanoseconds(moment), number(held) * _MIB))
        elif component in ("PTA", "MindSpore") and not device.startswith("CPU"):
            time = nanoseconds(moment)
            allocated.append((time, number(live) * _MIB))
            reserved.append((time, number(held) * _MIB))
    allocated_bytes, reserved_bytes, process_bytes = (
        np.array(x, SAMPLE) for x in (allocated, reserved, process)
    )
    return Trace(
        names, allocated_bytes=allocated_bytes, reserved_bytes=reserved_bytes, process_bytes=process_bytes
    )


def _allocations(sheet: Sheet, names: Names) -> Trace:
    allocated, reserved = [], []
    totals = ("Allocation Total Allocated(MB)", "Allocation Total Reserved(MB)")
    for name, moment, live, held in sheet.cells("Name", "Allocation Time(us)", *totals):
        # The graph engine's tensors come from an allocator of its own.
        if (time := nanoseconds(moment)) != UNKNOWN and not name.startswith("cann::"):
            allocated.append((time, number(live) * _MIB))
            reserved.append((time, number(held) * _MIB))
    return Trace(
        names, allocated_bytes=np.array(allocated, SAMPLE), reserved_bytes=np.array(reserved, SAMPLE)
    )


def _modules(sheet: Sheet, names: Names) -> Trace:
    most: dict[str, float] = defaultdict(float)
    for module, held in sheet.cells("Component", "Total Reserved(MB)"):
        most[module] = max(most[module], number(held) * _MIB)
    return Trace(names, module_bytes=dict(most))


def _steps(sheet: Sheet, names: Names) -> Trace:
    totals = {}
    for step, *times_us in sheet.cells("Step", "Computing", "Communication", "Overlapped", "Free"):
        found = whole(step)
        totals[UNKNOWN if found is None else found] = Totals(*(1000 * number(each) for each in times_us))
    return Trace(names, step_totals=totals)


def _calls(sheet: Sheet, names: Names) -> Trace:
    rows = sheet.cells("Level", "API Name", "Count", "Time(us)")
    # The runtime's level repeats the calls of the levels above it.
    totals = {name: (int(number(n)), 1000 * number(us)) for level, name, n, us in rows if level != "runtime"}
    return Trace(names, call_totals=totals)


_TABLES = (
    (("Name", "Start Time(us)", "Duration(us)"), _kernels),
    (("Component", "Total Allocated(MB)"), _memory),
    (("Size(KB)", "Allocation Time(us)"), _allocations),
    (("Component", "Total Reserved(MB)"), _modules),
    (("Computing", "Communication", "Overlapped", "Free"), _steps),
    (("API Name", "Count", "Time(us)"), _calls),
)


def read_table(path: Path, names: Names, advance: Advance) -> Trace:
    """Which table it is follows from its columns."""
    sheet = Sheet(path, advance)
    for headers, read in _TABLES:
        if sheet.has(*headers):
            return replace(read(sheet, names), device="npu", warnings=tuple(sheet.warnings))
    raise InputError(
        f"{path} is not a profiler trace: it is not JSON or SQLite, and lacks a kernel table's columns "
        "Name, Start Time(us) and Duration(us)"
    )
