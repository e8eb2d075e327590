from collections.abc import Iterator

import numpy as np

from raysearch.job import Job, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.builder import Builder
from raysearch.workload.layer_overlap import return_behind_weight_gradient, shared_flops, token_traffic
from raysearch.workload.mindspeed import at_least
from raysearch.workload.schedule_switch import (
    OTHER_EXPERTS,
    ScheduleSwitch,
    first_matching,
    is_recent_mindspeed,
    needs_expert_parallelism,
)

_FLAG, _NAME = "moe-alltoall-overlap-comm", "moe_alltoall_overlap_comm"


class MoeAlltoallOverlapComm(ScheduleSwitch):
    """A layer's all-to-alls run behind its shared experts, and the last one behind a weight gradient."""

    name = _NAME
    spelling = {"mindspeed": _FLAG}
    acts_on = ("dispatch",)
    refused_beside = r"use-ascend-mc2|moe-alltoall-mc2|use-global-aux-loss"
    needed_by = r"moe-layer-recompute|recompute-modules (?!core_attn$).*"
    rules = (
        needs_expert_parallelism(name),
        Rule(
            lambda w, x: (x.column(_NAME) > 0) & (x.column("moe_fb_overlap") > 0),
            lambda w, x: f"{_NAME} excludes moe_fb_overlap",
        ),
        Rule(
            lambda w, x: (
                (x.column("moe_zero_memory") > 0) & (x.column(_NAME) + x.column("moe_fb_overlap") == 0)
            ),
            lambda w, x: f"moe_zero_memory needs {_NAME} or moe_fb_overlap",
        ),
    )

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        is_usual = not first_matching(args, OTHER_EXPERTS)
        return bool(job.workload.model.experts) and is_recent_mindspeed(args) and is_usual

    def lacks(self, args: Arguments) -> str | None:
        dispatcher = args.get("moe-token-dispatcher-type")
        if dispatcher == "alltoall_seq" and not args.has("moe-permutation-async-comm"):
            return "--moe-permutation-async-comm"
        if dispatcher != "alltoall_seq" and (dispatcher != "alltoall" or args.has("moe-tp-extend-ep")):
            return "the alltoall_seq dispatcher, or alltoall without --moe-tp-extend-ep"
        return None if args.has("moe-grouped-gemm") else "--moe-grouped-gemm"

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from (general := list(super().limits(job, args)))
        if general and not args.has(_FLAG, "moe-tp-extend-ep"):
            yield self.off_beside("experts that are split", at_least("expert_tp", 2))

    def completed(self, workload: Workload, layout: Layout) -> bool:
        is_implied = layout.setting("moe_zero_memory") and not layout.setting("moe_fb_overlap")
        return bool(layout.setting(self.name) or is_implied)

    def finish(self, b: Builder, setting: Num) -> None:
        if not b.x.may_have(self.name):
            return
        (dispatch,) = b.block.named("dispatch")
        for call in token_traffic(dispatch, "all_to_all"):
            call.overlap_flops = np.maximum(call.overlap_flops, setting * shared_flops(b) / 2)
            return_behind_weight_gradient(b, dispatch, call, setting)
