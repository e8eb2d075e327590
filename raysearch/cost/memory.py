"""Each stage's memory at its fullest moment, in the parts that MemoryRegressor weighs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.gathering import gathered_bytes
from raysearch.cost.schedule_memory import beyond_chunks
from raysearch.cost.timing import FORWARD
from raysearch.cost.uneven_chunks import with_uneven_chunks
from raysearch.job.layouts import Floats, Ints, Num
from raysearch.job.stages import chunk_sizes
from raysearch.job.submodels import SubModel, submodels
from raysearch.schedules import by_schedule
from raysearch.workload.builder import Builder
from raysearch.workload.features.swap_optimizer import STATE_BYTES


class _Moment(NamedTuple):
    activations: Num
    routed: Num
    """The part of the activations that depends on the routing."""
    temporaries: Num


def host_bytes(c: Costs) -> Floats:
    """What one rank keeps in its host's memory, shape (columns, layouts)."""
    x, contents = c.layouts, c.stages.contents
    if not c.layers.footprints.host_bytes.any():
        return np.broadcast_to(c.state.on_host, c.stages.index.shape)
    saved = np.einsum("kcn,kn->cn", contents.layers - contents.recomputed, c.footprints.host_bytes)
    for others, exempt in zip(c.exempt_layers, contents.exempt, strict=True):
        change = others.footprints.host_bytes.take(others.row, 1) - c.footprints.host_bytes
        saved += np.einsum("kcn,kn->cn", exempt - contents.recomputed, change)
    return np.asarray(c.state.on_host + saved * _chunks_in_flight(c) / x.vpp)


def _chunks_in_flight(c: Costs) -> Num:
    x = c.layouts
    return by_schedule(
        x, lambda schedule: schedule.in_flight(x.stages, x.vpp, c.micro_batches, c.stages.index)
    )


def state_bytes(c: Costs) -> dict[str, Floats]:
    """What stays between steps, each of shape (columns, layouts)."""
    state = c.state
    model = {name: state.by_name[name] for name in ("weights", "gradients")}
    return model | {"optimizer": state.persistent - sum(model.values())}


def _buffer_bytes(c: Costs, present: Floats) -> Floats:
    total: Floats = (present * c.footprints.buffer_bytes[:, None]).max(0)
    # Transformer Engine keeps its stand-in gradients. MindSpeed's last only a moment.
    if c.workload.stack.fused_kernels and c.hardware.device != "npu":
        total += np.einsum("kcn,kn->cn", present, c.footprints.placeholder_bytes)
    return total


def resident_bytes(c: Costs) -> Floats:
    """All that is allocated between two steps, shape (columns, layouts)."""
    state = c.state
    return (
        state.persistent
        + state.update
        + _buffer_bytes(c, np.sign(c.counts))
        + c.hardware.workspace_mib * 2**20
    )


def _update_bytes(c: Costs, present: Floats) -> Num:
    """What the optimizer's step holds beyond the persistent state."""
    state, workload, update = c.state, c.workload, c.state.update

    def largest_parameter() -> Num:
        return (present * c.footprints.largest_parameter[:, None]).max(0)

    if np.any(state.visiting):
        # The state comes over in whole tensors.
        one_tensor = np.minimum(STATE_BYTES * largest_parameter(), state.on_host)
        update = update + np.maximum(state.visiting, one_tensor * (state.visiting > 0))
    if not workload.stack.fused_kernels:
        # Clipping makes an fp32 copy of one gradient at a time, or of this rank's part of them all.
        update = update + np.minimum(4 * largest_parameter(), state.by_name["moments"] / 2)
    if c.hardware.device == "cpu":
        # gloo's reduce-scatter works on a copy of the whole gradient buffer.
        gradients = np.maximum(*c.trained_parameters) * workload.grad_bytes
        update = np.maximum(update, c.layouts.zero_stage * gradients)
    return update


def memory_parts(c: Costs) -> Floats:
    """Bytes, shape (parts, columns, layouts), in the order of `MemoryRegressor.PARTS`."""
    x, workload, state, present = c.layouts, c.workload, c.state, np.minimum(c.counts, 1)
    chunks = _chunks_in_flight(c)
    language, *encoders = (_backward_pass(c, submodel, chunks, present) for submodel in submodels(workload))
    gathered = gathered_bytes(c)
    moments = [
        m._replace(temporaries=m.temporaries + more) for m, more in zip(language, gathered, strict=True)
    ]
    for encoder in encoders:
        # The language model's passes see all that the encoder holds, and the encoder's come one pass later.
        moments = [each._replace(activations=each.activations + encoder[0].activations) for each in moments]
        left, routed = ((1 - 1 / chunks) * size for size in language[0][:2])
        moments += [_Moment(each.activations + left, routed, each.temporaries) for each in encoder]

    described, row = c.boundaries
    sent = np.array([np.broadcast_to(block.bytes("buffer"), len(own)) for block, own in described]).take(
        row, 1
    )
    transfers = np.einsum("kcn,kn->cn", np.minimum(c.stages.contents.crossings[:, FORWARD], 1), sent)
    transfers *= by_schedule(x, lambda schedule: schedule.receive_buffers(x, c.has_loss))
    if c.layers.footprints.staging_bytes.any():
        staged = (present * c.footprints.staging_bytes[:, None]).max(0)
        moments = [each._replace(temporaries=each.temporaries + staged) for each in moments]
    fullest = moments[0]
    for moment in (*moments[1:], _Moment(0, 0, _update_bytes(c, present) - transfers)):
        higher = moment.activations + moment.temporaries > fullest.activations + fullest.temporaries
        fullest = _Moment._make(np.where(higher, *pair) for pair in zip(moment, fullest, strict=True))
    temporaries = fullest.temporaries + transfers + _buffer_bytes(c, present)
    if workload.stack.dense_mask:
        # Only the stages at the ends take a batch from the data loader.
        mask = x.micro_batch_size * float(workload.seq_length) ** 2 / x.cp
        temporaries += mask * np.maximum(c.has_embedding, c.has_loss)
    workspace = np.full_like(temporaries, c.hardware.workspace_mib * 2**20)
    return np.stack(
        [state.persistent, fullest.activations - fullest.routed, fullest.routed, temporaries, workspace]
    )


