"""Each stage's memory at its fullest moment, in the parts that MemoryPredictor weighs."""

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.parts import Parts
from raysearch.cost.schedule import warm_up_passes
from raysearch.cost.stages import DENSE, EMBEDDING, EXPERTS, HEAD
from raysearch.cost.terms import Floats
from raysearch.job import DTYPE_BYTES
from raysearch.space.stages import chunk_sizes

_ADAM_BYTES = 8


def _owned_parameters(c: Costs) -> Floats:
    """Those whose optimizer state this rank keeps."""
    x = c.layouts
    sharded = c.parameters / (x.dp * x.cp) + c.expert_parameters / x.expert_dp
    return np.where(x.zero_stage, sharded, c.parameters + c.expert_parameters)


def state_bytes(c: Costs) -> dict[str, Floats]:
    """What stays between steps, each of shape (columns, layouts)."""
    e, parameters = DTYPE_BYTES[c.workload.dtype], c.parameters + c.expert_parameters
    master_copy = 4 if e < 4 else 0
    return {
        "weights": parameters * e,
        "gradients": parameters * c.workload.grad_bytes,
        "optimizer": _owned_parameters(c) * (_ADAM_BYTES + master_copy),
    }


def _buffer_bytes(c: Costs) -> Floats:
    present = c.stages.blocks > 0
    total: Floats = (present * c.per_block("buffer_bytes")).max(0)
    # Transformer Engine keeps its stand-in gradients. MindSpeed's last only a moment.
    if c.workload.stack.fused_kernels and c.hardware.device != "npu":
        total += (present * c.per_block("placeholder_bytes")).sum(0)
    return total


def _main_gradient_bytes(c: Costs) -> Floats:
    """The optimizer's fp32 copy of half-precision gradients, which lasts until the next step begins."""
    return 4 * _owned_parameters(c) * (c.workload.grad_bytes < 4)


def resident_bytes(c: Costs) -> Floats:
    """All that is allocated between two steps, shape (columns, layouts)."""
    state = sum(state_bytes(c).values()) + _main_gradient_bytes(c)
    return state + _buffer_bytes(c) + c.hardware.workspace_mib * 2**20


def memory_parts(c: Costs) -> Floats:
    """Bytes, shape (columns, layouts, parts), in the order of `MemoryPredictor.PARTS`."""
    x, stages, workload = c.layouts, c.stages, c.workload
    model, stack, e = workload.model, workload.stack, DTYPE_BYTES[workload.dtype]
    count, again = stages.blocks, stages.recomputed
    saved, routed, peak = (c.per_block(name) for name in ("saved_bytes", "routed_bytes", "peak_bytes"))
    hidden = Parts(workload, x).hidden_bytes

    # A recomputed layer keeps only its input.
    kept, layers = (count - again)[DENSE:HEAD], count[DENSE] + count[EXPERTS]
    recomputed = again[DENSE] + again[EXPERTS]
    per_layer = ((kept * saved[DENSE:HEAD]).sum(0) + recomputed * hidden) / layers
    routed_per_layer = kept[1] * routed[EXPERTS] / layers

    chunks = np.minimum(
        warm_up_passes(x.pp, x.vpp, c.micro_batches, stages.index) + 1, c.micro_batches * x.vpp
    )
    first, middle, last = chunk_sizes(model.num_layers, x)
    first_chunks = count[EMBEDDING] * np.where(x.interleaved, np.minimum(x.pp, c.micro_batches), chunks)
    last_chunks = count[HEAD] * np.where(x.interleaved, 1, chunks)
    in_flight = chunks * middle - first_chunks * (middle - first) - last_chunks * (middle - last)
    activations = in_flight * per_layer + first_chunks * saved[EMBEDDING]
    # Receive buffers. The interleaved schedule asks ahead, and its last stage gets gradients early.
    transfers = (x.pp > 1) * hidden * np.where(x.interleaved, 3 + count[HEAD] * (x.pp + 2), 1)

    # The backward pass of a layer. The last one's saved tensors are already counted, unless it is redone.
    layer_peak = np.maximum((count[DENSE] > 0) * peak[DENSE], (count[EXPERTS] > 0) * peak[EXPERTS])
    layer_saved = np.where(count[EXPERTS] > 0, saved[EXPERTS], saved[DENSE])
    redone = np.where(recomputed == layers, layer_saved + hidden, 0)
    # Autograd holds a tied output layer's gradient until the embedding's is ready, and then adds them.
    tied = count[EMBEDDING] * count[HEAD] * model.tied_embeddings * c.embedding_parameters * e
    # Clipping makes a copy of one gradient at a time.
    largest = np.minimum(((count > 0) * c.per_block("largest_parameter")).max(0), _owned_parameters(c))
    update = 4 * largest * (not stack.fused_kernels) + _main_gradient_bytes(c)

    if c.hardware.device == "cpu":
        # gloo's reduce-scatter works on a copy of the whole gradient buffer.
        copied = np.maximum(c.parameters, c.expert_parameters) * workload.grad_bytes
        update = np.maximum(update, x.zero_stage * copied)

    # Each moment: the activations, the part of them that is routed, and the temporaries.
    flying = in_flight * routed_per_layer
    spent = np.minimum(first, in_flight) / np.maximum(in_flight, 1)
    moments = (
        (activations + count[HEAD] * saved[HEAD], flying, count[HEAD] * (peak[HEAD] - saved[HEAD])),
        (activations + redone, flying, layer_peak - layer_saved + tied),
        (activations * (1 - spent), flying * (1 - spent), count[EMBEDDING] * peak[EMBEDDING] + 2 * tied),
        (0, 0, update - transfers),
    )
    worst: list[Floats] = [np.zeros_like(activations)] * 3
    for moment in moments:
        higher = moment[0] + moment[2] > worst[0] + worst[2]
        worst = [np.where(higher, new, old) for new, old in zip(moment, worst, strict=True)]
    state = sum(state_bytes(c).values())
    workspace = np.full_like(activations, c.hardware.workspace_mib * 2**20)
    temporaries = worst[2] + transfers + _buffer_bytes(c)
    return np.stack([state, worst[0] - worst[1], worst[1], temporaries, workspace], -1)
