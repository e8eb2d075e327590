from collections.abc import Iterator, Sequence

import numpy as np

from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Layouts, Num
from raysearch.job.limit import Limit
from raysearch.job.stages import chunk_sizes, splits
from raysearch.workload.builder import Builder
from raysearch.workload.mindspeed import at_least
from raysearch.workload.schedule_switch import (
    LOSS_OF_THE_LAYER,
    OTHER_EXPERTS,
    ScheduleSwitch,
    first_matching,
    hold_a_pairs_buffers,
    is_recent_mindspeed,
    needs_expert_parallelism,
    needs_interleaving_in_a_pipeline,
)

_FLAG = "moe-fb-overlap"
# It has a forward pass and a schedule of its own, which lack these.
_NOT_IN_ITS_PASSES = (
    r"post-norm|reset-.*|variable-seq-lengths|no-pad-to-seq-lengths|calculate-per-token-loss|quant-grads"
    r"|optimize-(vpp-)?send-recv-comm|no-overlap-p2p-communication|microbatch-group-size-.*|use-ascend-.*"
    r"|defer-embedding-wgrad-compute|distribute-saved-activations|rampup-batch-size .*|use-global-aux-loss"
    r"|scale-depth .*|interleave-sliding-window .*|transformer-impl transformer_engine|optimizer (?!adam$).*"
    rf"|{LOSS_OF_THE_LAYER}"
)


class MoeFbOverlap(ScheduleSwitch):
    """MindSpeed runs one micro-batch's all-to-alls behind the opposite pass of another, and delays the weight
    gradients to that end."""

    name = "moe_fb_overlap"
    spelling = {"mindspeed": _FLAG}
    in_parallel_config = True
    acts_on = ("dispatch",)
    refused_beside = (
        r"overlap-grad-reduce|moe-tp-extend-ep|moe-hierarchical-alltoallv|moe-alltoall-mc2|use-nanopipe"
        r"|automated-pipeline|recompute-in-bubble|use-legacy-models|use-multiparameter-pipeline-model-parallel"
    )
    excludes = ("swap_attention", "recompute_in_advance", "moe_zero_memory_num_layers")
    needed_by = (
        r"moe-unperm2-mem-optim-swap|mla-swap-core-attn-out|balanced-moe-experts|moe-layer-recompute"
        rf"|recompute-modules (?!core_attn$).*|moe-zero-memory level1|{LOSS_OF_THE_LAYER}"
    )
    rules = (
        needs_expert_parallelism(name),
        needs_interleaving_in_a_pipeline(name),
        Rule(
            lambda w, x: (x.column("moe_fb_overlap") > 0) & (x.column("moe_zero_memory") > 1),
            lambda w, x: "beside moe_fb_overlap, moe_zero_memory is modelled only at level0",
        ),
    )

    def transform(self, b: Builder, setting: Num) -> None:
        hold_a_pairs_buffers(b, setting, delayed=True)
        if b.x.may_have("moe_zero_memory"):
            # The tokens that are sent again leave before the experts' backward pass, and not during it.
            hold_a_pairs_buffers(b, setting * (b.x.column("moe_zero_memory") > 0), delayed=False)

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        model = job.workload.model
        is_usual = not first_matching(args, f"{OTHER_EXPERTS}|{_NOT_IN_ITS_PASSES}")
        has_plain_ends = not (model.tied_embeddings or model.mtp_layers)
        return bool(model.experts) and is_recent_mindspeed(args) and is_usual and has_plain_ends

    def lacks(self, args: Arguments) -> str | None:
        if args.get("moe-token-dispatcher-type") != "alltoall":
            return "the alltoall dispatcher"
        return None if args.has("moe-grouped-gemm") else "--moe-grouped-gemm"

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """`frameworks.validation` has those that MindSpeed checks of the layout."""
        yield from (general := list(super().limits(job, args)))
        if general and not args.has(_FLAG):
            yield self.off_beside("context parallelism", at_least("cp", 2))
            for count in ("recompute_norm_num_layers", "recompute_activation_function_num_layers"):
                yield self.off_beside("a saver on only some layers", at_least(count))

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        """Interleaved, only its last chunk may be short. A layout needs a legal split to be in the space."""
        x, count = x.times(moe_fb_overlap=values), job.workload.model.num_layers
        first, middle, _ = chunk_sizes(count, x)
        is_interleaved = (x.vpp > 1) & (x.column("dualpipev") == 0) & ~x.lists_stages
        short = np.flatnonzero((x.column(self.name) > 0) & is_interleaved & (first > 0) & (first < middle))
        ends = np.stack([x.first_stage_layers, x.last_stage_layers], 1)
        for group in x.take(short).groups("pp", "vpp") if len(short) else ():
            pp, vpp = (int(each[short[group[0]]]) for each in (x.pp, x.vpp))
            pairs = splits(count, pp, vpp)
            if len(full := pairs[pairs[:, 0] * (pp * vpp - 1) + pairs[:, 1] == count]):
                ends[short[group]] = full[0]
        return x.with_(first_stage_layers=ends[:, 0], last_stage_layers=ends[:, 1]) if len(short) else x
