"""What an earlier release stored must open, whole."""

import json
from pathlib import Path

from raysearch.journal.result import Result
from raysearch.journal.store import read_journal

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def contains(new, old):
    """Keys may be added, and nothing may be lost or changed."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def test_a_format_1_journal_opens():
    stored = [json.loads(line) for line in (FORMAT_1 / "journal.jsonl").read_text().splitlines()]
    assert contains([m.model_dump(mode="json") for m in read_journal(FORMAT_1 / "journal.jsonl")], stored)
    assert {record["probe"]["kind"] for record in stored} == {"operator", "collective", "training"}
    assert any(record["proposal"] for record in stored)


def test_a_format_1_result_opens():
    text = (FORMAT_1 / "result.json").read_text()
    assert contains(Result.model_validate_json(text).model_dump(mode="json"), json.loads(text))
