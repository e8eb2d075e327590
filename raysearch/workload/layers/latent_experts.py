"""Latent experts: tokens are narrowed before they travel, and the routed experts work at that width."""

from raysearch.workload.block import Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.modules import bias


def to_latent(b: Builder, normed: Tensor, width: int) -> None:
    _whole_linear(b, "to latent", normed, b.model.hidden_size, width)


def from_latent(b: Builder, width: int) -> None:
    combined = b.tensor("combined tokens", b.own_tokens * width)
    _whole_linear(b, "from latent", combined, width, b.model.hidden_size)


def _whole_linear(b: Builder, name: str, source: Tensor, width_in: int, width_out: int) -> None:
    """Every tensor-parallel rank has the whole weight."""
    b.begin(name, "linear", source)
    b.operator("linear", (b.own_tokens, width_in, width_out), b.product_calls)
    gradient = b.weight(width_in * width_out, in_matmul=True)
    b.save(source, b.trained)
    b.temporary(b.own_tokens * (width_in + width_out) + gradient + b.hidden)
    if b.model.linear_bias:
        bias(b, b.own_tokens, width_out)
