"""What a script's owner is told when savers come or go, and which of theirs stay."""

from pathlib import Path

import pytest

from raysearch import api
from raysearch.errors import InputError
from raysearch.job import Layout
from raysearch.space.fix import read_layout
from tests import mindspeed
from tests.ascend_jobs import DENSE

PLAIN = {"tp": 2, "pp": 1, "cp": 1, "mbs": 1, "sp": True, "tp_overlap": False, "recompute": "none"}
SAVERS = ("recompute_activation_function", "recompute_norm", "reuse_fp32_param", "swap_attention")
OFF = dict.fromkeys((*SAVERS, "swap_optimizer"), 0)
JOB = Path(__file__).parents[1] / "cases" / "llama-8b.yaml"


def planned(folder, flags="", fix=(), **options):
    """Of a script on two devices that saves checkpoints. Only the savers are searched."""
    (folder / "train.sh").write_text(mindspeed.script(f"{DENSE} {flags}"))
    return api.plan(folder / "train.sh", hardware="ascend-910b", fix=PLAIN | dict(fix), top=1, **options)


def only(name):
    return {other: 0 for other in OFF if other != name}


def test_an_added_saver_is_named_with_the_way_to_forbid_it_and_the_release_that_has_it(tmp_path):
    result = planned(tmp_path, fix=only("swap_optimizer"), memory_gib=20)
    assert result.candidates[0].layout.features == ("swap-optimizer",)
    assert "--fix swap_optimizer=0" in " ".join(result.notes)
    assert "MindSpeed-LLM before 2.0 lacks --swap-optimizer" in result.notes
    assert "changes --use-distributed-optimizer" in result.script.checkpoint_warning


def test_a_dropped_saver_is_named_with_the_way_to_keep_it(tmp_path):
    flags = "--swap-optimizer --use-distributed-optimizer"
    result = planned(tmp_path, flags)
    assert result.script.removed == ("--swap-optimizer",) and not result.script.checkpoint_warning
    assert "--fix swap_optimizer=1" in " ".join(result.notes)
    kept = planned(tmp_path, flags, {"swap_optimizer": 1})
    assert not kept.script.removed and "saver" not in " ".join(kept.notes)


def test_the_reuse_of_fp32_parameters_changes_a_checkpoint_without_zero_too(tmp_path):
    result = planned(tmp_path, "--reuse-fp32-param", {"reuse_fp32_param": 0})
    assert "changes reuse_fp32_param" in result.script.checkpoint_warning


def test_leaving_dualpipev_for_two_interleaved_chunks_changes_a_checkpoint(tmp_path):
    flags = "--num-layers 8 --pipeline-model-parallel-size 2 --schedules-method dualpipev"
    same_chunks = {"tp": 1, "sp": False, "pp": 2, "vpp": 2, "dualpipev": 0}
    result = planned(tmp_path, flags, same_chunks)
    assert "dualpipev, so a checkpoint" in result.script.checkpoint_warning


def test_mindspeed_is_not_told_to_swap_attention_beside_lora():
    with pytest.raises(InputError, match="refuses --swap-attention beside LoRA"):
        api.plan(JOB, hardware="ascend-910b", features="lora swap-attention", fix=PLAIN)


def test_an_offloaded_optimizer_is_printed_with_the_flags_that_it_needs():
    result = api.plan(JOB, hardware="h100", features="optimizer-cpu-offload", fix=PLAIN, top=1)
    needed = {"--optimizer-cpu-offload", "--use-precision-aware-optimizer", "--use-distributed-optimizer"}
    assert needed <= set(result.candidates[0].args)


def test_savers_that_train_stay_where_dropping_them_gains_next_to_nothing(tmp_path):
    result = planned(tmp_path, "--recompute-norm")
    assert result.candidates[0].layout.features == ("recompute-norm",) and not result.script.removed
    assert result.baseline.is_best


def test_the_hosts_memory_is_shown_in_the_terminal_and_on_the_page(cli, tmp_path):
    (tmp_path / "train.sh").write_text(mindspeed.script(DENSE))
    fix = ("--fix", "tp=2 mbs=1 sp swap-optimizer", "--work-dir", tmp_path / "out")
    _, out, _ = cli("plan", tmp_path / "train.sh", "--hardware", "ascend-910b", *fix)
    # 12 bytes for each of 3.48 billion parameters.
    assert "It swaps 38.9 GiB" in out and "on a node's host, GiB" in out
    assert "It swaps 38.9 GiB" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("recompute-norm recompute-norm-num-layers", "recompute-norm:1"),
        (
            "moe-zero-memory=2 moe-zero-memory-num-layers=3 swap-optimizer",
            "moe-zero-memory=2:3 swap-optimizer",
        ),
        ("recompute-norm-num-layers=2", "recompute-norm-num-layers=2"),
    ],
)
def test_a_savers_count_is_printed_after_it_and_reads_back(words, shown):
    layout = Layout(features=words.split(), recompute="full", recompute_num_layers=2)
    assert str(layout) == f"mbs=1 {shown} recompute=full:2"
    assert read_layout(str(layout)) == read_layout(f"mbs=1 {words} recompute=full:2") == layout


@pytest.mark.parametrize(
    ("hardware", "word", "error"),
    [
        ("ascend-910b", "bf16-moments", "needs Transformer Engine's Adam"),
        ("ascend-910b", "lora-target-modules=q_proj", "has no 'q_proj'. Its modules are linear_qkv"),
        ("h100", "recompute-modules=mlp,attention", "has no 'attention'"),
        ("h100", "activation-offload=attention", "has no 'attention'"),
    ],
)
def test_a_word_that_would_do_nothing_is_refused(hardware, word, error):
    with pytest.raises(InputError, match=error):
        api.plan(JOB, hardware=hardware, features=word)


@pytest.mark.parametrize("words", ["recompute-norm", "recompute-norm recompute-norm-num-layers=3"])
def test_a_saver_among_the_features_acts_on_all_layers_unless_it_has_a_count(words):
    result = api.plan(JOB, hardware="ascend-910b", features=words, fix=PLAIN, memory_gib=200, top=1)
    assert result.candidates[0].layout.features == tuple(words.split())


def test_a_saver_under_stack_is_sent_to_the_key_that_takes_it(tmp_path):
    (tmp_path / "job.yaml").write_text(f"{JOB.read_text()}\nstack: {{features: [reuse-fp32-param]}}\n")
    with pytest.raises(InputError, match="write `features: reuse-fp32-param`"):
        api.plan(tmp_path / "job.yaml", hardware="ascend-910b")


def test_dualpipev_deals_the_chunks_otherwise_so_a_checkpoint_needs_converting(tmp_path):
    flags = "--num-layers 8 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2"
    text = mindspeed.script("").replace(" | tee", f" {flags} --schedules-method dualpipev | tee")
    (tmp_path / "train.sh").write_text(text)
    result = api.plan(
        tmp_path / "train.sh", hardware="ascend-910b", fix={"pp": 2, "vpp": 2, "dualpipev": 0}, top=1
    )
    assert "dualpipev" in result.script.checkpoint_warning
