"""--tokens, --price and several --hardware, as people write them."""

from pathlib import Path

import pytest

from raysearch.errors import InputError
from raysearch.inputs.request import read_request

JOB = Path(__file__).parents[1] / "fixtures/job.yaml"


def request(job=JOB, **flags):
    return read_request(str(job), flags)[0]


def prices(asked):
    return {each.name: asked.price_of(each.name) for each in asked.compared_hardware}


@pytest.mark.parametrize(
    ("texts", "tokens"),
    [
        (["2e12", "2.0E+12", "2T", "2 t", "2 trillion", "2T tokens", "2000B", 2e12, 2 * 10**12], 2 * 10**12),
        (["15B", "15b", "15G", "0.015T"], 15 * 10**9),
        (["2_000_000", "2,000,000", "2 000 000", "2M", "2000k", 2_000_000.3], 2_000_000),
        (["4.35B"], 4_350_000_000),
    ],
)
def test_tokens_are_read_in_the_usual_forms(texts, tokens):
    assert {request(tokens=text).tokens for text in texts} == {tokens}


@pytest.mark.parametrize(
    "text",
    ["", "lots", "0", "-2T", "1.5", "1,5T", "2.000.000", "2TB", "1e30", "inf", "nan", "1T,2T", True, 0],
)
def test_tokens_that_are_no_count_are_refused(text):
    with pytest.raises(InputError, match=r"tokens is .*as in 2e12"):
        request(tokens=text)


@pytest.mark.parametrize(
    "price",
    [
        "h100=2.5,ascend-910b=6",
        ["Ascend-910B = 6", "H100=2.50"],
        {"h100": 2.5, "ascend-910b": 6, "b200": 9},
        "$2.50/h, $6/h",
        [2.5, 6],
    ],
)
def test_each_hardware_gets_its_price(price):
    assert prices(request(hardware="H100, ascend-910b", price=price)) == {"h100": 2.5, "ascend-910b": 6}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(
            ({"price": text}, "positive number")
            for text in ("0", "-1", "nan", "cheap", "h100=", "h100=2,3", True)
        ),
        ({"price": "2,5", "hardware": "h100"}, "2 numbers, for 1 hardware. Write a decimal point"),
        ({"price": "h10=2", "hardware": "h100"}, "price names 'h10'"),
        ({"price": "h100=2,H100=3"}, "each hardware once"),
        ({"price": "h100=$2,ascend-910b=¥15"}, "one currency"),
        ({"hardware": "h100,gb20"}, "Did you mean 'gb200'"),
        ({"hardware": "h100,"}, "hardware has ''"),
        ({"hardware": ["h100", {"base": "h100", "memory_gib": 40}]}, "both called h100"),
    ],
)
def test_mistakes_name_their_cause(flags, cause):
    with pytest.raises(InputError, match=cause):
        request(**flags)


@pytest.mark.parametrize("price", ["[1, 2, 3]", "{ascend-910b: 1, Ours-2: 2, theirs: 3}"])
def test_a_job_files_prices_stay_with_its_hardware_when_a_flag_picks_one(tmp_path, price):
    (tmp_path / "theirs.yaml").write_text("base: a100\nmemory_gib: 40")
    hardware = "[ascend-910b, {base: h100, name: Ours-2}, theirs.yaml]"
    (job := tmp_path / "job.yaml").write_text(f"{JOB.read_text()}hardware: {hardware}\nprice: {price}")
    assert prices(request(job)) == {"ascend-910b": 1, "Ours-2": 2, "theirs": 3}
    assert prices(request(job, hardware=f"h100,{tmp_path}/theirs.yaml")) == {"h100": None, "theirs": 3}


@pytest.mark.parametrize("words", [["run", JOB], ["check", JOB], ["predict", JOB.with_name("runs.csv")]])
def test_only_plan_takes_several_hardware(cli, words):
    status, _, error = cli(*words, "--hardware", "h100,gb200")
    assert status == 2 and "only `plan` compares several" in error
