"""The gated delta net, the linear attention of Qwen3-Next. Its work is linear in the sequence length."""

from raysearch.job import DeltaNet
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.layers.recurrence import (
    chunk_size,
    chunks_of_a_sequence,
    convolution,
    input_projection,
    trade_tokens_for_heads,
)
from raysearch.workload.modules import norm, residual, row_linear


def gated_delta_net(b: Builder) -> None:
    net, in_torch = b.model.delta_net, "torch_delta_rule" in b.kept
    assert net
    normed = norm(b, "input norm", b.own_tokens, b.model.hidden_size)
    projected = input_projection(b, normed, net.projection_size)

    b.begin("convolution")
    trade_tokens_for_heads(b, projected.elements)
    channels = (2 * net.key_heads * net.key_head_dim + net.inner_size) / b.tp
    b.weight(channels * net.conv_kernel)
    # The projection is split into copies, and its gradient is joined from theirs.
    b.elementwise(2 * projected.elements, 2 * projected.elements, count=2)
    b.save(b.tensor("convolution input", b.tokens * channels))
    convolution(b, b.tokens * channels, fused=not (in_torch or b.npu))
    b.temporary(2 * projected.elements + b.hidden)

    b.begin("delta rule")
    _normalise_and_repeat(b, net, in_torch)
    (_rule_in_torch if in_torch else _rule_in_kernels)(b, net)

    output = _gated_norm(b, net)
    trade_tokens_for_heads(b, output.elements)
    row_linear(b, "output projection", output, net.inner_size / b.tp)
    residual(b)


def _normalise_and_repeat(b: Builder, net: DeltaNet, in_torch: bool) -> None:
    """Queries and keys get unit length, and a copy for each value head. Each head gets its two gates."""
    own, repeated = (2 * b.tokens * n * net.key_head_dim / b.tp for n in (net.key_heads, net.value_heads))
    is_repeated = net.value_heads > net.key_heads
    b.elementwise(own + repeated, own + repeated, count=2)
    if not b.npu:
        b.save(b.tensor("unit queries and keys", own), is_repeated or in_torch)
    else:
        # What repeats them or normalises them keeps a view of all that was convolved.
        convolved = own + b.tokens * net.inner_size / b.tp
        b.save(b.tensor("activated convolution", convolved), is_repeated or in_torch)
        b.save(b.tensor("repeated queries and keys", repeated), is_repeated and in_torch)
    gates = b.tokens * net.value_heads / b.tp
    b.weight(net.value_heads / b.tp, copies=2)
    b.elementwise(4 * gates, 6 * gates, count=8)
    b.save(b.tensor("gates", 5 * gates, "fp32"))


def _products(net: DeltaNet, chunk: int) -> tuple[list[tuple[int, int, int]], list[tuple[int, int, int]]]:
    """Of one head in one chunk: those that update the state, and those that read the output from it."""
    key, value = net.key_head_dim, net.value_head_dim
    update = [(chunk, key, chunk), (chunk, chunk, key), (chunk, chunk, value)]
    update += [(chunk, key, value), (key, chunk, value)]
    return update, [(chunk, key, chunk), (chunk, key, value), (chunk, chunk, value)]


def _rule_in_kernels(b: Builder, net: DeltaNet) -> None:
    """The Triton kernels of flash-linear-attention, and MindSpeed's copy of them."""
    chunk, key, value = chunk_size(b, "delta_net"), net.key_head_dim, net.value_head_dim
    chunks = chunks_of_a_sequence(b, chunk) * b.x.micro_batch_size * net.value_heads / (b.tp * b.x.cp)
    rows, (update, read) = b.tokens * net.value_heads / b.tp, _products(net, chunk)
    # Only the first product's result is saved. The states are worked out again in the backward pass.
    for shape in update + read:
        b.activation_product((chunks, *shape))
    for shape in update[1:]:
        b.operator("batched_matmul", (chunks, *shape), Calls(recompute=1))
    # Inverting each chunk's triangular matrix.
    b.elementwise(rows * chunk * (1 + 4 / b.element_bytes))
    b.save(b.tensor("queries, keys and values", rows * (2 * key + value)))
    b.save(b.tensor("inverses", rows * chunk))
    # The states and their gradients, and five tensors as large as keys and values that are alive beside them.
    b.temporary(2 * chunks * key * value + rows * (5 * key + 6 * value) + b.hidden)


def _rule_in_torch(b: Builder, net: DeltaNet) -> None:
    """In fp32, with a Python loop over the rows of a chunk and another over the chunks."""
    chunk, key, value = chunk_size(b, "delta_net"), net.key_head_dim, net.value_head_dim
    steps, heads = chunks_of_a_sequence(b, chunk), b.x.micro_batch_size * net.value_heads / (b.tp * b.x.cp)
    rows, fp32, (update, read) = heads * steps * chunk, 4 / b.element_bytes, _products(net, chunk)
    for shape in update[:3]:
        b.activation_product((heads * steps, *shape), precision="fp32")
    for shape in update[3:] + read:
        b.activation_product((heads, *shape), steps, "fp32")

    def loop(count: Num, kernels: int, forward: Num, backward: Num) -> None:
        """Each turn moves this many fp32 numbers for each row. Autograd launches twice the kernels."""
        b.elementwise(fp32 * rows * forward / kernels, count=count * kernels)
        b.elementwise(0, fp32 * rows * backward / (2 * kernels), count=2 * count * kernels)

    loop(1, 36, 14 * key + 9 * value + 18 * chunk, 24 * key + 12 * value + 24 * chunk)
    # The gradient of every slice is a whole tensor of zeros, which is then added to the others.
    loop(chunk - 1, 6, 5 * chunk / 3, 12 * chunk)
    one_chunk = (4 * key + 8 * value + 5 * chunk + 5 * key * value / chunk) / steps
    loop(steps, 13, one_chunk, 2 * one_chunk + 4 * (4 * key + value + chunk) + 2 * value)
    triangle = (chunk**2 - 1) / 3
    saved = 7 * key + 3 * value + 6 * chunk + triangle + key * value / chunk + 4
    b.save(b.tensor("delta rule in fp32", rows * saved, "fp32"))
    b.temporary(fp32 * rows * (3 * key + 3 * value + chunk) + b.hidden)


def _gated_norm(b: Builder, net: DeltaNet) -> Tensor:
    """Of each head, times SiLU of the projected gate. MindSpeed-LLM has it in plain fp32 operators."""
    b.begin("gated norm")
    rows, size = b.tokens * net.value_heads / b.tp, b.tokens * net.inner_size / b.tp
    b.weight(net.value_head_dim)
    b.operator("unfused_rms_norm" if b.npu else "rms_norm", (rows, net.value_head_dim))
    b.save(b.tensor("gated norm statistics", rows, "fp32"))
    fp32 = size * 4 / b.element_bytes
    if b.options.fused_kernels and not b.npu:
        # Megatron compiles the gate.
        b.elementwise(3 * size, 5 * size)
        b.save(b.tensor("gated norm's inputs", 3 * size))
        b.temporary(3 * size + b.hidden)
    else:
        b.elementwise(2 * fp32, 3 * fp32, count=4)
        b.save(b.tensor("gated norm's inputs", 2 * size + (3 if b.npu else 2) * fp32))
        b.temporary(3 * fp32 + b.hidden)
    return b.tensor("gated norm", size)
