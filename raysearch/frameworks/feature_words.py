"""The words of `--features` and of a run table's `features` column, as the flags that they stand for."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from raysearch.frameworks.architectures import ARCHITECTURE_SWITCHES
from raysearch.frameworks.flag_classes import MODELLED, class_of
from raysearch.frameworks.switches import flags_of, switched_on
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job import Framework
from raysearch.job.arguments import Arguments
from raysearch.job.layout import WORDS, feature_settings
from raysearch.workload.features import FEATURES, SAVERS

MOST_WORDS = 200
_LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
_DISPATCHERS = ("allgather", "alltoall", "alltoall_seq", "flex")
_FLEX = "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend"
_OFFLOAD = "--fine-grained-activation-offloading --offload-modules"

ALIASES: Mapping[str, str | Mapping[Framework, str]] = MappingProxyType(
    {
        "lora": f"{_LORA} --lora-r 32",
        "lora=*": f"{_LORA} --lora-r *",
        "lora-r=*": f"{_LORA} --lora-r *",
        "sft": "--stage sft",
        "packed": {"megatron": "--dataloader-inter-document-masking", "mindspeed": "--reset-attention-mask"},
        "variable-lengths": "--no-pad-to-seq-lengths",
        "dpo": "--stage dpo",
        "muon": "--optimizer muon",
        "precision-aware-optimizer": "--use-precision-aware-optimizer",
        "bf16-moments": "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
        "activation-offload": f"{_OFFLOAD} expert_fc1 moe_act",
        "activation-offload=*": f"{_OFFLOAD} *",
        "cpu-offload-layers=*": "--cpu-offloading-num-layers *",
        **{f"dispatcher={name}": f"--moe-token-dispatcher-type {name}" for name in _DISPATCHERS},
        **{
            word: f"{_FLEX} {name}"
            for name in ("deepep", "hybridep")
            for word in (name, f"dispatcher={name}")
        },
        "a2a-overlap": {"megatron": "--overlap-moe-expert-parallel-comm", "mindspeed": "--moe-fb-overlap"},
        "capacity-factor": "--moe-expert-capacity-factor 1",
        "capacity-factor=*": "--moe-expert-capacity-factor *",
        "pad-to-capacity": "--moe-pad-expert-input-to-capacity",
        "padded": "--moe-pad-expert-input-to-capacity",
        "cuda-graph": "--cuda-graph-impl transformer_engine",
        "cuda-graph=full_iteration": "--cuda-graph-impl local --cuda-graph-scope full_iteration",
        "cuda-graph=*": "--cuda-graph-impl transformer_engine --cuda-graph-scope *",
        "alibi": "--position-embedding-type alibi",
        "ungated-rope": "--position-embedding-type rope --disable-bias-linear",
        "uneven-middle-stages": "",
        "hccl-deterministic": "--npu-deterministic",
        "precision=fp8": "--fp8-format hybrid",
        "precision=mxfp8": "--fp8-format hybrid --fp8-recipe mxfp8",
        "precision=nvfp4": "--fp4-format e2m1",
    }
)
"""The words that are no flag's name. A star stands for the word's value."""

_ALIAS_NAMES = frozenset(key.partition("=")[0] for key in ALIASES)
_BY_NAME = MappingProxyType({each.name.replace("_", "-"): each for each in FEATURES})
KNOWN_WORDS = frozenset(
    {*_ALIAS_NAMES, *_BY_NAME, *" ".join(MODELLED.values()).split()}
    | {flag for each in FEATURES for flag in (*each.flags, *each.also_reads)}
    | {flag for each in UNMODELLED for flag in flags_of(each.switches)}
)
"""Those to suggest for a misspelt one. The frameworks' other flags are words too."""
_LENT_TO_MEGATRON = re.compile(r"lora-.*|stage|no-pad-to-seq-lengths")
_ON = re.compile("=(true|on|yes)$", re.IGNORECASE)
# A word has commas where these flags have spaces.
_TAKES_A_LIST = re.compile(r"(recompute|offload|lora-target)-modules|hierarchical-context-parallel-sizes")
_PAIR = re.compile(r"\d{1,4}(of|\+)\d{1,4}", re.ASCII)
_WORD = re.compile(r"([a-z][a-z0-9-]{0,79})(?:=(?!-\D)(\S{0,4000}))?")


