"""`raysearch predict`: time and memory for each row of a run table, or each run in some logs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.inputs.log_files import is_log
from raysearch.inputs.logged_runs import probe_of
from raysearch.inputs.logs import Logs, read_logs
from raysearch.inputs.measured import ignored_columns_note, learned_from, read_measured
from raysearch.inputs.run_table import TableRun, parse_run, read_rows, run_id
from raysearch.inputs.sheet import CellError, Row
from raysearch.job import Hardware, Workload
from raysearch.job.layouts import Layouts
from raysearch.job.lengths import tokens_per_step
from raysearch.job.planning import Planning
from raysearch.job.precision import require_precision
from raysearch.job.presets import PRESETS, chip_named_in
from raysearch.journal.records import Estimate, TrainingProbe
from raysearch.journal.result import DaysAndCost, SetAside
from raysearch.report.wording import basis_sentence
from raysearch.search.days import NO_TOKENS, days_and_cost, no_price
from raysearch.search.results import basis


@dataclass(frozen=True)
class Predictions:
    rows: list[dict[str, Any]]
    """In the table's order: a run_id with an estimate's fields, or with `refused`."""
    notes: list[str]
    set_aside: list[SetAside]
    """What --measured held that was used for no row."""


class _Asked(NamedTuple):
    hardware: Hardware
    run: TableRun | TrainingProbe
    not_modelled: tuple[str, ...]


def estimate_runs(estimator: Estimator, runs: Sequence[TableRun | TrainingProbe]) -> list[Estimate]:
    """Rows of one workload are costed together."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[run.workload, run.devices_per_node, run.memory_gib].append(index)
    estimates: dict[int, Estimate] = {}
    for (workload, per_node, memory_gib), indices in groups.items():
        costs = estimator.costs(workload, Layouts.of(runs[index].layout for index in indices), per_node)
        estimates.update(zip(indices, estimator.estimates(costs, memory_gib), strict=True))
    return [estimates[index] for index in range(len(runs))]


def _hardware_named_in(row: Row, device_name: str, notes: list[str]) -> Hardware:
    """Its preset, with a note if that is only a close relative's."""
    chip = chip_named_in(device_name)
    if chip is None or chip.likeness == "far":
        raise CellError(f"{row.where('device')} names none of {', '.join(PRESETS)}. Pass --hardware.")
    if chip.likeness != "exact":
        notes.append(f"there is no preset for {device_name}, so its rows assume {chip.preset.name}")
    return chip.preset


def _in_table(
    table: Path,
    hardware: Hardware | None,
    per_node: int | None,
    memory_gib: float | None,
    features: tuple[str, ...],
    notes: list[str],
) -> Iterator[tuple[str, _Asked | str]]:
    """Each run's name, with what to predict or with why it is refused."""
    rows = read_rows(table)
    notes += ignored_columns_note(table, rows)
    # As other options do, --precision overrides its column.
    cells = dict(word.split("=", 1) for word in features if word.startswith("precision="))
    for row in rows:
        try:
            run = parse_run(replace(row, cells=row.cells | cells), features).overridden(per_node, memory_gib)
            device = hardware or _hardware_named_in(row, run.device or "", notes)
            require_precision(device, run.workload.precision)
            yield run_id(row), _Asked(run.network_of(device), run, run.not_modelled)
        except (CellError, InputError) as error:
            yield run_id(row), str(error)


def _in_logs(logs: Logs, hardware: Hardware) -> Iterator[tuple[str, _Asked | str]]:
    (path,) = logs.paths
    folder = path if path.is_dir() else path.parent
    for name, run in logs.runs.items():
        try:
            probe = probe_of(run, logs.beside, hardware, is_measured=False)
            asked: _Asked | str = _Asked(hardware, probe, probe.workload.stack.unmodelled)
            if box := probe.workload.stack.black_box:
                asked = f"it is a black box, as {box.reason}. Give its script to `raysearch run`"
        except InputError as error:
            asked = str(error)
        yield name.removeprefix(f"{folder}/"), asked


def _days_of(asked: _Asked, estimate: Estimate, planning: Planning) -> DaysAndCost:
    if not planning.tokens:
        return DaysAndCost()
    seconds = estimate.step_time_s * planning.tokens / tokens_per_step(asked.run.workload)
    return days_and_cost(
        seconds, estimate, asked.run.layout.world_size, planning.price_of(asked.hardware.name)
    )


def predict(
    table: Path,
    hardware: Hardware | None = None,
    measured: Sequence[Path] = (),
    devices_per_node: int | None = None,
    memory_gib: float | None = None,
    features: tuple[str, ...] = (),
    planning: Planning | None = None,
) -> Predictions:
    """The arguments override the table's device, devices_per_node and device_memory_gib columns.

    `features` are added to every run's own.
    """
    planning = planning or Planning()
    notes = [NO_TOKENS] if planning.price and not planning.tokens else []
    if is_log(table):
        if not hardware:
            raise InputError(f"a log does not name its device. Pass --hardware: one of {', '.join(PRESETS)}")
        # As for `plan`, so that the logs of --measured are taken to be of the same nodes.
        overrides = {"devices_per_node": devices_per_node, "memory_gib": memory_gib}
        hardware = hardware.replace(**{name: v for name, v in overrides.items() if v})
        logs = replace(read_logs([table]), beside={"features": features})
        questions = list(_in_logs(logs, hardware))
        # A log is evidence too. Other logs are read together with it, as they may be its other nodes.
        records = read_measured([table if any(map(is_log, measured)) else logs, *measured])
    else:
        questions = list(_in_table(table, hardware, devices_per_node, memory_gib, features, notes))
        records = read_measured(measured)
    answers: list[dict[str, Any]] = [{"run_id": name} for name, _ in questions]
    # Rows with features that are not modelled learn as a job of their own would.
    groups: dict[tuple[Hardware, Workload | None, str | None], dict[int, _Asked]] = defaultdict(dict)
    for index, (_, asked) in enumerate(questions):
        if isinstance(asked, str):
            answers[index]["refused"] = asked
        else:
            job = asked.run.workload if records and asked.not_modelled else None
            narrow: str | None = asked.run.workload.precision if asked.run.workload.is_narrow else None
            groups[asked.hardware, job, narrow][index] = asked

    times_set_aside = Counter[str]()
    reasons: dict[str, SetAside] = {}
    for (device, job, narrow), group in groups.items():
        runs = [asked.run for asked in group.values()]
        precision = narrow or runs[0].workload.dtype
        learned = learned_from(records, device, job, precision=precision)
        estimator = Estimator(device, precision, learned.measurements)
        notes += [*learned.notes, basis_sentence(basis(estimator), device.name)]
        notes += no_price(planning, device)
        unused = {each.name: each for each in learned.set_aside}
        times_set_aside.update(unused.keys())
        reasons = unused | reasons
        rests_on = "measured" if learned.measurements else "preset"
        for (index, asked), estimate in zip(group.items(), estimate_runs(estimator, runs), strict=True):
            answers[index] |= estimate.model_dump() | {
                **_days_of(asked, estimate, planning).model_dump(),
                "basis": rests_on,
                "not_modelled": list(asked.not_modelled),
            }
    set_aside = [reasons[name] for name, times in times_set_aside.items() if times == len(groups)]
    return Predictions(answers, list(dict.fromkeys(notes)), set_aside)
