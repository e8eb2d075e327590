"""Each kind of layer, held against megatron-core where that has it, and else against sums by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from raysearch.cluster.plans import training_plan
from raysearch.errors import InputError
from raysearch.inputs.built_in import require_built_in
from raysearch.job import FrameworkOptions, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.traces import learning
from raysearch.traces.analysis import analysed
from raysearch.workload.description import describe, model_flops, parameter_count
from raysearch.workload.footprint import footprint
from tests.models import DEEPSEEK, FUSED, HYBRIDS, LLAMA, LLAMA_8B, MIXTRAL, workload
from tests.traces.made import steady
from tests.workload.test_description import costs_of, layer

EVEN = {"routing_spread": 0}


def blocks(work):
    return [block for _, block in describe(work).whole_model()]


def test_gpt_oss_20b_has_its_published_size_and_needs_a_script_to_run(cli):
    job_file = Path(__file__).parents[2] / "experiments/gpt-oss-20b.yaml"
    assert cli("inspect", job_file, "--json")[1]["model"]["parameters"] == 20_914_757_184
    status, _, error = cli("run", job_file, "--dry-run")
    assert status and "attention sinks, experts with biases. Give your launch script" in " ".join(
        error.split()
    )


@pytest.mark.parametrize(
    ("changes", "more_in_a_layer"),
    [
        ({"qk_norm": True, "qk_norm_across_heads": True}, (4 + 2) * 16),
        ({"experts": MIXTRAL.experts.replace(zero_count=3, router_bias=True)}, 3 * 64 + 4 + 3),
        ({"experts": MIXTRAL.experts.replace(latent_size=16)}, 2 * 64 * 16 - 4 * 3 * 64 * (64 - 16)),
        ({"positions": "alibi", "capped_scores": True}, 0),
    ],
)
def test_parameters_of_what_megatron_cannot_build_on_a_cpu(changes, more_in_a_layer):
    assert parameter_count(MIXTRAL.replace(**changes)) - parameter_count(MIXTRAL) == 4 * more_in_a_layer


@pytest.mark.parametrize(("experts", "share"), [({"latent_size": 16}, 16 / 64), ({"zero_count": 4}, 4 / 8)])
def test_less_travels_to_latent_experts_and_beside_zero_experts(experts, share):
    def sent(model):
        described = describe(workload(model, stack=EVEN))
        routed = described.sublayers[described.kinds[1].sublayers[2]]
        block = routed.block(routed.submodel.layouts(Layouts.of([Layout(dp=2, ep=2)])))
        return next(call.payload.bytes for call in block.collectives if call.payload.name == "tokens")

    assert sent(MIXTRAL.replace(experts=MIXTRAL.experts.replace(**experts))) == share * sent(MIXTRAL)


def saved_by_first_layer(device, as_rank, monkeypatch, model, settings):
    """The parameters and saved bytes of Megatron's layer, with its own unfused attention."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    from raysearch.worker import model as built
    from raysearch.worker.trainer import Trainer

    class Unfused(DotProductAttention):
        def __init__(self, device, cp_method, window, **arguments):
            super().__init__(**arguments)

    monkeypatch.setattr(built, "CoreAttention", Unfused)
    plan = training_plan(workload(model), Layout())
    plan = replace(plan, language=replace(plan.language, settings={**plan.language.settings, **settings}))
    with as_rank(0, 1):
        trainer = Trainer(device, plan, lambda: None)
        first = next(m for m in trainer.chunks[0].modules() if type(m).__name__ == "TransformerLayer")
        weights, saved = {each.untyped_storage().data_ptr() for each in first.parameters()}, {}

        def note(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights and tensor.is_floating_point():
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        source = torch.randn(128, 1, 64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            first(source, attention_mask=torch.ones(1, 1, 128, 128, dtype=torch.bool).triu(1))
        return sum(each.numel() for each in first.parameters()), sum(saved.values())


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"attention_sinks": True}, {"softmax_type": "learnable"}),
        ({"attention_gate": True}, {}),
        ({"post_norms": True}, {}),
        ({"activation": "relu2", "experts": MIXTRAL.experts}, {}),
        ({"experts": MIXTRAL.experts.replace(shared_ffn_hidden_size=32, shared_gate=True)}, {}),
    ],
)
def test_one_layer_has_and_saves_what_megatrons_does(device, as_rank, monkeypatch, changes, settings):
    if device.kind != "cpu":
        pytest.skip("an accelerator's kernels save other tensors")
    model = LLAMA.replace(positions="none", num_query_groups=None, **changes)
    costs = costs_of(workload(model, stack={"flash_attention": False, **EVEN}), Layout())
    described = layer(costs, model.layer_kinds[0].name)
    parameters, saved_bytes = saved_by_first_layer(device, as_rank, monkeypatch, model, settings)
    assert parameters == described.parameters + described.expert_parameters
    assert saved_bytes == pytest.approx(described.saved_bytes, rel=0.015)


