"""LoRA. `job.submodels` freezes the model, and this adds the adapters."""

import re
from collections.abc import Iterator

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import FULL, Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature

_FLAG = "lora-target-modules"
_BRIDGE_RANK, _MINDSPEED_RANK = 32, 16
_USUAL_TARGETS = ("linear_fc1", "linear_fc2", "linear_proj", "linear_qkv")
_MODULES = {
    "linear_qkv": ("qkv", "query down", "key and value down"),
    "linear_proj": ("output projection",),
    "linear_fc1": ("fc1", "experts' fc1"),
    "linear_fc2": ("fc2", "experts' fc2"),
    "linear_q_up_proj": ("query up",),
    "linear_kv_up_proj": ("key and value up",),
    "output_layer": ("output layer",),
    "in_proj": ("mixer input",),
    "out_proj": ("mixer output",),
}
# As the legacy models and older releases name them.
_SYNONYMS = {
    "query_key_value": "linear_qkv",
    "dense": "linear_proj",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
    "linear_qb": "linear_q_up_proj",
    "linear_kvb": "linear_kv_up_proj",
    "in_proj_qkvz": "in_proj",
}
TARGETS = (*_MODULES, *_SYNONYMS)
_ROW_PARALLEL = ("output projection", "fc2")


def _is_on(args: Arguments) -> bool:
    return bool(args.values(_FLAG))


class Lora(Feature):
    """The model is frozen, and two thin matrices beside each target are trained."""

    name = "lora"
    changes_training = True
    also_reads = ("lora-alpha", "lora-load", "lora-ckpt-filter", "lora-register-forward-hook")
    acts_on = ("parallel linear", "expert linear")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return _is_on(args)

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_needed = framework == "mindspeed" and workload.model.experts and layout.setting(self.name)
        return {"moe-token-dispatcher-type": "alltoall_seq"} if is_needed else {}

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if not isinstance(feature_settings(job.workload.stack.features).get("lora_r", 1), int):
            raise InputError("lora-r takes a whole number, as in lora-r=16")
        if job.framework == "mindspeed" and job.workload.model.experts:
            because = "LoRA needs the alltoall_seq dispatcher, which splits the experts by tp"
            yield Limit(quantity="etp_differs", most=0, because=because)

    def finish(self, b: Builder, setting: Num) -> None:
        if b.block.named("embedding") and not (b.model.vision or b.model.mtp_layers):
            # The first layer's input needs no gradient, so its norm keeps nothing, unless it is recomputed.
            b.save(b.tensor("first norm's input", -b.hidden), b.x.recompute != FULL)
        for tensor in b.block.named("cross entropy").tensors:
            if tensor.lifetime == "temporary":
                # The embedding's output and the final norm's are not saved, but live until the loss returns.
                tensor.elements = tensor.elements + 2 * b.hidden

    def transform(self, b: Builder, setting: Num) -> None:
        if not _is_a_target(b):
            return
        rank, product, (source,) = b.kept.get("lora_r", _BRIDGE_RANK), b.module.operators[0], b.module.inputs
        *batch, rows, width_in, width_out = product.shape
        of_experts, is_row = b.module.kind == "expert linear", b.module.name in _ROW_PARALLEL
        experts = b.module.parameters[0].copies if of_experts else 1
        is_fused = "lora_fusion" in b.kept and not batch
        # With sequence parallelism, the matrix that tp does not split sees only the rank's own tokens.
        rows_a = rows if of_experts or is_row else b.own_tokens
        rows_b = b.own_tokens if is_row else rows
        size, outputs = width_in * width_out, experts * rows_b * width_out

        _add_weights(b, rank * width_in, rank * width_out, experts)
        calls_a, calls_b = Calls(1, not is_fused, 1), Calls(not is_fused, 1, 1)
        b.operator(product.kind, (*batch, rows_a, width_in, rank), calls_a.times(product.calls.forward))
        b.operator(product.kind, (*batch, rows_b, rank, width_out), calls_b.times(product.calls.forward))
        if is_fused:
            # Each pass adds the adapter to a copy of the weight, or with few rows to the output in place.
            moved = 4 * np.minimum(size, rows * width_out)
            b.elementwise(moved, moved, experts)
            forward, backward = 2 * size, size
            # With sequence parallelism a row-parallel layer runs as MC2's kernels.
            for collective in b.module.collectives if is_row else ():
                collective.overlap_flops = 2.0 * rows * size * b.sp
        else:
            # The adapter's output is scaled and added, and so is its gradient.
            b.elementwise(2 * outputs, 2 * outputs)
            b.elementwise(3 * outputs, 3 * source.elements)
            forward, backward = 3 * outputs, source.elements
            if _has_grouped_npu_experts(b) and b.module.name == "experts' fc2":
                # It adds in place, but the two terms of fc1's output are still alive.
                forward = 2 * outputs + 2 * (2 if b.model.gated else 1) * source.elements
            if not of_experts:
                thin = b.tensor("adapter", rows * rank)
                b.collective("all_reduce", b.tp_group, thin, Calls(1, b.sp) if is_row else Calls(b.sp, 1))

        # What is saved has to come before the module's temporaries, which lie beside it.
        own, b.module.tensors = b.module.tensors, []
        b.save(source)
        b.save(b.tensor(f"{b.module.name} adapter", experts * rows_b * rank))
        for tensor in own:
            if tensor.lifetime == "temporary":
                tensor.elements = tensor.elements + backward
        b.module.tensors += own
        b.temporary(forward)


