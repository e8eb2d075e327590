from dataclasses import replace

import numpy as np

from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule, in_both
from raysearch.job.layouts import Num
from raysearch.workload.block import Collective
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.fsdp import copies, shard_groups
from raysearch.workload.sharding import strategy_of

_FLAG = "use-distributed-optimizer"


class Zero(Feature):
    """1 is ZeRO-1: the optimizer's state is sharded across dp and cp."""

    name, short_name = "zero_stage", "zero"
    spelling = in_both(_FLAG)
    follows = ("dp", "cp")
    searched = in_parallel_config = True
    is_switch = False
    acts_on = ("optimizer state", "reduce gradients")
    rules = (
        Rule(
            lambda w, x: (x.zero_stage == 1) & (x.dp * x.cp == 1) & (x.encoder_dp <= 1),
            lambda w, x: "ZeRO-1 does nothing when dp x cp is 1",
            harmless=True,
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> int:
        # Megatron-FSDP turns it on, but for its second version.
        is_implied = args.has("use-megatron-fsdp") and args.get("megatron-fsdp-version", "1") == "1"
        return int(is_implied or args.has(_FLAG) or args.number("zero-stage", default=0) > 0)

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        # Where there is nothing to shard, the script's other flags may still need it.
        stays = given.has("deepspeed") or max(layout.dp * layout.cp, layout.encoder_dp or 1) == 1
        return {_FLAG: given.has(_FLAG) if stays else layout.zero_stage == 1}

    def transform(self, b: Builder, setting: Num) -> None:
        if strategy := strategy_of(b.workload):
            setting = int(strategy.stage > 0)
        for tensor in b.module.tensors:
            # From here on its replicas are those of one copy.
            tensor.replicas = tensor.replicas / copies(b, np.maximum(tensor.replicas, 1))
            tensor.elements = tensor.elements / np.where(setting, tensor.replicas, 1)
        if b.module.kind == "reduce gradients":
            self._shard_the_update(b, setting)

    def _shard_the_update(self, b: Builder, sharded: Num) -> None:
        """Each rank gets the sum of its own part of the gradients, updates it, and gathers the others'."""
        update, gather = b.block.named("update", "gather weights")
        # Dense and expert weights have an optimizer each, and unless it is overlapped each gathers both.
        gathers = sharded * np.where((b.x.ep > 1) & (not b.options.overlap_param_gather), 2, 1)
        owned = 0
        for call in list(b.module.collectives):
            weights, (inner, outer) = b.tensor("weights", call.payload.elements), shard_groups(b, call.group)
            gather.collectives.append(Collective("all_gather", inner, weights, call.calls.times(gathers)))
            b.collective("reduce_scatter", inner, call.payload, call.calls.times(sharded))
            shard = weights.elements / np.where(sharded, inner.size, 1)
            if np.ndim(outer.size) or outer.size > 1:
                b.collective(
                    "all_reduce", outer, replace(call.payload, elements=shard), call.calls.times(sharded)
                )
            call.calls = call.calls.times(1 - sharded)
            owned = owned + shard
        (adam,) = (operator for operator in update.operators if operator.kind == "adam")
        adam.shape = (np.maximum(owned, 1),)
        (norm,) = (call for call in update.collectives if call.payload.name == "gradient norm")
        norm.group = norm.group._replace(size=np.where(sharded, b.x.world_size, norm.group.size))
