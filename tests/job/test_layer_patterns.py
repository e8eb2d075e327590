"""A model's pattern of layers: how it is given, stored and shortened."""

import pytest
from pydantic import ValidationError

from raysearch.cost.own_runs import job_key
from raysearch.job import LayerKind, Model
from tests.models import DEEPSEEK, LLAMA, MIXTRAL, workload

MAMBA = {"heads": 8, "head_dim": 16, "state_size": 16, "groups": 2, "conv_kernel": 4}
INDEXER = {"index_heads": 2, "index_head_dim": 16, "topk": 8}
HYBRID = LLAMA.replace(
    num_layers=9,
    mamba=MAMBA,
    mixers=("mamba", "none", "mamba", "attention", "none"),
    mlps=("none", "dense", "none", "none", "dense"),
)


def names(model):
    return [kind.name for kind in model.layer_kinds]


def test_a_pattern_repeats_and_leading_dense_layers_override_it():
    model = DEEPSEEK.replace(num_layers=5, mlps=("experts", "dense"))
    assert names(model) == ["dense", "dense", "experts", "dense", "experts"]
    assert (model.dense_layers, model.expert_layers, model.leading_dense_layers) == (3, 2, 1)


def test_equal_models_are_stored_alike_and_older_ones_as_before():
    short = LLAMA.replace(sliding_window=8, mixers=("window", "attention"))
    assert short.replace(mixers=["window", "attention"] * 2) == short
    assert Model.model_validate_json(short.model_dump_json()) == short
    assert short.replace(mixers=["window"] * 4) == LLAMA.replace(sliding_window=8)
    assert list(DEEPSEEK.model_dump())[-1] == "mtp_layers"
    assert list(DEEPSEEK.model_dump()["experts"])[-1] == "router_bias"
    assert DEEPSEEK.with_layers(DEEPSEEK.layer_kinds) == DEEPSEEK


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        (LLAMA, {"mixers": ("window", "attention")}, "give their size under `sliding_window`"),
        (LLAMA, {"mixers": ("attention",), "mamba": MAMBA}, "`mamba` is given, but no layer uses it"),
        (LLAMA, {"mlps": ("dense", "experts")}, "give their sizes under `experts`"),
        (MIXTRAL, {"mlps": ("dense",)}, "leaves no layer for them"),
        (LLAMA, {"mixers": ("attention", "none"), "mlps": ("none",)}, "layer 2 has neither"),
        (LLAMA, {"mlps": ("dense", "none") * 3}, "lists 6 layers, but num_layers is 4"),
        (LLAMA, {"mixers": ("rnn",)}, "'attention', 'window'"),
        (LLAMA, {"sparse_attention": INDEXER}, "needs latent_attention"),
        (DEEPSEEK, {"sparse_attention": INDEXER, "mixers": ("sparse_shared", "sparse")}, "before it"),
    ],
)
def test_a_pattern_that_cannot_be_is_refused_with_its_cause(model, changes, reason):
    with pytest.raises(ValidationError, match=reason):
        model.replace(**changes)


def test_a_shortened_model_keeps_one_of_each_kind_the_commonest_first():
    assert HYBRID.layers_for_every_kind == 3
    assert names(HYBRID.shortened(1)) == ["mamba only"]
    assert names(HYBRID.shortened(2)) == ["mamba only", "dense only"]
    assert names(HYBRID.shortened(6)) == ["mamba only", "dense only", "attention only"] * 2
    assert names(MIXTRAL.replace(mlps=("dense", "dense", "experts")).shortened(1)) == ["experts"]
    assert DEEPSEEK.layers_for_every_kind == 1
    assert DEEPSEEK.shortened(2) == DEEPSEEK.replace(
        num_layers=2, experts=DEEPSEEK.experts.replace(leading_dense_layers=0)
    )


def test_a_shortened_model_keeps_an_indexer_for_the_layers_that_share_one():
    mixers = ("sparse", "sparse_shared", "sparse_shared", "sparse_shared")
    model = DEEPSEEK.replace(num_layers=8, sparse_attention=INDEXER, mixers=mixers)
    assert [kind.mixer for kind in model.shortened(1).layer_kinds] == ["sparse"]
    assert [kind.mixer for kind in model.shortened(2).layer_kinds] == ["sparse", "sparse_shared"]


def test_multi_token_prediction_of_a_hybrid_has_attention_and_an_mlp():
    assert HYBRID.mtp_kind == LayerKind("attention", "dense")


def test_runs_of_a_hybrid_are_not_taken_for_those_of_a_transformer_of_its_size():
    assert job_key(workload(HYBRID)) != job_key(workload(LLAMA.replace(num_layers=9)))
    assert job_key(workload(LLAMA.replace(sliding_window=8))) == job_key(workload(LLAMA))
