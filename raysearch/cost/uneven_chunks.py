"""Activations in flight where a stage's chunks differ, so that it matters which of them are in flight."""

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.stages import chunk_contents
from raysearch.job.layouts import Floats, Layouts, Num
from raysearch.job.stages import layers_in_chunks, leading_no_ops
from raysearch.schedules import PIPELINE, schedule_of

# Later groups of micro-batches repeat what these do.
_GROUPS = 4


def with_uneven_chunks(c: Costs, depth: Floats, saved_bytes: Floats, input_bytes: Num) -> Floats:
    """`depth` is for how many micro-batches a stage holds its layers' activations, shape (columns, layouts).

    It is worked out anew for dualpipev, for layouts that list their chunks, and for interleaved ones of a
    model that mixes kinds of layer. A layer saves `saved_bytes`, shape (kinds, layouts), or `input_bytes` if
    it is recomputed.
    """
    x = c.layouts
    is_listed = (x.lists_stages & (x.vpp > 1)) | x.recomputed_layers.any(1) | (x.column("dualpipev") > 0)
    listed = np.flatnonzero(is_listed | ((x.vpp > 1) & c.description.is_hybrid))
    if c.workload.model.vision or not len(listed):
        return depth
    depth, input_bytes = depth.copy(), np.broadcast_to(input_bytes, len(x))
    few = np.minimum(c.micro_batches, _GROUPS * x.pp + c.micro_batches % x.pp)
    own = x.take(listed).with_(micro_batches=few[listed])
    for group in own.groups(*PIPELINE, "micro_batches"):
        rows = listed[group]
        by_stage = _depths(c, own.take(group), saved_bytes[:, rows], input_bytes[rows])
        # A column stands for a run of stages with the same layers, which they may hold in other chunks.
        first, stage = c.stages.index[:, None, rows], np.arange(len(by_stage))[:, None]
        in_run = (stage >= first) & (stage < first + np.maximum(c.stages.repeats[:, None, rows], 1))
        # Pruning counts on the usual depth for chunks that are not listed.
        depth[:, rows] = np.maximum((in_run * by_stage).max(1), depth[:, rows] * ~is_listed[rows])
    return depth


def _depths(c: Costs, x: Layouts, saved_bytes: Floats, input_bytes: Floats) -> Floats:
    """For layouts with the same passes, shape (stages, layouts)."""
    pp, vpp, micro_batches = (int(x.column(name)[0]) for name in ("pp", "vpp", "micro_batches"))
    contents, body = chunk_contents(c.description, x), [kind.role == "body" for kind in c.description.kinds]
    schedule = schedule_of(x)
    places = schedule.chunks_by_stage(pp, vpp)
    layers, recomputed = (each[body][:, places] for each in contents[:2])
    saved = saved_bytes[body][:, None, None]
    whole, counts = ((layers - recomputed) * saved).sum(0), recomputed.sum(0)
    chunk_bytes = whole + counts * input_bytes
    # A no-op layer that is recomputed keeps its input too.
    no_ops = leading_no_ops(x, layers_in_chunks(c.workload.model, x)).T[places]
    # A chunk that is recomputed whole remakes a layer beside all that the stage's other chunks hold.
    remade = (whole == 0) * (whole > 0).any(0) * (np.sign(layers) * saved).max(0)

    in_flight, next_chunk = schedule.in_flight_by_chunk(pp, vpp, micro_batches)
    held = in_flight @ (chunk_bytes + no_ops * input_bytes).swapaxes(0, 1)
    held += remade[next_chunk, np.arange(pp)[:, None]]
    return np.asarray(held.max(1) / np.maximum(chunk_bytes.sum(0), 1))
