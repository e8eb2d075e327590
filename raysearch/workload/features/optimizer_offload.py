import math
from collections.abc import Iterator

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import in_both
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, HostWork, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.script_saver import ScriptSaver

_FLAG, _FRACTION, _NEEDED = (
    "optimizer-cpu-offload",
    "optimizer-offload-fraction",
    "use-precision-aware-optimizer",
)
_STATE_DTYPES = ("main-params-dtype", "exp-avg-dtype", "exp-avg-sq-dtype")
_EXCLUDED_BY = (
    *("fp8-format", "fp4-format", "use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2"),
    *("optimizer-cuda-graph", "overlap-param-gather-with-optimizer-step"),
)
# Adam reads the fp32 weight, its gradient and two moments, and writes all but the gradient.
_ADAM_BYTES = 28


def _has_narrow_state(args: Arguments) -> bool:
    return any(args.get(flag, "fp32") != "fp32" for flag in _STATE_DTYPES)


class OptimizerOffload(ScriptSaver):
    """The percentage of the optimizer's state that lies on the host, whose cores update it. It is searched
    where the script has the precision-aware optimizer that it needs.

    That optimizer keeps all its state in fp32, whatever the flags for narrow state say.
    """

    name = "optimizer_offload"
    spelling = in_both(_FLAG)
    companions = (_FRACTION,)
    also_reads = (
        *(_FRACTION, "overlap-cpu-optimizer-d2h-h2d", "use-torch-optimizer-for-cpu-offload"),
        *("no-pin-cpu-grads", "no-pin-cpu-params"),
    )
    is_switch = needs_fused_kernels = False
    tried = (0, 50, 100)
    acts_on = ("optimizer state", "update")

    def is_vouched_for(self, job: Job, args: Arguments) -> bool:
        may_add = job.framework == "megatron" and not (args.has(*_EXCLUDED_BY) or _has_narrow_state(args))
        return args.has(_FLAG) or (may_add and args.has(_NEEDED))

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from super().limits(job, args)
        if not self.read(args, Layout()):
            return
        if not args.has(_NEEDED):
            yield Limit(quantity="zero_stage", least=1, because=f"--{_FLAG} needs ZeRO-1")
        if job.framework != "megatron" or not job.workload.stack.fused_kernels:
            yield self.on().replace(because=f"without --{_FLAG}, --{_NEEDED} needs Transformer Engine")
        if _has_narrow_state(args):
            because = f"without --{_FLAG} the optimizer's state would be narrow, which changes the training"
            yield self.on().replace(because=because)

    def read(self, args: Arguments, layout: Layout) -> int:
        if not args.has(_FLAG):
            return 0
        text = args.text(_FRACTION, "1")
        try:
            fraction = float(text)
        except ValueError:
            fraction = math.nan
        if not 0 <= fraction <= 1:
            raise InputError(f"--{_FRACTION} is {text[:40]!r}: should be a number from 0 to 1")
        return max(int(round(100 * fraction, 6)), int(fraction > 0))

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        percent = layout.setting(self.name)
        flags: Flags = {_FLAG: percent > 0, _FRACTION: percent / 100}
        if percent and not given.has(_NEEDED):
            flags |= {_NEEDED: True, "use-distributed-optimizer": True}
        return flags

    def as_built_in_trainer_runs_it(self, value: int) -> int:
        return 0

    def finish(self, b: Builder, setting: Num) -> None:
        """After the features that shard or narrow the state."""
        for module in b.block.named("optimizer state", "update"):
            b.module = module
            (_move_update if module.name == "update" else _move_state)(b, setting / 100)


def _move_state(b: Builder, share: Num) -> None:
    state = {tensor.name: tensor for tensor in b.module.tensors}
    owned = state["moments"].elements / 2
    copies = {"main weights": b.element_bytes < 4, "moments": 2, "main gradients": b.workload.grad_bytes < 4}
    for name, count in copies.items():
        state[name].elements = np.where(share, count * owned * (1 - share), state[name].elements)
    b.module.tensors.append(Tensor("state and gradients", 4 * owned * share, "fp32", "on host"))


def _move_update(b: Builder, share: Num) -> None:
    updated = share * sum(each.shape[0] for each in b.module.operators if each.kind == "adam")
    # Gradients go out and weights come back, both in fp32.
    b.host_link(4 * updated, Calls(forward=2))
    b.module.host_work.append(HostWork("memory", _ADAM_BYTES * updated, Calls(forward=1)))
