"""The modules that layers are made of, as megatron-core executes them. Most return their output."""

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import BOTH_PASSES, Builder


def norm(b: Builder, name: str, rows: Num, width: Num, saves_input: bool = True) -> Tensor:
    source = b.tensor(f"{name} input", rows * width, kept=saves_input)
    b.begin(name, "norm", source)
    _normalise(b, name, source, rows, width)
    return b.tensor(name, source.elements)


def _normalise(b: Builder, name: str, source: Tensor, rows: Num, width: Num) -> None:
    unfused = b.model.norm == "rms" and b.npu and not b.npu.rms_norm
    b.operator("unfused_rms_norm" if unfused else f"{b.model.norm}_norm", (rows, width))
    b.weight(width, copies=1 if b.model.norm == "rms" else 2)
    b.save(b.tensor(f"{name} statistics", rows, "fp32"))
    if unfused:
        b.save(wide := b.tensor(f"{name} input in fp32", source.elements, "fp32"))
        b.save(b.tensor(f"{name} before its weight", source.elements))
        b.temporary(3 * wide.bytes / b.element_bytes + b.hidden)
    else:
        b.save(source)
        b.temporary(2 * source.elements + b.hidden)


def bias(b: Builder, rows: Num, width: Num) -> None:
    """Of the linear layer before it. Fused kernels add it in whatever comes next."""
    b.weight(width)
    b.elementwise(0 if b.options.fused_kernels else 2 * rows * width, rows * width if b.trained else 0)


def column_linear(
    b: Builder, name: str, source: Tensor, width_in: int, width_out: Num, owns_weight: bool = True
) -> Tensor:
    """A linear layer whose outputs are split across tp. `width_out` is this rank's part."""
    b.begin(name, "parallel linear", source)
    group, sp, size, whole = b.tp_group, b.sp, width_in * width_out, b.tokens * width_in
    b.operator("linear", (b.tokens, width_in, width_out), b.product_calls)
    gradient = b.weight(size, in_matmul=True) if owns_weight else b.accumulate(size, in_matmul=True)
    b.collective("all_gather", group, b.tensor("input", whole), Calls(forward=sp))
    # Megatron always runs the backward collectives beside one of the two backward products.
    beside = 2.0 * b.tokens * size * b.trained
    if b.trained:
        b.collective("all_gather", group, b.tensor("saved input", whole), Calls(weight_gradient=sp), beside)
        b.temporary(sp * whole, "buffer")
        b.save(source)
    returned = b.tensor("input gradient", whole)
    b.collective("reduce_scatter", group, returned, Calls(input_gradient=sp), beside)
    b.collective("all_reduce", group, returned, Calls(input_gradient=1 - sp), beside)
    b.temporary(b.tokens * width_out + whole + sp * source.elements + gradient + b.hidden)
    return b.tensor(name, b.tokens * width_out)


def row_linear(b: Builder, name: str, source: Tensor, width_in: Num) -> None:
    """A linear layer back to the hidden size, whose inputs are split across tp."""
    b.begin(name, "parallel linear", source)
    group, sp, width = b.tp_group, b.sp, b.model.hidden_size
    output = b.tensor("output", b.tokens * width)
    b.operator("linear", (b.tokens, width_in, width), b.product_calls)
    gradient = b.weight(width_in * width, in_matmul=True)
    b.collective("all_reduce", group, output, Calls(forward=1 - sp))
    b.collective("reduce_scatter", group, output, Calls(forward=sp))
    b.collective("all_gather", group, b.tensor("output gradient", output.elements), Calls(input_gradient=sp))
    b.save(source, b.trained)
    b.temporary(source.elements + sp * output.elements + gradient + b.hidden)
    if b.model.linear_bias:
        bias(b, b.own_tokens, width)


