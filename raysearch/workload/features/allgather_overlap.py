from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.layer_overlap import (
    first_product_flops,
    return_behind_weight_gradient,
    shared_flops,
    token_traffic,
)
from raysearch.workload.layers.routing import expert_degrees
from raysearch.workload.mindspeed import at_least
from raysearch.workload.schedule_switch import (
    LOSS_OF_THE_LAYER,
    OTHER_EXPERTS,
    ScheduleSwitch,
    first_matching,
    is_recent_mindspeed,
)

_FLAG = "moe-allgather-overlap-comm"
_NOT_IN_ITS_LAYER = (
    rf"{LOSS_OF_THE_LAYER}|moe-apply-probs-on-input|moe-tp-extend-ep|moe-adaptive-recompute-activation"
)


class MoeAllgatherOverlapComm(ScheduleSwitch):
    """The gathered tokens are gathered again, and the experts' outputs are kept in their place. That and
    the other traffic runs behind the shared experts and the first product's two gradients."""

    name = "moe_allgather_overlap_comm"
    spelling = {"mindspeed": _FLAG}
    follows = ()
    acts_on = ("dispatch",)
    refused_beside = r"use-ascend-mc2|moe-alltoall-mc2|use-global-aux-loss"
    needed_by = rf"{LOSS_OF_THE_LAYER}|moe-layer-recompute|recompute-modules (?!core_attn$).*"

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        model = job.workload.model
        is_usual = not first_matching(args, f"{OTHER_EXPERTS}|{_NOT_IN_ITS_LAYER}") and not model.linear_bias
        return bool(model.experts) and is_recent_mindspeed(args) and is_usual

    def lacks(self, args: Arguments) -> str | None:
        if args.get("moe-token-dispatcher-type", "allgather") != "allgather":
            return "the allgather dispatcher"
        needed = ("--moe-permutation-async-comm", "--moe-grouped-gemm")
        return next((flag for flag in needed if not args.has(flag)), None)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """`frameworks.validation` has what it needs of every layout."""
        yield from (general := list(super().limits(job, args)))
        experts = job.workload.model.experts
        if general and not args.has(_FLAG) and experts and experts.shared_ffn_hidden_size:
            # It then gathers over tp and ep in turn, in another way on each kind of chip.
            yield self.off_beside("shared experts that are split", at_least("tp", 2))

    def finish(self, b: Builder, setting: Num) -> None:
        if not b.x.may_have(self.name):
            return
        dispatch, first, b.module = b.block.named("dispatch", "experts' fc1", "combine")
        # The routing weights multiply the experts' outputs, and not their activation.
        b.save(replace(first.inputs[0], name="experts' outputs"), setting > 0)
        for call in token_traffic(dispatch, "all_gather"):
            payload, calls = replace(call.payload, name="tokens again"), Calls(recompute=setting)
            again = replace(call, payload=payload, calls=calls, overlap_flops=first_product_flops(b))
            dispatch.collectives.append(again)
            call.overlap_flops = np.maximum(call.overlap_flops, setting * shared_flops(b))
        for call in token_traffic(dispatch, "reduce_scatter"):
            return_behind_weight_gradient(b, dispatch, call, setting)
        # All the ranks' tokens are there again while this rank's are picked out of them.
        regathered = b.hidden * np.multiply(*expert_degrees(b)) + first.inputs[0].elements
        for tensor in first.tensors:
            if tensor.lifetime == "saved" and tensor.name == first.inputs[0].name:
                tensor.kept = np.logical_and(tensor.kept, setting == 0)
            elif tensor.lifetime == "temporary":
                tensor.elements = tensor.elements + regathered * setting
