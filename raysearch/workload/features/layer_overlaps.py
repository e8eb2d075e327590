"""MindSpeed's layers of experts that hide their traffic behind their own work."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raysearch.job import Job, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, Collective, Module
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.mindspeed import at_least
from raysearch.workload.schedule_switch import (
    OTHER_EXPERTS,
    ScheduleSwitch,
    first_matching,
    is_recent_mindspeed,
    needs_expert_parallelism,
)

_FLAG, _NAME = "moe-alltoall-overlap-comm", "moe_alltoall_overlap_comm"


def _token_traffic(dispatch: Module, kind: str) -> list[Collective]:
    return [call for call in dispatch.collectives if call.kind == kind and call.payload.name == "tokens"]


def _first_product_flops(b: Builder) -> Num:
    (first,) = b.block.named("experts' fc1")
    return 2.0 * first.inputs[0].elements / b.model.hidden_size * first.parameters[0].elements


def _shared_flops(b: Builder) -> Num:
    """Of the shared experts' forward pass."""
    assert b.model.experts
    width = b.model.experts.shared_ffn_hidden_size / b.tp
    return 2.0 * b.tokens * b.model.hidden_size * width * (3 if b.model.gated else 2)


def _return_behind_weight_gradient(b: Builder, dispatch: Module, call: Collective, where: Num) -> None:
    """The tokens' gradient leaves as soon as it is there, before the first product's weight gradient."""
    flops = _first_product_flops(b) * b.trained
    payload = replace(call.payload, name="tokens' gradient")
    calls = Calls(input_gradient=np.minimum(call.calls.input_gradient, where))
    dispatch.collectives.append(replace(call, payload=payload, calls=calls, overlap_flops=flops))
    call.calls = call.calls._replace(input_gradient=call.calls.input_gradient - calls.input_gradient)


class MoeAlltoallOverlapComm(ScheduleSwitch):
    """A layer's all-to-alls run behind its shared experts, and the last one behind a weight gradient."""

    name = _NAME
    spelling = {"mindspeed": _FLAG}
    acts_on = ("dispatch",)
    refused_beside = r"use-ascend-mc2|moe-alltoall-mc2"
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
        for call in _token_traffic(dispatch, "all_to_all"):
            call.overlap_flops = np.maximum(call.overlap_flops, setting * _shared_flops(b) / 2)
            _return_behind_weight_gradient(b, dispatch, call, setting)


class MoeAllgatherOverlapComm(Feature):
    """The gathered tokens are not kept, and are gathered again. That and the other traffic runs behind the
    shared experts and the first product's two gradients."""

    name = "moe_allgather_overlap_comm"
    spelling = {"mindspeed": "moe-allgather-overlap-comm"}

    def finish(self, b: Builder, setting: Num) -> None:
        for dispatch in b.block.named("dispatch"):
            for call in _token_traffic(dispatch, "all_gather"):
                payload, calls = replace(call.payload, name="tokens again"), Calls(recompute=1)
                again = replace(call, payload=payload, calls=calls, overlap_flops=_first_product_flops(b))
                dispatch.collectives.append(again)
                call.overlap_flops = np.maximum(call.overlap_flops, _shared_flops(b))
            for call in _token_traffic(dispatch, "reduce_scatter"):
                _return_behind_weight_gradient(b, dispatch, call, 1)
            (first,) = b.block.named("experts' fc1")
            for tensor in first.tensors:
                if tensor.lifetime == "saved" and tensor.name == first.inputs[0].name:
                    tensor.kept = False
                elif tensor.lifetime == "temporary":
                    tensor.elements = tensor.elements + first.inputs[0].elements
