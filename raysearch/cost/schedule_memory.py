"""What a schedule holds on a stage, beyond its chunks in flight."""

from typing import NamedTuple

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.job.layouts import Floats, Num
from raysearch.schedules import are_usual, by_schedule
from raysearch.schedules.paired import has_pairs


class Beyond(NamedTuple):
    """Bytes, each of shape (columns, layouts)."""

    always: Num = 0
    beside_a_layer: Num = 0
    """During a layer's backward pass."""
    while_delayed: Num = 0
    """The same, in a pass whose weight gradients wait. It includes what recompute has made again."""
    loss: Num = 0
    """The loss's saved tensors, where another backward pass comes between its two passes."""


def beyond_chunks(c: Costs, body: list[int], head: int, in_layers: Floats, hidden_bytes: Num) -> Beyond:
    """`body` and `head` are kinds of layer. The stage's layers save `in_layers` of one micro-batch."""
    x, count, sizes, experts = c.layouts, c.counts, c.footprints, c.workload.model.experts
    if are_usual(x):
        return Beyond()
    saves = c.stages.contents.recomputed[body].sum(0) < count[body].sum(0)
    pairs = has_pairs(x) & (c.micro_batches > 1) & saves
    # In MindSpeed a chunk's output holds on to the gradient of its last layer's combined tokens.
    outputs = x.column("moe_fb_overlap") * pairs * by_schedule(x, lambda schedule: schedule.outputs_held)

    # A column stands for a run of stages, and either end of it may hold the most.
    ends = np.array([c.stages.index, c.stages.index + np.maximum(c.stages.repeats - 1, 0)])
    waiting = sum(count[k] * sizes.delayed_bytes[k] for k in body) / x.vpp
    delayed = by_schedule(x, lambda schedule: schedule.delayed_bytes(x.pp, ends, in_layers / x.vpp, waiting))
    return Beyond(
        always=outputs * hidden_bytes * (experts.topk if experts else 0),
        # The other pass of a pair is past its attention before this one has freed anything.
        beside_a_layer=pairs * np.max([np.sign(count[k]) * sizes.leading_bytes[k] for k in body], 0),
        while_delayed=np.broadcast_to(delayed, ends.shape).max(0),
        loss=by_schedule(x, lambda schedule: schedule.holds_the_loss) * count[head] * sizes.saved_bytes[head],
    )
