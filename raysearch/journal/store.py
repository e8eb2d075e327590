"""The journal: an append-only JSON Lines file of measurements."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from raysearch.errors import InputError, RaysearchError
from raysearch.journal.records import FORMAT, Failure, Measurement, Setup

JOURNAL_NAME = "journal.jsonl"


def read_journal(path: Path) -> list[Measurement]:
    """Every measurement. Lines that an interrupted write left unfinished are passed over."""
    measurements = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            record = json.loads(line)
        except ValueError as error:
            if not line.strip() or b'{"format":'.startswith(line[:10]):
                continue
            raise InputError(f"{path}, line {number}: this is not a raysearch journal") from error
        written = record.get("format") if isinstance(record, dict) else None
        if isinstance(written, int) and written > FORMAT:
            raise InputError(
                f"{path} has format {written} and this raysearch reads up to {FORMAT}. Upgrade raysearch."
            )
        try:
            measurements.append(Measurement.model_validate(record))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InputError(f"{path}, line {number}: not a measurement ({where}: {first['msg']})") from error
    return measurements


class Journal:
    def __init__(self, work_dir: Path, file: BinaryIO) -> None:
        self.work_dir, self._file = work_dir, file
        self._measurements = read_journal(work_dir / JOURNAL_NAME)

    def on(self, setup: Setup) -> list[Measurement]:
        """What was measured on this very hardware and software."""
        return [measurement for measurement in self._measurements if measurement.setup == setup]

    def append(self, measurement: Measurement) -> None:
        """The measurement is on disk when this returns."""
        try:
            if (
                self._file.seek(0, os.SEEK_END)
                and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n"
            ):
                self._file.write(b"\n")
            self._file.write(measurement.model_dump_json().encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
            if isinstance(measurement.outcome, Failure):
                log = log_path(self.work_dir, measurement)
                log.parent.mkdir(exist_ok=True)
                log.write_text(measurement.outcome.log, encoding="utf-8")
        except OSError as error:
            raise RaysearchError(f"cannot write to {self.work_dir}: {error.strerror}") from error
        self._measurements.append(measurement)


def log_path(work_dir: Path, measurement: Measurement) -> Path:
    return work_dir / "logs" / f"{measurement.key}.log"


@contextmanager
def open_journal(work_dir: Path) -> Iterator[Journal]:
    """Make the work directory if need be, and keep other runs out of it."""
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
        file = (work_dir / JOURNAL_NAME).open("a+b")
    except OSError as error:
        raise InputError(f"cannot use {work_dir} as the work directory: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another run is using {work_dir}. Wait, or pass another --work-dir.") from error
        yield Journal(work_dir, file)
