"""What a script's owner is told when savers come or go, and which of theirs stay."""

from pathlib import Path

import pytest

from raysearch import api
from raysearch.errors import InputError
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


def test_mindspeed_is_not_told_to_swap_attention_beside_lora():
    with pytest.raises(InputError, match="refuses --swap-attention beside LoRA"):
        api.plan(JOB, hardware="ascend-910b", features="lora swap-attention", fix=PLAIN)


def test_an_offloaded_optimizer_is_printed_with_the_flags_that_it_needs():
    result = api.plan(JOB, hardware="h100", features="optimizer-cpu-offload", fix=PLAIN, top=1)
    needed = {"--optimizer-cpu-offload", "--use-precision-aware-optimizer", "--use-distributed-optimizer"}
    assert needed <= set(result.candidates[0].args)
