"""Switches that change the order of the work. The search tries one where the script vouches for it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.spans import add_to_temporaries, between

OTHER_EXPERTS = (
    rf"{mindspeed.OTHER_LAYERS}|moe-expert-capacity-factor .*|swiglu-limit .*|shared-expert-gate|fp16"
    r"|num-zero-experts .*|enable-expert-placement|use-pipe-experts|ampipe-degree .*|moe-bmm-mc2"
    r"|moe-hierarchical-alltoallv|geglu|gelu-tanh|stage .*|use-(custom|megatron)-fsdp|use-torch-fsdp2"
    r"|moe-shared-expert-overlap"
)
"""Flags that the layers of experts in MindSpeed's overlaps are not made for."""
LOSS_OF_THE_LAYER = "moe-router-load-balancing-type group_limited_greedy"
"""Its balancing loss is added by the layer and not by the router, and some overlaps' layers leave it out."""


def is_recent_mindspeed(args: Arguments) -> bool:
    """Whether the script shows a MindSpeed for Megatron 0.12. Older ones lack some of these switches."""
    return args.has(
        "moe-ffn-hidden-size", "expert-tensor-parallel-size", "schedules-method", "moe-fb-overlap"
    )


def first_matching(args: Arguments, pattern: str) -> str | None:
    """A pattern matches a flag without its dashes, and then its values."""
    return next((flag for flag in args if re.fullmatch(pattern, " ".join((flag, *args.values(flag))))), None)


def needs_expert_parallelism(name: str) -> Rule:
    return Rule(
        lambda w, x: (x.column(name) > 0) & (x.ep == 1),
        lambda w, x: f"{name} needs ep above 1",
        harmless=True,
    )


def needs_interleaving_in_a_pipeline(name: str) -> Rule:
    return Rule(
        lambda w, x: (x.column(name) > 0) & (x.pp > 1) & (x.vpp == 1),
        lambda w, x: f"{name} needs pp=1, or several chunks on a stage",
        harmless=True,
    )


def hold_a_pairs_buffers(b: Builder, where: Num, delayed: Num) -> None:
    """During the experts' backward pass, the other pass's tokens are on their way, and are held at both ends.

    Delayed weight gradients also hold the gradients of both products' outputs.
    """
    first, second = b.block.named("experts' fc1", "experts' fc2")
    tokens = first.inputs[0].elements
    gradients = tokens + second.inputs[0].elements * (2 if b.model.gated else 1)
    for module in between(b.block, first.name, "combine"):
        add_to_temporaries(module, (2 * tokens + gradients * delayed * b.trained) * where)


def _is_allowed(name: str, limits: Iterable[Limit]) -> bool:
    bounds = {limit.most for limit in limits if limit.quantity == name and not limit.where}
    return 1 in bounds and 0 not in bounds


class ScheduleSwitch(Feature):
    """It is tried on and off if the script has it, or if `may_be_added`. `--fix` needs neither."""

    searched = needs_fused_kernels = True
    # A script's flag reads as off where its layout breaks a rule, and must not stay for another layout.
    follows: ClassVar[tuple[str, ...]] = ("pp", "vpp", "ep", "recompute")
    refused_beside: ClassVar[str] = ""
    """A pattern of the flags with which the framework refuses it."""
    excludes: ClassVar[tuple[str, ...]] = ()
    """Dimensions that have to be off beside it."""
    needed_by: ClassVar[str] = ""
    """A pattern of the flags that keep it on."""

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        return False

    def is_asked_for(self, job: Job) -> bool:
        return any(job.fix.get(self.name, ()))

    def lacks(self, args: Arguments) -> str | None:
        """What the framework demands of a script that is to have it, and this one has not."""
        return None

    def is_tried(self, job: Job, args: Arguments) -> bool:
        """Whether some layout may have it, as far as its own limits say."""
        return _is_allowed(self.name, self.limits(job, args))

    def kept(self, own: Layout, layout: Layout) -> tuple[str, ...]:
        return self.companions if layout.setting(self.name) else ()

    def off_beside(self, what: str, *where: Limit) -> Limit:
        return mindspeed.not_where(self, what, *where)

    def values(self, job: Job) -> Sequence[int]:
        return (0, 1) if _is_allowed(self.name, job.limits) else (0,)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework not in self.spelling:
            return
        is_own, is_asked = self.read(args, Layout()), self.is_asked_for(job)
        if not (is_own or is_asked or (self.may_be_added(job, args) and not job.workload.model.vision)):
            return
        # This is how `values`, which sees no script, hears of it.
        yield Limit(quantity=self.name, most=1, because=f"{self.name} is a switch")
        for other in self.excludes:
            yield self.off_beside(other.replace("_", " "), mindspeed.at_least(other))
        if is_own and (flag := first_matching(args, self.needed_by)):
            yield Limit(quantity=self.name, least=1, because=f"--{flag} keeps {self.name} on")
        elif not is_own and (flag := first_matching(args, self.refused_beside)):
            yield Limit(quantity=self.name, most=0, because=f"--{flag} excludes {self.name}")
        elif not is_own and args.has("num-layers") and (lacking := self.lacks(args)):
            yield Limit(quantity=self.name, most=0, because=f"{self.name} needs {lacking}")
