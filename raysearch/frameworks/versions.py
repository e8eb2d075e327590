"""Which framework a script is for, and what each version of Megatron-LM and MindSpeed accepts."""

import os
import re
from dataclasses import dataclass
from os.path import isfile
from pathlib import Path
from types import MappingProxyType

from raysearch.job import Framework
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.workload.features import FEATURES

RELEASES = range(12, 21)
"""Of megatron-core, 0.12 to 0.20. An older one counts as the first, and a newer one as the last."""
_SINCE = MappingProxyType(
    {
        **dict.fromkeys(("pipeline-model-parallel-layout", "delay-wgrad-compute"), 13),
        **dict.fromkeys(("overlap-moe-expert-parallel-comm", "use-megatron-fsdp"), 14),
        **dict.fromkeys(("cuda-graph-impl", "fp4-format"), 15),
        **dict.fromkeys(("hybrid-context-parallel", "batch-invariant-mode"), 16),
        **dict.fromkeys(("fine-grained-activation-offloading", "cpu-offloading-num-layers"), 16),
        "experimental-attention-variant": 16,
        "hybrid-layer-pattern": 17,
        **dict.fromkeys(("step-batch-size-schedule", "eval-global-batch-size", "eval-micro-batch-size"), 18),
    }
)
"""The first release that has a flag. MindSpeed adds some of them to the oldest."""

_ONLY_MINDSPEED_LLM = re.compile(
    r"num-layer-list|tokenizer-not-use-fast|first-k-dense-replace|handler-name|enable-(hf2mg|mg2hf)-convert"
    r"|no-shared-storage|rope-scaling-type|prompt-type|model-type-hf|is-instruction-dataset|use-mc2"
    r"|full-attention-interval|enable-dsa-indexer|interleave-sliding-window"
)
_ONLY_MINDSPEED = re.compile(
    r"use-ascend-.*|coc-.*|use-fused-(rmsnorm|swiglu|rotary-pos-emb|ring-.*)|noop-layers|npu-.*|mm-model"
    r"|swap-(attention|optimizer)|moe-permutation-async-comm|schedules-method|dualpipev-dw-detach"
    r"|tokenizer-name-or-path|reuse-fp32-param|recompute-(activation-function|norm|in-.*)|moe-tp-extend-ep"
    r"|pipeline-num-transformer-layers|moe-fb-overlap|moe-(alltoall|allgather)-overlap-comm"
)
_ONLY_MEGATRON = ("tp-comm-overlap",)
_ASCEND_VARIABLE = re.compile(r"HCCL_|ASCEND_|PYTORCH_NPU_")
_VERSION = re.compile(r"^MAJOR = (\d+)\s+MINOR = (\d+)", re.MULTILINE)


def _is_mindspeeds(flag: str) -> bool:
    declared = any(
        each.spelling.get("mindspeed") == flag != each.spelling.get("megatron") for each in FEATURES
    )
    return declared or bool(_ONLY_MINDSPEED.fullmatch(flag))


@dataclass(frozen=True)
class Version:
    """The user's copy of a framework, as far as it is known."""

    framework: Framework
    releases: tuple[int, ...] = tuple(RELEASES)
    """Those of megatron-core that it may be."""
    is_mindspeed_llm: bool = True
    proven: frozenset[str] = frozenset()
    """The flags that the user's script has."""

    @property
    def runs_mindspeed_llm(self) -> bool:
        return self.framework == "mindspeed" and self.is_mindspeed_llm

    def accepts(self, flag: str) -> bool:
        """Whether it has the flag, whichever release it is."""
        if _ONLY_MINDSPEED_LLM.fullmatch(flag):
            return self.runs_mindspeed_llm
        if _is_mindspeeds(flag) or flag in _ONLY_MEGATRON:
            return (self.framework == "megatron") == (flag in _ONLY_MEGATRON)
        return flag in self.proven or self.releases[0] >= _SINCE.get(flag, 0)


def unknown_version(framework: Framework) -> Version:
    """MindSpeed runs on the oldest release."""
    return Version(framework, tuple(RELEASES if framework == "megatron" else RELEASES[:1]))


def _releases_with(args: Arguments) -> tuple[int, ...]:
    if args.get("moe-token-dispatcher-type") == "alltoall_seq":
        return tuple(RELEASES[:1])
    first = max((_SINCE.get(flag, 0) for flag in args), default=0)
    if "m" in (args.get("pipeline-model-parallel-layout") or ""):
        first = max(first, 14)
    if "|" in (args.get("hybrid-override-pattern") or ""):
        first = max(first, _SINCE["hybrid-layer-pattern"])
    return tuple(release for release in RELEASES if release >= first)


def version_of(launch: Launch, framework: Framework) -> Version:
    """From the checkout that the script would import, or else from its flags."""
    args = Arguments(launch.args)
    releases = _releases_with(args) if framework == "megatron" else unknown_version(framework).releases
    for folder in reversed(_code_folders(launch)):
        path = folder / "megatron" / "core" / "package_info.py"
        if isfile(path) and (match := _VERSION.search(path.read_text(errors="replace"))):
            minor = int(match[2]) if match[1] == "0" else RELEASES[-1]
            releases = (min(max(minor, RELEASES[0]), RELEASES[-1]),)
    return Version(framework, releases, _is_mindspeed_llm(launch, args), frozenset(args))


def version_of_flags(args: Arguments) -> Version:
    """For arguments that come without their script."""
    launch = Launch(entry_point="", args=args.words, directory=Path(os.devnull))
    return version_of(launch, framework_of(launch) or "megatron")


def framework_of(launch: Launch) -> Framework | None:
    """None if both would take these arguments. Ascend's scripts say nccl too, so that shows nothing."""
    args = Arguments(launch.args)
    ascend = any(map(_ASCEND_VARIABLE.match, launch.variables)) or launch.launcher.program[-1:] == ("msrun",)
    return (
        "mindspeed" if ascend or any(map(_is_mindspeeds, args)) or _is_mindspeed_llm(launch, args) else None
    )


def _is_mindspeed_llm(launch: Launch, args: Arguments) -> bool:
    return (
        any(map(_ONLY_MINDSPEED_LLM.fullmatch, args))
        or (args.get("spec") or "").startswith(("mindspeed_llm", "modellink"))
        # Plain MindSpeed has no such flag, and the Megatron that it runs on has none either.
        or (args.has("padded-vocab-size") and any(map(_is_mindspeeds, args)))
        or any(isfile(folder / "mindspeed_llm" / "__init__.py") for folder in _code_folders(launch))
    )


def _code_folders(launch: Launch) -> list[Path]:
    paths = [str(Path(launch.entry_point).parent), *launch.variables.get("PYTHONPATH", "").split(":")]
    return [launch.directory / path for path in paths]
