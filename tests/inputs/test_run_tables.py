import csv
import io
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

from raysearch.errors import InputError
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.inputs.run_notes import settings_in
from raysearch.inputs.run_table import ignored_columns, parse_run, read_rows
from raysearch.inputs.sheet import CellError, Row
from raysearch.job import Layout
from raysearch.job.presets import PRESETS
from raysearch.space.dimensions import DIMENSIONS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "runs.csv"
CASES = Path(__file__).parents[1] / "cases"
CLEAN = FIXTURE.read_text()
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def understood(path):
    runs = map(parse_run, read_rows(path))
    return [(run.workload, run.layout, run.device, run.outcome()) for run in runs]


def noted(notes):
    row = read_rows(FIXTURE)[0]
    return parse_run(replace(row, cells=row.cells | {"notes": notes}))


def joined(rows, separator=",", cell=str):
    return "\r\n".join(separator.join(f'"{cell(c)}"' if "," in c else cell(c) for c in row) for row in rows)


def test_the_clean_table():
    (work, layout, device, outcome), _, (*_, oom) = understood(FIXTURE)
    assert layout == Layout(tp=2, dp=4, sequence_parallel=True, zero_stage=1)
    assert (work.model.activation, work.seq_length, device) == ("swiglu", 4096, "A100")
    assert (outcome.step_time_s, outcome.peak_allocated_gib, oom.status) == (9.5, 49.25, "oom")


VARIANTS = {
    "semicolons and decimal commas": joined(ROWS, ";", lambda c: c.replace(".", ",")),
    "tabs": joined(ROWS, "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "full-width digits": CLEAN.replace("9.5", "\uff19\uff0e\uff15"),
    "upper case": CLEAN.upper(),
    "spaces": joined(ROWS[:1], cell=lambda c: f" {c.replace('_', ' ')} ") + "\n" + joined(ROWS[1:], ", "),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "0"),
    "floats for whole numbers": joined(ROWS, cell=lambda c: f"{c}.0" if c.isdigit() else c),
    "thousands": CLEAN.replace("32000", '"32,000"').replace("11008", "11 008"),
    "title and empty rows": "Our runs, October\n\n" + CLEAN.replace("\nb", "\n,,,\n\nb") + "\n\n",
    "sep line": "sep=;\n" + joined(ROWS, ";"),
    "bars": joined(ROWS, " | "),
    "tabs as padding": joined([row[:-1] for row in ROWS], "\t,"),
    "commas in a title": "By tp, pp, dp, cp, status\n" + joined(ROWS, ";"),
    "commas in a column's name": joined(ROWS, ";").replace("notes", "why tp, pp, or dp"),
    "header twice": CLEAN.replace("\nb", "\n" + CLEAN.splitlines()[0] + "\nb"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    (tmp_path / "runs.csv").write_text(VARIANTS[name], encoding="utf-8")
    assert understood(tmp_path / "runs.csv") == understood(FIXTURE)


def test_a_workbook_reads_as_the_clean_table(tmp_path):
    def typed(cell):
        return (
            cell == "true"
            if cell in ("true", "false")
            else float(cell)
            if cell[:1].isdigit()
            else cell or None
        )

    book = openpyxl.Workbook()
    book.active.append(["see the next sheet"])
    sheet = book.create_sheet()
    for row in [["Our runs"], [], *ROWS]:
        sheet.append(list(map(typed, row)))
    book.save(tmp_path / "runs.xlsx")
    assert understood(tmp_path / "runs.xlsx") == understood(FIXTURE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,A100,8,32,", "a,A100,8,many,", r"cell D2 \(num_layers\) is 'many', which is not a number"),
        ("a,A100,8,32,", "a,A100,8,32.5,", "cell D2 .* not a whole number"),
        ("a,A100,8,32,", "a,A100,8,,", "cell D2 .* is empty"),
        ("a,A100,8,", "a,A100,7,", "cell C2 .* is 7, which is not tp=2"),
        ("bf16,2,1,true", "bf16,2,1,maybe", "cell P2 .* neither true nor false"),
        ("bf16,2,1", "int8,2,1", r"cell M2 \(dtype\) is 'int8'"),
        ("64,1,bf16", "64,3,bf16", "row 2: micro-batch 3 x dp=4 does not divide"),
        ("9.5,49.25", "9,5,49,25", "row 2 has more cells than the header"),
    ],
)
def test_a_bad_row_names_its_cell_and_the_others_go_on(tmp_path, old, new, message):
    (tmp_path / "runs.csv").write_text(CLEAN.replace(old, new, 1))
    first, *others = read_rows(tmp_path / "runs.csv")
    with pytest.raises(CellError, match=message):
        parse_run(first)
    assert [parse_run(row).layout.tp for row in others] == [4, 1]


def test_every_dimension_is_a_column(tmp_path):
    settings = {"tp": 2, "pp": 2, "vpp": 2, "cp": 2, "ep": 4, "etp": 1, "dp": 2, "micro_batch_size": 2}
    settings |= {"sequence_parallel": True, "zero_stage": 1, "recompute": "full", "recompute_num_layers": 3}
    settings |= {"cp_method": "ulysses", "tp_overlap": True, "fused_permute": True}
    assert set(settings) == {
        name for name in DIMENSIONS if name in Layout.model_fields and "encoder" not in name
    }
    cells = dict(zip(*ROWS[:2], strict=True)) | settings | {"world_size": 16, "num_experts": 8}
    (tmp_path / "runs.csv").write_text(joined([list(cells), list(map(str, cells.values()))]))
    assert understood(tmp_path / "runs.csv")[0][1] == Layout(**settings)


def test_an_ambiguous_number_is_not_guessed():
    def row(mark):
        return Row(2, {"x": "1,250"}, {"x": "A"}, mark)

    assert (row(",").real("x"), row(".").real("x"), row(None).whole("x")) == (1.25, 1250, 1250)
    with pytest.raises(CellError, match=r"cell A2 .* decimal mark or a thousands separator"):
        row(None).real("x")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.csv", "just,some\nother,file\n", "is not a run table"),
        ("x.csv", CLEAN.splitlines()[0], "a header but no rows"),
        ("x.csv", CLEAN.replace("vocab_size", "vocab_sz"), "no column vocab_size. Did you mean 'vocab_sz'"),
        ("x.csv", CLEAN.replace("ffn_hidden_size", "tp"), "the column tp is there twice"),
        ("x.csv", CLEAN + '"open', "quotation mark"),
        ("x.csv", CLEAN + "x\n" * 50_000, "limit of 50,000 rows"),
        ("x.xlsx", CLEAN, "not a readable .xlsx"),
    ],
    ids=lambda value: value[-16:],
)
def test_a_file_that_is_no_table_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)


