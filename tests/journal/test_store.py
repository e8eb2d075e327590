import json

import pytest

from raysearch.errors import InputError
from raysearch.journal.records import Failure, Measurement, OperatorProbe, OperatorTiming
from raysearch.journal.store import log_path, open_journal, read_journal
from tests.models import SETUP


def measurement(size, setup=SETUP, outcome=None):
    probe = OperatorProbe(op="stream", shape=(size,), dtype="fp32")
    return Measurement(setup=setup, probe=probe, outcome=outcome or OperatorTiming(forward_s=1, backward_s=0))


def test_a_measurement_is_on_disk_at_once_and_only_its_own_setup_sees_it(tmp_path):
    other = SETUP.replace(software="newer")
    with open_journal(tmp_path) as journal:
        journal.append(measurement(1))
        journal.append(measurement(2, other))
        assert read_journal(tmp_path / "journal.jsonl") == [measurement(1), measurement(2, other)]
    with open_journal(tmp_path) as journal:
        assert journal.on(SETUP) == [measurement(1)]


@pytest.mark.parametrize("kept", [1, 9, 10, 11, 80])
def test_a_torn_last_line_loses_nothing_else(tmp_path, kept):
    line = measurement(1).model_dump_json()
    (tmp_path / "journal.jsonl").write_text(f"{line}\n{line[:kept]}")
    with open_journal(tmp_path) as journal:
        journal.append(measurement(2))
    assert read_journal(tmp_path / "journal.jsonl") == [measurement(1), measurement(2)]


def test_a_failure_keeps_its_log(tmp_path):
    failed = measurement(1, outcome=Failure(status="error", cause="boom", log="the traceback"))
    with open_journal(tmp_path) as journal:
        journal.append(failed)
    assert log_path(tmp_path, failed).read_text() == "the traceback"
    assert not failed.settled


def test_two_runs_cannot_share_a_work_directory(tmp_path):
    with (
        open_journal(tmp_path),
        pytest.raises(InputError, match="another run is using"),
        open_journal(tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format": 99}), "has format 99 .* Upgrade"),
        ("somebody else's file", "line 1: this is not a raysearch journal"),
        ('{"format": 1}', "line 1: not a measurement"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path, text, message):
    (tmp_path / "journal.jsonl").write_text(text)
    with pytest.raises(InputError, match=message), open_journal(tmp_path):
        pass
    assert (tmp_path / "journal.jsonl").read_text() == text


def test_a_newer_result_is_refused_and_left_alone(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match=r"result\.json has format 2 .* Upgrade"), open_journal(tmp_path):
        pass
    assert (tmp_path / "result.json").read_text() == '{"format": 2}'


def test_zeros_after_a_power_cut_lose_nothing(tmp_path):
    (tmp_path / "journal.jsonl").write_bytes(measurement(1).model_dump_json().encode() + b"\n" + bytes(100))
    with open_journal(tmp_path) as journal:
        journal.append(measurement(2))
    assert read_journal(tmp_path / "journal.jsonl") == [measurement(1), measurement(2)]
