"""Multi-head and grouped-query attention."""

from dataclasses import dataclass

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.layers.core_attention import CoreAttention, attend
from raysearch.workload.modules import bias, column_linear, norm, residual, rope


@dataclass(frozen=True)
class Attention:
    span: int | None = None
    """In an encoder, the tokens that all attend to each other. None for causal attention."""

    def __call__(self, b: Builder) -> None:
        model, width, length = b.model, b.model.head_width, b.workload.seq_length
        heads, kv_heads = model.num_attention_heads / b.tp, np.maximum(model.kv_heads / b.tp, 1)
        all_width = ((1 + model.attention_gate) * model.num_attention_heads + 2 * model.kv_heads) * width
        normed = norm(b, "input norm", b.own_tokens, model.hidden_size)
        column_linear(b, "qkv", normed, model.hidden_size, all_width / b.tp)
        if model.linear_bias or model.qkv_bias:
            bias(b, b.tokens, all_width / b.tp)

        b.begin("split into heads")
        # With fewer query groups than ranks, every rank gathers the whole projection and takes its part.
        gathered, whole = b.tp > model.kv_heads, b.tensor("qkv", b.tokens * all_width)
        b.collective("all_gather", b.tp_group, whole, Calls(forward=gathered))
        b.collective("reduce_scatter", b.tp_group, whole, Calls(input_gradient=gathered))
        projection = whole.elements / np.where(gathered, 1, b.tp)
        query, key = b.tokens * heads * width, b.tokens * kv_heads * width
        query_copied = (heads > kv_heads) & (kv_heads > 1)
        b.elementwise(2 * query, 0, count=query_copied)
        b.elementwise(0, 2 * projection)
        if model.qk_norm:
            b.save(b.tensor("qkv", projection))
            b.save(b.tensor("query before its norm", query), query_copied)
            _head_norm(b, "query norm", heads)
            _head_norm(b, "key norm", kv_heads)
        if rotated := model.has_rope:
            rope(b, "query rope", heads, width)
            rope(b, "key rope", kv_heads, width)

        # Queries, keys and values are views that keep the whole projection alive, until one is rewritten.
        rewritten = rotated or model.qk_norm
        # torch_npu's kernel takes all heads as one dimension, and so keeps copies of all three.
        copied = (kv_heads > 1) & bool(b.npu and b.options.flash_attention)
        query_is_view = ~query_copied & ~copied & (not rewritten)
        queries = [
            b.tensor("qkv", projection, kept=query_is_view),
            b.tensor("query", query, kept=~query_is_view),
        ]
        keys_values = [b.tensor("qkv", projection), b.tensor("key", key, kept=rewritten)]
        if rewritten and b.options.fused_kernels and b.options.flash_attention and not b.npu:
            # Transformer Engine copies values whose strides are not the keys'. With context parallelism it
            # has further copies, which SimuMax's peaks show to be about as large as the projection.
            copied = b.x.cp == 1
        in_kernel = [
            b.tensor("qkv", projection, kept=~copied),
            b.tensor("key", key, kept=copied | rewritten),
            b.tensor("value copy", key, kept=copied),
        ]
        if b.npu:
            b.elementwise(2 * key, count=2 * copied)
        keys = min(self.span or length, length)
        core = CoreAttention(
            heads, kv_heads, width, width, width, queries, in_kernel, length, keys, self.span
        )
        attend(b, core, queries + keys_values)
        residual(b)


def _head_norm(b: Builder, name: str, heads: Num) -> None:
    if b.model.qk_norm_across_heads:
        norm(b, name, b.tokens, heads * b.model.head_width, saves_input=False)
        b.collective("all_reduce", b.tp_group, b.tensor("sums", b.tokens, "fp32"), BOTH_PASSES)
    else:
        norm(b, name, b.tokens * heads, b.model.head_width, saves_input=False)
