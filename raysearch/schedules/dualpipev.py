"""MindSpeed's DualPipeV. A micro-batch goes down the stages and back up, so stage r has chunks r and
2 pp - 1 - r, and the first stage has both the embedding and the loss."""

from collections import deque

import numpy as np

from raysearch.job.layouts import Floats, Ints, Layouts, Mask, Num
from raysearch.schedules.paired import has_pairs
from raysearch.schedules.schedule import Part, Pass, Schedule

DOWN, UP = range(2)


class DualPipeV(Schedule):
    """Without the forward-backward overlap, which also brings the linear layers whose gradients can wait."""

    overlaps_sends = holds_the_loss = True
    delays_in_the_drain = False

    def runs(self, x: Layouts) -> Mask:
        return x.column("dualpipev") > 0

    def stage_of(self, chunk: Num, pp: Num) -> Num:
        return np.where(chunk // pp % 2, pp - 1 - chunk % pp, chunk % pp)

    def warm_up_passes(self, pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
        # The last stage's first forward and backward pass never run together.
        return 2 * pp - self.pairs * (stage < pp - 1)

    def in_flight(self, pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
        # With the fewest micro-batches, the first stage has started them all before it alternates.
        is_short = (micro_batches < 2 * pp) & (stage == 0)
        return np.minimum(super().in_flight(pp, vpp, micro_batches, stage), 2 * pp + 1 - is_short)

    def least_depth(self, pp: int, vpp: int, micro_batches: Num, stage: Num) -> Num:
        return stage + 1

    def end_chunks_in_flight(self, x: Layouts) -> tuple[Num, Num]:
        return 2 * x.pp - self.pairs, 1

    def receive_buffers(self, x: Layouts, is_last: Num) -> Num:
        return 3

    def least_duration_s(self, forward_s: Floats, backward_s: Floats, pp: int, micro_batches: Num) -> Floats:
        chunk_s = forward_s + backward_s
        before_s = forward_s[:pp].cumsum(0) - forward_s[:pp]
        bound: Floats = (before_s + micro_batches * (chunk_s[:pp] + chunk_s[pp:][::-1])).max(0)
        return bound

    def in_flight_by_chunk(self, pp: int, vpp: int, micro_batches: int) -> tuple[Ints, Ints]:
        counts, chunks = [], []
        for stage in range(pp):
            held, order = np.zeros(2, np.int64), self.order(pp, vpp, micro_batches, stage)
            for before, each in zip([order[0], *order], order, strict=False):
                if not each.forward and each.part != "weights":
                    counts.append(held - each.paired * (np.arange(2) == before.chunk))
                    chunks.append(each.chunk)
                held[each.chunk] += 1 if each.forward else -(each.part != "weights")
        return np.reshape(counts, (pp, -1, 2)), np.reshape(chunks, (pp, -1))

    def order(self, pp: int, vpp: int, micro_batches: int, stage: int) -> list[Pass]:
        order, started, finished = list[Pass](), [0, 0], [0, 0]
        waiting, later = deque[Pass](), pp - 1 - stage

        def forward(*chunks: int) -> None:
            for chunk in chunks:
                order.append(Pass(True, started[chunk], chunk))
                started[chunk] += 1

        def backward(chunk: int, paired: bool = False, delayed: bool = False) -> None:
            part: Part = "inputs" if delayed else "whole"
            order.append(Pass(False, finished[chunk], chunk, paired, part))
            finished[chunk] += 1
            if delayed:
                waiting.append(order[-1]._replace(part="weights"))

        def weight_gradients() -> None:
            if waiting:
                order.append(waiting.popleft())

        forward(*[DOWN] * 2 * later, *[DOWN, UP] * (stage + 1))
        for _ in range(later):
            backward(UP, delayed=self.pairs)
            weight_gradients()
            forward(UP)
        chunk = UP
        for turn in range(2 * (micro_batches - pp) + stage + 1):
            if goes_on := started[1 - chunk] < micro_batches:
                forward(1 - chunk)
            backward(chunk, paired=self.pairs and goes_on and bool(turn or later))
            chunk = 1 - chunk
        for turn in range(pp):
            chunk = chunk if finished[chunk] < micro_batches else 1 - chunk
            backward(chunk, delayed=self.delays_in_the_drain)
            if turn >= stage:
                weight_gradients()
            chunk = 1 - chunk
        return order + list(waiting)


class PairedDualPipeV(DualPipeV):
    """While the pipeline fills, a stage sends a gradient on before it computes the weights'."""

    pairs, holds_the_loss = True, False
    # Beside the latest, it keeps the last three of the warm-up until it returns.
    outputs_held = 4

    def runs(self, x: Layouts) -> Mask:
        return super().runs(x) & has_pairs(x)

    def delayed_bytes(self, pp: Num, stage: Num, saved_bytes: Num, waiting_bytes: Num) -> Num:
        return np.maximum(waiting_bytes - saved_bytes, 0) * (stage < pp - 1)


class DetachedDualPipeV(PairedDualPipeV):
    """While it drains too."""

    delays_in_the_drain = True

    def runs(self, x: Layouts) -> Mask:
        return super().runs(x) & (x.column("dualpipev_dw_detach") > 0)

    def delayed_bytes(self, pp: Num, stage: Num, saved_bytes: Num, waiting_bytes: Num) -> Num:
        # By the time that stage + 1 chunks wait, only pp - stage - 1 of the 2 pp are still in flight.
        draining = (stage + 1) * waiting_bytes - (pp + stage + 1) * saved_bytes
        return np.maximum(super().delayed_bytes(pp, stage, saved_bytes, waiting_bytes), draining)
