from dataclasses import replace

from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import in_both
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import dispatcher_in

# These schedule the shared experts themselves.
_OTHER_OVERLAPS = ("moe-alltoall-overlap-comm", "moe-allgather-overlap-comm", "moe-fb-overlap")


class SharedExpertOverlap(Feature):
    """The shared experts' first product runs while the tokens travel to the routed experts, and their second
    while they come back."""

    name, spelling = "shared_expert_overlap", in_both("moe-shared-expert-overlap")
    acts_on = ("dispatch",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(*self.flags) and args.has("num-experts") and not args.has(*_OTHER_OVERLAPS)

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        if (kind := dispatcher_in(workload)) in ("allgather", "alltoall_seq"):
            return f"moe-shared-expert-overlap needs the alltoall dispatcher, not {kind}"
        return None

    def transform(self, b: Builder, setting: Num) -> None:
        assert b.model.experts
        width = b.model.experts.shared_ffn_hidden_size / b.tp * (3 if b.model.gated else 2)
        # Half of the products' FLOPs for each way.
        flops = b.tokens * b.model.hidden_size * width
        for call in [each for each in b.module.collectives if each.payload.name == "tokens"]:
            backward = Calls(input_gradient=call.calls.input_gradient)
            b.module.collectives.append(replace(call, calls=backward, overlap_flops=flops * (1 + b.trained)))
            call.calls, call.overlap_flops = call.calls._replace(input_gradient=0), flops
