"""Kinds of layer are read from flags, logs and feature words, and what has no description is named."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from raysearch import api
from raysearch.errors import InputError
from raysearch.frameworks.added_flags import AddedFlags
from raysearch.frameworks.architectures import refuse_unreadable, why_black_box
from raysearch.frameworks.feature_words import flags_of_word
from raysearch.frameworks.hybrid import read_pattern
from raysearch.frameworks.log_arguments import flags_in
from raysearch.frameworks.not_modelled import ignored_in_script
from raysearch.frameworks.shape import model_fields
from raysearch.inputs.model_config import read_model
from raysearch.job import Layout, Model, Workload
from raysearch.job.arguments import Arguments
from raysearch.workload.description import parameter_count
from tests.frameworks.layer_scripts import (
    COMMON,
    DELTA_NET,
    EXPERTS,
    HYBRID_SPEC,
    LATENT,
    LLM,
    LLM_SPEC,
    MAMBA_SPEC,
    PP,
    REAL,
    SMALL,
    TINY,
    request_of,
)

CASES = Path(__file__).parents[1] / "cases"


def args_of(flags):
    return Arguments(f"{COMMON} {TINY} {flags}".split())


def model_of(args):
    return Model(**model_fields(args), vocab_size=32000)


def letters(flags, part="mixer"):
    return "".join(getattr(kind, part)[0] for kind in model_of(args_of(flags)).layer_kinds)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen3-next on MindSpeed-LLM", 79_674_391_296),
        ("qwen3-next on Megatron", 79_674_391_296),
        ("deepseek-v3.2 on MindSpeed-LLM", 671_877_929_216),
        ("deepseek-v3.2 on Megatron", 671_877_929_216),
        ("gpt-oss-120b", 116_829_156_672),
        ("gemma-2-9b", 9_241_705_984),
        ("nemotron-h-56b", 56_324_350_464),
        ("minimax-m2", 228_689_764_864),
    ],
)
def test_a_real_models_flags_give_the_parameters_of_its_config(name, parameters):
    assert parameter_count(request_of(REAL[name]).model) == parameters


@pytest.mark.parametrize("family", ["qwen3-next", "deepseek-v3.2"])
def test_both_frameworks_flags_give_one_model(family):
    megatron, mindspeed = (request_of(REAL[f"{family} on {name}"]) for name in ("Megatron", "MindSpeed-LLM"))
    assert megatron.model == mindspeed.model
    assert (megatron.framework, mindspeed.framework) == (None, "mindspeed")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("gpt-oss", f"{REAL['gpt-oss-120b']} --num-layers 24 --num-experts 32"),
        ("minimax-m2", REAL["minimax-m2"].replace("--moe-router-enable-expert-bias", "")),
    ],
    ids=["gpt-oss", "minimax-m2"],
)
def test_a_script_and_a_config_give_one_model(config, flags):
    configured, scripted = read_model(str(CASES / f"family-{config}.json")).model, request_of(flags).model
    # To a config, every gate is SwiGLU's.
    assert scripted.gated and scripted.replace(activation=configured.activation) == configured


def test_longcats_spec_implies_its_shortcut():
    experts = request_of(REAL["longcat-flash"]).model.experts
    assert (experts.shortcut, experts.zero_count, experts.shared_ffn_hidden_size) == (True, 256, 12288)


@pytest.mark.parametrize("flags", [*REAL.values(), *SMALL.values()], ids=[*REAL, *SMALL])
def test_a_described_model_is_no_black_box(flags):
    args = Arguments(flags.split())
    assert why_black_box("pretrain_gpt.py", args) is None
    assert [each for each in ignored_in_script(args, "megatron") if not each.is_slight] == []


INTERVAL = f"--full-attention-interval 3 {DELTA_NET}"


@pytest.mark.parametrize(
    ("flags", "mixers"),
    [
        ("--num-layers 6 --window-size 127,0 --window-attn-skip-freq 3", "wwawwa"),
        ("--num-layers 3 --window-size 127,0", "www"),
        ("--num-layers 3 --window-size -1,0 --window-attn-skip-freq 2", "aaa"),
        ("--num-layers 3 --interleave-sliding-window 512", "waw"),
        ("--num-layers 4 --experimental-attention-variant gdn --linear-attention-freq [0]+[1]*3", "addd"),
        (f"--num-layers 6 {INTERVAL}", "ddadda"),
        # MindSpeed-LLM counts no-op layers, and takes the stages of a list to be equal.
        (f"--num-layers 6 --noop-layers 0 {INTERVAL}", "dadda"),
        (f"--num-layers 6 {PP} 2 --num-layer-list 2,4 {INTERVAL}", "ddddad"),
        (f"--hybrid-layer-pattern MG|*- {HYBRID_SPEC} --num-layers 99", "mdan"),
        (f"--num-layers 2 {MAMBA_SPEC}", "mm"),
    ],
)
def test_each_layer_gets_the_mixer_that_the_framework_builds(flags, mixers):
    assert letters(flags) == mixers


@pytest.mark.parametrize(
    ("flags", "mlps"),
    [
        ("--moe-layer-freq 2", "ededed"),
        ("--moe-layer-freq 2 --first-k-dense-replace 1", "ddeded"),
        (f"--moe-layer-freq 2 {LLM}", "eeeeee"),
        (f"--first-k-dense-replace 2 {PP} 2 --num-layer-list 1,5", "deeeee"),
    ],
)
def test_each_layer_gets_the_mlp_that_the_framework_builds(flags, mlps):
    assert letters(f"--num-layers 6 {EXPERTS} {flags}", "mlp") == mlps


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 7, 24, 48, 56])
@pytest.mark.parametrize(("attention", "mlp"), [(0.08, 0.5), (0.26, 0.5), (0.5, 0), (0, 0.3), (1, 0)])
def test_ratios_give_megatrons_own_pattern(count, attention, mlp):
    from megatron.core.ssm.mamba_hybrid_layer_allocation import allocate_layers

    args = args_of(f"--num-layers {count} --hybrid-attention-ratio {attention} --hybrid-mlp-ratio {mlp}")
    assert list(read_pattern(args).symbols) == allocate_layers(count, attention, mlp)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 2, 3, 7, [0, 1, 1, 0, 1, 1]], ids=str)
def test_frequencies_give_megatrons_own_layers(every):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.transformer.utils import is_layer_window_attention

    text, shape = str(every).replace(" ", ""), f"--num-layers 6 {EXPERTS}"
    config = SimpleNamespace(num_layers=6, linear_attention_freq=every, moe_layer_freq=every)
    linear = letters(
        f"{shape} --experimental-attention-variant gated_delta_net --linear-attention-freq {text}"
    )
    assert [int(letter == "d") for letter in linear] == specs.get_linear_attention_pattern(config)
    mlps = letters(f"{shape} --moe-layer-freq {text}", "mlp")
    assert [int(letter == "e") for letter in mlps] == specs.get_moe_layer_pattern(config)
    windows = letters(f"{shape} --window-size 127,0 --window-attn-skip-freq {text}")
    assert [w == "w" for w in windows] == [
        is_layer_window_attention((127, 0), every, n + 1) for n in range(6)
    ]


def test_mambas_width_has_each_frameworks_default():
    specs = (MAMBA_SPEC, LLM_SPEC.format("mamba"))
    assert [model_of(args_of(f"--num-layers 2 {spec}")).mamba.inner_size for spec in specs] == [2048, 1024]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--full-attention-interval 4", "no --linear-num-key-heads"),
        ("--experimental-attention-variant gdn", "needs --linear-attention-freq"),
        ("--experimental-attention-variant gdn --linear-attention-freq 0", "--linear-attention-freq is 0"),
        (f"{LATENT} --experimental-attention-variant dsa", "no --dsa-indexer-n-heads"),
        ("--enable-dsa-indexer", "needs --multi-latent-attention"),
        (f"{LATENT} --enable-dsa-indexer --index-topk-pattern CS", "marks 2 layers"),
        ("--window-size 127,0 --window-attn-skip-freq [1,0]", "lists 2 layers"),
        ("--window-size wide", "--window-size is 'wide'"),
        ("--hybrid-layer-pattern ME", "no --num-experts"),
        ("--hybrid-layer-pattern ||/M", "should be symbols"),
        (f"--hybrid-layer-pattern {'M' * 1025}", "the limit is 1024"),
        ("--hybrid-attention-ratio 0.7 --hybrid-mlp-ratio 0.7", "add up to 1"),
        (f"{MAMBA_SPEC} --mamba-head-dim 48", "does not divide"),
    ],
    ids=lambda text: text[:40],
)
def test_a_missing_or_bad_size_is_named(flags, message):
    with pytest.raises(InputError, match=message):
        model_fields(args_of(f"--num-layers 4 {flags}"))


@pytest.mark.parametrize(
    ("program", "flags", "reason"),
    [
        (
            "pretrain_gpt.py",
            "--spec my_lab.spec layer_spec",
            "a spec of its own (--spec my_lab.spec layer_spec)",
        ),
        ("pretrain_gpt.py", "--spec my_lab.qwen3_spec layer_spec", "a spec of its own"),
        ("pretrain_gpt.py", "--spec /home/me/secret.py spec", "a spec of its own (--spec)"),
        ("pretrain_gpt.py", "--experimental-attention-variant kda --linear-attention-freq 2", "variant kda"),
        ("pretrain_gpt.py", f"{LLM_SPEC.format('hunyuan')} --share-kvstates", "shared across layers"),
        ("pretrain_gpt.py", "--heterogeneous-layers-config-path a.json", "different shapes"),
        ("pretrain_gpt.py", f"{LATENT} --window-size 127,0 --window-attn-skip-freq 2", "latent attention"),
        ("pretrain_gpt.py", f"{LATENT} --attention-output-gate", "latent attention"),
        ("pretrain_deepseek4.py", f"{LATENT} --enable-dsa-indexer --enable-mhc", "hyper-connections"),
        ("pretrain_bert.py", "", "not a GPT model (pretrain_bert.py)"),
        ("pretrain_t5.py", "--decoder-num-layers 4", "an encoder and a decoder"),
        ("pretrain_hybrid.py", f"{HYBRID_SPEC} --hybrid-layer-pattern MKM-", "a layer of its own (K)"),
        ("pretrain_hybrid.py", f"{HYBRID_SPEC} --hybrid-layer-pattern M*M-/MM", "multi-token prediction"),
        ("pretrain_hybrid.py", HYBRID_SPEC.replace("hybrid_stack", "gdp_stack"), "a spec of its own"),
    ],
)
def test_what_has_no_description_is_a_black_box_with_a_stand_in(program, flags, reason):
    args = args_of(f"--num-layers 4 {flags}")
    refuse_unreadable(program, args)
    assert reason in why_black_box(program, args)
    assert model_of(args).num_layers == 4


@pytest.mark.parametrize(
    ("program", "flags"),
    [("pretrain_vlm.py", ""), ("a/pretrain_vision_dino.py", ""), ("a.py", "--img-h 336")],
)
def test_what_is_no_language_model_is_refused(program, flags):
    with pytest.raises(InputError, match="a vision or multimodal model"):
        refuse_unreadable(program, args_of(flags))


BLOCK = {
    "num_layers": "6",
    "hidden_size": "1024",
    "num_attention_heads": "16",
    "position_embedding_type": "rope",
    "spec": "None",
    "softmax_type": "vanilla",
    "mamba_state_dim": "128",
    "mamba_head_dim": "64",
    "linear_key_head_dim": "128",
    "index_topk": "2048",
    "dsa_indexer_topk_freq": "1",
    "hybrid_attention_ratio": "0.0",
    "use_mamba_mem_eff_path": "True",
}


def test_a_logs_defaults_for_other_kinds_of_layer_are_no_flags():
    usual = {"num-layers", "hidden-size", "num-attention-heads", "position-embedding-type"}
    assert set(Arguments(flags_in(BLOCK))) == usual


@pytest.mark.parametrize(
    ("printed", "flags"),
    [
        (
            {
                "window_size": "(127, 0)",
                "window_attn_skip_freq": "[1, 0, 1, 1, 0, 1]",
                "softmax_type": "learnable",
            },
            "--window-size 127,0 --window-attn-skip-freq [1,0,1]*2 --softmax-type learnable",
        ),
        (
            {
                "experimental_attention_variant": "gdn",
                "linear_attention_freq": "3",
                "linear_key_head_dim": "32",
            },
            "--experimental-attention-variant gdn --linear-attention-freq 3 --linear-key-head-dim 32",
        ),
        (
            {
                "hybrid_layer_pattern": "M--|M*-/*-",
                "hybrid_override_pattern": "M--|M*-",
                "mamba_state_dim": "64",
            },
            "--hybrid-layer-pattern M--|M*-/*- --mamba-state-dim 64",
        ),
        (
            {"spec": "['mindspeed_llm.tasks.models.spec.mamba_spec', 'layer_spec']", "mamba_expand": "3"},
            f"{LLM_SPEC.format('mamba')} --mamba-expand 3",
        ),
    ],
)
def test_a_logs_block_gives_the_model_of_its_flags(printed, flags):
    logged, typed = Arguments(flags_in(BLOCK | printed)), Arguments([*flags_in(BLOCK), *flags.split()])
    assert model_of(logged) == model_of(typed) != model_of(Arguments(flags_in(BLOCK)))


@pytest.mark.parametrize(
    "words",
    [
        "window-size=127,0 window-attn-skip-freq=2 softmax-type=learnable",
        "experimental-attention-variant=gated_delta_net linear-attention-freq=3 attention-output-gate",
        "hybrid-override-pattern=M-M*-E mamba-state-dim=64 squared-relu",
        "moe-layer-freq=2 moe-latent-size=256",
        "moe-layer-freq=([0]*1+[1]*5)",
    ],
)
def test_feature_words_give_the_model_of_their_flags(words):
    shape = f"--num-layers 6 {EXPERTS}"
    workload = Workload(model=model_of(args_of(shape)), seq_length=1024, global_batch_size=8, dtype="bf16")
    flags = " ".join(f"--{word}" for word in words.split())
    added = AddedFlags(tuple(words.split()), "megatron", workload, Layout())
    assert added.with_them().model == model_of(args_of(f"{shape} {flags}")) != workload.model


@pytest.mark.parametrize("word", ["enable-mhc", "experimental-attention-variant=kda", "n-hash-layers=3"])
def test_a_word_for_what_has_no_description_is_not_known(word):
    assert flags_of_word(word, "megatron") is None


@pytest.mark.parametrize(
    ("word", "is_read"), [("moe-layer-freq=2", True), ("full-attention-interval=4", False)]
)
def test_a_row_whose_words_lack_a_size_is_kept_as_not_modelled(tmp_path, word, is_read):
    table = tmp_path / "runs.csv"
    table.write_text(
        "device,num_devices,num_layers,hidden_size,num_attention_heads,ffn_hidden_size,vocab_size,num_experts,"
        "moe_topk,seq_length,global_batch_size,micro_batch_size,features\n"
        f"H100,8,6,1024,16,2048,32000,8,2,1024,64,1,{word}\n"
    )
    (row,) = api.predict(table, hardware="h100")
    assert row["not_modelled"] == ([] if is_read else [word])
