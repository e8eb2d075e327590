"""The main job through `ray job submit`, on a node with two NPUs: the real torch_npu on the null CANN."""

import json
import os
import subprocess

import pytest

from raysearch.journal.store import read_journal
from tests import mindspeed
from tests.null_cann import kernels_in
from tests.users import Head, new_user

pytestmark = pytest.mark.slow

JOB = """
model: {num_layers: 4, hidden_size: 256, num_attention_heads: 4, num_query_groups: 2, ffn_hidden_size: 512,
        vocab_size: 1024}
seq_length: 128
global_batch_size: 4
"""
FUSED = {"FlashAttentionScore", "RmsNorm", "SwiGlu", "ApplyAdamWV2"}


@pytest.fixture(scope="module")
def head():
    """Neither it nor the driver has CANN."""
    with new_user() as user, Head(user, "--num-cpus=2", '--resources={"NPU": 2}') as head:
        yield head


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if not os.environ.get(mindspeed.VARIABLE):
        pytest.skip(f"set {mindspeed.VARIABLE} to a folder with MindSpeed-LLM's stack: see CONTRIBUTING.md")
    return mindspeed.MindSpeed(tmp_path_factory.mktemp("cann"))


def submitted(head, name, text, setup, *flags):
    """The result, the journal's measurements, and the names of the kernels that ran."""
    folder = head.user.folder / name.partition(".")[0]
    folder.mkdir()
    (folder / name).write_text(text)
    setup = f"{setup}; export NULL_CANN_LOG={folder}/kernels.log"
    words = (folder / name, "--work-dir", folder / "out", "--setup", setup, *flags)
    job = head.job("submit", "--", "python", "-m", "raysearch.run", *words)
    log, _ = job.communicate(timeout=1500)
    print(log)
    assert job.returncode == 0
    result = json.loads((folder / "out" / "result.json").read_text())
    assert result["candidates"][0]["measured"]["status"] == "ok"
    journal = read_journal(folder / "out" / "journal.jsonl")
    assert all(measurement.outcome.kind != "failure" for measurement in journal)
    kernels = {kernel.name for kernel in kernels_in(folder / "kernels.log")}
    return result, journal, kernels


def test_a_model_config_reaches_a_validated_winner_with_the_built_in_trainer(head, ascend):
    result, journal, kernels = submitted(head, "model.yaml", JOB, ascend, "--no-check")
    layouts = [measurement.probe.layout for measurement in journal if measurement.probe.kind == "training"]
    for name in ("dp", "tp", "pp"):
        assert any(getattr(layout, name) == 2 for layout in layouts), name
    assert result["setup"]["device"] == "npu" and "torch_npu 2.13.0" in result["setup"]["software"]
    assert kernels >= FUSED | {"HcclAllReduce", "HcclSend"}


@pytest.mark.parametrize(
    ("name", "flags"), [("dense", ""), ("experts", mindspeed.EXPERTS)], ids=["dense", "moe"]
)
def test_a_mindspeed_llm_script_reaches_a_validated_winner_in_its_own_stack(head, stack, name, flags):
    lacks = "import importlib.util as u; assert not u.find_spec('ray') and not u.find_spec('raysearch')"
    subprocess.run([stack.python, "-I", "-c", lacks], check=True)
    options = ("--python", stack.python, "--no-check", "--validate", 2)
    result, journal, kernels = submitted(head, f"{name}.sh", stack.script(flags), stack.setup, *options)
    first_run = next(measurement for measurement in journal if measurement.probe.kind == "training")
    assert first_run.probe.layout.tp == 2 and first_run.proposal
    for version in ("Python 3.10", "torch 2.7.1", "torch_npu 2.7.1", "megatron-core 0.12.1"):
        assert version in result["setup"]["software"]
    assert kernels >= FUSED and ("GroupedMatmul" in " ".join(kernels)) == bool(flags)
    winner = result["candidates"][0]
    assert winner["predicted"]["peak_allocated_gib"] == pytest.approx(
        winner["measured"]["peak_allocated_gib"], rel=0.05
    )
    assert all(layer.saved_bytes for layer in first_run.outcome.layers) and len(first_run.outcome.layers) == 4
    # Only the times of the null CANN are not those of an NPU.
    disagreements = " ".join(note for note in result["notes"] if "disagree" in note)
    assert not any(word in disagreements for word in ("parameters", "activations", "memory", "traffic"))
    assert not (stack.checkout / "checkpoints").exists() and not (stack.checkout / "train.log").exists()
