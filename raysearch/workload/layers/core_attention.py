"""Attention proper, from queries, keys and values to the output projection's input."""

from collections.abc import Sequence
from dataclasses import dataclass

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.layers.alibi import alibi
from raysearch.workload.layers.gates import output_gate
from raysearch.workload.layers.sinks import join_sinks, sinks
from raysearch.workload.layers.soft_capping import soft_cap
from raysearch.workload.modules import bias, row_linear

NAME = "core attention"


@dataclass(frozen=True)
class CoreAttention:
    """The config of its module. Heads are this rank's."""

    heads: Num
    kv_heads: Num
    width: int
    value_width: int
    kernel_value_width: int
    """The built-in trainer and MindSpeed-LLM pad narrow values."""
    saved_queries: Sequence[Tensor]
    saved_keys_values: Sequence[Tensor]
    queries: Num
    keys: Num
    """In one call of the kernel."""
    span: int | None = None
    """In an encoder, the tokens that all attend to each other. None for causal attention."""
    calls: Num = 1
    head_split: Num = 1
    """A call has one in this many of the heads."""
    copies_output: Num = False
    """Whether the kernel's output is rearranged, so that it is not the tensor that the projection saves."""

    def describe(self, b: Builder) -> None:
        query, output = (b.tokens * self.heads * size for size in (self.width, self.kernel_value_width))
        for tensor in (*self.saved_queries, *self.saved_keys_values):
            b.save(tensor)
        temporaries = self._flash(b) if b.options.flash_attention else self._unfused(b, output)
        joins_spans = bool(
            self.span and b.workload.seq_length > self.span and b.workload.seq_length % self.span
        )
        # The built-in trainer has a kernel for windows only on an NPU. Elsewhere it goes piece by piece.
        has_kernel = b.options.fused_kernels or b.npu
        joins_spans |= bool(b.window and b.window < b.workload.seq_length and not has_kernel)
        pads_values = self.kernel_value_width != self.value_width
        is_saved_next = b.trained or b.options.flash_attention
        copied = self.copies_output | (pads_values or joins_spans or not is_saved_next)
        b.save(b.tensor("kernel output", output), copied & b.options.flash_attention)
        b.temporary(temporaries + query + output + b.hidden)
        b.save(b.tensor(NAME, output), copied ^ True)
        if b.model.positions == "alibi":
            alibi(b, self.heads)

    def keys_values(self, b: Builder) -> Num:
        return b.tokens * self.kv_heads * (self.width + self.kernel_value_width)

    def _flash(self, b: Builder) -> Num:
        batch, heads = b.x.micro_batch_size, self.heads / self.head_split
        if self.span:
            # Whole windows in one call, and what is left of a tile in another.
            windows, rest = divmod(b.workload.seq_length, self.span)
            for count, length in ((windows, self.span), (1, rest)):
                if count * length:
                    b.operator("full_attention", (batch * count, self.heads, length, self.width))
        else:
            mean_width = (self.width + self.kernel_value_width) / 2
            shape = (batch, heads, self.kv_heads / self.head_split, self.queries, self.keys, mean_width)
            b.operator("attention", shape, BOTH_PASSES.times(self.calls))
        # One number for each row, or on an NPU eight maxima and eight sums.
        b.save(b.tensor("softmax statistics", b.tokens * self.heads * (16 if b.npu else 1), "fp32"))
        return b.tokens * self.heads * self.width + self.keys_values(b)

    def _unfused(self, b: Builder, output: Num) -> Num:
        matrices = b.x.micro_batch_size * self.heads / self.head_split
        scores = self.calls * matrices * self.queries * self.keys
        for inner, outer in ((self.width, self.keys), (self.keys, self.value_width)):
            # Both factors are activations, so each gets a gradient.
            calls = Calls(forward=self.calls, input_gradient=2 * self.calls)
            b.operator("batched_matmul", (matrices, self.queries, inner, outer), calls)
        if b.model.capped_scores:
            soft_cap(b, "scores", scores)
        if b.model.attention_sinks:
            join_sinks(b, scores)
        # Softmax, and dropout with its one-byte mask.
        moved = scores * (2 + b.options.dropout * (2 + 1 / b.element_bytes))
        b.elementwise(moved)
        b.elementwise(2 * output, moved + scores + 2 * output)
        b.save(b.tensor("probabilities", scores))
        if "softmax" in b.options.unfused and b.element_bytes < 4:
            b.elementwise(6 * scores, 6 * scores)
            b.save(b.tensor("probabilities in fp32", scores, "fp32"))
        b.save(b.tensor("probabilities after dropout", scores), b.options.dropout)
        b.save(b.tensor("attention dropout mask", scores, "byte"), b.options.dropout)
        return 2 * scores


def attend(b: Builder, core: CoreAttention, inputs: Sequence[Tensor]) -> None:
    """Core attention, and then the output projection."""
    if b.model.attention_sinks:
        sinks(b, core.heads)
    b.begin(NAME, NAME, *inputs)
    b.module.config = core
    core.describe(b)
    width = core.heads * core.value_width
    output = b.tensor(NAME, b.tokens * width)
    row_linear(b, "output projection", output_gate(b, output) if b.model.attention_gate else output, width)
    if b.model.projection_bias and not b.model.linear_bias:
        bias(b, b.own_tokens, b.model.hidden_size)
