"""Whether a script's model is described, is a black box that proxy runs must measure, or is refused."""

import re
from types import MappingProxyType

from raysearch.errors import InputError
from raysearch.frameworks.layers import has_experts
from raysearch.frameworks.switches import flags_of, switched_on
from raysearch.job.arguments import Arguments

# In the notation of `frameworks.switches`.
_UNDESCRIBED = MappingProxyType(
    {
        "Mamba layers": "hybrid-layer-pattern hybrid-override-pattern mtp-hybrid-override-pattern "
        r"is-hybrid-model hybrid-attention-ratio!=0(\.0)? hybrid-mlp-ratio!=0(\.0)?",
        "linear attention": "full-attention-interval!=0 linear-attention-type linear-attention-freq!=0",
        "sparse attention": "enable-dsa-indexer kv-compress",
        "another kind of attention": "experimental-attention-variant attention-output-gate",
        "hyper-connections": "enable-mhc enable-mhc-connections enable-hyper-connections",
        "zero-computation experts": "num-zero-experts!=0",
        "latent experts": "moe-latent-size!=0",
        "attention shared across layers": "share-kvstates",
        "an encoder and a decoder": "decoder-num-layers!=0 decoder-seq-length!=0 "
        "encoder-pipeline-model-parallel-size!=0 pipeline-model-parallel-split-rank!=0",
        "layers of different shapes": "heterogeneous-layers-config-path "
        "heterogeneous-layers-config-encoded-json",
        "a retriever": "retro-add-retriever retro-project-dir",
    }
)
_DESCRIBED_SPECS = re.compile(
    r"local|megatron\.core\.models\.gpt\.gpt_layer_specs|(mindspeed_llm|modellink)\.tasks\.models\.spec\."
    r"(qwen3|deepseek|bailing|plm|phi35_moe|qwen2_moe|minicpm|gemma2|grok|minimax|hunyuan)_spec"
)
_UNDESCRIBED_PROGRAMS = re.compile(r"(?<![a-z])(bert|t5|mamba|hybrid|retro|ict|deepseek4)(?![a-z])")
_NOT_LANGUAGE = "vision-model-type vision-pretraining img-h!=224"
_NOT_LANGUAGE_PROGRAMS = re.compile(r"(?<![a-z])(vlm|vision)(?![a-z])")
_SHAPE_ELSEWHERE = "use-checkpoint-args use-mp-args-from-checkpoint-args yaml-cfg"
ARCHITECTURE_FLAGS = tuple(flags_of(" ".join([*_UNDESCRIBED.values(), _NOT_LANGUAGE, _SHAPE_ELSEWHERE])))
"""Those that make a script a black box, or have it refused."""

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


def why_black_box(entry_point: str, args: Arguments) -> str | None:
    """What the script trains that has no description, as a clause. None if all of it has one."""
    for kind, switches in _UNDESCRIBED.items():
        for flag in switched_on(args, switches):
            return f"it has {kind} ({_shown(args, flag)})"
    if switched_on(args, "spec") and not _DESCRIBED_SPECS.fullmatch(args.get("spec") or ""):
        return f"it has a spec of its own ({_shown(args, 'spec')})"
    program = entry_point.rpartition("/")[2]
    if _UNDESCRIBED_PROGRAMS.search(program):
        return f"it is not a GPT model ({program})"
    if args.has("num-layers") and (sparse := has_experts(args)) != sorted(sparse):
        return "its dense and expert layers alternate (--moe-layer-freq)"
    return None
