"""What each kind of FSDP shards, and in which precisions. `features/fsdp.py` reads which one a job has."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal

from raysearch.errors import InputError
from raysearch.job import Dtype, Workload
from raysearch.job.layout import feature_settings

Library = Literal["megatron", "custom", "fsdp2", "pytorch"]
"""Megatron-FSDP; its forerunner, which MindSpeed has; PyTorch's FSDP2 under Megatron; PyTorch's own FSDP."""


@dataclass(frozen=True)
class Strategy:
    library: Library
    stage: int = 3
    """As ZeRO counts: from 1 the optimizer's state is sharded, from 2 the gradients, and at 3 the weights."""
    regathers: bool = True
    """Whether a layer's gathered weights are freed after its forward pass, and gathered again."""
    within_nodes: bool = False
    """Whether each node has a whole copy."""

    @property
    def is_megatrons(self) -> bool:
        return self.library in ("megatron", "custom")


_STAGES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
_FULL_SHARD, _SHARD_GRAD_OP = Strategy("pytorch"), Strategy("pytorch", regathers=False)
STRATEGIES = MappingProxyType(
    {
        **{word: Strategy("megatron", stage) for stage, word in enumerate(_STAGES)},
        **{f"custom-{word}": Strategy("custom", stage) for stage, word in enumerate(_STAGES)},
        "torch2": Strategy("fsdp2"),
        "torch2-no-reshard": Strategy("fsdp2", regathers=False),
        "FULL_SHARD": _FULL_SHARD,
        "SHARD_GRAD_OP": _SHARD_GRAD_OP,
        "HYBRID_SHARD": replace(_FULL_SHARD, within_nodes=True),
        "_HYBRID_SHARD_ZERO2": replace(_SHARD_GRAD_OP, within_nodes=True),
        "NO_SHARD": Strategy("pytorch", 0),
    }
)
"""By the value of the feature `fsdp`."""
POLICIES = ("PURE", "DEFAULT", "FULL")
"""Of PyTorch's mixed precision, in Composer's words. The first stands where none is named."""


def one_of(words: Any, given: object, subject: str) -> str:
    for word in (str(given), str(given).upper(), str(given).lower()):
        if word in words:
            return word
    raise InputError(f"{subject} is {str(given)[:40]!r}: should be one of {', '.join(words)}")


def strategy_of(workload: Workload) -> Strategy | None:
    if not (word := feature_settings(workload.stack.features).get("fsdp")):
        return None
    return STRATEGIES[_STAGES[-1] if word == 1 else one_of(STRATEGIES, word, "fsdp")]


def wire_precisions(workload: Workload, strategy: Strategy) -> tuple[Dtype, Dtype]:
    """Those in which weights are gathered, and gradients reduced."""
    if strategy.library != "pytorch":
        return workload.dtype, workload.grad_dtype if strategy.is_megatrons else workload.dtype
    given = feature_settings(workload.stack.features).get("mixed_precision", POLICIES[0])
    policy = one_of(POLICIES, given, "mixed-precision")
    return "fp32" if policy == "FULL" else workload.dtype, workload.dtype if policy == "PURE" else "fp32"
