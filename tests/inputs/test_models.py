import csv
import json
from pathlib import Path

import pytest

from raysearch.errors import InputError
from raysearch.inputs.model_config import read_model
from raysearch.workload.description import parameter_count


def write(tmp_path, **fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return str(tmp_path)


def test_parameter_counts_equal_the_published_ones(data):
    with (data / "models" / "INDEX.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["parameters"]]
    counts = {
        row["file"]: parameter_count(read_model(str(data / "models" / row["file"])).model) for row in rows
    }
    assert counts == {row["file"]: int(row["parameters"]) for row in rows}
    assert len(counts) >= 15


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("llama", 6_738_415_616),
        ("mistral", 7_241_732_096),
        ("mixtral", 46_702_792_704),
        ("gemma", 8_537_680_896),
        ("deepseek_v3", 671_026_419_200),
    ],
)
def test_a_config_with_no_fields_is_its_familys_default_model_and_says_so(tmp_path, family, parameters):
    named = read_model(write(tmp_path, model_type=family))
    assert parameter_count(named.model) == parameters
    assert f"the {family} family's defaults" in named.notes[0] and "vocab_size=" in named.notes[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is an architecture that raysearch does not model"),
        ({"model_type": "idefics3", "vision_config": {}}, "'idefics3' is an architecture that"),
        ({"hidden_size": 8}, "has no model_type"),
        ({"model_type": "llama", "hidden_size": "big"}, "hidden_size is 'big': should be a whole number"),
        ({"model_type": "llama", "num_hidden_layers": 0}, "num_layers is 0"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "5 query groups do not divide 32"),
        ({"model_type": "qwen3_next"}, "has no num_hidden_layers, and a size is never guessed"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_model(write(tmp_path, **fields))


def test_only_what_looks_like_a_hub_name_goes_to_the_hub(tmp_path, monkeypatch):
    asked = []
    write(tmp_path, model_type="gpt2")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file: asked.append(name) or tmp_path / file
    )
    assert read_model("openai-community/gpt2").name == "gpt2"
    for path in ("models/gpt2.json", "/no/such", "typo"):
        with pytest.raises(InputError, match="cannot read"):
            read_model(path)
    assert asked == ["openai-community/gpt2"]


def test_a_size_is_read_under_its_other_name():
    model = read_model(str(Path(__file__).parents[1] / "cases" / "renamed-expert-count.json")).model
    assert (model.experts.count, parameter_count(model)) == (160, 480_154_875_392)


def test_two_names_of_one_size_must_agree(tmp_path):
    with pytest.raises(InputError, match="num_experts=8 and num_local_experts=16 name the same size"):
        read_model(write(tmp_path, model_type="mixtral", num_experts=8, num_local_experts=16))
