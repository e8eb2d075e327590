from collections.abc import Iterator

from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Saver

_FLAG = "reuse-fp32-param"
# Before the update and after it, the halves are rounded, transposed and copied back.
_PASSES = 6


class ReuseFp32Param(Saver):
    """A bf16 weight doubles as the upper half of its fp32 copy, which saves 2 bytes a parameter."""

    name = "reuse_fp32_param"
    spelling = {"mindspeed": _FLAG}
    acts_on = ("optimizer state", "update")
    rules = (
        Rule(
            lambda w, x: (x.column("reuse_fp32_param") > 0) & (w.dtype != "bf16"),
            lambda w, x: "reuse_fp32_param needs bf16",
        ),
    )

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed" or job.workload.model.vision:
            return
        yield from mindspeed.not_added_beside(self, args, mindspeed.OTHER_OPTIMIZERS)
        yield from mindspeed.not_added_to_sharded_checkpoints(self, args)
        if args.has("load") and not args.has("no-load-optim", "finetune"):
            # With it a checkpoint holds the weights' lower halves, and without it their fp32 copies.
            own = int(args.has(_FLAG) and job.workload.dtype == "bf16")
            because = f"the optimizer's state in the checkpoint of --load keeps --{_FLAG} as it is"
            yield Limit(quantity=self.name, least=own, most=own, because=because)

    def transform(self, b: Builder, setting: Num) -> None:
        if b.workload.dtype != "bf16":
            return
        for tensor in b.module.tensors:
            if tensor.name == "main weights":
                tensor.elements = tensor.elements * (1 - setting / 2)
        for adam in [operator for operator in b.module.operators if operator.kind == "adam"]:
            b.operator("stream", (2 * 4 * adam.shape[0],), Calls(forward=_PASSES * setting))
