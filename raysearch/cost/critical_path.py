"""The critical path of a step: the slowest stage, the pipeline's fill and drain, and the step's end."""

from functools import cached_property
from typing import Literal

import numpy as np

from predictors.base import p_norm
from raysearch.cost.costs import Costs
from raysearch.cost.gathering import BUCKET_PARAMETERS, exposed_traffic
from raysearch.cost.layer_costs import add_terms
from raysearch.cost.pairing import hidden_s, net_share, weight_gradients_s
from raysearch.cost.stages import IN_ADVANCE, Contents, chunk_contents
from raysearch.cost.terms import (
    CONTENTION,
    HOST,
    OPTIMIZER,
    OPTIMIZER_SWAP,
    STEP_HOST,
    SWAP,
    TERMS,
    link_terms,
)
from raysearch.cost.timing import BACKWARD, FORWARD
from raysearch.job import Hardware
from raysearch.job.layouts import Floats, Ints, Num
from raysearch.job.stages import largest_chunk
from raysearch.schedules import PIPELINE, by_schedule, schedule_of
from raysearch.schedules.paired import PAIRINGS, has_pairs
from raysearch.schedules.simulation import ChunkTimes, duration_s

Pipeline = Literal["formula", "bound", "simulated"]
"""How a pipeline's time is found. The bound is never above the simulated time, and much quicker."""

_LAUNCHES_PER_STEP = 100


def sharpness(hardware: Hardware) -> float:
    """A CPU device is its own host, so the two times add. An accelerator runs beside its host."""
    return 1.0 if hardware.device == "cpu" else 8.0


def slower_of(device_s: Floats, host_s: Floats, hardware: Hardware) -> Floats:
    """A smooth maximum."""
    return p_norm(device_s, host_s, sharpness(hardware))


def sides(weights: Floats) -> Floats:
    """Sums the terms into the device's and the host's time during the pipeline, shape (2, terms)."""
    term = np.arange(len(TERMS))
    return np.stack([weights * (term < HOST), weights * (term == HOST)])


