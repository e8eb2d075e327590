"""The Python interface, and the job file's schema."""

import inspect
from pathlib import Path

import jsonschema
import pytest
import yaml

from raysearch import api, cli
from raysearch.inputs.request import Request, read_request

ROOT = Path(__file__).parents[1]
JOB, RUNS = ROOT / "tests/fixtures/job.yaml", ROOT / "tests/fixtures/runs.csv"


def test_the_functions_answer_as_the_commands_do(cli):
    result = api.plan(JOB, hardware="cpu", devices=[2, 4], fix={"tp": [1, 2], "sp": False}, top=3)
    flags = ["--hardware", "cpu", "--devices", "2,4", "--fix", "tp=1,2", "--fix", "sp=false", "--top", 3]
    assert result.model_dump(mode="json") == cli("plan", JOB, *flags, "--json")[1]
    assert api.predict(RUNS, measured=[RUNS]) == cli("predict", RUNS, "--measured", RUNS, "--json")[1]
    assert api.inspect(JOB, seq_length=64)["seq_length"] == 64


def test_every_command_and_every_key_can_be_reached():
    commands = {command.callback.__name__ for command in cli.app.registered_commands}
    assert commands - set(api.__all__) == {"schema"}
    keys = {field.alias or name for name, field in Request.model_fields.items()}
    assert keys - {"model", "script", "launch", "unsaid", "other_hardware"} == set(
        api.Options.__annotations__
    )
    assert set(inspect.signature(cli.run).parameters) - keys == {"source", "dry_run", "as_json"}


def test_mistakes_are_raised_with_their_cause():
    with pytest.raises(api.InputError, match="seq_length"):
        api.inspect(JOB, seq_lenght=64)
    with pytest.raises(api.NothingFitsError, match="no layout of tiny fits"):
        api.plan(JOB, hardware={"base": "cpu"}, memory_gib=0.0001)


def test_a_black_box_needs_the_users_own_code(cli):
    log = ROOT / "tests/fixtures/logs/megatron.log.gz"
    for words in (["plan", JOB], ["run", JOB], ["run", log]):
        status, _, error = cli(*words, "--black-box")
        assert status == 2 and "black box" in error.replace("-", " ") and "launch script" in error
    script = str(ROOT / "tests/fixtures/logs/megatron.sh")
    assert read_request(script, {"black_box": True})[0].black_box
    assert not read_request(script, {})[0].black_box


def faults(job):
    return [error.message for error in jsonschema.Draft202012Validator(api.job_schema()).iter_errors(job)]


def test_the_schema_takes_every_job_file_that_is_shipped():
    jsonschema.Draft202012Validator.check_schema(api.job_schema())
    files = [JOB, *ROOT.glob("experiments/*.yaml"), ROOT / "raysearch/inputs/example.yaml"]
    jobs = [job for file in files if "seq_length" in (job := yaml.safe_load(file.read_text()))]
    jobs += [
        {"script": "a.sh 8", "env": {"TP": 2}, "budget": "1h", "hardware": {"base": "a100", "memory_gib": 40}}
    ]
    jobs += [
        {"hardware": ["h100", {"base": "a100"}], "tokens": tokens, "price": price}
        for tokens, price in (("2T", 2.5), (2e12, [2.5, "$6"]), (15, {"h100": 2.5}))
    ]
    assert len(jobs) > 5 and not any(map(faults, jobs))


@pytest.mark.parametrize(
    "job",
    [
        {"seq_lenght": 1},
        {"seq_length": 0},
        {"dtype": "fp4"},
        {"layout": {"tq": 2}},
        {"hardware": {"cores": 1}},
    ],
)
def test_the_schema_refuses_a_mistake(job):
    assert faults(job)
