"""Each family's configs: the exact count, the kinds of layer, and what a missing or odd field does."""

import json
import re
from pathlib import Path

import pytest

from raysearch import api
from raysearch.errors import InputError, NothingFitsError
from raysearch.inputs.families.default_sizes import DEFAULT_SIZES
from raysearch.inputs.families.language import LANGUAGE_FAMILIES
from raysearch.inputs.model_config import read_model
from raysearch.workload.description import parameter_count
from tests.small_configs import BY_HAND, IN_TRANSFORMERS, without

CASES = Path(__file__).parents[1] / "cases"
SMALL = IN_TRANSFORMERS | BY_HAND
# Without one of these a config describes another model, as it does to transformers.
OPTIONAL = {
    *("mlp_only_layers", "decoder_sparse_step", "moe_latent_size", "n_inner", "sliding_window_pattern"),
    *("index_topk_freq", "index_topk_pattern", "index_skip_topk_offset", "architectures"),
}
OPTIONAL_IN = {
    "llama": {"head_dim", "num_key_value_heads"},
    "internlm2": {"num_key_value_heads"},
    "baichuan": {"max_position_embeddings"},
    "bailing_moe": {"head_dim"},
    "qwen3_moe": {"head_dim"},
    **{family: {"head_dim", "sliding_window"} for family in ("mistral", "ministral", "ministral3", "phi3")},
}
LETTERS = {
    "attention": "A",
    "window": "w",
    "sparse": "S",
    "sparse_shared": "s",
    "delta_net": "d",
    "mamba": "M",
}
LETTERS |= {"dense": "D", "experts": "E", "none": "-"}


@pytest.fixture
def read(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(str(tmp_path))

    return read


def test_every_family_has_a_small_config():
    assert {case.family for case in SMALL.values()} == set(LANGUAGE_FAMILIES)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_configs_count_is_exact(read, name):
    assert parameter_count(read(SMALL[name].config).model) == SMALL[name].parameters


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("kimi-k2", 1_026_408_209_408),
        ("glm4-moe", 106_852_245_504),
        ("qwen2-moe", 14_315_784_192),
        ("minimax-m2", 228_689_748_992),
        ("gpt-oss", 20_914_757_184),
    ],
)
def test_a_released_models_count_is_exact(name, parameters):
    assert api.inspect(CASES / f"family-{name}.json")["model"]["parameters"] == parameters


def sizes(layers, hidden, heads, kv_heads, head_dim, ffn, vocab):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    given = (layers, hidden, heads, kv_heads, head_dim, ffn, vocab)
    return dict(zip((*names, "intermediate_size", "vocab_size"), given, strict=True))


