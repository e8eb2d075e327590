from collections.abc import Iterator

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature, Saver

_FLAG, _TIMES, _SHARDED = "swap-optimizer", "swap-optimizer-times", "use-distributed-optimizer"
_USUAL_TIMES = 16
STATE_BYTES = 12
"""Of one parameter: an fp32 weight and Adam's two moments."""


class SwapOptimizer(Saver):
    """The optimizer's state lives on the host, and visits the device in parts for the update."""

    name = "swap_optimizer"
    spelling = {"mindspeed": _FLAG}
    recommended = (_SHARDED,)
    acts_on = ("optimizer state", "update")
    rules = (
        Rule(
            lambda w, x: (x.column("swap_optimizer") > 0) & (x.zero_stage == 0) & (x.dp * x.cp > 1),
            lambda w, x: "swap_optimizer needs ZeRO-1",
            waived=lambda framework, args: args.get("optimizer") == "dist_muon",
        ),
        Rule(
            lambda w, x: (x.column("swap_optimizer") > 0) & (x.column("reuse_fp32_param") > 0),
            lambda w, x: "swap_optimizer excludes reuse_fp32_param",
        ),
    )

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed":
            return
        # It gathers a checkpoint through gloo.
        yield from mindspeed.not_added_beside(self, args, mindspeed.OTHER_OPTIMIZERS, "disable-gloo-group")
        yield from mindspeed.not_added_to_sharded_checkpoints(self, args)
        if args.has("load") and not args.has(_SHARDED, "no-load-optim", "finetune"):
            yield from mindspeed.not_added(self, args, f"a checkpoint that was saved without --{_SHARDED}")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        flags = super().write(framework, workload, layout, given)
        # It needs ZeRO-1's flag even where there is nothing to shard.
        needs_flag = flags.get(_FLAG) and given.get("optimizer") != "dist_muon"
        return flags | {_SHARDED: True} if needs_flag else flags

    def finish(self, b: Builder, setting: Num) -> None:
        for module in [each for each in b.block if each.kind in self.acts_on]:
            b.module = module
            if module.kind == "optimizer state":
                _move_to_host(b, setting)
            for adam in [operator for operator in module.operators if operator.kind == "adam"]:
                # A part comes only when the one before it has left, so the two ways take turns.
                size_bytes = (STATE_BYTES if b.element_bytes < 4 else 8) * adam.shape[0]
                b.host_link(size_bytes, Calls(forward=2 * setting))


def _move_to_host(b: Builder, where: Num) -> None:
    times = b.kept.get(SwapOptimizerTimes.name, _USUAL_TIMES)
    for tensor in [each for each in b.module.tensors if each.lifetime == "persistent"]:
        moved, tensor.elements = tensor.elements * where, np.where(where, 0, tensor.elements)
        b.module.tensors += [
            Tensor(tensor.name, moved, tensor.precision, "on host"),
            Tensor("visiting state", moved / times, tensor.precision, "temporary"),
        ]


class SwapOptimizerTimes(Feature):
    """In how many parts a swapped optimizer's state visits the device. Without it they are 16."""

    name = "swap_optimizer_times"
    spelling = {"mindspeed": _TIMES}
    is_switch = False

    def read(self, args: Arguments, layout: Layout) -> int:
        # With 0 all of it comes at once.
        times = max(args.number(_TIMES, default=_USUAL_TIMES), 1)
        return 0 if times == _USUAL_TIMES else times

    def suits(self, layout: Layout) -> bool:
        return bool(layout.setting(SwapOptimizer.name))
