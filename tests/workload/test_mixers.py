"""The delta net, Mamba, sparse attention and LongCat's layers: sizes, rules, and features beside them."""

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.frameworks.limits import limits
from raysearch.frameworks.options import options_of
from raysearch.job import FrameworkOptions, Layout, Model
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.space.limits import broken_limits
from raysearch.space.rules import completed, why_illegal
from raysearch.workload.description import model_flops, parameter_count
from raysearch.workload.features import SAVERS
from raysearch.workload.features.mixer_kernels import SparseKernels
from raysearch.workload.footprint import footprint
from raysearch.workload.layers.gated_delta_net import gated_delta_net
from raysearch.workload.layers.latent_attention import latent_attention
from raysearch.workload.layers.mamba import mamba
from raysearch.workload.layers.sparse_attention import SparseLayer
from tests.models import FUSED, job, workload
from tests.workload.mixer_models import DELTA_NET, LONGCAT, MAMBA, SPARSE, block_of, without_first_norm

NPU = FrameworkOptions(fused_kernels=True, npu_kernels={})
SP = {"tp": 2, "sequence_parallel": True}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "rope_head_dim": 64, "v_head_dim": 128}
QWEN3_NEXT = Model(
    **{"num_layers": 48, "hidden_size": 2048, "ffn_hidden_size": 5120, "vocab_size": 151936},
    **{"num_attention_heads": 16, "num_query_groups": 2, "head_dim": 256, "qk_norm": True},
    attention_gate=True,
    mixers=["delta_net"] * 3 + ["attention"],
    delta_net={
        "key_heads": 16,
        "value_heads": 32,
        "key_head_dim": 128,
        "value_head_dim": 128,
        "conv_kernel": 4,
    },
    experts={
        "count": 512,
        "topk": 10,
        "ffn_hidden_size": 512,
        "shared_ffn_hidden_size": 512,
        "shared_gate": True,
    },
)
DEEPSEEK_V32 = Model(
    **{"num_layers": 61, "hidden_size": 7168, "ffn_hidden_size": 18432, "vocab_size": 129280},
    **{"num_attention_heads": 128, "head_dim": 128, "latent_attention": LATENT},
    sparse_attention={"index_heads": 64, "index_head_dim": 128, "topk": 2048},
    experts={"count": 256, "topk": 8, "ffn_hidden_size": 2048, "shared_ffn_hidden_size": 2048}
    | {"leading_dense_layers": 3},
)
NEMOTRON_H = Model(
    **{"num_layers": 118, "hidden_size": 8192, "ffn_hidden_size": 32768, "vocab_size": 131072},
    **{"num_attention_heads": 64, "num_query_groups": 8, "activation": "relu2", "positions": "none"},
    mixers=["mamba", "none"] * 54 + ["attention"] * 10,
    mlps=["none", "dense"] * 54 + ["none"] * 10,
    mamba={"heads": 256, "head_dim": 64, "state_size": 256, "groups": 8, "conv_kernel": 4},
)
LONGCAT_FLASH = Model(
    **{"num_layers": 28, "hidden_size": 6144, "ffn_hidden_size": 12288, "vocab_size": 131072},
    **{"num_attention_heads": 64, "head_dim": 128, "latent_attention": LATENT},
    experts={"count": 512, "zero_count": 256, "topk": 12, "ffn_hidden_size": 2048}
    | {"shortcut": True, "shared_ffn_hidden_size": 12288},
)
MIXERS = {
    "delta net": (QWEN3_NEXT, gated_delta_net),
    "mamba": (NEMOTRON_H, mamba),
    "sparse": (DEEPSEEK_V32, SparseLayer(owns_indexer=True)),
}


def mixer(name, stack=FUSED, features=(), length=4096, **settings):
    model, describe = MIXERS[name]
    work = workload(model, length, 8, "bf16", stack=stack.replace(features=features))
    return block_of(describe, work, completed(Layout().with_settings(settings), work, 8))


def saved_mib(block):
    return float(np.sum(footprint(block).saved_bytes)) / 2**20


@pytest.mark.parametrize(
    ("model", "count"),
    [(QWEN3_NEXT, 79_674_391_296), (DEEPSEEK_V32, 671_877_929_216), (NEMOTRON_H, 56_324_350_464)],
)
def test_published_sizes(model, count):
    assert parameter_count(model) == count


def test_a_longcat_layer_has_two_attentions_and_two_mlps():
    attention = 6144 * 2112 + 1536 * 64 * 192 + 512 * 64 * 256 + 8192 * 6144 + 2048
    layer = 2 * (attention + 3 * 6144 * 12288 + 2 * 6144) + 768 * 6144 + 512 * 3 * 6144 * 2048
    assert parameter_count(LONGCAT_FLASH) == 28 * layer + (2 * 131072 + 1) * 6144


