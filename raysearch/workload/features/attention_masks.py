"""Masks other than the causal one. They change which scores flash attention computes, not what it keeps."""

import numpy as np

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.block import Operator
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.context_parallel import RING, ulysses_ranks
from raysearch.workload.features.lengths import Packed
from raysearch.workload.layers.core_attention import NAME, CoreAttention

# Counted in MindSpeed's `compute_mask`, which also copies to the device twice, and so waits for it.
_CALLS_TO_BUILD_A_MASK = 26


def _kernels(b: Builder) -> list[Operator]:
    return [operator for operator in b.module.operators if operator.kind == "attention"]


class DocumentPositions(Feature):
    """`--reset-position-ids` by itself. MindSpeed-LLM's releases until 2025 take it to mean `packed`."""

    name = "document_positions"
    changes_training = True
    also_reads = ("reset-position-ids",)
    acts_on = ("core attention",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("reset-position-ids") and not Packed().read(args, layout)

    def transform(self, b: Builder, setting: Num) -> None:
        if b.npu:
            Packed().transform(b, setting)


class GeneralMask(Feature):
    """`--attention-mask-type general`: MindSpeed's ring computes every score, and masks them afterwards."""

    name = "general_mask"
    changes_training = True

    def read(self, args: Arguments, layout: Layout) -> bool:
        is_general = "general" in (args.get("attention-mask-type"), args.get("cp-attention-mask-type"))
        # The adaptive methods skip the blocks that are masked.
        return is_general and "adaptive" not in (args.get("context-parallel-algo") or "")

    def finish(self, b: Builder, setting: Num) -> None:
        for module in b.block.named(NAME):
            b.module = module
            for kernel in _kernels(b):
                self._attend_to_whole_blocks(b, kernel)

    def _attend_to_whole_blocks(self, b: Builder, kernel: Operator) -> None:
        core: CoreAttention = b.module.config
        ring, ulysses, width = b.x.cp_method == RING, ulysses_ranks(b.x), kernel.shape[-1]
        batch, heads, steps = b.x.micro_batch_size, core.heads / ulysses, b.x.cp // ulysses
        length = b.workload.seq_length / steps
        # The causal kernel ran once for each of a rank's two pieces.
        calls, kernel.calls = kernel.calls.times(ring * steps / 2), kernel.calls.times(~ring)
        b.operator("full_attention", (batch, heads, length, width), calls)
        for hop in (each for each in b.module.collectives if each.kind == "send_recv"):
            step_flops = 4.0 * batch * heads * width * length**2
            hop.overlap_flops = step_flops * (2.5 if np.any(hop.calls.input_gradient) else 1)
        if "packed" in b.kept or DocumentPositions.name in b.kept:
            # Every step makes its mask anew from the documents' lengths, in both passes.
            moved = 4 * batch * length**2 / _CALLS_TO_BUILD_A_MASK
            b.operator("stream", (moved,), calls.times(_CALLS_TO_BUILD_A_MASK))
            b.module.operators[-1].awaited = True
