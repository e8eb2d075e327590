"""Fully sharded data parallelism. `zero.py` shards the optimizer's state, and this the rest.

How much of its traffic is hidden, and what is gathered at each moment, depend on whole layers and their
neighbours. `cost/gathering.py` works those out.
"""

from collections.abc import Iterable

import numpy as np

from raysearch.errors import InputError
from raysearch.job import DTYPE_BYTES, Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, Group
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature, Saver
from raysearch.workload.features.optimizer_copies import optimizer_copies
from raysearch.workload.sharding import (
    POLICIES,
    STRATEGIES,
    Strategy,
    one_of,
    strategy_of,
    wire_precisions,
)

STRATEGY_FLAG = "data-parallel-sharding-strategy"
_MEGATRON, _CUSTOM, _TORCH2 = "use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2"
_NO_RESHARD = "torch-fsdp2-no-reshard-after-forward"
_UNFUSED = "no-gradient-accumulation-fusion"
_MEGATRONS = [word for word, strategy in STRATEGIES.items() if strategy.library == "megatron"]
_USUAL_NODE = 8
_OUTSIDE_LAYERS = ("embedding", "cross entropy")


def copies(b: Builder, replicas: Num) -> Num:
    """Of whatever is sharded, among so many ranks."""
    strategy = strategy_of(b.workload)
    if strategy and strategy.within_nodes and "hsdp" not in b.kept:
        return replicas // np.gcd(np.asarray(replicas, int), _USUAL_NODE)
    return np.minimum(optimizer_copies(b), replicas)


def shard_groups(b: Builder, group: Group) -> tuple[Group, Group]:
    """Of a group of replicas: the neighbours that share one copy, and the ranks that have the same shard."""
    count = copies(b, np.maximum(group.size, 1))
    shards = group.size // count
    return group._replace(size=shards), group._replace(
        size=count, stride=group.stride * np.maximum(shards, 1)
    )


def replica_group(b: Builder, of_experts: bool) -> Group:
    x = b.x
    return Group("dp", x.expert_dp, x.expert_tp * x.ep) if of_experts else Group("dp", x.dp * x.cp, x.tp)


class Fsdp(Feature):
    """Weights and gradients are sharded across dp and cp. Each micro-batch gathers and scatters them."""

    name = "fsdp"
    spelling = {"megatron": _MEGATRON, "mindspeed": _CUSTOM}
    also_reads = ("fsdp", _TORCH2, _NO_RESHARD, STRATEGY_FLAG)
    is_switch = False
    acts_on = ("model state", "optimizer state", "reduce gradients", "cross entropy")

    def read(self, args: Arguments, layout: Layout) -> str | int:
        if args.has(_TORCH2):
            return "torch2-no-reshard" if args.has(_NO_RESHARD) else "torch2"
        if args.has(_MEGATRON):
            return one_of(_MEGATRONS, args.text(STRATEGY_FLAG, _MEGATRONS[-1]), f"--{STRATEGY_FLAG}")
        if args.has(_CUSTOM):
            return "custom-" + one_of(_MEGATRONS, args.text(STRATEGY_FLAG, "no_shard"), f"--{STRATEGY_FLAG}")
        return one_of(STRATEGIES, args.get("fsdp") or _MEGATRONS[-1], "fsdp") if args.has("fsdp") else 0

    def note(self, args: Arguments) -> str | None:
        if args.has(STRATEGY_FLAG) or not args.has(_MEGATRON, _CUSTOM):
            return None
        return (
            f"Without --{STRATEGY_FLAG}, FSDP shards nothing up to megatron-core 0.17 and all from 0.18. "
            "Name the strategy, so that the prediction does not rest on the release."
        )

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        strategy = strategy_of(workload)
        if not strategy or strategy.library == "pytorch":
            return {}
        if strategy.library == "fsdp2":
            return {_TORCH2: True, _NO_RESHARD: not strategy.regathers, _UNFUSED: True}
        flags: Flags = {STRATEGY_FLAG: _MEGATRONS[strategy.stage], "use-distributed-optimizer": True}
        if framework == "megatron" and strategy.library == "megatron":
            return {_MEGATRON: True, **flags, "ckpt-format": "fsdp_dtensor"}
        # HCCL has no reduction that also scales.
        return {
            _CUSTOM: True,
            **flags,
            _UNFUSED: True,
            "no-gradient-reduce-div-fusion": framework == "mindspeed",
        }

    def limits(self, job: Job, args: Arguments) -> Iterable[Limit]:
        strategy = strategy_of(job.workload)
        assert strategy
        if strategy.library != "pytorch" and "muon" in feature_settings(job.workload.stack.features):
            raise InputError("Megatron-LM and MindSpeed refuse Muon beside FSDP. Leave one of them out")
        # Megatron-FSDP's device mesh has no axis for the stages. Its forerunner gives the schedule a view
        # to send, on which that fails.
        if args.size("pipeline-model-parallel-size") == 1:
            yield Limit(quantity="pp", most=1, because="FSDP needs pp=1")
        if not args.has(_MEGATRON, _CUSTOM, _TORCH2):
            zero = int(strategy.is_megatrons)
            yield Limit(quantity="zero_stage", least=zero, most=zero, because="FSDP decides what is sharded")
            for name in {"fsdp2": ("ep",), "pytorch": ("ep", "tp", "cp")}.get(strategy.library, ()):
                yield Limit(quantity=name, most=1, because=f"this FSDP needs {name}=1")
        # They rearrange the buffers of Megatron's own optimizer, which FSDP replaces.
        for saver in Saver.__subclasses__():
            if "optimizer state" in saver.acts_on and not args.has(*saver.spelling.values()):
                yield Limit(quantity=saver.name, most=0, because=f"FSDP excludes {saver.name}")

    def transform(self, b: Builder, setting: Num) -> None:
        strategy = strategy_of(b.workload)
        assert strategy
        if b.module.kind == "reduce gradients":
            _shorten_the_step_end(b, strategy)
        elif b.module.kind == "model state":
            _shard_the_model(b, strategy)
        elif b.module.kind == "cross entropy":
            if strategy.library == "pytorch" and not b.options.fused_cross_entropy:
                _take_pytorchs_loss(b)
        elif not strategy.is_megatrons:
            # PyTorch's own FSDP shards the fp32 weights themselves, and gathers narrow copies of them.
            sizes = {"main gradients": 1, **({"main weights": 0} if strategy.library == "pytorch" else {})}
            for tensor in (each for each in b.module.tensors if each.name in sizes):
                tensor.elements = sizes[tensor.name] / (tensor.replicas if strategy.stage else 1)

    def finish(self, b: Builder, setting: Num) -> None:
        strategy = strategy_of(b.workload)
        assert strategy
        parameters = [parameter for module in b.block for parameter in module.parameters]
        if not strategy.is_megatrons:
            for module in b.block:
                module.tensors = [each for each in module.tensors if each.lifetime != "placeholder"]
        if not parameters or strategy.stage < 2:
            return
        weights, gradients = wire_precisions(b.workload, strategy)
        # The root unit has what lies outside the layers, and stays gathered for the backward pass.
        is_root = strategy.library != "fsdp2" and any(module.kind in _OUTSIDE_LAYERS for module in b.block)
        gathers = Calls(forward=1, input_gradient=int(strategy.regathers and not is_root))
        b.begin("gather and scatter")
        for of_experts in {parameter.of_experts for parameter in parameters}:
            own = [each for each in parameters if each.of_experts == of_experts]
            whole = sum(each.elements * each.copies for each in own)
            trained = sum(each.elements * each.copies * each.trained for each in own)
            inner, outer = shard_groups(b, replica_group(b, of_experts))
            if strategy.stage == 3:
                b.collective("all_gather", inner, b.tensor("weights", whole, weights), gathers)
            reduces = Calls(weight_gradient=trained > 0)
            b.collective("reduce_scatter", inner, b.tensor("gradients", trained, gradients), reduces)
            if not strategy.is_megatrons:
                shard = b.tensor("gradients", trained / np.maximum(inner.size, 1), gradients)
                b.collective("all_reduce", outer, shard, reduces)
                # A unit's gradients are copied into one tensor, which is then scaled.
                b.operator(
                    "stream", (trained * (DTYPE_BYTES[weights] + 3 * DTYPE_BYTES[gradients]),), reduces
                )