def test_experts_with_biases_have_megatrons_parameters(device, as_rank):
    from raysearch.worker.trainer import Trainer

    work, layout = workload(MIXTRAL.replace(linear_bias=True)), Layout(dp=2, ep=2)
    with as_rank(0, 2):
        plan = replace(training_plan(work, layout), fused_kernels=False)
        held = sum(weight.numel() for weight in Trainer(device, plan, lambda: None).chunks[0].parameters())
    assert held == sum(costs_of(work, layout).parameters)[0, 0]


@pytest.mark.parametrize(("queries", "window"), [(40, 8), (40, 7), (10, 16), (40, 64)])
def test_the_trainers_window_is_megatrons(device, queries, window):
    from megatron.core.transformer.utils import get_sliding_window_causal_mask

    if device.kind != "cpu":
        pytest.skip("the reference is in fp32")
    query, key, value = (torch.randn(length, 2, 4, 16) for length in (queries, 40, 40))
    hidden = get_sliding_window_causal_mask(queries, 40, (window - 1, 0))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key).masked_fill(hidden, -torch.inf) / 4
    expected = torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), value)
    torch.testing.assert_close(device.window_attention(query, key, value, window), expected)


def test_a_window_in_some_layers_spares_the_pairs_that_megatron_masks(device):
    from megatron.core.transformer.utils import get_sliding_window_causal_mask

    length, window = 2048, 256
    some = LLAMA_8B.replace(mixers=("window",) * 3 + ("attention",), sliding_window=window)
    spared = (
        length * (length + 1) / 2 - (~get_sliding_window_causal_mask(length, length, (window - 1, 0))).sum()
    )
    full, windowed = (model_flops(workload(model, length, 1)) for model in (LLAMA_8B, some))
    assert full - windowed == pytest.approx(24 * 3 * 4 * 4096 * float(spared), rel=2e-3)


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK])
@pytest.mark.parametrize(
    ("word", "changes"),
    [
        ("sliding-window=16", {"sliding_window": 16}),
        ("post-norm", {"post_norms": True}),
        ("capped-logits", {"capped_logits": True}),
    ],
)
def test_a_features_word_and_the_models_key_are_one_and_count_once(model, word, changes):
    def cost(model, *words):
        work = workload(model, stack=FUSED.replace(features=words))
        return model_flops(work), sum(np.sum(footprint(block).saved_bytes) for block in blocks(work))

    changed = model.replace(**changes)
    assert cost(model, word) == cost(changed) == cost(changed, word) != cost(model)


def test_only_unfused_attention_keeps_its_capped_scores():
    def more_bytes(flash):
        plain, capped = (
            layer(costs_of(workload(model, stack=FrameworkOptions(flash_attention=flash)), Layout()), "dense")
            for model in (LLAMA, LLAMA.replace(capped_scores=True))
        )
        return capped.saved_bytes - plain.saved_bytes

    assert (more_bytes(True), more_bytes(False)) == (0, 4 * 4 * 128**2)


def test_the_built_in_trainer_has_gates_only_on_a_release_that_has_them():
    require_built_in(gated := LLAMA.replace(attention_gate=True))
    with pytest.raises(InputError, match=r"before 0\.16"):
        require_built_in(gated, has_gates=False)


def test_a_hybrids_profile_is_not_taken_for_a_stage(tmp_path):
    steady().write(tmp_path, stage=0)
    (rank,) = analysed(tmp_path).ranks
    assert "cannot be counted" in learning.stage(rank, workload(HYBRIDS["halves"]), PRESETS["h100"])
