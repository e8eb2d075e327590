"""Whether a script's model is described, is a black box that proxy runs must measure, or is refused."""

import re
from types import MappingProxyType

from raysearch.errors import InputError
from raysearch.frameworks.hybrid import KINDS, Pattern, is_hybrid, read_pattern
from raysearch.frameworks.layer_patterns import has_latent_attention
from raysearch.frameworks.switches import flags_of, switched_on
from raysearch.job.arguments import Arguments

# In the notation of `frameworks.switches`.
ENCODER_DECODER = (
    "decoder-num-layers!=0 decoder-seq-length!=0 "
    "encoder-pipeline-model-parallel-size!=0 pipeline-model-parallel-split-rank!=0"
)
LAYERS_IN_A_FILE = "heterogeneous-layers-config-path heterogeneous-layers-config-encoded-json"
_UNDESCRIBED = MappingProxyType(
    {
        "another kind of attention": "experimental-attention-variant!=gdn|gated_delta_net|dsa "
        "linear-attention-type!=gated_delta_net softmax-type!=vanilla|off-by-one|learnable",
        "compressed attention": "kv-compress",
        "hyper-connections": "enable-mhc enable-mhc-connections enable-hyper-connections",
        "experts that are chosen by hash": "n-hash-layers!=0|-1",
        "a Mamba layer with an MLP inside": "mamba-d-ssm",
        "attention shared across layers": "share-kvstates",
        "an encoder and a decoder": ENCODER_DECODER,
        "layers of different shapes": LAYERS_IN_A_FILE,
        "a retriever": "retro-add-retriever retro-project-dir",
    }
)
_NOT_BESIDE_LATENT_ATTENTION = "attention-output-gate softmax-type=learnable window-attn-skip-freq"
_LLM_SPECS = r"(?:mindspeed_llm|modellink)\.tasks\.models\.spec\."
OWN_SPEC = (
    rf"spec!=local|{_LLM_SPECS}(qwen3|qwen3_next|qwen2_moe|deepseek|bailing|plm|phi35_moe|minicpm|gemma2|grok"
    r"|minimax|longcat|mamba)_spec(\s.*)?|megatron\.core\.models\.(gpt\.gpt_layer_specs(\s.*)?"
    r"|(mamba\.mamba|hybrid\.hybrid)_layer_specs\s(mamba|hybrid)_stack_spec)"
)
"""The switch of any spec but those whose layers are described."""
_UNDESCRIBED_PROGRAMS = re.compile(r"(?<![a-z])(bert|t5|retro|ict|deepseek4)(?![a-z])")
HYBRID_PROGRAMS = re.compile(r"(?<![a-z])(mamba|hybrid)(?![a-z])[^/]*$")
_NOT_LANGUAGE = "vision-model-type vision-pretraining img-h!=224"
_NOT_LANGUAGE_PROGRAMS = re.compile(r"(?<![a-z])(vlm|vision)(?![a-z])")
_SHAPE_ELSEWHERE = "use-checkpoint-args use-mp-args-from-checkpoint-args yaml-cfg"
ARCHITECTURE_SWITCHES = " ".join([*_UNDESCRIBED.values(), _NOT_LANGUAGE, _SHAPE_ELSEWHERE])
"""Those that make a script a black box, or have it refused."""
ARCHITECTURE_FLAGS = tuple(flags_of(ARCHITECTURE_SWITCHES))

# Results are shared, so they show no value that could be a path, an address or a credential.
_NAME = re.compile(r"[A-Za-z_][\w.]{0,119}")


def _shown(args: Arguments, flag: str) -> str:
    values = args.values(flag)[:2]
    return " ".join([f"--{flag}", *(values if all(map(_NAME.fullmatch, values)) else ())])


def refuse_unreadable(entry_point: str, args: Arguments) -> None:
    """Refuses what is no language model, and a model whose shape is not in the flags."""
    program = entry_point.rpartition("/")[2]
    signs = [f"--{flag}" for flag in switched_on(args, _NOT_LANGUAGE)]
    if _NOT_LANGUAGE_PROGRAMS.search(program):
        signs.append(program)
    if signs:
        raise InputError(
            f"it trains a vision or multimodal model ({signs[0]}), an architecture that raysearch does not "
            "model. It reads such a model only from a MindSpeed-MM script or a Hugging Face config."
        )
    for flag in switched_on(args, _SHAPE_ELSEWHERE):
        raise InputError(
            f"--{flag} takes settings from a file that raysearch does not read. Give them as flags instead."
        )


def llm_spec(args: Arguments) -> str | None:
    """Which of MindSpeed-LLM's own specs it names, such as `qwen3_next`."""
    match = re.fullmatch(rf"{_LLM_SPECS}(\w+)_spec", args.get("spec") or "")
    return match[1] if match else None


def _described_mtp(pattern: Pattern) -> str:
    """The layers that `Model.mtp_kind` stands for: the last attention, and the last MLP."""
    last = pattern.symbols[::-1]
    mixer = next((s for s in last if KINDS[s].attends), last[0] if KINDS[last[0]].mlp == "none" else "")
    return mixer + next((s for s in last if KINDS[s].mlp != "none"), "")


def _why_pattern_undescribed(pattern: Pattern) -> str | None:
    if unknown := set("".join((pattern.symbols, *pattern.mtp))) - set(KINDS):
        return f"its hybrid pattern has a layer of its own ({min(unknown)})"
    if set(pattern.mtp) - {_described_mtp(pattern)}:
        return f"its multi-token prediction is not the last attention and MLP (/{pattern.mtp[0][:20]})"
    return None


def why_black_box(entry_point: str, args: Arguments) -> str | None:
    """What the script trains that has no description, as a clause. None if all of it has one."""
    for kind, switches in _UNDESCRIBED.items():
        for flag in switched_on(args, switches):
            return f"it has {kind} ({_shown(args, flag)})"
    if switched_on(args, OWN_SPEC):
        return f"it has a spec of its own ({_shown(args, 'spec')})"
    program = entry_point.rpartition("/")[2]
    if _UNDESCRIBED_PROGRAMS.search(program) or (HYBRID_PROGRAMS.search(program) and not is_hybrid(args)):
        return f"it is not a GPT model ({program})"
    for flag in switched_on(args, _NOT_BESIDE_LATENT_ATTENTION) if has_latent_attention(args) else ():
        return f"it has a variant of latent attention ({_shown(args, flag)})"
    pattern = read_pattern(args)
    return _why_pattern_undescribed(pattern) if pattern else None