def _has_grouped_npu_experts(b: Builder) -> bool:
    return b.module.kind == "expert linear" and b.npu is not None and b.npu.grouped_matmul


def _add_weights(b: Builder, size_a: Num, size_b: Num, experts: Num) -> None:
    """MindSpeed-LLM gives each expert an adapter. In Megatron-Bridge a rank's experts share one."""
    of_experts = [b.module.kind == "expert linear"] * 2
    if _has_grouped_npu_experts(b):
        # It reduces the matrix on the residual stream's side over all replicas, as it does a dense weight.
        of_experts[b.module.name == "experts' fc2"] = False
    b.trained = True
    for size, is_experts in zip((size_a, size_b), of_experts, strict=True):
        b.weight(size, copies=experts if b.npu else 1, of_experts=is_experts)
    b.trained = False


def _is_a_target(b: Builder) -> bool:
    targets = str(b.kept.get("lora_target_modules", "+".join(_USUAL_TARGETS))).split("+")
    names = [name for target in targets for name in _MODULES.get(target, ())]
    ends_a_mixer = b.module.name == "output projection" and b.block.named("mixer input")
    # MindSpeed-LLM adapts grouped experts whatever the targets are.
    return _has_grouped_npu_experts(b) or ("mixer output" if ends_a_mixer else b.module.name) in names


class LoraRank(Feature):
    """The width of LoRA's adapters. Unless a script or this says otherwise it is Megatron-Bridge's 32."""

    name = "lora_r"
    is_switch = False
    also_reads = ("lora-r",)

    def read(self, args: Arguments, layout: Layout) -> int:
        return args.size("lora-r", default=_MINDSPEED_RANK) if _is_on(args) else 0


class LoraTargets(Feature):
    """The layers that get an adapter, as in `linear_qkv+linear_proj`. By default, all four linear layers."""

    name = "lora_target_modules"
    is_switch = False
    also_reads = (_FLAG,)

    def read(self, args: Arguments, layout: Layout) -> str:
        # A log prints them as a list, and a target may be given by its whole path.
        words = {word.rpartition(".")[2] for word in re.findall(r"[\w.]+", " ".join(args.values(_FLAG)))}
        targets = tuple(sorted({_SYNONYMS.get(word, word) for word in words} & _MODULES.keys()))
        return "" if targets == _USUAL_TARGETS else "+".join(targets)


class LoraFusion(Feature):
    """Each adapter is added to a copy of its weight, so that the layer makes one large product."""

    name = "lora_fusion"
    also_reads = ("lora-fusion",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return _is_on(args) and args.has("lora-fusion")
