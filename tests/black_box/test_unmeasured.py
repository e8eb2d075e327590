"""What is said of a black box, and planned for it, before anything has run."""

import gzip
import re

import pytest

from raysearch import api
from raysearch.errors import InputError
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job.layouts import SELECTIVE
from raysearch.job.presets import PRESETS
from raysearch.space.legal import Space
from raysearch.worker.identity import identity
from raysearch.workload.features import SAVERS_IN_LAYERS
from tests import ascend_jobs, mindspeed
from tests.black_box.lab import FIXTURES, SPEC, job_in, script_in


@pytest.mark.parametrize(
    ("flags", "option", "reason"),
    [
        (SPEC, (), "it has a spec of its own (--spec own_layer layer_spec)"),
        ("--experimental-attention-variant hyena", (), "--experimental-attention-variant hyena"),
        ("", ("--black-box",), "you asked for that"),
    ],
)
def test_plan_names_the_command_that_measures_it(cli, tmp_path, flags, option, reason):
    script = script_in(tmp_path, flags)
    status, _, err = cli("plan", script, "--hardware", "a100", *option)
    assert status == 2 and reason in err
    assert " ".join(["raysearch run", str(script), *option, "--work-dir raysearch-out/lab`"]) in err


def test_inspect_guesses_no_parameter_count(cli, tmp_path):
    _, understood, _ = cli("inspect", script_in(tmp_path), "--json")
    assert understood["black_box"] and understood["model"]["parameters"] is understood["layers"] is None


def test_a_dry_run_lists_proxy_runs_of_each_tp_at_two_depths(cli, tmp_path):
    (script := tmp_path / "train.sh").write_text(mindspeed.script(f"{ascend_jobs.DENSE} {SPEC}"))
    status, foreseen, err = cli(
        "run", script, "--dry-run", "--hardware", "ascend-910b", "--devices", 8, "--json"
    )
    assert status == 0, err
    runs = [each for each in foreseen["probes"] if each["kind"] == "crop"]
    assert {each["what"].partition(" ")[0] for each in runs} == {"2", "4"}
    assert all(SPEC in each["command"] for each in runs)
    assert all(any(f"tp={tp}" in each["what"] for each in runs) for tp in (2, 4, 8))
    assert any("pp=2" in each["what"] for each in runs) and "black box" in " ".join(foreseen["notes"])


def test_its_spec_is_not_called_unmodelled(tmp_path):
    (script := tmp_path / "train.sh").write_text(mindspeed.script(SPEC))
    request, notes = read_request([str(script)], {})
    job = job_to_plan(request, PRESETS["ascend-910b"], 2)
    assert job.workload.stack.black_box and "--spec" not in str([notes, job.workload.stack.unmodelled])


def test_a_job_file_and_the_api_ask_for_it_too(tmp_path):
    (tmp_path / "job.yaml").write_text(f"script: {script_in(tmp_path, '')} 7B\nblack_box: true")
    assert api.inspect(tmp_path / "job.yaml")["black_box"] == "you asked for that"
    with pytest.raises(InputError, match=r"lab\.sh ITS ARGUMENTS --black-box --work-dir"):
        api.plan(tmp_path / "job.yaml", hardware="a100")
    with pytest.raises(InputError, match=r"lab\.sh --black-box --work-dir"):
        api.plan(tmp_path / "lab.sh", hardware="a100", black_box=True)


def test_its_log_is_never_answered_with_the_stand_in(cli, tmp_path):
    text = gzip.decompress((FIXTURES / "logs" / "mindspeed-dense.log.gz").read_bytes()).decode()
    (log := tmp_path / "train.log").write_text(re.sub(r"( spec \.+ ).*", r"\1['lab', 'layer_spec']", text))
    for command in (("run", "--dry-run"), ("plan",), ("predict",)):
        _, *printed = cli(command[0], log, *command[1:], "--hardware", "ascend-910b")
        assert "is a black box, as it has a spec of its own (--spec lab layer_spec)" in str(printed), command


def test_layers_that_a_file_lists_are_never_cut_short(cli, tmp_path):
    """Megatron refuses a --num-layers other than the file's."""
    script = script_in(tmp_path, "--heterogeneous-layers-config-path blocks.json")
    _, foreseen, _ = cli("run", script, "--dry-run", "--json")
    runs = [each["command"] for each in foreseen["probes"] if each["kind"] == "crop"]
    assert len(runs) > 2 and all("--num-layers 8 " in each for each in runs)


def test_nothing_that_could_change_its_training_is_added(tmp_path):
    def space(flags):
        return Space(ascend_jobs.job_of(tmp_path, f"{ascend_jobs.DENSE} {flags}"))

    known, own = space(""), space(SPEC)
    x = known.layouts()
    assert x.cp.max() > 1 and x.tp_overlap.any() and any(map(known.saver_sets.may_have, SAVERS_IN_LAYERS))
    x = own.layouts()
    assert x.cp.max() == 1 and not x.tp_overlap.any() and SELECTIVE not in x.recompute
    assert not any(map(own.saver_sets.may_have, SAVERS_IN_LAYERS))
    assert own.saver_sets.may_have("swap_optimizer") and x.tp.max() == 8 and x.pp.max() > 1

    kept = space(f"{SPEC} --recompute-activation-function --context-parallel-size 2").layouts()
    assert kept.column("recompute_activation_function").all() and kept.cp.max() > 2


def test_sequence_parallelism_comes_only_from_the_script_or_from_fix(tmp_path):
    def is_offered(flags, **options):
        flags = f"{SPEC} --transformer-impl transformer_engine {flags}"
        return Space(job_in(tmp_path, flags, **options)[1]).layouts().sequence_parallel.any()

    assert not is_offered("")
    assert is_offered("--sequence-parallel") and is_offered("", fix={"sequence_parallel": [0, 1]})


@pytest.mark.parametrize("module", ["lab_spec", "lab_package.spec"])
def test_editing_the_spec_makes_it_another_program(tmp_path, monkeypatch, module):
    (tmp_path / "train.py").touch()
    file = tmp_path / "elsewhere" / f"{module.replace('.', '/')}.py"
    file.parent.mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("raysearch.worker.identity._PACKAGES", ())
    digests = set()
    for width in (1, 2):
        file.write_text(f"WIDTH = {width}")
        digests.add(identity([str(tmp_path / "train.py"), module]))
    assert len(digests) == 2
