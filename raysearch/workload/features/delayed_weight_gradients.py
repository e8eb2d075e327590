"""Weight gradients that wait, so that they fill time in which a stage would be idle."""

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.workload.feature import Feature
from raysearch.workload.schedule_switch import OTHER_EXPERTS, ScheduleSwitch, first_matching


class DelayWgradCompute(Feature):
    """Beside the all-to-all overlap, a layer's weight gradients wait, and hide traffic of their own.

    `cost.pairing` counts that. It needs a recent Transformer Engine, so the search never adds it.
    """

    name = "delay_wgrad_compute"
    spelling = {"megatron": "delay-wgrad-compute"}

    def suits(self, layout: Layout) -> bool:
        return bool(layout.setting("a2a_overlap"))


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