def test_layers_that_share_an_indexer_have_none():
    shared = DEEPSEEK_V32.replace(mixers=["sparse", "sparse_shared"])
    assert parameter_count(DEEPSEEK_V32) - parameter_count(shared) == 30 * 13_959_424


GLM_5 = DEEPSEEK_V32.replace(
    **{"hidden_size": 6144, "num_attention_heads": 64, "head_dim": 192},
    latent_attention=LATENT | {"q_lora_rank": 2048, "v_head_dim": 256},
    sparse_attention={"index_heads": 32, "index_head_dim": 128, "topk": 2048},
)
NARROWER_MAMBA = NEMOTRON_H.replace(
    hidden_size=4096, mamba=NEMOTRON_H.mamba.replace(heads=128, state_size=128)
)


@pytest.mark.parametrize(
    ("model", "describe", "parameters", "allocated_mib"),
    [
        (QWEN3_NEXT, gated_delta_net, 33_718_464, 1222.6),
        (NARROWER_MAMBA, mamba, 54_817_984, 1126.0),
        (LONGCAT_FLASH, latent_attention, 51_775_488, 211.3),
        (GLM_5, SparseLayer(owns_indexer=True), 99_945_216, 608.1),
        (GLM_5, SparseLayer(owns_indexer=False), 90_573_312, 441.8),
    ],
)
def test_what_mindspeed_llms_modules_hold(model, describe, parameters, allocated_mib):
    """The figures are the real modules' on the null CANN: what a forward pass left allocated. Their output
    is as large as their input, which is counted here in its place."""
    length, layout = (8192, Layout()) if model.delta_net else (4096, Layout(**SP))
    work = workload(model, length, 8, "bf16", stack=NPU)
    block = without_first_norm(block_of(describe, work, layout))
    assert footprint(block).parameters == parameters
    assert saved_mib(block) == pytest.approx(allocated_mib, rel=0.02)


@pytest.mark.parametrize("model", [QWEN3_NEXT, NEMOTRON_H])
def test_a_recurrent_mixers_work_is_linear_in_the_length(model):
    alone = model.with_layers(model.layer_kinds[:1])
    short, long = (model_flops(workload(alone, length, 1)) for length in (4096, 65536))
    assert long == pytest.approx(16 * short)


def test_only_the_kernels_make_sparse_attention_linear_in_memory():
    def growth(stack, *features):
        short, long = (saved_mib(mixer("sparse", stack, features, length)) for length in (16384, 32768))
        return long / short

    assert growth(NPU) == pytest.approx(2, rel=0.01) == growth(FUSED, "sparse-kernels=all")
    assert growth(FUSED) > 3.9
    assert growth(NPU, "sparse-kernels=attention") > 3.7


def test_tp_does_not_split_the_indexer():
    whole, split = (mixer("sparse", NPU, **settings).named("indexer") for settings in ({}, SP))
    assert footprint(whole).parameters == footprint(split).parameters == 13_959_424
    assert saved_mib(split) - saved_mib(whole) == 4096 * (7168 + 1536) * 2 / 2**20


@pytest.mark.parametrize("name", ["delta net", "mamba"])
def test_what_acts_on_attention_does_nothing_to_a_recurrent_mixer(name):
    def work(block):
        return [(op.kind, *map(np.sum, (*op.shape, *op.calls))) for op in block.operators], saved_mib(block)

    plain = work(mixer(name))
    assert work(mixer(name, recompute="selective", offload_core_attn=1, recompute_layernorm=1)) == plain
    assert work(mixer(name, features=["packed", "document-length=512"])) == plain


def test_lora_adapts_a_mixer_only_by_its_own_names():
    def trained(*features):
        size = footprint(mixer("delta net", NPU, ["lora", *features]))
        return size.parameters - size.frozen_parameters

    assert trained() == 0
    assert trained("lora-target-modules=in_proj+out_proj") == 32 * (2048 + 12352 + 4096 + 2048)


@pytest.mark.parametrize(("stack", "is_narrow"), [(FUSED, True), (NPU, False)])
def test_fp8_reaches_only_megatrons_projections(stack, is_narrow):
    narrow = [op for op in mixer("mamba", stack, ["precision=fp8"]).operators if op.precision == "fp8"]
    assert [op.kind for op in narrow if op.kind != "stream"] == ["linear"] * 2 * is_narrow


