"""Sigmoid gates on the output of attention and of the shared experts."""

from raysearch.workload.block import Tensor
from raysearch.workload.builder import Builder


def output_gate(b: Builder, source: Tensor) -> Tensor:
    """The gate has a value for each of attention's, and was projected with the queries."""
    b.begin("output gate", "other", source)
    size = source.elements
    if b.options.fused_kernels and not b.npu:
        b.elementwise(3 * size, 5 * size)
    else:
        # A copy of the gate, its sigmoid and the product.
        b.elementwise(7 / 3 * size, 3 * size, count=3)
    b.save(source)
    # Megatron takes the sigmoid in fp32, and keeps that unless it is compiled.
    b.save(b.tensor("gate", size, None if b.options.fused_kernels else "fp32"))
    b.temporary(3 * size + b.hidden)
    return b.tensor("output gate", size)


def shared_expert_gate(b: Builder, normed: Tensor) -> None:
    """The gate has one value for each token."""
    b.begin("shared gate", "other", normed)
    b.operator("linear", (b.own_tokens, b.model.hidden_size, 1), b.product_calls)
    b.weight(b.model.hidden_size)
    b.elementwise(2 * b.hidden, 6 * b.hidden)
    b.save(b.tensor("shared experts' output", b.hidden))