def split_words(text: str) -> list[str]:
    """Spaces or semicolons part them, and so does a comma that is not within a value."""
    text = re.sub(r"(--[\w-]+) +(?=\d)| ?= ?(?=\d)", r"\1=", unicodedata.normalize("NFKC", text))
    # A word may follow a number, but a list is either all numbers or all names.
    text = re.sub(r"(=[\d.,]*\d),(?=[A-Za-z-])", r"\1 ", text)
    words = []
    for part in text.replace(";", " ").split():
        names, equals, value = part.partition("=")
        names = " ".join(name.lstrip("-") for name in names.lower().replace("_", "-").split(","))
        words += f"{names}{equals}{value.rstrip(',')}".split()
    return [_ON.sub("", word) for word in words if not _is_off(word)]


def _is_off(word: str) -> bool:
    name, _, value = word.lower().partition("=")
    is_a_feature = name in _ALIAS_NAMES or name in _BY_NAME
    return name == "none" or value in ("false", "off", "no") or (value == "0" and is_a_feature)


def flags_of_word(word: str, framework: Framework) -> list[str] | None:
    """None for a word that is not known."""
    if not (match := _WORD.fullmatch(word)):
        return None
    name, value = match[1], match[2] or ""
    for key in (f"{name}={value.lower()}", f"{name}=*") if value else (name,):
        if (alias := ALIASES.get(key)) is not None:
            text = alias if isinstance(alias, str) else alias[framework]
            return text.replace("*", value.replace(",", " ")).split()
    if _names_a_feature(name, value, framework):
        return []
    values = re.findall(r"[\w.]+", value) if _TAKES_A_LIST.fullmatch(name) else [value]
    flags = [f"--{name}", *filter(None, values)]
    is_undescribed = switched_on(Arguments(flags if value else [*flags, "?"]), ARCHITECTURE_SWITCHES)
    return flags if class_of(name) and not is_undescribed else None


def _names_a_feature(name: str, value: str, framework: Framework) -> bool:
    """As a layout prints it, such as `tp-overlap` or `moe-zero-memory=2`. A flag of that name comes first."""
    if not (feature := _BY_NAME.get(name)):
        return False
    is_number = value.isdecimal() and value.isascii() and len(value) < 10
    if feature.searched and class_of(name):
        is_another_flag = framework in feature.spelling and name not in feature.flags
        return (is_another_flag and not value) or (is_number and feature in SAVERS)
    if class_of(name):
        return False
    if feature.name in WORDS:
        return value.lower() in WORDS[feature.name]
    # Such as `expert-groups=4of8`. The feature checks the numbers.
    is_pair = not (feature.searched or feature.is_switch) and bool(_PAIR.fullmatch(value))
    return is_number or is_pair if value else feature.is_switch or feature.searched


def set_by_name(words: Iterable[str], framework: Framework) -> dict[str, Any]:
    """The settings of the words that no flag stands for, such as the length of documents."""
    flagless = (word for word in words if flags_of_word(word, framework) == [])
    return feature_settings(word.lower() for word in flagless if word.partition("=")[0] in _BY_NAME)


def is_only_read(flag: str, framework: Framework) -> bool:
    """Whether the framework lacks the flag, which then only stands for what its users do in their code."""
    return framework == "megatron" and bool(_LENT_TO_MEGATRON.fullmatch(flag))


def as_flags(words: Iterable[str], framework: Framework) -> Arguments:
    """Of the words that are known. A flag that is spelt out overrides what an alias assumes."""
    in_order = sorted(words, key=lambda word: (word.partition("=")[0] not in _ALIAS_NAMES, "=" in word))
    return Arguments(flag for word in in_order for flag in flags_of_word(word, framework) or ())