QWEN3_NEXT = sizes(48, 2048, 16, 2, 256, 5120, 151936) | {"full_attention_interval": 4}
QWEN3_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
QWEN3_NEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts_per_tok": 10}
QWEN3_NEXT |= {"num_experts": 512, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
DEEPSEEK_V32 = DEFAULT_SIZES["deepseek_v3"] | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
NEMOTRON_H = sizes(118, 8192, 64, 8, 128, 32768, 131072) | {"ssm_state_size": 256, "conv_kernel": 4}
NEMOTRON_H |= {"mamba_num_heads": 256, "mamba_head_dim": 64, "n_groups": 8}
NEMOTRON_H |= {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5}
GEMMA_3 = sizes(62, 5376, 32, 16, 128, 21504, 262208) | {"sliding_window": 1024}
SIGLIP = {"num_hidden_layers": 27, "hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}
SIGLIP |= {"image_size": 896, "patch_size": 14}
GEMMA_3_4B = {"text_config": sizes(34, 2560, 8, 4, 256, 10240, 262208), "vision_config": SIGLIP}
GEMMA_3_4B |= {"mm_tokens_per_image": 256}


@pytest.mark.parametrize(
    ("family", "fields", "parameters"),
    [
        ("qwen3_next", QWEN3_NEXT, 79_674_391_296),
        ("deepseek_v32", DEEPSEEK_V32, 671_877_929_216),
        ("nemotron_h", NEMOTRON_H, 56_324_350_464),
        ("gemma3_text", GEMMA_3, 27_009_346_304),
        ("gemma3", GEMMA_3_4B, 4_300_079_472),
    ],
)
def test_the_count_at_a_released_size_is_exact(read, family, fields, parameters):
    assert parameter_count(read({"model_type": family, **fields}).model) == parameters


@pytest.mark.parametrize(
    ("name", "changes", "mixers", "mlps"),
    [
        ("gemma2", {}, "wAwAwAw", "DDDDDDD"),
        ("gemma3_text", {}, "wwAwwAw", "DDDDDDD"),
        ("gemma3_text", {"sliding_window_pattern": None}, "wwwwwAw", "DDDDDDD"),
        ("gpt_oss", {}, "wAwAwAw", "EEEEEEE"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 6 + ["sliding_attention"]}, "AAAAAAw", "EEEEEEE"),
        ("mistral", {}, "wwwwwww", "DDDDDDD"),
        ("mistral", {"sliding_window": None}, "AAAAAAA", "DDDDDDD"),
        ("olmo3", {}, "wwwAwww", "DDDDDDD"),
        ("qwen2", {}, "AAAAwww", "DDDDDDD"),
        ("qwen2", {"use_sliding_window": False}, "AAAAAAA", "DDDDDDD"),
        ("qwen2", {"max_window_layers": 28}, "AAAAAAA", "DDDDDDD"),
        ("qwen2_moe", {}, "wAwAAAA", "DEDEDED"),
        ("qwen3_moe", {}, "AAAAAAA", "DEEEDEE"),
        ("qwen3_next", {}, "ddAddAd", "EEEEEEE"),
        ("qwen3_5_text", {}, "ddAdddd", "DDDDDDD"),
        ("llama4_text", {}, "wwwAwww", "DEDEDED"),
        ("deepseek_v32", {}, "SSSSSSS", "DDDDEEE"),
        ("deepseek_v32", {"first_k_dense_replace": 9}, "SSSSSSS", "DDDDDDD"),
        ("glm_moe_dsa", {}, "SSSsssS", "DDDDEEE"),
        ("mamba2", {}, "MMMMMMM", "-------"),
        ("nemotron_h", {}, "M-MA-M-", "-D--D-D"),
        ("nemotron_h, latent experts", {}, "M-MA---", "-E--EDE"),
    ],
)
def test_each_layer_is_of_its_kind(read, name, changes, mixers, mlps):
    kinds = read(SMALL[name].config | changes).model.layer_kinds
    assert ["".join(map(LETTERS.get, part)) for part in zip(*kinds, strict=True)] == [mixers, mlps]


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gemma2", {}, {"capped_scores": True, "capped_logits": True, "sliding_window": 33}),
        ("gemma2", {"attn_logit_softcapping": None}, {"capped_scores": False, "capped_logits": True}),
        ("gemma3_text", {}, {"capped_scores": False, "post_norms": True, "minor_parameters": 0}),
        ("bloom", {}, {"positions": "alibi"}),
        ("baichuan", {}, {"positions": None}),
        ("baichuan", {"max_position_embeddings": None}, {"positions": "alibi"}),
        ("nemotron_h", {}, {"positions": "none", "activation": "relu2"}),
        ("glm4_moe", {"num_nextn_predict_layers": 1}, {"mtp_layers": 1}),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 2}, {"mtp_layers": 2}),
        ("longcat_flash", {"num_hidden_layers": 14}, {"num_layers": 7}),
    ],
)
def test_what_has_no_parameters_is_read_too(read, name, changes, expected):
    model = read(SMALL[name].config | changes).model
    assert {field: getattr(model, field) for field in expected} == expected


@pytest.mark.parametrize("name", SMALL)
def test_a_missing_size_is_named_and_never_guessed(read, name):
    case = SMALL[name]
    whole = read(case.config).model
    optional = OPTIONAL | OPTIONAL_IN.get(case.family, set())
    for key, value in case.fields.items():
        if isinstance(value, bool) or key in optional:
            continue
        try:
            model = read(without(case.config, key)).model
        except InputError as error:
            # Of two ways to say one thing, the error may name the other.
            named = {"moe_layers": "interleave_moe_layer_step", "mlp_layer_types": "first_k_dense_replace"}
            assert re.search(rf"has no (\w+ or )?{named.get(key, key)}\b.*never guessed", str(error))
        else:
            unused = {} if whole.dense_layers else {"ffn_hidden_size": whole.ffn_hidden_size}
            assert model.replace(**unused) == whole, key


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("qwen3_moe", "head_dim"),
        ("mistral", "sliding_window"),
        ("llama", "num_key_value_heads"),
        ("baichuan", "max_position_embeddings"),
    ],
)
def test_an_absence_that_may_be_an_oversight_gets_a_note(read, name, key):
    config = SMALL[name].config
    assert key in str(read(without(config, key)).notes) and key not in str(read(config).notes)


