import json
from dataclasses import replace
from pathlib import Path

import pytest

from raysearch import api
from raysearch.cli import main
from raysearch.errors import InputError
from raysearch.frameworks.feature_words import ALIASES, as_flags, split_words
from raysearch.frameworks.flag_classes import class_of
from raysearch.inputs.jobs import job_to_plan, job_to_run
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.measured import as_measurement
from raysearch.inputs.request import read_request
from raysearch.inputs.run_table import parse_run, read_rows
from raysearch.inputs.sheet import CellError
from raysearch.job.arguments import Arguments
from raysearch.job.presets import PRESETS
from raysearch.job.stages import layers_by_chunk
from tests import mindspeed
from tests.ascend_jobs import DENSE

RUNS = Path(__file__).parents[1] / "fixtures" / "runs.csv"
JOB = str(Path(__file__).parents[1] / "cases" / "llama-8b.yaml")
NPU = PRESETS["ascend-910b"]


def run_of(**cells):
    row = read_rows(RUNS)[0]
    return parse_run(replace(row, cells=row.cells | cells))


def request_of(features, source=JOB, fix=(), **flags):
    return read_request(source, {"features": features, **flags}, fix)[0]


def job_of(features, hardware=NPU, **more):
    return job_to_plan(request_of(features, **more), hardware, 8)


def script(folder, flags=""):
    (folder / "train.sh").write_text(
        mindspeed.script(f"{DENSE} {flags} --num-attention-heads 32 --seq-length 4096")
    )
    return str(folder / "train.sh")


@pytest.mark.parametrize(
    "text",
    [
        "lora-r=8 packed",
        "LoRA_R=8, Packed",
        " --lora-r 8;--packed\n",
        "lora-r = 8 packed=true muon=off",
        "packed,lora-r=8",
        "lora-r=8,packed",
        "lora-r=8\uff0cpacked",
    ],
)
def test_words_as_people_type_them(text):
    assert sorted(split_words(text)) == ["lora-r=8", "packed"]


def test_a_value_keeps_its_commas():
    words = split_words("num-layer-list=3,5 recompute-modules=mlp,moe_act capacity-factor=1,padded")
    assert " ".join(as_flags(words, "megatron").words) == (
        "--moe-pad-expert-input-to-capacity --moe-expert-capacity-factor 1 "
        "--num-layer-list 3,5 --recompute-modules mlp moe_act"
    )


@pytest.mark.parametrize("framework", ["megatron", "mindspeed"])
def test_every_alias_stands_for_flags_that_are_known(framework):
    flags = as_flags([word.replace("*", "2") for word in ALIASES], framework)
    assert [flag for flag in flags if not class_of(flag)] == []


def test_a_rows_words_set_features_savers_and_options():
    run = run_of(features="lora-r=8 recompute-modules=mlp grad-reduce-in-bf16")
    assert run.workload.stack.features == ("lora", "lora-r=8")
    assert (run.layout.features, run.workload.grad_dtype, run.not_modelled) == (
        ("recompute-mlp",),
        "bf16",
        (),
    )
    noted = run_of(notes="trained with --lora-r 8, --recompute-modules mlp; --grad-reduce-in-bf16")
    assert (noted.workload, noted.layout) == (run.workload, run.layout)


def test_a_cell_outranks_a_word_and_a_released_column_still_counts():
    assert run_of(features="grad-reduce-in-bf16", grad_dtype="fp32").workload.grad_dtype == "fp32"
    by_column, by_word = (
        run_of(device="910B", **cells).layout
        for cells in ({"recompute_norm": "true"}, {"features": "recompute-norm"})
    )
    assert by_column == by_word and by_word.features == ("recompute-norm",)


def test_an_ascend_row_that_lists_features_has_only_the_kernels_that_it_lists():
    listed, silent = (
        run_of(device="910B", features=words).workload.stack.npu_kernels
        for words in ("use-fused-rotary-pos-emb", "")
    )
    assert (listed.rope, listed.rms_norm, silent.rope, silent.rms_norm) == (True, False, True, True)