def activation(b: Builder, name: str, source: Tensor, rows: Num, width: Num, experts: Num = 1) -> Tensor:
    """Between an MLP's two linear layers. `rows` are those of each of the `experts`."""
    b.begin(name, "activation", source)
    size, inputs, routed = rows * width, 2 if b.model.gated else 1, source.routed
    npu_swiglu = b.npu if b.model.activation == "swiglu" else None
    # MindSpeed's grouped experts call the kernel themselves.
    is_plain = "activation" in b.options.unfused and not (routed and npu_swiglu and npu_swiglu.grouped_matmul)
    fused = not is_plain and (npu_swiglu.swiglu if npu_swiglu else b.options.fused_kernels)
    if b.model.activation == "relu2" and (b.npu or not fused):
        # A ReLU and a power, whose derivative is three kernels.
        b.elementwise(2 * size, 5 * size, count=2 * experts)
        b.elementwise(2 * size * routed, 10 * size * routed, experts)
    elif fused and npu_swiglu:
        if routed and not npu_swiglu.grouped_matmul:
            # Experts that take turns run Megatron's weighted SwiGLU, which MindSpeed does not fuse.
            b.operator("swiglu", (rows, width), BOTH_PASSES.times(experts))
            b.elementwise(2 * size, 10 * size, experts)
        else:
            b.operator("fused_swiglu", (rows * experts, width))
        # The routing weights are applied by a product of their own, which keeps the kernel's output.
        b.save(
            Tensor(f"{name} before the routing weights", size * experts, source.precision, routed=True),
            routed,
        )
    elif fused:
        b.elementwise((inputs + 1) * size * experts, (2 * inputs + 1) * size * experts)
    elif is_plain and npu_swiglu and not routed:
        # Both halves are copied out for SiLU and for the product, and their gradients joined.
        b.elementwise(9 / 4 * size, 17 / 4 * size, count=4)
    else:
        b.operator(b.model.activation, (rows, width), BOTH_PASSES.times(experts))
        b.elementwise(2 * size * routed, 10 * size * routed, experts)
    b.save(source)
    if b.model.gated and is_plain:
        # Outside Megatron's own function, autograd also keeps what the product and the routing weights read.
        # A GELU that is written out keeps three of its terms as well.
        copies = 1 + routed + (3 if "gelu" in b.options.unfused else 0)
        b.save(Tensor(f"{name} gate", copies * size * experts, source.precision, routed=routed))
    if routed and not b.model.gated:
        # Only the gated functions have a kernel that also applies the routing weights.
        b.save(Tensor(f"{name} before the routing weights", size * experts, source.precision, routed=True))
    if fused or is_plain or not b.model.gated:
        b.temporary((1 + inputs) * size * experts + b.hidden)
    else:
        # Unfused, the derivative is a chain of operators, and runs for one expert at a time.
        b.temporary(((5 if b.model.activation == "swiglu" else 7) + routed) * size + b.hidden)
    return Tensor(name, size * experts, source.precision, routed=routed)


def rope(b: Builder, name: str, heads: Num, width: int) -> None:
    b.begin(name, "rope")
    if b.options.fuses("rope") and not b.npu:
        b.elementwise(2 * b.tokens * heads * width, 2 * b.tokens * heads * width)
    else:
        b.operator("fused_rope" if b.npu and b.npu.rope else "rope", (b.tokens, heads, width))
        if b.npu and b.npu.rope:
            # Each call works out its cosines and sines anew, and takes its part of the heads as a copy.
            table, size = b.tokens / b.x.micro_batch_size * width, b.tokens * heads * width
            b.elementwise(4 * table, count=7)
            b.elementwise(size, 2 * size)
            b.elementwise(0, size, count=2)
        b.save(b.tensor(f"{name} cosines and sines", 2 * b.tokens / b.x.micro_batch_size * width))


def residual(b: Builder) -> None:
    b.begin("residual")
    if b.model.post_norms:
        _normalise(b, "post norm", b.tensor("post norm input", b.hidden), b.own_tokens, b.model.hidden_size)
    b.elementwise(3 * b.hidden, 3 * b.hidden)
    dropout(b)


def dropout(b: Builder) -> None:
    """Of the residual stream, with a mask of one byte for each element."""
    if b.options.dropout:
        moved = (2 + 1 / b.element_bytes) * b.hidden
        b.elementwise(moved, moved)
        b.save(b.tensor("dropout mask", b.hidden, "byte"))
