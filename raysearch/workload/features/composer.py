"""The kernels of LLM Foundry's models under Composer, where they differ from Megatron's. For run tables."""

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature

_TILE = 128
_METRICS = 2


class TritonAttention(Feature):
    """The first flash attention, in Triton. Unlike later ones, it waits for each tile that it reads."""

    name = "triton_attention"
    acts_on = ("core attention",)

    def transform(self, b: Builder, setting: Num) -> None:
        for kernel in [operator for operator in b.module.operators if operator.kind == "attention"]:
            batch, heads, _, queries, keys, width = kernel.shape
            read = batch * heads * width * queries * (keys - queries / 2) / _TILE
            # Each tile of queries reads the keys and values. Backward, each tile of keys reads the queries
            # and the output's gradient, and adds to the queries' gradient in fp32.
            again = Calls(forward=kernel.calls.forward, recompute=kernel.calls.recompute)
            b.operator("stream", (read * 2 * b.element_bytes,), again)
            backward = Calls(input_gradient=kernel.calls.input_gradient)
            b.operator("stream", (read * (2 * b.element_bytes + 8),), backward)


class ComposerLoss(Feature):
    """A fused loss whose logits are kept, for the metrics that Composer computes after each backward pass."""

    name = "composer_loss"
    acts_on = ("cross entropy",)

    def transform(self, b: Builder, setting: Num) -> None:
        logits = b.module.inputs[0].elements
        b.module.operators, b.module.tensors = [], []
        b.elementwise(2 * logits, 2 * logits)
        b.temporary(logits, "buffer")
        b.temporary(logits)
        # Each metric is PyTorch's own loss, whose softmax reads the logits three times and writes fp32.
        b.operator("stream", (logits * (3 * b.element_bytes + 4),), Calls(input_gradient=_METRICS))