def test_a_rows_list_of_layers_is_its_split():
    run = run_of(device="910B", pp="4", dp="", features="num-layer-list=6,9,10,7 uneven-middle-stages")
    assert (layers_by_chunk(run.workload.model, run.layout), run.not_modelled) == ([6, 9, 10, 7], ())
    assert run_of(pp="4", dp="", features="uneven-middle-stages").not_modelled == ("uneven-middle-stages",)


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        ({"features": "lora warp-drive=9"}, "warp-drive=9"),
        ({"features": "document-length=long"}, "document-length=long"),
        ({"features": "smart-swap"}, "smart-swap"),
        ({"notes": "a long run; enable-dsa-indexer"}, "enable-dsa-indexer"),
        ({"features": "upload=https://host/?key=1"}, "upload"),
        ({"precision": "INT8"}, "precision=int8"),
        ({"precision": "int4"}, "precision=int4"),
    ],
)
def test_a_row_with_what_is_not_modelled_names_it_and_teaches_nothing(cells, named):
    run = run_of(**cells)
    assert run.not_modelled == (named,) and run.workload.stack.unmodelled
    with pytest.raises(CellError, match=r"not known|not modelled"):
        as_measurement(run, PRESETS["a100"])


def test_a_word_with_a_bad_value_costs_its_row_and_in_notes_nothing():
    with pytest.raises(CellError, match=r"features.*--lora-r is 'big'"):
        run_of(features="lora=big")
    assert run_of(notes="lora=big muon").workload.stack.features == ("muon",)


def test_features_reach_the_prediction_and_the_printed_flags(capsys):
    plan = ["plan", JOB, "--hardware", "ascend-910b", "--devices", "8", "--fix", "tp=8 mbs=1 sp", "--json"]
    results = []
    for words in ([], ["--features", "lora-r=8 qat-scheme=w4a16", "--features", "packed"]):
        assert main([*plan, *words]) == 0
        results.append(json.loads(capsys.readouterr().out))
    plain, tuned = (result["candidates"][0] for result in results)
    assert tuned["predicted"]["peak_allocated_gib"] < plain["predicted"]["peak_allocated_gib"] - 10
    args = Arguments(tuned["args"])
    assert (args.get("lora-r"), args.get("qat-scheme"), args.has("reset-attention-mask")) == (
        "8",
        "w4a16",
        True,
    )
    assert "--qat-scheme w4a16" in results[1]["not_modelled"]


def test_a_job_file_and_predict_take_the_same_words(tmp_path):
    (tmp_path / "job.yaml").write_text(f"{Path(JOB).read_text()}\nfeatures: [lora, packed]\n")
    assert api.inspect(tmp_path / "job.yaml")["features"] == ["lora", "packed"]
    plain, tuned = (api.predict(RUNS, features=words)[0]["peak_allocated_gib"] for words in ((), "lora"))
    assert tuned < plain - 10


def test_a_searched_word_is_held_on_unless_fix_says_otherwise():
    fix = job_of("swap-optimizer moe-zero-memory=2 recompute-norm", fix=["recompute-norm=0,1"]).fix
    assert (fix["swap_optimizer"], fix["moe_zero_memory"], fix["recompute_norm"]) == ((1,), (2,), (0, 1))
    request = request_of("recompute-norm", layout="tp=8")
    assert own_layout(request, job_to_plan(request, NPU, 8))[0].features == ("recompute-norm",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lorra", "'lorra' is not known. Did you mean 'lora'?"),
        ("dispatcher=altoall", "dispatcher takes another value"),
        ("lora-fusion", "lora-fusion does nothing here"),
        ("swap-optimizer", "megatron has no swap-optimizer"),
        ("hidden-size=8", "have options of their own"),
        ("document-length=900", "needs packed"),
        ({"lora": 8}, "features should be words"),
    ],
)
def test_a_word_that_cannot_hold_is_an_error(words, message):
    with pytest.raises(InputError, match=message):
        job_of(words, PRESETS["h100"])


def test_beside_a_script_words_add_what_it_cannot_say(tmp_path):
    source = script(tmp_path, "--reset-attention-mask --lora-target-modules linear_qkv --lora-r 8")
    own = job_of(None, source=source).workload.stack
    assert job_of("lora packed lora-r=8", source=source).workload.stack == own
    stack = job_of("document-length=900", source=source).workload.stack
    assert set(stack.features) - set(own.features) == {"document-length=900"}
    assert len(stack.unmodelled) == len(own.unmodelled) - 1
    assert job_of("recompute-norm", source=source).fix == {"recompute_norm": (1,)}
    for words, message in (("lora-r=64", "which has lora-r=8"), ("muon", "does not have --optimizer muon")):
        with pytest.raises(InputError, match=f"{words} contradicts the script.*{message}"):
            job_of(words, source=source)


def test_the_built_in_trainer_says_what_it_cannot_run():
    with pytest.raises(InputError, match=r"cannot run lora, recompute-norm\. Give your launch script"):
        job_to_run(request_of("lora sequence-parallel recompute-norm"), NPU, 8)
    assert job_to_run(request_of("sequence-parallel"), NPU, 8)[0].fix["sequence_parallel"] == (1,)
