"""The indexer of sparse attention, which chooses each query's keys and learns from attention's scores.

tp does not split it: every rank runs all its heads on all the tokens. No gradient flows back into the layer.
"""

from typing import NamedTuple

import numpy as np

from raysearch.job import SparseAttention
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Group
from raysearch.workload.builder import Builder

# Full recompute leaves the loss out of its first forward pass, so it runs once either way.
_ONCE = Calls(recompute=1)


class Scored(NamedTuple):
    """What one rank's indexer sees of a micro-batch."""

    rows: Num
    keys: Num
    chosen: Num
    """The places that each row has for keys."""

    @classmethod
    def on_rank(cls, b: Builder, sizes: SparseAttention, gathered: Num = False) -> "Scored":
        keys = b.tokens * b.x.cp / b.x.micro_batch_size
        return cls(b.tokens * np.where(gathered, b.x.cp, 1), keys, np.minimum(sizes.topk, keys))

    @property
    def attended(self) -> Num:
        """The mean keys of a query. The first queries have fewer before them than they may choose."""
        return np.ceil(self.chosen * (1 - self.chosen / (2 * self.keys)))


def choose_keys(b: Builder, sizes: SparseAttention, scored: Scored, fused: bool) -> None:
    b.begin("indexer")
    _project(b, sizes, scored)
    heads, width, batch = sizes.index_heads, sizes.index_head_dim, b.x.micro_batch_size
    pairs, fp32 = scored.rows * scored.keys, 4 / b.element_bytes
    if fused:
        # The first of attention's two products, and the choice among its sums over the heads.
        queries = np.minimum(scored.rows / batch, scored.keys)
        shape = (batch, heads, 1, queries, (scored.keys + queries) / 2, width)
        b.operator("attention", shape, Calls(forward=1 / 2))
        b.elementwise(fp32 * (pairs + scored.rows * scored.chosen))
        return
    product = (batch, heads * scored.rows / batch, width, scored.keys)
    b.activation_product(product, precision="fp32", gradients=2 * b.trained)
    # ReLU, the heads' weights and their sum. Then the mask and the choice.
    b.elementwise(5 / 3 * fp32 * heads * pairs, 3 * fp32 * heads * pairs * b.trained, count=3)
    b.elementwise(2 * fp32 * pairs, count=4)
    b.save(b.tensor("index queries in fp32", scored.rows * heads * width, "fp32"), b.trained)
    b.save(b.tensor("index scores", heads * pairs, "fp32"), b.trained)
    # Two products are alive beside the scores. torch_npu also writes out the gradient of their sum.
    b.temporary((2 if b.trained and not b.npu else 3) * fp32 * heads * pairs + b.hidden)


def _project(b: Builder, sizes: SparseAttention, scored: Scored) -> None:
    latent, hidden_size = b.model.latent_attention, b.model.hidden_size
    assert latent
    rank, queries = latent.q_lora_rank or hidden_size, sizes.index_heads * sizes.index_head_dim
    for name, width in (("input norm", hidden_size), ("query latent norm", rank)):
        # With sequence parallelism it keeps a gathered copy, and otherwise the layer's own tensor.
        gathered = b.tensor(f"gathered {name}", b.tokens * width)
        b.collective("all_gather", b.tp_group, gathered, Calls(forward=b.sp))
        b.save(gathered, b.sp * b.trained)
    for shape in ((rank, queries), (hidden_size, sizes.index_head_dim), (hidden_size, sizes.index_heads)):
        b.operator("linear", (b.tokens, *shape), Calls(forward=1, weight_gradient=int(b.trained)))
        b.weight(shape[0] * shape[1])
    b.operator("layer_norm", (b.tokens, sizes.index_head_dim), Calls(1, int(b.trained)))
    b.weight(sizes.index_head_dim, copies=2)
    b.save(b.tensor("index keys", 2 * b.tokens * sizes.index_head_dim, "fp32"), b.trained)
    # RoPE on a part of each head, joining the parts, and the Hadamard transform.
    b.elementwise(2 * b.tokens * queries, 2 * b.tokens * queries * b.trained, count=5)
    b.save(b.tensor("index queries", b.tokens * queries), bool(b.npu and b.trained))

    cp, is_gathered = Group("cp", b.x.cp, b.tp), scored.rows > b.tokens
    keys = b.tensor("index keys", b.tokens * b.x.cp * sizes.index_head_dim)
    b.collective("all_gather", cp, keys, Calls(forward=1))
    others = b.tensor("index queries and inputs", scored.rows * (queries + hidden_size))
    b.collective("all_gather", cp, others, Calls(forward=is_gathered))
    returned = b.tensor("index gradients", keys.elements + scored.rows * queries * is_gathered)
    b.collective("reduce_scatter", cp, returned, Calls(input_gradient=int(b.trained)))
    b.save(b.tensor("inputs of the whole sequence", scored.rows * hidden_size), is_gathered * b.trained)


def fused_loss(b: Builder, sizes: SparseAttention, scored: Scored, width: int) -> None:
    """One kernel scores the chosen keys again, for all of attention's heads, and gives the gradients."""
    b.begin("indexer loss")
    heads, index = b.model.num_attention_heads, (sizes.index_heads, sizes.index_head_dim)
    queries = b.tensor("all heads' queries", scored.rows * heads * width)
    b.collective("all_gather", b.tp_group, queries, _ONCE)
    b.elementwise(0, 3 * queries.elements, count=b.tp > 1)
    b.operator("batched_matmul", (scored.rows, heads, width, scored.attended), _ONCE)
    b.operator("batched_matmul", (scored.rows, *index, scored.attended), _ONCE._replace(input_gradient=2))
    b.save(b.tensor("index gradients", scored.rows * index[0] * index[1]), b.trained)
    # They are gathered and then put in order, while the rank's own are still held in their first order too.
    held = queries.elements * (2 * (b.tp > 1) + 1 / b.tp)
    b.temporary(held + scored.rows * index[0] * index[1] + b.hidden)


def unfused_loss(b: Builder, scored: Scored, heads: Num, width: int) -> None:
    """All of attention's scores are computed for it, and summed over this rank's heads."""
    b.begin("indexer loss")
    batch, pairs, fp32 = b.x.micro_batch_size, scored.rows * scored.keys, 4 / b.element_bytes
    b.operator("batched_matmul", (batch * heads, scored.rows / batch, width, scored.keys), _ONCE)
    b.elementwise(0, 2 * fp32 * heads * pairs, count=3)
    if b.npu:
        both = b.tensor("queries and keys", 2 * scored.rows * heads * width, kept=scored.rows > b.tokens)
        b.collective("all_gather", Group("cp", b.x.cp, b.tp), both, _ONCE.times(both.kept))
        # Only the chosen keys count, and their places are kept in 64 bits.
        b.save(b.tensor("indexer loss", 5 * scored.rows * scored.chosen, "fp32"), b.trained)
        b.temporary(heads * pairs, "buffer")
        b.temporary(2 * fp32 * heads * pairs + both.elements + b.hidden)
    else:
        b.module.operators[0].precision = "fp32"
        b.collective("all_reduce", b.tp_group, b.tensor("attention's scores", pairs, "fp32"), _ONCE)
        b.save(b.tensor("indexer loss", 3 * pairs, "fp32"), b.trained)
        b.temporary(2 * fp32 * heads * pairs + b.hidden)
