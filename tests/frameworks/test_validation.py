"""Layouts against the installed megatron-core's own checks, with the other flags drawn at random."""

import dataclasses
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.version import Version

from raysearch.job.arguments import Arguments
from tests.random_scripts import Comparison, drawn

# The package lacks megatron.training, whose checks experiments/framework_flags.py runs.
CHECKED_BY_THE_CORE = (
    "instances|precision-aware|warmup-flush|microbatch-group|rampup|defer-embedding|mapping|recompute-modules"
    "|cpu-offloading|cuda-graph-impl transformer_engine|first-last|moe-permute|layer-recompute|overlap-moe"
)
RENAMED = {
    "num_experts": "num_moe_experts",
    "fp8_format": "fp8",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "microbatch_group_size_per_virtual_pipeline_stage": "microbatch_group_size_per_vp_stage",
    "overlap_p2p_communication_warmup_flush": "overlap_p2p_comm_warmup_flush",
}


def as_megatron_parses(words, devices):
    """What its parser and the arithmetic of `validate_args` hand to the core."""
    given, args = Arguments(words), {}
    for flag in given:
        name, values = flag.replace("-", "_"), [int(v) if v.isdigit() else v for v in given.values(flag)]
        is_list = len(values) > 1 or flag == "recompute-modules"
        args[RENAMED.get(name, name)] = values if is_list else values[0] if values else True
    tp, pp, cp = (args[f"{kind}_parallel_size"] for kind in ("tensor_model", "pipeline_model", "context"))
    slots = args["num_layers"] + sum(name.startswith("account_for") for name in args)
    vpp = args.get("num_virtual_stages_per_pipeline_rank", 1)
    if size := args.get("num_layers_per_virtual_pipeline_stage"):
        assert slots % (pp * size) == 0 and "num_layers_in_first_pipeline_stage" not in args
        vpp = slots // pp // size
    if layout := args.get("pipeline_model_parallel_layout"):
        vpp = (layout.count("|") + 1) // pp
    defaults = dict.fromkeys(("rampup_batch_size", "step_batch_size_schedule"))
    return (
        defaults
        | args
        | {
            "world_size": devices,
            "data_parallel_size": devices // (tp * pp * cp),
            "decrease_batch_size_if_needed": False,
            "gradient_accumulation_fusion": True,
            "cpu_offloading": "cpu_offloading_num_layers" in args,
            "virtual_pipeline_model_parallel_size": vpp if vpp > 1 else None,
            "overlap_p2p_comm": vpp > 1,
            "batch_p2p_comm": vpp == 1,
            "sequence_parallel": tp > 1 and "sequence_parallel" in args,
            "add_bias_linear": "disable_bias_linear" not in args,
        }
    )


@pytest.fixture
def refusal(device, monkeypatch):
    import torch
    from megatron.core import utils
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    from tests.megatron_checks import check_in_the_core

    # The config also asks whether Transformer Engine is there, which has nothing to do with the layout.
    monkeypatch.setattr(utils, "get_te_version", lambda: Version("2.12"))
    engine = SimpleNamespace(
        FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
    )
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.optimizers", engine)
    for name in ("permute", "sort_chunks_by_index"):
        for kernel in (name, f"{name}_with_probs", "unpermute"):
            monkeypatch.setattr(moe_utils, f"fused_{kernel}", object(), raising=False)
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}

    def config_of(args):
        own = {name: value for name, value in vars(args).items() if name in fields}
        return TransformerConfig(**own, pipeline_dtype=torch.bfloat16)

    def verdict(devices, words, variables):
        try:
            check_in_the_core(SimpleNamespace(**as_megatron_parses(words, devices)), config_of)
        except (AssertionError, ValueError, RuntimeError, ZeroDivisionError) as error:
            return f"{type(error).__name__}: {error}"
        return ""

    return verdict


@pytest.mark.filterwarnings("ignore")
def test_what_is_offered_is_accepted_and_what_is_accepted_is_not_called_illegal(refusal):
    import megatron.core

    comparison, generator = Comparison("megatron", refusal, layouts=4), random.Random(0)
    installed = Path(megatron.core.__file__).parents[2]
    for number in range(30):
        comparison.add_drawn(
            drawn(generator, "megatron", CHECKED_BY_THE_CORE), installed if number % 2 else None
        )
    assert not comparison.faults
    counts = comparison.counts
    assert min(counts["scripts that it accepts"], counts["scripts that it refuses"]) >= 5
    assert counts["layouts"] >= 40


@pytest.mark.parametrize("dialect", ["megatron", "mindspeed", "llm"])
def test_a_layouts_arguments_read_back_as_that_layout_with_the_same_time_and_memory(dialect):
    comparison, generator = Comparison(dialect, None, layouts=4), random.Random(1)
    for _ in range(6):
        comparison.add_drawn(drawn(generator, dialect))
    assert not comparison.faults
    assert comparison.counts["layouts"] >= 12
