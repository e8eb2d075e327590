from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Saver

# Before the update and after it, the halves are rounded, transposed and copied back.
_PASSES = 6


class ReuseFp32Param(Saver):
    """A bf16 weight doubles as the upper half of its fp32 copy, which saves 2 bytes a parameter."""

    name = "reuse_fp32_param"
    spelling = {"mindspeed": "reuse-fp32-param"}
    acts_on = ("optimizer state", "update")

    def transform(self, b: Builder, setting: Num) -> None:
        if b.workload.dtype != "bf16":
            return
        for tensor in b.module.tensors:
            if tensor.name == "main weights":
                tensor.elements = tensor.elements * (1 - setting / 2)
        for adam in [operator for operator in b.module.operators if operator.kind == "adam"]:
            b.operator("stream", (2 * 4 * adam.shape[0],), Calls(forward=_PASSES * setting))
