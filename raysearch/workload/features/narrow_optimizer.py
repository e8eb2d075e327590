"""Optimizers that keep less than three fp32 numbers for each parameter. They change the training."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature

_AWARE = "use-precision-aware-optimizer"
_WHOLE_MAIN_WEIGHTS = "whole-main-weights"
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
# A block of values shares two fp32 numbers: its scale, and the inverse of that.
_QUANTIZED_BYTES = {"fp8": 1 + 8 / 128, "hif8": 1 + 8 / 128, "mxfp8": 1 + 8 / 32}
# The new gradient, two fp32 copies of the sum and its fp16 form; and what the kernels that make them move.
_REQUANTIZING_BYTES, _REQUANTIZING_MOVED_BYTES = 12, 48


def scale_state(b: Builder, name: str, factor: Num) -> None:
    for tensor in b.module.tensors:
        if tensor.name == name:
            tensor.elements = tensor.elements * factor


def trained_table(b: Builder) -> Num:
    """The elements of the embedding or the output layer, if the block trains one."""
    tables = [module.parameters[:1] for module in b.block.named("embedding", "output layer")]
    return sum(table.elements for own in tables for table in own if table.trained)


def tables_on_stage(b: Builder) -> Num:
    return 1 + (b.x.pp == 1) * (not b.model.tied_embeddings)


def hold_once(b: Builder, size_bytes: Num) -> None:
    """State beyond the usual for each parameter. A stage has only the largest buffer, so this includes the
    one into which sequence parallelism gathers."""
    gathered = b.sp * b.tokens * b.model.hidden_size
    b.temporary(size_bytes / b.element_bytes + gathered, "buffer")


def _convert(b: Builder, bytes_each: float) -> None:
    """The update reads and writes this much more for each parameter."""
    for adam in [operator for operator in b.module.operators if operator.kind == "adam"]:
        b.operator("stream", (bytes_each * adam.shape[0],), Calls(forward=1))


def _one_of(args: Arguments, flag: str, words: Collection[str], default: str) -> str:
    if (word := args.text(flag, default)) not in (*words, default):
        raise InputError(f"--{flag} is {word[:40]!r}: should be one of {', '.join(words)}")
    return word


class PrecisionAwareOptimizer(Feature):
    """Transformer Engine's Adam reads gradients as they are, and keeps only the 16 bits of a main weight that
    the bf16 weight lacks."""

    name = "precision_aware_optimizer"
    spelling = {"megatron": _AWARE}
    changes_training = True
    acts_on = ("optimizer state",)

    def read(self, args: Arguments, layout: Layout) -> int | str:
        """Under the newer recipes for FP8, Megatron keeps fp32 main weights itself."""
        is_megatrons = args.get("fp8-recipe", "delayed") != "delayed" and not args.has(
            "optimizer-cpu-offload"
        )
        if args.has(_AWARE) and is_megatrons and args.get("main-params-dtype", "fp32") == "fp32":
            return _WHOLE_MAIN_WEIGHTS
        return int(args.has(_AWARE))

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if not args.has(_AWARE):
            yield Limit(quantity="zero_stage", least=1, because=f"--{_AWARE} needs ZeRO-1")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_on = framework == "megatron" and layout.setting(self.name)
        return {_AWARE: True, "use-distributed-optimizer": True} if is_on else {}

    def transform(self, b: Builder, setting: Any) -> None:
        if b.npu:
            return
        moments = [b.kept.get(name, "fp32") for name in ("exp_avg_dtype", "exp_avg_sq_dtype")]
        (state,) = (tensor for tensor in b.module.tensors if tensor.name == "moments")
        # The kernel takes two moments in bf16. Any other narrow state is widened for it, all at once.
        widened = 0 if moments == ["bf16", "bf16"] else sum(each != "fp32" for each in moments)
        widened += "main_params_dtype" in b.kept
        b.module.tensors.append(Tensor("widened state", widened * state.elements / 2, "fp32", "temporary"))
        scale_state(b, "moments", sum(map(_BYTES.__getitem__, moments)) / 8)
        if setting != _WHOLE_MAIN_WEIGHTS:
            scale_state(b, "main gradients", 0)
            if b.workload.dtype == "bf16" or "main_params_dtype" in b.kept:
                scale_state(b, "main weights", 1 / 2)


class _StateDtype(Feature):
    is_switch, changes_training = False, True

    def read(self, args: Arguments, layout: Layout) -> str | int:
        dtype = _one_of(args, self.spelling["megatron"], _BYTES, "fp32")
        is_heeded = args.has(_AWARE) and not args.has("optimizer-cpu-offload")
        return dtype if is_heeded and dtype != "fp32" else 0


class ExpAvgDtype(_StateDtype):
    """The precision of Adam's first moment, in the precision-aware optimizer."""

    name, spelling = "exp_avg_dtype", {"megatron": "exp-avg-dtype"}


