"""--measured: run tables and earlier work directories, as measurements."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from raysearch.errors import InputError
from raysearch.inputs.run_table import TableRun, parse_run, read_rows
from raysearch.inputs.sheet import CellError
from raysearch.job import Hardware
from raysearch.job.presets import PRESETS, preset_named_in
from raysearch.journal.records import Measurement, Setup, TrainingProbe
from raysearch.journal.store import JOURNAL_NAME, read_journal

MAX_RUNS = 3_000


def read_measured(
    paths: Sequence[Path], hardware: Hardware, setup: Setup | None = None
) -> tuple[list[Measurement], tuple[str, ...]]:
    """What holds for this hardware, and notes on what was left out. `setup` narrows journals to one."""
    measurements: list[Measurement] = []
    notes = []
    for path in paths:
        is_journal = path.is_dir() or path.suffix == ".jsonl"
        found, left_out = _journal(path, hardware, setup) if is_journal else _table(path, hardware)
        measurements += found
        if left_out:
            total = len(found) + len(left_out)
            reasons = "; ".join(list(dict.fromkeys(left_out))[:3])
            notes.append(f"{len(left_out)} of the {total} records in {path} were left out: {reasons}")
    if (runs := sum(isinstance(m.probe, TrainingProbe) for m in measurements)) > MAX_RUNS:
        raise InputError(f"--measured holds {runs:,} usable runs, and the limit is {MAX_RUNS:,}")
    return measurements, tuple(notes)


def _is_other_device(device_name: str | None, hardware: Hardware) -> bool:
    """Only a name that is plainly another preset's counts. The user's own hardware may be called anything."""
    named = preset_named_in(device_name or "")
    return bool(
        named
        and (named.device != hardware.device or (hardware.name in PRESETS and named.name != hardware.name))
    )


def _journal(path: Path, hardware: Hardware, setup: Setup | None) -> tuple[list[Measurement], list[str]]:
    file = path / JOURNAL_NAME if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{path} is neither a run table nor a work directory with a {JOURNAL_NAME}")
    records = [record.replace(proposal=None) for record in read_journal(file)]
    fitting = Counter(
        record.setup
        for record in records
        if record.setup.device == hardware.device and not _is_other_device(record.setup.device_name, hardware)
    )
    wanted = setup or max(fitting, key=fitting.__getitem__, default=None)
    others = [record.setup for record in records if record.setup != wanted]
    reasons = [f"measured on {s.busy_devices} x {s.device_name} with {s.software}" for s in others]
    return [record for record in records if record.setup == wanted], reasons


def as_measurement(run: TableRun, hardware: Hardware) -> Measurement:
    """Raises CellError with the reason if the row teaches nothing about this hardware."""
    if _is_other_device(run.device, hardware):
        raise CellError(f"measured on {run.device}, not on {hardware.name}")
    if run.not_modelled:
        raise CellError(f"run with {run.not_modelled[0]}, which is not modelled")
    if (outcome := run.outcome()) is None:
        raise CellError("the run failed for an unknown reason, or has no measurement")
    per_node = run.devices_per_node or hardware.devices_per_node
    return Measurement(
        setup=Setup(device=hardware.device, device_name=run.device or "", software="", busy_devices=per_node),
        probe=TrainingProbe(
            workload=run.workload, layout=run.layout, devices_per_node=per_node, memory_gib=run.memory_gib
        ),
        outcome=outcome,
    )


def _table(path: Path, hardware: Hardware) -> tuple[list[Measurement], list[str]]:
    found, reasons = [], []
    for row in read_rows(path):
        try:
            found.append(as_measurement(parse_run(row), hardware))
        except CellError as error:
            reasons.append(str(error))
    return found, reasons
