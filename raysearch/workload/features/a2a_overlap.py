from raysearch.job import Job, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import FULL, Num
from raysearch.workload.builder import Builder
from raysearch.workload.schedule_switch import (
    ScheduleSwitch,
    first_matching,
    hold_a_pairs_buffers,
    needs_expert_parallelism,
    needs_interleaving_in_a_pipeline,
)
from raysearch.workload.script_saver import uses_cuda_graphs

_PACKING = "sft|hybrid-context-parallel|dataloader-inter-document-masking"
# A pair runs a plan of the layers' pieces, and not the model's own forward pass.
_NOT_IN_ITS_PLAN = (
    rf"{_PACKING}|use-legacy-models|spec .*"
    r"|hybrid-(override|layer)-pattern .*|heterogeneous-layers-config-.*|export-(kd|te-mcore)-.*"
    r"|enable-mhc-connections|experimental-attention-variant .*|moe-paged-stash"
    r"|use-(custom|megatron)-fsdp|use-torch-fsdp2|cpu-offloading.*|fine-grained-activation-offloading"
)


def _recomputes_whole_layers(args: Arguments) -> bool:
    """If so, the flags for that leave a layout that has the overlap."""
    return args.get("recompute-granularity") == "full"


class A2aOverlap(ScheduleSwitch):
    """One micro-batch's all-to-alls run behind the opposite pass of another.

    `frameworks.overlap_limits` has what it needs of the release and of the entry point.
    """

    name = "a2a_overlap"
    spelling = {"megatron": "overlap-moe-expert-parallel-comm"}
    companions = also_reads = ("ep-overlap-early-attn-memory-release", "high-priority-a2a-comm-stream")
    in_parallel_config = True
    acts_on = ("dispatch",)
    refused_beside = r"moe-shared-expert-overlap|overlap-dispatch-backward-with-experts-wgrad"
    excludes = ("recompute_moe",)
    # The plan is not told where packed documents end, so attention differs with and without it.
    needed_by = _PACKING
    rules = (
        needs_expert_parallelism(name),
        needs_interleaving_in_a_pipeline(name),
        Rule(
            lambda w, x: (x.column("a2a_overlap") > 0) & (x.recompute == FULL),
            lambda w, x: "a2a_overlap excludes full recompute",
            harmless=True,
        ),
    )

    def transform(self, b: Builder, setting: Num) -> None:
        hold_a_pairs_buffers(b, setting, delayed=b.x.column("delay_wgrad_compute"))

    def is_asked_for(self, job: Job) -> bool:
        return super().is_asked_for(job) or any(job.fix.get("delay_wgrad_compute", ()))

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        is_usual = not first_matching(args, _NOT_IN_ITS_PLAN) and not uses_cuda_graphs(args)
        return bool(job.workload.model.experts) and args.has("num-layers") and is_usual

    def completed(self, workload: Workload, layout: Layout) -> bool:
        return bool(layout.setting(self.name) or layout.setting("delay_wgrad_compute"))

    def lacks(self, args: Arguments) -> str | None:
        if args.get("moe-token-dispatcher-type") not in ("alltoall", "flex"):
            return "the alltoall or the flex dispatcher"
        if args.number("mtp-num-layers", default=1) != 1:
            return "--mtp-num-layers to be 1, or left out"
        if args.has("recompute-method", "recompute-num-layers") and not _recomputes_whole_layers(args):
            return "--recompute-method and --recompute-num-layers to be left out"
        return None if args.has("bf16", "fp16") else "--bf16 or --fp16"
