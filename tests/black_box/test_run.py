"""A black box that refuses tensor parallelism, tuned end to end on Ray."""

import shutil

import pytest

from raysearch.journal.store import read_journal
from tests.black_box.lab import FIXTURES, SPEC, script_in
from tests.users import new_user


@pytest.mark.slow
def test_it_starts_unasked_learns_the_refusal_and_leaves_a_journal_to_plan_from():
    with new_user() as user:
        for name in ("pretrain.py", "own_layer.py"):
            shutil.copy(FIXTURES / name, user.folder)
        script = script_in(user.folder, code=user.folder)
        script.write_text(f"export REFUSE_TP=1\n{script.read_text()}")
        options = (script, "--no-check", "--validate", 2, "--tokens", "1B", "--json")
        result, _ = user.run(*options)
        assert result["black_box"] and {each["layout"]["tp"] for each in result["candidates"]} == {1}
        assert any(
            "your code refused tp of 2 or more" in note and "filter" in note for note in result["notes"]
        )
        for each in (each for each in result["candidates"] if each["measured"] and each["layout"]["pp"] == 1):
            if each["layout"] != result["baseline"]["candidate"]["layout"]:
                measured_gib = each["measured"]["peak_allocated_gib"]
                assert each["predicted"]["peak_allocated_gib"] == pytest.approx(measured_gib, rel=0.05)
        assert SPEC in (user.folder / "raysearch-out" / "lab" / "best.sh").read_text()

        journal = user.folder / "raysearch-out" / "lab" / "journal.jsonl"
        runs = [m.probe for m in read_journal(journal) if m.probe.kind == "training"]
        assert sum(run.layout.tp > 1 for run in runs) == 1
        assert {run.workload.model.num_layers for run in runs} == {2, 4, 8}
        user.run(*options)
        assert [m.probe for m in read_journal(journal) if m.probe.kind == "training"] == runs

        planned, _ = user.run(script, "--hardware", "cpu", "--measured", journal, "--json", command="plan")
        assert planned["black_box"] and {each["layout"]["tp"] for each in planned["candidates"]} == {1}
