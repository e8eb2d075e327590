"""What FSDP holds and waits for while it gathers and scatters one layer beside another's computation."""

from typing import NamedTuple

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.terms import TERMS, link_terms
from raysearch.job import DTYPE_BYTES
from raysearch.job.layouts import Floats, Num
from raysearch.workload.builder import Builder
from raysearch.workload.features.fsdp import replica_group, shard_groups
from raysearch.workload.features.precision import layer_weight_bytes
from raysearch.workload.sharding import Strategy, strategy_of, wire_precisions

# Megatron-FSDP lets at least so many gradients wait for their reduction, and gathers half as many ahead.
_LEAST_QUEUE = 1e9
BUCKET_PARAMETERS = 40e6
"""How many gradients Megatron reduces at once."""


def exposed_traffic(c: Costs, pass_s: Floats, weights: Floats, visits: Floats) -> tuple[Floats, Floats]:
    """The dp terms of `visits` micro-batches that nothing hides, and the seconds that slow the passes."""
    dp = link_terms("dp")
    layers = c.layers.weighted_seconds(np.eye(len(TERMS))[dp]).take(c.layers.row, -1)
    terms = np.einsum("kptn,kcn->ptcn", layers, c.counts)
    total = np.einsum("ptcn,t->pcn", terms, weights[dp])
    # A pass waits for its first gather, and for its last reduction.
    first = np.take_along_axis(
        np.einsum("kptn,t->pkn", layers, weights[dp]), (c.counts > 0).argmax(0)[None], 1
    )
    hidden = np.minimum(total - first, pass_s)
    # Where the links set the pace, the computation has time to spare, and being slowed costs it nothing.
    spare_s = total - first - hidden
    slowing = np.maximum(total - first - spare_s / max(c.hardware.overlap_cost, 1e-9), 0)
    share = 1 - hidden / np.maximum(total, 1e-300)
    return np.einsum("ptcn,pcn->tn", terms, share * visits), (slowing * visits).sum((0, 1))


class Gathered(NamedTuple):
    """Bytes beyond the shards, at each moment of the backward pass. Each has shape (columns, layouts)."""

    head: Num = 0
    layer: Num = 0
    entry: Num = 0


class _Units(NamedTuple):
    """A stage's parameters, as FSDP groups them."""

    embedding: Floats
    layer: Floats
    """The largest."""
    layers: Floats
    """All of them together."""
    output: Floats


def _roles(c: Costs) -> np.ndarray:
    return np.array([kind.role for kind in c.description.kinds])


def _units(c: Costs, sizes: Floats) -> _Units:
    """From the size of each kind of layer."""
    held, roles = c.counts * sizes[:, None], _roles(c)
    embedding, layers, output = (held[roles == role].sum(0) for role in ("entry", "body", "head"))
    layer = (np.minimum(c.counts, 1) * sizes[:, None])[roles == "body"].max(0)
    return _Units(embedding, layer, layers, output)


class _Stage:
    """A stage's units under one strategy. Arrays have shape (columns, layouts)."""

    def __init__(self, c: Costs, strategy: Strategy) -> None:
        self.c, self.strategy, b, sizes = c, strategy, Builder(c.workload, c.layouts), c.footprints
        self.weight_bytes, self.wire_bytes = (
            DTYPE_BYTES[each] for each in wire_precisions(c.workload, strategy)
        )
        self.shards = [np.maximum(shard_groups(b, replica_group(b, own))[0].size, 1) for own in (False, True)]
        whole = np.array([sizes.parameters, sizes.expert_parameters])
        trained = whole - [sizes.frozen_parameters, sizes.frozen_expert_parameters]
        # Megatron gathers nothing that only one rank has.
        is_shared = (np.array(self.shards) > 1)[:, None] | (not strategy.is_megatrons)
        self.weights, self.queued = (_units(c, (each * is_shared).sum(0)) for each in (whole, trained))
        self.gradients, self.peaks = _units(c, trained.sum(0)), _units(c, sizes.peak_bytes)
        self.is_tied = c.workload.model.tied_embeddings * c.has_embedding * c.has_loss
        self.root_bytes = self.weight_bytes * (
            self.weights.embedding + self.weights.output * (1 - self.is_tied)
        )
        redone, is_body = c.stages.contents.recomputed, _roles(c) == "body"
        kept = (c.counts - redone) * sizes.saved_bytes[:, None] + redone * b.hidden * b.element_bytes
        self.layers = np.maximum(c.counts[is_body].sum(0), 1)
        self.freed_bytes = kept[is_body].sum(0) / self.layers
        """By each layer's backward pass."""

    @property
    def layers_bytes(self) -> Num:
        """PyTorch's gathered layers while one runs: that and the next, or all if none is freed."""
        two = np.minimum(2 * self.weights.layer, self.weights.layers)
        return self.weight_bytes * (two if self.strategy.regathers else self.weights.layers)

    @property
    def ahead_bytes(self) -> Num:
        """The same while the loss runs."""
        return self.weight_bytes * self.weights.layer if self.strategy.regathers else self.layers_bytes

    @property
    def halfway_bytes(self) -> Num:
        """The gradients that a layer has made by its own peak."""
        return self.weight_bytes * self.gradients.layer / 2

    def after(self, layers: Num, size_bytes: Num) -> Num:
        """What is held once so many layers are done, as an addition to the peak within the first."""
        return size_bytes - self.peaks.layer - (layers - 1) * self.freed_bytes