def test_notes_give_settings_and_name_what_is_not_modelled():
    notes = "--overlap-grad-reduce; no fused cross-entropy; "
    notes += "recompute-method=block kv-channels=96; MLA; virtual-optimizer"
    assert settings_in(notes) == {
        "overlap_grad_reduce": "true",
        "recompute_method": "block",
        "head_dim": "96",
        "latent_attention": "true",
    }
    assert noted(notes).not_modelled == ("virtual-optimizer",)
    assert settings_in("a formula; capacity factor 1.25") == {}


def test_runs_on_other_hardware_are_left_out_and_said_to_be():
    assert len(learned_from(read_measured([FIXTURE]), PRESETS["a100"])[0]) == 3
    found, (note,), *_ = learned_from(read_measured([FIXTURE]), PRESETS["h100"])
    assert not found and "3 of the 3 records" in note and "measured on A100, not on h100" in note


def test_other_names_of_columns_are_understood_and_unknown_ones_are_named(tmp_path):
    rows = read_rows(CASES / "other-column-names.csv")
    assert [(run.layout.tp, run.layout.pp) for run in map(parse_run, rows[:3])] == [(2, 2), (4, 1), (1, 4)]
    assert ignored_columns(rows) == ignored_columns(read_rows(FIXTURE)) == []
    (tmp_path / "runs.csv").write_text(
        "GPUs,Layers,d_model,heads,vocab,seq-len,GBS,MBS,TP size,tensor_parallel,--use-distributed-optimizer,"
        "Step time (ms),shards,unused,流水\n8,4,1024,16,32000,1024,16,1,2,4,yes,1500,2,,2\n"
    )
    run = parse_run((rows := read_rows(tmp_path / "runs.csv"))[0])
    assert (run.layout, run.outcome().step_time_s) == (Layout(tp=2, dp=4, zero_stage=1), 1.5)
    assert ignored_columns(rows) == ["tensor_parallel", "shards", "流水"]


def test_negated_notes_change_nothing_and_a_plain_flag_does():
    plain, *others = map(parse_run, read_rows(CASES / "negated-notes.csv"))
    changed = [run.row.text("notes") for run in others if run.workload != plain.workload or run.not_modelled]
    assert changed == ["overlap-grad-reduce"]


@pytest.mark.parametrize(
    "notes",
    [
        *(
            "MLA disabled",
            "MLA: false",
            "MLA=0, ok",
            "MLA (off)",
            "MLA, not used",
            "turned off MLA",
            "non-MLA",
        ),
        *("MLA wasn't used", "w/o fused cross-entropy", "without MLA, LoRA or FSDP", "GQA instead of MLA"),
        *("MLA: N/A", "not using: MLA, LoRA", "without MLA, overlap-grad-reduce", "used to have MLA"),
        *("slower than FSDP", "next: try LoRA", "would MLA help?", "MLA paper reproduction", "不使用 LoRA"),
        *(
            "--overlap-grad-reduce false",
            "--recompute-norm was off",
            "recompute-norm=false",
            "virtual-optimizer: no",
        ),
    ],
)
def test_notes_switch_nothing_on_against_their_meaning(notes):
    run, plain = noted(notes), noted("")
    assert (settings_in(notes), run.workload, run.layout) == ({}, plain.workload, plain.layout)


@pytest.mark.parametrize(
    "notes",
    [
        *(
            "MLA, virtual-optimizer",
            "trained with MLA and virtual-optimizer on two nodes",
            "MLA on; --virtual-optimizer",
        ),
        *(
            "MLA without LoRA, virtual-optimizer",
            "no LoRA but uses MLA. recompute-norm=off virtual-optimizer",
        ),
    ],
)
def test_notes_that_affirm_are_read(notes):
    assert (settings_in(notes), noted(notes).not_modelled) == (
        {"latent_attention": "true"},
        ("virtual-optimizer",),
    )


def test_a_rows_workload_carries_what_is_not_modelled():
    row = read_rows(FIXTURE)[0]
    stack = parse_run(replace(row, cells=row.cells | {"notes": "virtual-optimizer"})).workload.stack
    assert stack.unmodelled == stack.ignored[0].flags == ("--virtual-optimizer",)