def _take_pytorchs_loss(b: Builder) -> None:
    """Beside the fp32 softmax, its backward pass has two gradients of that size."""
    if any(tensor.name == "softmax" for tensor in b.module.tensors):
        b.temporary(b.module.inputs[0].elements * 8 / b.element_bytes)


def _shard_the_model(b: Builder, strategy: Strategy) -> None:
    for tensor in b.module.tensors:
        is_weights = tensor.name == "weights"
        if strategy.stage >= (3 if is_weights else 2):
            replicas = np.maximum(tensor.replicas, 1)
            tensor.elements = tensor.elements * copies(b, replicas) / replicas
        if strategy.library == "pytorch" and is_weights:
            tensor.precision = "fp32"
        elif not strategy.is_megatrons and not is_weights:
            # They are freed after each update, so `cost/gathering.py` adds them while they are there.
            tensor.elements = 0


def _shorten_the_step_end(b: Builder, strategy: Strategy) -> None:
    """What every micro-batch does is not done again."""
    update, gather = b.block.named("update", "gather weights")
    if strategy.stage >= 2:
        calls = b.module.collectives
        b.module.collectives = [call for call in calls if call.kind == "all_reduce" and strategy.is_megatrons]
        shards = sum(
            call.payload.elements / np.maximum(call.group.size, 1)
            for call in calls
            if call.kind == "reduce_scatter"
        )
        zeroing = next(operator for operator in update.operators if operator.kind == "stream")
        zeroing.shape = (shards * DTYPE_BYTES[b.workload.grad_dtype],)
    if strategy.stage == 3 and "outer_sharding" not in b.kept:
        gather.collectives = []


class OuterSharding(Feature):
    """In hybrid sharding, the optimizer's state is still sharded across all the replicas."""

    name = "outer_sharding"
    spelling = {"megatron": "outer-dp-sharding-strategy"}
    acts_on = ("optimizer state", "gather weights")

    def read(self, args: Arguments, layout: Layout) -> int:
        asked = args.get("outer-dp-sharding-strategy") == "optim"
        return int(asked and args.has(_MEGATRON, "fsdp"))

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        return {
            "outer-dp-sharding-strategy": self.name in feature_settings(workload.stack.features) and "optim"
        }

    def transform(self, b: Builder, setting: Num) -> None:
        for tensor in b.module.tensors:
            tensor.elements = tensor.elements / optimizer_copies(b)
        for call in b.module.collectives:
            # The copies exchange their updated parts of each shard.
            shards = np.maximum(call.group.size, 1)
            call.payload.elements = call.payload.elements / shards
            call.group = Group("dp", optimizer_copies(b), call.group.stride * shards)


class MixedPrecision(Feature):
    """What PyTorch's FSDP sends in fp32: nothing (`PURE`), gradients (`DEFAULT`) or all (`FULL`)."""

    name = "mixed_precision"
    also_reads = ("mixed-precision",)
    is_switch = False

    def read(self, args: Arguments, layout: Layout) -> str | int:
        given = args.get("mixed-precision") if args.has("fsdp") else None
        return one_of(POLICIES, given, "mixed-precision") if given else 0