def _backward_pass(c: Costs, submodel: SubModel, chunks: Ints, present: Floats) -> Sequence[_Moment]:
    """One sub-model's memory at its head, at a layer and at its entry, with `chunks` passes in flight."""
    x, count, redone, sizes = c.layouts, c.counts, c.stages.contents.recomputed, c.footprints
    (entry,), body, (head,) = (c.description.of(submodel, role) for role in ("entry", "body", "head"))
    saved, peak = sizes.saved_bytes, sizes.peak_bytes
    b = Builder(submodel.workload, submodel.layouts(x))
    hidden = b.hidden * b.element_bytes

    # A recomputed layer keeps only its input.
    layers, recomputed = sum(count[k] for k in body), sum(redone[k] for k in body)
    in_layers = sum((count[k] - redone[k]) * saved[k] for k in body) + recomputed * hidden
    routed = sum((count[k] - redone[k]) * sizes.routed_bytes[k] for k in body)
    unspared: Num = 0
    for others, exempt in zip(c.exempt_layers, c.stages.contents.exempt, strict=True):
        more, more_routed = (
            getattr(others.footprints, name).take(others.row, 1) - getattr(sizes, name)
            for name in ("saved_bytes", "routed_bytes")
        )
        in_layers = in_layers + sum((exempt[k] - redone[k]) * more[k] for k in body)
        routed = routed + sum((exempt[k] - redone[k]) * more_routed[k] for k in body)
        # A layer that is recomputed whole goes without the saver.
        unspared = unspared + np.max([present[k] * more[k] for k in body], 0)
    if c.workload.model.vision:
        first = middle = last = layers
    else:
        first, middle, last = chunk_sizes(submodel.model.num_layers, x)
        # Listed chunks get their depth from `with_uneven_chunks`. Until then each is the stage's mean.
        first, middle, last = (np.where(x.lists_stages, layers / x.vpp, n) for n in (first, middle, last))
    takes_turns = by_schedule(x, lambda s: s.ends_take_turns(x.pp, c.micro_batches))
    of_first = by_schedule(x, lambda s: s.end_chunks_in_flight(x)[0]) + takes_turns * (first > middle)
    first_chunks = count[entry] * np.minimum(np.minimum(chunks, c.micro_batches), of_first)
    last_chunks = count[head] * np.minimum(chunks, by_schedule(x, lambda s: s.end_chunks_in_flight(x)[1]))
    in_flight = chunks * middle - first_chunks * (middle - first) - last_chunks * (middle - last)
    depth = with_uneven_chunks(c, in_flight / np.maximum(layers, 1), saved, hidden)
    swaps_last = count[head] * takes_turns * ~x.recomputed_layers.any(1)
    deeper = swaps_last * np.maximum(middle - last, 0) / np.maximum(layers, 1)
    without_last = _Moment(deeper * in_layers, deeper * routed, 0)
    activations, routed = depth * in_layers + first_chunks * saved[entry], depth * routed
    if submodel.vision:
        # Unlike the loss, a projector has further stages to wait for.
        activations += (last_chunks - count[head]) * saved[head]

    # The last layer's saved tensors are already counted, unless it is recomputed.
    layer_peak, layer_saved = 0, 0
    for k in body:
        layer_peak = np.maximum(layer_peak, present[k] * peak[k])
        layer_saved = layer_saved + present[k] * (saved[k] - layer_saved)
    if c.description.is_hybrid and not submodel.vision:
        # Where kinds of layer take turns, any may be the stage's last.
        layer_saved = layer_peak - np.max([present[k] * (peak[k] - saved[k]) for k in body], 0)
    remade = (recomputed == np.maximum(layers, 1)) * (layer_saved + unspared + hidden)
    beyond = beyond_chunks(c, body, head, in_layers, hidden)
    remade = np.maximum(remade + beyond.beside_a_layer, beyond.while_delayed) + beyond.loss
    tied: Num = 0
    if submodel.model.tied_embeddings and c.trains_embedding:
        # Autograd holds the output layer's gradient until the embedding's is ready, and then adds them.
        tied = count[entry] * count[head] * (c.embedding_parameters * b.element_bytes)
    left = 1 - np.minimum(first, in_flight) / np.maximum(in_flight, 1)
    moments = (
        _Moment(activations + count[head] * saved[head], routed, count[head] * (peak[head] - saved[head])),
        _Moment(
            activations + without_last.activations + remade,
            routed + without_last.routed,
            layer_peak - layer_saved + tied,
        ),
        _Moment(activations * left + beyond.loss, routed * left, count[entry] * peak[entry] + 2 * tied),
    )
    return [each._replace(temporaries=each.temporaries + beyond.always) for each in moments]