@pytest.mark.parametrize("name", SMALL)
def test_no_value_of_a_field_ends_in_a_crash(read, name):
    for key in SMALL[name].fields:
        for value in ("many", [[1]], {"a": 1}, 1.5, -1, 10**12):
            try:
                model = read(SMALL[name].config | {key: value}).model
            except InputError:
                continue
            assert model.num_layers == 7, (key, value)


@pytest.mark.parametrize(
    ("name", "changes", "variant"),
    [
        ("llama", {"model_type": "deepseek_v4"}, "'deepseek_v4' is an architecture"),
        ("hunyuan_v1_moe", {"use_cla": True}, "use_cla=True"),
        ("hunyuan_v1_moe", {"moe_topk": [1, 2, 3, 1, 2, 3, 1]}, "layers that differ in moe_topk"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "0 in attn_type_list"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 7}, "'linear_attention' in layer_types"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M?-M-"}, "'?' in hybrid_override_pattern"),
        ("nemotron_h", {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "M-"}, "multi-token"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("llama", {"per_layer_config": {"3": {"intermediate_size": 8}}}, "shapes (per_layer_config)"),
        ("gpt_oss", {"block_configs": [{"ffn": {"no_op": True}}] * 7}, "shapes (block_configs)"),
    ],
)
def test_what_is_not_described_is_sent_to_the_black_box(read, name, changes, variant):
    with pytest.raises(
        InputError, match=rf"{re.escape(variant)}.*launch script to `raysearch run`.*black box"
    ):
        read(SMALL[name].config | changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 4}, "layer_types lists 7 layers, but num_hidden_layers is 4"),
        ("qwen3_next", {"full_attention_interval": 0}, "full_attention_interval is 0: should be at least 1"),
        ("qwen3", {"attention_bias": "no"}, "attention_bias is 'no': should be true or false"),
        ("mamba2", {"expand": 3}, "expand is 3, but num_heads x head_dim is 240"),
    ],
)
def test_fields_that_make_no_sense_are_named(read, name, changes, message):
    with pytest.raises(InputError, match=message):
        read(SMALL[name].config | changes)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        ("llama4", "llama4_text"),
        ("mistral3", "mistral"),
        ("kimi_k25", "kimi_k2"),
    ],
)
def test_an_encoder_that_is_not_described_is_left_out_with_a_note(read, family, name):
    text, alone = SMALL[name].fields, read(SMALL[name].config | {"tie_word_embeddings": True}).model
    named = read(
        {"model_type": family, "tie_word_embeddings": True, "text_config": text, "vision_config": {}}
    )
    assert named.model == alone and any("not the vision encoder" in note for note in named.notes)


def test_a_nested_size_is_named_with_its_section(read):
    text = without(SMALL["qwen3_5_text"].fields, "linear_key_head_dim")
    with pytest.raises(InputError, match=r"has no text_config\.linear_key_head_dim"):
        read({"model_type": "qwen3_5", "text_config": text})


def test_inspect_counts_each_kind_of_layer(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(SMALL["nemotron_h, experts"].config))
    assert api.inspect(config)["layers"] == {"mamba": 3, "experts": 3, "attention": 1}
    layers = api.inspect(CASES / "family-gpt-oss.json")["layers"]
    assert layers == {"sliding-window attention + experts": 12, "attention + experts": 12}


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "nemotron_h, experts", "glm_moe_dsa", "mamba2"])
@pytest.mark.parametrize("hardware", ["ascend-910b", "h100"])
def test_a_config_with_several_kinds_of_layer_is_planned(tmp_path, name, hardware):
    (config := tmp_path / "config.json").write_text(json.dumps(SMALL[name].config))
    result = api.plan(config, hardware=hardware, devices=2, seq_length=128, global_batch_size=4)
    assert result.candidates[0].predicted.fits


def test_a_stack_without_full_recompute_is_told_how_many_devices_it_needs(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "nemotron_h", **NEMOTRON_H}))
    with pytest.raises(NothingFitsError, match=r"The closest \(.*tp=4.*It fits on \d+ devices"):
        api.plan(config, hardware="ascend-910b", devices=4, seq_length=1024, global_batch_size=64)
