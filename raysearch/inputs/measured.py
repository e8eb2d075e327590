"""--measured: logs, run tables, earlier work directories and profiles, as measurements."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from raysearch.cost.evidence import teaches
from raysearch.cost.own_runs import job_key
from raysearch.errors import InputError
from raysearch.inputs.log_files import is_log
from raysearch.inputs.logged_runs import outcome_of, probe_of
from raysearch.inputs.logs import Logs, read_logs, says_its_job
from raysearch.inputs.plausible import why_implausible
from raysearch.inputs.run_table import TableRun, ignored_columns, parse_run, read_rows, run_id
from raysearch.inputs.sheet import CellError, Row
from raysearch.job import Hardware, Workload
from raysearch.job.job import default_dtype
from raysearch.job.presets import PRESETS, as_fast, chip_named_in, family_of, preset_for
from raysearch.journal.records import Failure, Measurement, Outcome, RecordedRun, Setup, TrainingProbe
from raysearch.journal.result import SetAside, TraceFinding
from raysearch.journal.store import JOURNAL_NAME, read_journal
from raysearch.space.rules import why_illegal
from raysearch.traces import learning
from raysearch.traces.analysis import Analysis, analysed

MAX_RUNS = 3_000
_ONLY_SCRIPTS_SAY = ("features", "unmodelled", "ignored", "npu_kernels", "unfused", "latent_head_multiple")
_KERNEL_TABLE = re.compile("kernel_details|op_summary")


class Learned(NamedTuple):
    measurements: list[Measurement]
    notes: tuple[str, ...]
    """On what was left out, and what was assumed of the rest."""
    findings: tuple[TraceFinding, ...]
    set_aside: tuple[SetAside, ...] = ()


Records = list[Measurement] | Analysis | tuple[Row, ...] | Logs
"""A journal, a profile, a run table or logs."""
Item = Measurement | SetAside | str
"""What a source gives. Text is a note."""


def read_measured(given: Sequence[Path | Logs]) -> dict[Path | Logs, Records]:
    """This needs no hardware, so a bad or a large file is dealt with before any device is held."""
    log_paths = [each for each in given if isinstance(each, Path) and is_log(each)]
    sources: dict[Path | Logs, Records] = {}
    for each in [*given, read_logs(log_paths)] if log_paths else given:
        if isinstance(each, Logs):
            sources[each] = each
            for folder in filter(Path.is_dir, each.paths):
                # Profiles and journals are often kept beside a log.
                with suppress(InputError):
                    sources[folder] = _read(folder)
        elif each not in log_paths:
            sources[each] = _read(each)
    return sources


def _read(path: Path) -> Records:
    if path.suffix == ".jsonl" or (path / JOURNAL_NAME).exists():
        file = path / JOURNAL_NAME if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"{file} does not exist")
        return read_journal(file)
    if path.is_dir() or path.suffix in (".json", ".gz", ".db") or _KERNEL_TABLE.match(path.name):
        return analysed(path)
    return tuple(read_rows(path))


def learned_from(
    sources: Mapping[Path | Logs, Records],
    hardware: Hardware,
    workload: Workload | None = None,
    setup: Setup | None = None,
    precision: str | None = None,
    only_named: bool = False,
) -> Learned:
    """What holds for this hardware. `setup` narrows journals to one.

    A profile's stages and memory count only if it is of this `workload`'s model, and a run with features that
    are not modelled only if the workload has them too. A run in FP8 or FP4 counts only if that is the
    workload's precision, or else this `precision`. With `only_named`, what does not name this hardware is
    not taken to be of it.
    """
    learner = _Learner(hardware, workload, setup, workload.precision if workload else precision, only_named)
    measurements, notes, set_aside = list[Measurement](), list[str](), list[SetAside]()
    findings = []
    for path, content in sources.items():
        items = list(learner.items(str(path), content))
        found = [item for item in items if isinstance(item, Measurement)]
        unused = [item for item in items if isinstance(item, SetAside)]
        measurements += found
        set_aside += unused
        notes += dict.fromkeys(item for item in items if isinstance(item, str))
        if isinstance(content, Analysis):
            findings += findings_of(content, str(path))
        total = len(found) + len(unused) if isinstance(content, Analysis) else _count(content)
        if total > len(found):
            reasons = "; ".join(list(dict.fromkeys(each.reason for each in unused))[:3])
            notes.append(f"{total - len(found)} of the {total} records in {path} were left out: {reasons}")
    if (runs := sum(isinstance(m.probe, TrainingProbe) for m in measurements)) > MAX_RUNS:
        raise InputError(f"--measured holds {runs:,} usable runs, and the limit is {MAX_RUNS:,}")
    return Learned(measurements, tuple(notes), tuple(findings), tuple(set_aside))


def _count(content: Sequence[object] | Logs) -> int:
    return len(content.runs if isinstance(content, Logs) else content)


def findings_of(analysis: Analysis, source: str) -> list[TraceFinding]:
    return [
        TraceFinding(kind=each.kind, message=each.message, cost_us=each.cost_ns / 1e3, source=source)
        for each in analysis.findings
    ]


def ignored_columns_note(path: object, rows: Sequence[Row]) -> list[str]:
    columns = ", ".join(ignored_columns(rows))
    return [f"these columns of {path} are not known, and were ignored: {columns}"] if columns else []


def as_measurement(run: TableRun, hardware: Hardware, setup: Setup | None = None) -> Measurement:
    """Raises CellError with the reason if the row teaches nothing about this hardware."""
    return _Learner(hardware, None, setup).row(run)


def _at_the_jobs_batch(out_of_memory: TrainingProbe, job: Workload) -> TrainingProbe:
    """The global batch bears on memory only through the micro-batches that a pipeline has in flight."""
    layout, batch = out_of_memory.layout, job.global_batch_size
    workload = out_of_memory.workload.replace(global_batch_size=batch)
    samples = layout.dp * layout.micro_batch_size
    fills_the_pipeline = samples * layout.stages * min(layout.vpp, 2)
    is_as_full = batch >= min(out_of_memory.workload.global_batch_size, fills_the_pipeline)
    is_the_job = job_key(workload) == job_key(job) and not why_illegal(workload, layout)
    return out_of_memory.replace(workload=workload) if is_the_job and is_as_full else out_of_memory


@dataclass(frozen=True)
class _Learner:
    hardware: Hardware
    workload: Workload | None
    setup: Setup | None
    precision: str | None = None
    """None leaves the choice of runs to the estimator."""
    only_named: bool = False

    def items(self, source: str, content: Records) -> Iterator[Item]:
        if isinstance(content, Logs):
            return self._logs(content)
        if isinstance(content, Analysis):
            return self._profile(source, content)
        return self._table(source, content) if isinstance(content, tuple) else self._journal(source, content)

    def _is_other_device(self, device_name: str | None, in_use: Setup | None) -> bool:
        """Only a name that is plainly another chip's counts. The user's own hardware may be called anything.

        A chip of another generation counts as its nearest preset only where that stands in for it, `in_use`.
        """
        if self.only_named and (not device_name or self._is_unknown_device(device_name)):
            return True
        if not (chip := chip_named_in(device_name or "")):
            return False
        if chip.preset.device != self.hardware.device:
            return True
        if self.hardware.name not in PRESETS:
            return False
        is_in_use = in_use is not None and chip == chip_named_in(in_use.device_name)
        return family_of(chip.preset) != family_of(self.hardware) or (
            chip.likeness == "far" and not is_in_use
        )

    def _runs_at_another_speed(self, device_name: str | None, in_use: Setup | None) -> bool:
        """Another device does. So may a variant of the same one, though its memory figures hold."""
        chip = chip_named_in(device_name or "")
        is_variant = chip and self.hardware.name in PRESETS and not as_fast(chip.preset, self.hardware)
        return bool(is_variant) or self._is_other_device(device_name, in_use)

    def _is_unknown_device(self, device_name: str | None) -> bool:
        """Whether nothing says that this name is the job's device."""
        own = ("", self.hardware.name.lower(), self.setup.device_name.lower() if self.setup else "")
        has_preset = self.hardware.name in PRESETS and chip_named_in(device_name or "")
        return (device_name or "").lower() not in own and not has_preset

    def _assumed(self, source: str, device_name: str | None) -> Iterator[str]:
        if self.hardware.device != "cpu" and self._is_unknown_device(device_name):
            yield f"{source} was measured on {device_name}, which is taken to be {self.hardware.name}"

    def _why_too_narrow(self, run: Workload) -> str | None:
        if self.precision is None or teaches(run, self.precision):
            return None
        return f"run in {run.precision}, which teaches nothing of a job in {self.precision}"

    def _journal(self, source: str, journal: Sequence[Measurement]) -> Iterator[Item]:
        counts = Counter(record.setup for record in journal)
        fitting = [
            setup
            for setup in counts
            if setup.device == self.hardware.device
            and not self._runs_at_another_speed(setup.device_name, setup)
        ]
        wanted = self.setup or max(fitting, key=counts.__getitem__, default=None)
        for record in (record for record in journal if record.setup == wanted):
            reason = isinstance(record.probe, TrainingProbe) and self._why_too_narrow(record.probe.workload)
            yield (
                SetAside(name=f"{source}, {record.probe}", reason=reason)
                if reason
                else record.replace(proposal=None)
            )
        for setup, count in counts.items():
            if setup == wanted:
                yield from self._assumed(source, setup.device_name)
            else:
                reason = f"measured on {setup}, not on {wanted or self.hardware.name}"
                yield SetAside(name=f"{source}, {count} record(s)", reason=reason)

    def _profile(self, source: str, analysis: Analysis) -> Iterator[Item]:
        about, hardware, workload = analysis.ranks[0].about, self.hardware, self.workload
        if about.device != hardware.device or self._runs_at_another_speed(about.device_name, self.setup):
            reason = f"it was profiled on {about.device_name or about.device}, not on {hardware.name}"
            yield SetAside(name=source, reason=reason)
            return
        yield from self._assumed(source, about.device_name)
        dtype = workload.dtype if workload else default_dtype(hardware.device)
        found = list(learning.operators(analysis.ranks, dtype, bool(workload and workload.model.vision)))
        found += learning.collectives(analysis.ranks, hardware)
        stages = {}
        for rank in analysis.ranks:
            if not (workload and rank.operators):
                continue
            if isinstance(stage := learning.stage(rank, workload, hardware), str):
                reason = f"rank {rank.rank}'s step and memory, as {stage}"
                yield SetAside(name=f"{source}, rank {rank.rank}", reason=reason)
            else:
                stages[stage[0]] = stage[1]
        if not found:
            yield SetAside(name=source, reason="it has no shapes: profile at level 1, or with record_shapes")
        setup = self._setup(about.device_name, len(analysis.ranks))
        yield from (Measurement(setup=setup, probe=p, outcome=o) for p, o in (*found, *stages.items()))

    def _table(self, source: str, rows: Sequence[Row]) -> Iterator[Item]:
        yield from ignored_columns_note(source, rows)
        runs: list[TableRun] = []
        for row in rows:
            try:
                runs.append(parse_run(row))
            except CellError as error:
                yield SetAside(name=f"{source}, {run_id(row)}", reason=str(error))
        if self.workload and self.workload.is_narrow and not any(run.workload.is_narrow for run in runs):
            yield f"no row of {source} has a narrow `precision`, so none is a run of this job"
        names_features = any(run.names_features for run in runs)
        for run in runs:
            try:
                yield self.row(run if names_features else self._as_the_job_ran(run))
                yield from self._assumed(source, run.device)
                if self._runs_at_another_speed(run.device, self.setup):
                    yield f"{run.device} and {self.hardware.name} differ in speed, so only memory is learnt"
            except CellError as error:
                yield SetAside(name=f"{source}, {run_id(run.row)}", reason=str(error))

    def _as_the_job_ran(self, run: TableRun) -> TableRun:
        """People do not list their script's flags in a table of its runs."""
        if not self.workload or self.workload.is_narrow:
            return run
        unsaid = {name: getattr(self.workload.stack, name) for name in _ONLY_SCRIPTS_SAY}
        workload = run.workload.replace(stack=run.workload.stack.replace(**unsaid))
        return replace(run, workload=workload) if job_key(workload) == job_key(self.workload) else run

    def row(self, run: TableRun) -> Measurement:
        name = self.hardware.name
        if self._is_other_device(run.device, self.setup):
            raise CellError(f"measured on {run.device or 'a device with no name'}, not on {name}")
        if name in PRESETS and self._is_unknown_device(run.device):
            raise CellError(
                f"measured on {run.device}, which is not known to be {name}. If it is, write {name}"
            )
        if run.unknown:
            raise CellError(f"run with {', '.join(run.unknown)}, which is not known")
        if (outcome := run.outcome()) is None:
            raise CellError("the run failed for an unknown reason, or has no measurement")
        if isinstance(outcome, RecordedRun) and self._runs_at_another_speed(run.device, self.setup):
            if not (outcome.peak_allocated_gib or outcome.peak_reserved_gib):
                raise CellError(f"timed on {run.device}, which differs in speed from {name}")
            outcome = outcome.replace(step_time_s=None)
        if isinstance(outcome, RecordedRun) and run.crossed_other_links(self.hardware):
            if not (outcome.peak_allocated_gib or outcome.peak_reserved_gib):
                raise CellError(f"its nvlink_domain is {run.nvlink_domain}, not {self.hardware.domain}")
            outcome = outcome.replace(step_time_s=None)
        per_node = run.devices_per_node or self.hardware.devices_per_node
        probe = TrainingProbe(
            workload=run.workload, layout=run.layout, devices_per_node=per_node, memory_gib=run.memory_gib
        )
        return self._whole_run(probe, outcome, run.device or "")

    def _logs(self, logs: Logs) -> Iterator[Item]:
        for name, run in logs.runs.items():
            if self.only_named:
                yield SetAside(
                    name=name, reason="a log does not name its device, so it is the first hardware's"
                )
                continue
            try:
                probe = probe_of(run, logs.beside, self.hardware)
                outcome, why_no_peak = outcome_of(run, probe, self.hardware)
                yield self._whole_run(probe, outcome, "")
            except (InputError, CellError) as error:
                yield SetAside(name=name, reason=str(error))
                continue
            yield f"a log does not name its device, so {logs} is taken to be of {self.hardware.name}"
            if not says_its_job(run):
                yield f"{name} does not say its layout, so it is taken to be of your own, {probe.layout}"
            if run.step_times_s.total() == 1 and not run.out_of_memory:
                yield f"the step time of {name} rests on one iteration line, which may include the start-up"
            if why_no_peak:
                yield SetAside(name=f"{name}, its memory lines", reason=why_no_peak)

    def _whole_run(self, probe: TrainingProbe, outcome: Outcome, device_name: str) -> Measurement:
        if reason := self._why_too_narrow(probe.workload):
            raise CellError(reason)
        if (
            self.workload
            and self.workload.stack.black_box
            and job_key(probe.workload) == job_key(self.workload)
        ):
            # Its stand-in would say nothing of it.
            probe, setup = (
                probe.replace(workload=self.workload),
                self._setup(device_name, probe.devices_per_node),
            )
            return Measurement(setup=setup, probe=probe, outcome=outcome)
        if box := probe.workload.stack.black_box:
            raise CellError(f"it is a run of another job, which is a black box, as {box.reason}")
        shared = (
            {flag for each in self.workload.stack.ignored for flag in each.flags} if self.workload else ()
        )
        for feature in probe.workload.stack.ignored:
            # A flag that is missing matters only in some layouts, where the job would lack it too.
            if not any(flag in shared or flag.startswith("no ") for flag in feature.flags):
                raise CellError(f"run with {feature}, which is not modelled and which the job does not have")
        is_stand_in = self.setup is not None and not preset_for(self.setup.device, self.setup.device_name)[1]
        if reason := why_implausible(probe, outcome, self.hardware, is_stand_in):
            raise CellError(reason)
        if isinstance(outcome, Failure) and self.workload:
            probe = _at_the_jobs_batch(probe, self.workload)
        return Measurement(
            setup=self._setup(device_name, probe.devices_per_node), probe=probe, outcome=outcome
        )

    def _setup(self, device_name: str, busy_devices: int) -> Setup:
        return Setup(
            device=self.hardware.device, device_name=device_name, software="", busy_devices=busy_devices
        )
