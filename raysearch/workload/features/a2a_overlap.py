from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import FULL, Num
from raysearch.workload.builder import Builder
from raysearch.workload.schedule_switch import (
    ScheduleSwitch,
    hold_a_pairs_buffers,
    needs_expert_parallelism,
    needs_interleaving_in_a_pipeline,
)


class A2aOverlap(ScheduleSwitch):
    """One micro-batch's all-to-alls run behind the opposite pass of another.

    The search never adds it. It needs torch 2.6, several CUDA connections, and an entry point whose forward
    step can return a plan, and flags show none of these.
    """

    name = "a2a_overlap"
    spelling = {"megatron": "overlap-moe-expert-parallel-comm"}
    companions = also_reads = ("ep-overlap-early-attn-memory-release", "high-priority-a2a-comm-stream")
    in_parallel_config = True
    acts_on = ("dispatch",)
    refused_beside = r"moe-shared-expert-overlap|overlap-dispatch-backward-with-experts-wgrad"
    excludes = ("recompute_moe",)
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
        hold_a_pairs_buffers(b, setting, delayed="delay_wgrad_compute" in b.kept)

    def lacks(self, args: Arguments) -> str | None:
        if args.get("moe-token-dispatcher-type") not in ("alltoall", "flex"):
            return "the alltoall or the flex dispatcher"
        if args.number("mtp-num-layers", default=0) > 1:
            return "at most one layer of multi-token prediction"
        return None if args.has("bf16", "fp16") else "--bf16 or --fp16"