class CriticalPath:
    """Terms in uncorrected seconds. `weights`, the learned corrections, only decide what is critical."""

    def __init__(self, costs: Costs, weights: Floats) -> None:
        self.costs, self.weights = costs, weights
        self._layer_s = costs.layers.weighted_seconds(sides(weights)).take(costs.layers.row, -1)
        self._exempt_s = [
            layers.weighted_seconds(sides(weights)).take(layers.row, -1) - self._layer_s
            for layers in costs.exempt_layers
        ]
        self._boundary_s = (sides(weights) @ costs.boundary_seconds).take(costs.boundaries[1], -1)
        times = self._times(costs.stages.contents, slice(None))
        self._hidden_s, self._net = self._hidden_in_pairs(), net_share(costs.hardware, weights)
        if self._hidden_s is not None:
            # These are a stage's times between the fill and the drain, where every pass is in a pair.
            times[BACKWARD, 0] -= self._net * costs.per_stage(self._hidden_s)
        self._device_s, self._host_s = times.sum(0)
        self.stage_s = slower_of(self._device_s, self._host_s, costs.hardware)
        self.pass_s = times.sum(1) * (self.stage_s / (self._device_s + self._host_s))
        """Each stage's forward and backward time for one micro-batch, shape (2, columns, layouts)."""
        self.slowest = np.arange(len(self.stage_s))[:, None] == self.stage_s.argmax(0)

    def _hidden_in_pairs(self) -> Floats | None:
        """By one layer of each kind, shape (kinds, layouts). None if no layout has pairs."""
        c, x = self.costs, self.costs.layouts
        if not any(map(x.may_have, PAIRINGS)) or net_share(c.hardware, self.weights) <= 0:
            return None
        return hidden_s(c.layers, c.description, self.weights, x) * has_pairs(x)

    def _times(self, contents: Contents, rows: Ints | slice) -> Floats:
        """Shape (passes, device or host, chunks or columns, rows)."""
        layer_s = self._layer_s[..., rows]
        times: Floats = np.einsum("kpsn,kcn->pscn", layer_s, contents.layers)
        times += np.einsum("kpsn,kpcn->pscn", self._boundary_s[..., rows], contents.crossings)
        times[BACKWARD] += np.einsum("ksn,kcn->scn", layer_s[:, FORWARD], contents.recomputed)
        for change_s, exempt in zip(self._exempt_s, contents.exempt, strict=True):
            times += np.einsum("kpsn,kcn->pscn", change_s[..., rows], exempt)
        return times

    def chunk_times(self, rows: Ints) -> ChunkTimes:
        """For layouts with the same PIPELINE."""
        c, x = self.costs, self.costs.layouts.take(rows)
        contents, schedule = chunk_contents(c.description, x, c.layer_counts), schedule_of(x)
        own = schedule.chunks_by_stage(int(x.stages[0]), int(x.vpp[0]))
        stage = schedule.stage_of(np.arange(own.size), x.stages[0])
        times = self._times(contents, rows)
        device_s, host_s = times.sum(0)[:, own].sum(1)
        # Chunks keep their proportions, and each stage's total is the slower of its device's and its host's.
        stage_s = slower_of(device_s, host_s, c.hardware)
        forward_s, backward_s = times.sum(1) * (stage_s / (device_s + host_s))[stage]
        if not schedule.pairs or self._hidden_s is None:
            return ChunkTimes(forward_s, backward_s)
        saved_s = self._net * np.einsum("kcn,kn->cn", contents.layers, self._hidden_s[:, rows])
        gain_s = stage_s - slower_of(device_s - saved_s[own].sum(0), host_s, c.hardware)
        saved_s *= (gain_s / np.maximum(saved_s[own].sum(0), 1e-300))[stage]
        weights_s = np.einsum("kcn,kn->cn", contents.layers, self._weight_gradients_s[:, rows])
        return ChunkTimes(forward_s, backward_s, saved_s, np.minimum(weights_s, backward_s))

    @cached_property
    def _weight_gradients_s(self) -> Floats:
        return weight_gradients_s(self.costs.layers, self.costs.description, self.weights)

    def pipeline_s(self, how: Literal["bound", "simulated"]) -> Floats:
        x, micro_batches = self.costs.layouts, self.costs.micro_batches
        seconds: Floats = micro_batches * self.stage_s[0]
        for rows in x.groups(*PIPELINE):
            schedule, stages = schedule_of(x.take(rows[:1])), int(x.stages[rows[0]])
            if stages == 1 and not schedule.pairs:
                continue
            forward_s, backward_s, saved_s, _ = times = self.chunk_times(rows)
            seconds[rows] = schedule.least_duration_s(
                forward_s, backward_s - saved_s, stages, micro_batches[rows]
            )
            for count in np.unique(micro_batches[rows]).tolist() if how == "simulated" else ():
                same = micro_batches[rows] == count
                own = ChunkTimes._make(each[:, same] if np.ndim(each) else each for each in times)
                # A long step is extrapolated, which can fall short.
                played_s = duration_s(schedule, own, stages, count)
                seconds[rows[same]] = np.maximum(played_s, seconds[rows[same]])
            if x.may_have(IN_ADVANCE):
                seconds[rows] = self._with_recompute_in_advance(rows, seconds[rows], forward_s)
        return seconds

    def _with_recompute_in_advance(self, rows: Ints, seconds: Floats, forward_s: Floats) -> Floats:
        """Chunks of one layer recompute while they wait for a gradient, which takes that out of the drain."""
        x = self.costs.layouts.take(rows)
        has_one_layer = largest_chunk(self.costs.workload.model, x) == 1
        early_s = x.column(IN_ADVANCE) * has_one_layer * (x.pp - 1) * np.median(forward_s, 0)
        busy_s = self.costs.micro_batches[rows] * self.stage_s[:, rows].max(0)
        return np.asarray(np.maximum(seconds - early_s, np.minimum(busy_s, seconds)))

    def visits(self, how: Pipeline) -> Floats:
        """How many micro-batches' worth of each stage lie on the path, shape (columns, layouts)."""
        c, x = self.costs, self.costs.layouts
        share = by_schedule(x, lambda schedule: schedule.bubble_share(x))
        visits: Floats = c.stages.repeats * share + self.slowest * (c.micro_batches - share)
        if how != "formula":
            device_s, host_s = ((visits * seconds).sum(0) for seconds in (self._device_s, self._host_s))
            visits *= self.pipeline_s(how) / slower_of(device_s, host_s, c.hardware)
        return visits

    def pipeline_terms(self, visits: Floats, only_recompute: bool = False) -> Floats:
        """The terms of `visits` micro-batches through each stage, shape (terms, layouts)."""
        c, (layers, recomputed, crossings, exempt) = self.costs, self.costs.stages.contents
        once, again = (np.einsum("kcn,cn->kn", counts, visits) for counts in (layers, recomputed))
        once *= not only_recompute
        calls, terms = np.stack([once + again, once], 1), np.zeros((len(TERMS), len(c.layouts)))
        for others, counts in zip(c.exempt_layers, () if only_recompute else exempt, strict=False):
            own = np.einsum("kcn,cn->kn", counts, visits)[:, None].repeat(2, 1)
            calls, terms = calls - own, terms + others.seconds(own)
        terms += c.layers.seconds(calls)
        if self._hidden_s is not None:
            ep = link_terms("ep")
            traffic = c.layers.weighted_seconds(np.eye(len(TERMS))[ep]).sum(1).take(c.layers.row, -1)
            share = self._hidden_s / np.maximum(self.weights[ep] @ traffic, 1e-300)
            terms[ep] -= np.einsum("ktn,kn->tn", traffic, once * share)
            terms[CONTENTION] += (once * self._hidden_s).sum(0) * c.hardware.overlap_cost
        for table, crossed in zip(c.boundary_seconds, () if only_recompute else crossings, strict=False):
            add_terms(terms, table, c.boundaries[1], np.einsum("pcn,cn->pn", crossed, visits))
        if terms[dp := link_terms("dp")].any():
            # FSDP gathers a recomputed layer's weights only once for both of its later passes.
            terms[dp], behind_s = exposed_traffic(c, self.pass_s, self.weights, visits * (not only_recompute))
            terms[CONTENTION] += behind_s * c.hardware.overlap_cost
        return terms

    def step_end_terms(self, column: int | None = None) -> Floats:
        """Reducing, updating and gathering, each on the stage where it delays the step most."""
        c, x, options = self.costs, self.costs.layouts, self.costs.workload.stack
        (reduce, update, gather), row = c.step_end_seconds, c.step_end[1]
        each, dp, terms = np.arange(len(x)), link_terms("dp"), np.zeros((len(TERMS), len(x)))

        def on(stage: Num, table: Floats, rows: Ints = each) -> Floats:
            """`table[..., stage, rows]`, but quicker."""
            flat = table.reshape(*table.shape[:-2], -1)
            return np.asarray(flat.take(stage * table.shape[-1] + rows, -1))

        # The last bucket has no computation left to hide behind.
        bucket = np.maximum(BUCKET_PARAMETERS, c.embedding_parameters)
        last_bucket = np.minimum(bucket / np.maximum(np.add(*c.trained_parameters), 1), 1)
        window = by_schedule(x, lambda schedule: schedule.overlap_window(x))
        lead = c.stages.index * by_schedule(x, lambda schedule: schedule.bubble_share(x)) * (column is None)
        for table, overlapped, during in (
            (reduce[dp], options.overlap_grad_reduce, BACKWARD),
            (gather[dp], options.overlap_grad_reduce and options.overlap_param_gather, FORWARD),
        ):
            total = np.tensordot(self.weights[dp], table, 1).take(row, 1)
            hidden = np.minimum(total * (1 - last_bucket), self.pass_s[during] * window) * overlapped
            # Later stages finish their backward passes early, and start their forward passes late.
            slack = lead * self.pass_s[during] if during == BACKWARD or overlapped else 0
            delay = np.maximum(total - hidden - slack, 0)
            stage = delay.argmax(0) if column is None else column
            terms[dp] += on(stage, table, row) * (on(stage, delay) / np.maximum(on(stage, total), 1e-300))
            terms[CONTENTION] += on(stage, hidden) * c.hardware.overlap_cost
        stage = np.tensordot(self.weights, update, 1).argmax(0)[row] if column is None else column
        links = slice(link_terms("tp").start, CONTENTION)
        terms[OPTIMIZER] = on(stage, update[: links.start].sum(0), row)
        terms[OPTIMIZER_SWAP] = on(stage, update[SWAP], row)
        # Its small collectives, whatever their group, count as data parallelism's.
        terms[dp] += on(stage, update[dp] + update[links].reshape(-1, *update[dp].shape).sum(0), row)
        # Unfused, the optimizer visits each tensor with several kernels.
        launches = on(stage, c.per_stage(c.footprints.trained_tensors)) * (1 if options.fused_kernels else 5)
        terms[STEP_HOST] = (launches + _LAUNCHES_PER_STEP) * c.hardware.launch_us * 1e-6
        return terms

    def terms(self, how: Pipeline = "formula") -> Floats:
        """Shape (terms, layouts)."""
        return self.pipeline_terms(self.visits(how)) + self.step_end_terms()

    def lone_stage_terms(self, column: int) -> Floats:
        """One stage by itself with no data moved, as under the fake process group."""
        visits = np.zeros_like(self.stage_s)
        visits[column] = self.costs.micro_batches
        terms = self.pipeline_terms(visits) + self.step_end_terms(column)
        terms[link_terms("tp").start : SWAP] = terms[link_terms("dp")] = 0
        return terms