@pytest.mark.parametrize("model", [DELTA_NET, MAMBA, SPARSE, LONGCAT])
@pytest.mark.parametrize(
    ("hardware", "stack", "features"),
    [
        ("h100", FUSED, ["precision=fp8", "packed"]),
        ("h100", FUSED, ["lora", "variable-lengths", "torch-delta-rule", "sparse-kernels=all"]),
        ("ascend-910b", NPU, ["lora", "mla-zero-memory", "general-mask", "sparse-kernels=unfused"]),
        ("ascend-910b", NPU, ["mla-recompute-up-projection", "packed"]),
    ],
)
def test_no_saver_fails_or_adds_to_what_is_saved(model, hardware, stack, features):
    work = workload(model, 1024, 8, "bf16", stack=stack.replace(features=features))
    plain = completed(Layout(cp=2, tp_overlap=True, **SP), work, 4)
    layouts = Layouts.of([plain, *(plain.with_settings({each.name: 1}) for each in SAVERS)])
    estimator = Estimator(PRESETS[hardware], "bf16")
    costs = estimator.costs(work, layouts, all_stages=True)
    saved = costs.footprints.saved_bytes
    assert (saved <= saved[:, :1]).all()
    assert (saved[1:-1] > 0).all()
    assert np.isfinite(estimator.path(costs).stage_s).all()


@pytest.mark.parametrize(
    ("model", "stack", "settings", "reason"),
    [
        (DELTA_NET, FUSED, {"tp": 2, "cp": 2}, "tp=2 x cp=2 does not divide the delta net's key heads, 2"),
        (DELTA_NET, FUSED, {"cp": 2}, None),
        (NEMOTRON_H, FUSED, {"tp": 16}, "tp=16 does not divide Mamba's groups, 8"),
        (NEMOTRON_H, FUSED, {"tp": 8, "cp": 4}, None),
        (SPARSE, FUSED, {"cp": 2, "cp_method": "ring"}, "this sparse attention needs cp_method=all_gather"),
        (SPARSE, NPU, {"cp": 2}, None),
        (
            SPARSE,
            NPU.replace(features=["sparse-kernels=indexer"]),
            {"cp": 2, "cp_method": "all_gather"},
            "this sparse attention needs cp_method=ulysses",
        ),
    ],
)
def test_rules(model, stack, settings, reason):
    work = workload(model, stack=stack, global_batch_size=8)
    assert why_illegal(work, completed(Layout(**settings), work, 1)) == reason


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--full-attention-interval 4", ("chunk-size=256", "torch-delta-rule")),
        ("--full-attention-interval 4 --use-triton-gdn --mamba-chunk-size 64", ("chunk-size=64",)),
        ("--linear-attention-freq 4 --deterministic-mode", ("torch-delta-rule",)),
        ("--enable-dsa-indexer", ("sparse-kernels=unfused",)),
        ("--enable-dsa-indexer --use-fused-lightning-indexer-loss", ("sparse-kernels=indexer",)),
        ("--enable-dsa-indexer --use-sparse-flash-attn", ("sparse-kernels=attention",)),
        ("--dsa-kernel-backend cudnn", ("sparse-kernels=all",)),
        ("--deterministic-mode --mamba-chunk-size 64", ()),
    ],
)
def test_a_scripts_kernels(flags, words):
    assert options_of(Arguments(flags.split()), "mindspeed").features == words


@pytest.mark.parametrize(
    ("kernels", "flags", "allowed", "refused"),
    [
        ("attention", "--tensor-model-parallel-size 2", {"tp": 2, "cp": 2, "micro_batch_size": 2}, {"tp": 1}),
        ("indexer", "", {"micro_batch_size": 2}, {"tp": 2}),
        ("all", "", {"tp": 2, "micro_batch_size": 2}, {"cp": 2, "micro_batch_size": 2}),
        (
            "all",
            "--context-parallel-size 2 --micro-batch-size 2",
            {"cp": 4, "micro_batch_size": 2},
            {"cp": 2},
        ),
    ],
)
def test_no_layout_changes_the_indexers_loss(kernels, flags, allowed, refused):
    own = job(workload(SPARSE, stack=NPU.replace(features=[f"sparse-kernels={kernels}"])), 8)
    found = list(SparseKernels().limits(own, Arguments(["--enable-dsa-indexer", *flags.split()])))
    assert not broken_limits(found, own.workload, Layout(**allowed))
    assert broken_limits(found, own.workload, Layout(**refused))


@pytest.mark.parametrize("word", ["chunk-size=big", "chunk-size", "sparse-kernels=some"])
def test_a_bad_setting_is_named(word):
    with pytest.raises(InputError, match=f"{word.partition('=')[0]} is"):
        limits(job(workload(MAMBA, stack=FUSED.replace(features=[word])), 8), None)
