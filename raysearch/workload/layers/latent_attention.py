"""Multi-head latent attention (MLA)."""

from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.layers.core_attention import CoreAttention, attend
from raysearch.workload.modules import column_linear, norm, residual, rope


def latent_attention(b: Builder) -> None:
    attend(b, *expanded_heads(b, project_to_latents(b)))
    residual(b)


def project_to_latents(b: Builder) -> Tensor:
    """From the layer's input to the queries, and to the latent of keys and values, which it returns."""
    model, latent = b.model, b.model.latent_attention
    assert latent
    query_size = model.num_attention_heads / b.tp * (model.head_width + latent.rope_head_dim)
    normed = norm(b, "input norm", b.own_tokens, model.hidden_size)
    if rank := latent.q_lora_rank:
        column_linear(b, "query up", _compressed(b, "query", normed, rank, rank), rank, query_size)
    else:
        column_linear(b, "query up", normed, model.hidden_size, query_size)
    rank = latent.kv_lora_rank
    return _compressed(b, "key and value", normed, rank + latent.rope_head_dim, rank)


def expanded_heads(b: Builder, compressed: Tensor) -> tuple[CoreAttention, list[Tensor]]:
    """Every head gets keys and values of its own. Returns their core attention, and its inputs."""
    model, latent, length = b.model, b.model.latent_attention, b.workload.seq_length
    assert latent
    heads, width = model.num_attention_heads / b.tp, model.head_width + latent.rope_head_dim
    rank = latent.kv_lora_rank
    column_linear(b, "key and value up", compressed, rank, heads * (model.head_width + latent.v_head_dim))
    rope(b, "query rope", heads, latent.rope_head_dim)
    rope(b, "key rope", 1, latent.rope_head_dim)

    b.begin("join heads")
    query, key = (b.tensor(name, b.tokens * heads * width) for name in ("query", "key"))
    value = b.tensor("value", b.tokens * heads * latent.v_head_dim)
    # Queries and keys are joined from their two parts, and values are made contiguous.
    moved = 2 * (2 * query.elements + value.elements) / 3
    b.elementwise(moved, moved, count=3)
    inputs, value_width = [query, key, value], latent.v_head_dim
    if (multiple := b.options.latent_head_multiple) and width != value_width:
        width = value_width = -(-max(width, value_width) // multiple) * multiple
        inputs = query, key, value = [b.tensor(each.name, b.tokens * heads * width) for each in inputs]
        b.elementwise(2 * query.elements, 2 * query.elements, count=3 if multiple > 1 else 1)
    elif not b.options.fused_kernels:
        value, value_width = b.tensor("padded value", query.elements), width
    widths = (width, latent.v_head_dim, value_width)
    return CoreAttention(heads, heads, *widths, [query], [key, value], length, length), inputs


def _compressed(b: Builder, name: str, source: Tensor, width: int, normed_width: int) -> Tensor:
    """A projection down to a latent, then its norm."""
    if b.model.sparse_attention or (b.npu and b.options.fused_kernels):
        _whole_linear(b, f"{name} down", source, width)
    else:
        column_linear(b, f"{name} down", source, b.model.hidden_size, width / b.tp)
        b.begin(f"{name} gather")
        b.collective("all_gather", b.tp_group, b.tensor(name, b.tokens * width), Calls(forward=1))
        gradient = b.tensor(name, b.tokens * normed_width)
        b.collective("all_gather", b.tp_group, gradient, Calls(input_gradient=b.sp))
    return norm(b, f"{name} latent norm", b.own_tokens, normed_width)


def _whole_linear(b: Builder, name: str, source: Tensor, width: int) -> None:
    """Every tp rank has all the weights, and applies them to the tokens that it holds."""
    b.begin(name, "parallel linear", source)
    b.operator("linear", (b.own_tokens, b.model.hidden_size, width), b.product_calls)
    gradient = b.weight(b.model.hidden_size * width, in_matmul=not b.npu)
    b.save(source, b.trained)
    b.temporary(b.own_tokens * width + source.elements + gradient + b.hidden)
