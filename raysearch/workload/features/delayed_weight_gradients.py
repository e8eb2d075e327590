"""Weight gradients that wait, so that they fill time in which a stage would be idle."""

from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.workload.features.a2a_overlap import A2aOverlap
from raysearch.workload.schedule_switch import OTHER_EXPERTS, ScheduleSwitch, first_matching
from raysearch.workload.script_saver import uses_cuda_graphs

_NOT_DELAYED = r"spec .*|use-(custom|megatron)-fsdp|use-torch-fsdp2|fine-grained-activation-offloading"


class DelayWgradCompute(ScheduleSwitch):
    """Beside the all-to-all overlap, a layer's weight gradients wait, and hide traffic of their own.

    `cost.pairing` counts that. `frameworks.overlap_limits` has what it needs of Transformer Engine.
    """

    name = "delay_wgrad_compute"
    spelling = {"megatron": "delay-wgrad-compute"}
    follows = ("a2a_overlap", *A2aOverlap.follows)
    refused_beside = r"moe-use-legacy-grouped-gemm|transformer-impl (?!transformer_engine$).*"
    rules = (
        Rule(
            lambda w, x: x.column("delay_wgrad_compute") > x.column("a2a_overlap"),
            lambda w, x: "delay_wgrad_compute needs a2a_overlap",
            harmless=True,
        ),
    )

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        """Graphs need yet newer libraries for it, and a layer of the user's own may never compute them."""
        is_usual = not (uses_cuda_graphs(args) or first_matching(args, _NOT_DELAYED))
        return is_usual and A2aOverlap().is_tried(job, args)


class DualpipevDwDetach(ScheduleSwitch):
    """While dualpipev drains, a stage sends its gradients on first, and computes the weights' afterwards."""

    name = "dualpipev_dw_detach"
    spelling = {"mindspeed": "dualpipev-dw-detach"}
    follows = ("dualpipev", "moe_fb_overlap")
    in_parallel_config = True
    rules = (
        Rule(
            lambda w, x: x.column("dualpipev_dw_detach") > x.column("dualpipev") * x.column("moe_fb_overlap"),
            lambda w, x: "dualpipev_dw_detach does nothing without dualpipev and moe_fb_overlap",
            harmless=True,
        ),
    )

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        return args.has("schedules-method", "moe-fb-overlap") and not first_matching(args, OTHER_EXPERTS)