def gathered_bytes(c: Costs) -> Gathered:
    strategy = strategy_of(c.workload)
    if not strategy or (strategy.is_megatrons and strategy.stage < 2):
        return Gathered()
    stage = _Stage(c, strategy)
    if strategy.is_megatrons:
        return _of_megatron(stage)
    return _with_gradient_shards(stage, (_of_fsdp2 if strategy.library == "fsdp2" else _of_fsdp1)(stage))


def _of_megatron(s: _Stage) -> Gathered:
    """Whole gradients wait in a queue for their reduction. What lies outside the layers stays gathered."""
    strategy, narrow, wide, queued = s.strategy, s.weight_bytes, s.wire_bytes, s.queued
    capacity = 2 * queued.layer if strategy.stage == 3 else 2 * BUCKET_PARAMETERS
    capacity = np.maximum(capacity, _LEAST_QUEUE * (strategy.library == "megatron"))
    gathered = layer_weight_bytes(s.c.workload)
    ahead = gathered * np.minimum(np.maximum(2 * s.weights.layer, capacity / 2), s.weights.layers)
    root, ahead = (size * (strategy.stage == 3) for size in (s.root_bytes, ahead))
    full = np.minimum(capacity + 2 * queued.layer, queued.layers + queued.output)
    done = s.layers * np.clip((full - queued.output) / np.maximum(queued.layers, 1), 0, 1)
    first = wide * queued.output + narrow * s.gradients.layer
    layer = root + ahead + np.maximum(first, s.after(done, wide * full))
    return Gathered(root, layer, root + wide * (full - queued.layer + queued.embedding))


def _of_fsdp1(s: _Stage) -> Gathered:
    """A unit's gradients are joined, widened if need be, and reduced. The root unit stays gathered."""
    narrow, gradients, root = s.weight_bytes, s.gradients, s.root_bytes
    widened = narrow + s.wire_bytes * (s.wire_bytes != narrow) + s.wire_bytes / s.shards[0]
    # The output layer's gradient waits for the embedding's. A tied one does so in any framework.
    untied = gradients.output * (1 - s.is_tied)
    reducing = np.maximum(2 * narrow * gradients.layer, widened * gradients.layer - narrow * s.weights.layer)
    layer = root + narrow * untied + s.layers_bytes + np.maximum(s.halfway_bytes, s.after(1, reducing))
    in_root = gradients.embedding + untied
    counted = s.peaks.embedding + 2 * narrow * gradients.embedding * s.is_tied
    reducing = np.maximum(root + 2 * narrow * in_root, widened * in_root)
    return Gathered(root + s.ahead_bytes, layer, np.maximum(root + narrow * untied, reducing - counted))


def _of_fsdp2(s: _Stage) -> Gathered:
    """The embedding and the output layer are units too. Each unit's reduction lasts until the next one's."""
    size, weights, gradients = s.weight_bytes, s.weights, s.gradients
    kept = size * weights.embedding * (not s.strategy.regathers)
    reducing = size * np.maximum(gradients.output, gradients.layer) * (1 + 1 / s.shards[0])
    layer = kept + s.layers_bytes + reducing + np.maximum(s.halfway_bytes, s.after(1, size * gradients.layer))
    entry = size * (weights.embedding + gradients.layer)
    # No product adds to a gradient buffer here, whatever the options say.
    output = weights.output + gradients.output * s.c.workload.stack.fuses("gradient accumulation")
    return Gathered(kept + size * output + s.ahead_bytes, layer, entry)


def _with_gradient_shards(s: _Stage, gathered: Gathered) -> Gathered:
    """They are freed after each update, and arise again as the first backward pass frees the activations."""
    c, strategy = s.c, s.strategy
    counts = zip(c.trained_parameters, s.shards if strategy.stage else (1, 1), strict=True)
    element_bytes = 4 if strategy.library == "pytorch" else s.weight_bytes
    shards = element_bytes * sum(count / size for count, size in counts)
    layer_bytes = s.weight_bytes * s.weights.layer
    growth = shards * s.gradients.layer / np.maximum(np.add(*c.trained_parameters), 1)
    growth = growth - s.freed_bytes - layer_bytes * (not strategy.regathers)
    # The last layer to be done has none to gather ahead.
    grown = (s.layers - 1) * growth - np.clip(growth, 0, layer_bytes)
    before = shards * (c.micro_batches > 1)
    head, layer, entry = gathered
    return Gathered(head + before, layer + np.maximum(before, grown), entry + shards)
