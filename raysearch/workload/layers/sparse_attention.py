"""DeepSeek's sparse attention: latent attention in which each query attends to the keys chosen for it.

Only the sparse kernel saves work. Without it all the scores are computed and then masked.
"""

from dataclasses import dataclass

from raysearch.job import Workload
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.layers.core_attention import NAME, CoreAttention
from raysearch.workload.layers.indexer import Scored, choose_keys, fused_loss, unfused_loss
from raysearch.workload.layers.latent_attention import expanded_heads, project_to_latents
from raysearch.workload.modules import residual, rope, row_linear


def has_kernel(workload: Workload, part: str) -> bool:
    """For the `indexer` or for `attention`. By default MindSpeed-LLM has both, and Megatron neither."""
    usual = "all" if workload.stack.npu_kernels else "unfused"
    return feature_settings(workload.stack.features).get("sparse_kernels", usual) in ("all", part)


@dataclass(frozen=True)
class SparseLayer:
    owns_indexer: bool
    """If not, it uses the keys that an earlier layer chose."""

    def __call__(self, b: Builder) -> None:
        sizes, latent = b.model.sparse_attention, b.model.latent_attention
        assert sizes and latent
        is_sparse, fused_indexer = (has_kernel(b.workload, part) for part in ("attention", "indexer"))
        compressed = project_to_latents(b)
        core, inputs = _absorbed_heads(b, compressed) if is_sparse else expanded_heads(b, compressed)
        if not (is_sparse or b.npu):
            core = _MaskedScores(**vars(core))

        # Beside Ulysses every rank scores the whole sequence.
        scored = Scored.on_rank(b, sizes, gathered=not is_sparse)
        if self.owns_indexer:
            choose_keys(b, sizes, scored, fused_indexer)
            # The kernels of the layers that share them keep the same 32-bit places.
            b.save(b.tensor("chosen keys", b.tokens * scored.chosen, "fp32"), is_sparse)
        if b.npu and not is_sparse:
            _mask(b, scored)
        b.begin(NAME, NAME, *inputs)
        b.module.config = core
        core.describe(b)
        # MindSpeed-LLM has the fused loss only beside the sparse kernel.
        if self.owns_indexer and is_sparse and fused_indexer:
            fused_loss(b, sizes, scored, core.width)
        elif self.owns_indexer:
            unfused_loss(b, scored, core.heads, core.width)

        output = b.tensor(NAME, b.tokens * core.heads * core.value_width)
        if is_sparse:
            output = _by_head(b, "absorbed values", output, latent.kv_lora_rank, latent.v_head_dim)
            b.save(b.tensor("transposed weights", core.heads * latent.kv_lora_rank * latent.v_head_dim))
        row_linear(b, "output projection", output, core.heads * latent.v_head_dim)
        residual(b)


def _mask(b: Builder, scored: Scored) -> None:
    """Flash attention gets the choice as a mask. The layer keeps the last one, even beside recompute."""
    b.begin("sparse mask")
    pairs = scored.rows * scored.keys
    b.elementwise(3 * pairs, count=8)
    b.module.tensors.append(Tensor("last sparse mask", pairs, "byte", "persistent"))
    b.save(b.tensor("sparse mask", pairs, "byte"))


def _by_head(b: Builder, name: str, source: Tensor, width_in: int, width_out: int) -> Tensor:
    """A product with each head's part of the weights that would expand the latent."""
    b.begin(name, "linear", source)
    heads = b.model.num_attention_heads / b.tp
    output = b.tensor(name, b.tokens * heads * width_out)
    b.operator("batched_matmul", (heads, b.tokens, width_in, width_out), b.product_calls)
    gradient = b.weight(heads * width_in * width_out)
    # The result comes with the heads first.
    b.elementwise(2 * output.elements, 2 * source.elements)
    b.save(source, b.trained)
    b.temporary(source.elements + output.elements + gradient + b.hidden)
    return output


def _absorbed_heads(b: Builder, compressed: Tensor) -> tuple[CoreAttention, list[Tensor]]:
    """Queries are projected into the latent, which then is every head's key and value."""
    model, latent, length = b.model, b.model.latent_attention, b.workload.seq_length
    assert latent
    heads, rank = model.num_attention_heads / b.tp, latent.kv_lora_rank
    width = rank + latent.rope_head_dim
    unrotated = b.tensor("query up", b.tokens * heads * model.head_width)
    _by_head(b, "absorbed keys", unrotated, model.head_width, rank)
    rope(b, "query rope", heads, latent.rope_head_dim)
    rope(b, "key rope", 1, latent.rope_head_dim)
    b.begin("key and value gather")
    query, key = b.tensor("query", b.tokens * heads * width), b.tensor("key", b.tokens * width)
    b.collective("all_gather", b.tp_group, key, Calls(forward=b.sp))
    b.collective("reduce_scatter", b.tp_group, key, Calls(input_gradient=b.sp))
    b.collective("all_reduce", b.tp_group, key, Calls(input_gradient=1 - b.sp))
    return _ChosenKeys(heads, 1, width, rank, rank, [query], [key], length, length), [query, key]


class _ChosenKeys(CoreAttention):
    """The sparse kernel. Each query fetches keys of its own, which only its heads share."""

    def describe(self, b: Builder) -> None:
        assert b.model.sparse_attention
        scored = Scored.on_rank(b, b.model.sparse_attention)
        scores = (b.tokens, self.heads, self.width, scored.attended)
        b.activation_product(scores)
        b.activation_product((b.tokens, self.heads, scored.attended, self.value_width))
        b.operator("batched_matmul", scores, Calls(recompute=1))
        output = b.tensor(NAME, b.tokens * self.heads * self.value_width)
        for tensor in (*self.saved_queries, *self.saved_keys_values, output):
            b.save(tensor)
        b.save(b.tensor("kernel output", output.elements), self.copies_output)
        b.save(b.tensor("softmax statistics", 2 * b.tokens * self.heads, "fp32"))
        b.temporary(b.tokens * self.heads * self.width + output.elements + self.keys_values(b) + b.hidden)


class _MaskedScores(CoreAttention):
    """Megatron's plain operators, which keep all the probabilities in fp32 and in 16 bits."""

    def describe(self, b: Builder) -> None:
        matrices, fp32 = b.x.micro_batch_size * self.heads, 4 / b.element_bytes
        queries: Num = b.tokens / b.x.micro_batch_size
        keys, rows = queries * b.x.cp, b.tokens * self.heads
        b.activation_product((matrices, queries, self.width, keys), precision="fp32")
        b.activation_product((matrices, queries, keys, self.value_width))
        b.elementwise(2 * fp32 * rows * keys, 2 * fp32 * rows * keys, count=4)
        b.save(b.tensor("queries and keys in fp32", rows * self.width * (1 + b.x.cp), "fp32"))
        b.save(b.tensor("value", rows * self.value_width * b.x.cp))
        b.save(b.tensor("probabilities in fp32", rows * keys, "fp32"))
        b.save(b.tensor("probabilities", rows * keys), fp32 > 1)
        b.temporary((2 * fp32 - 1) * rows * keys + b.hidden)