class ExpAvgSqDtype(_StateDtype):
    """The precision of Adam's second moment, in the precision-aware optimizer."""

    name, spelling = "exp_avg_sq_dtype", {"megatron": "exp-avg-sq-dtype"}


class MainParamsDtype(_StateDtype):
    """The precision of the main weights, in the precision-aware optimizer."""

    name, spelling = "main_params_dtype", {"megatron": "main-params-dtype"}


class O2Optimizer(Feature):
    """Adam's two moments are kept in bf16."""

    name = "o2_optimizer"
    spelling = {"mindspeed": "o2-optimizer"}
    also_reads = ("o2-gradient",)
    changes_training = True
    acts_on = ("optimizer state", "update")

    def note(self, args: Arguments) -> str | None:
        if args.has("o2-gradient") and not args.has("grad-reduce-in-bf16"):
            return (
                "current MindSpeed-LLM accepts --o2-gradient and ignores it, so gradients are counted in "
                "fp32. Older versions keep them in bf16, as --grad-reduce-in-bf16 does"
            )
        return None

    def transform(self, b: Builder, setting: Num) -> None:
        scale_state(b, "moments", 1 / 2)
        # Each moment is copied to fp32 and back.
        _convert(b, 2 * 2 * (2 + 4))


class QuantStates(Feature):
    """Adam's moments are quantized in blocks, except the embedding's and the output layer's."""

    name = "quant_states"
    spelling = {"mindspeed": "quant-states"}
    is_switch, changes_training = False, True
    acts_on = ("optimizer state", "update")

    def read(self, args: Arguments, layout: Layout) -> str:
        return _one_of(args, "quant-states", _QUANTIZED_BYTES, "")

    def transform(self, b: Builder, setting: Any) -> None:
        scale_state(b, "moments", _QUANTIZED_BYTES[setting] / 4)
        # For each moment a chain of kernels, which reads or writes about ten fp32 copies.
        _convert(b, 2 * 10 * 4)

    def finish(self, b: Builder, setting: Any) -> None:
        if not b.block.named("embedding", "output layer"):
            return
        replicas, tables = np.where(b.x.zero_stage, b.x.dp * b.x.cp, 1), tables_on_stage(b)
        # Each bucket is sharded evenly. Without overlap there is only one, so a rank may own a whole table.
        owned = tables / replicas if b.options.overlap_grad_reduce else np.where(replicas > 1, 1, tables)
        hold_once(b, owned * trained_table(b) * 2 * (4 - _QUANTIZED_BYTES[setting]))


class QuantGrads(Feature):
    """Gradients are accumulated and reduced in scaled fp16, and the optimizer reads them as they are."""

    name = "quant_grads"
    spelling = {"mindspeed": "quant-grads"}
    changes_training = True
    acts_on = ("optimizer state", "update")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_on = framework == "mindspeed" and layout.setting(self.name)
        return {"quant-grads": True, "no-gradient-accumulation-fusion": True} if is_on else {}

    def transform(self, b: Builder, setting: Num) -> None:
        scale_state(b, "main gradients", 0)
        _convert(b, 4 * 4)

    def finish(self, b: Builder, setting: Num) -> None:
        """Each micro-batch's gradient is added in fp32, and the sum is scaled and narrowed again."""
        is_grouped = bool(b.npu and b.npu.grouped_matmul)
        for module in b.block:
            b.module = module
            for weight in (each for each in module.parameters if each.trained):
                at_once = weight.elements * (weight.copies if weight.of_experts and is_grouped else 1)
                b.temporary(at_once * _REQUANTIZING_BYTES / b.element_bytes + b.hidden)
                moved = weight.elements * weight.copies * _REQUANTIZING_MOVED_BYTES
                b.operator("stream", (moved,), Calls(weight_gradient=1))
