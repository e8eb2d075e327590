"""Megatron's 1F1B and interleaved pipeline schedules, pass by pass."""

from typing import NamedTuple

import numpy as np

from raysearch.cost.operators import Num
from raysearch.cost.terms import Floats

_MAX_PASSES = 20_000


class Pass(NamedTuple):
    forward: bool
    micro_batch: int
    chunk: int
    """Among this stage's own chunks."""


def warm_up_passes(pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
    """Forward passes that a stage runs before it starts to alternate."""
    later = pp - stage - 1
    return np.minimum(np.where(vpp > 1, 2 * later + (vpp - 1) * pp, later), micro_batches * vpp)


def order(pp: int, vpp: int, micro_batches: int, stage: int) -> list[Pass]:
    """A stage's passes in the order in which it runs them."""
    table = [
        (micro_batch, chunk)
        for first in range(0, micro_batches, pp)
        for chunk in range(vpp)
        for micro_batch in range(first, min(first + pp, micro_batches))
    ]
    forward = [Pass(True, micro_batch, chunk) for micro_batch, chunk in table]
    backward = [Pass(False, micro_batch, vpp - 1 - chunk) for micro_batch, chunk in table]
    warm_up = int(warm_up_passes(pp, vpp, micro_batches, stage))
    steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
    return forward[:warm_up] + steady + backward[len(table) - warm_up :]


def duration_s(forward_s: Floats, backward_s: Floats, pp: int, micro_batches: int) -> float:
    """Time of the whole pipeline. The arrays hold each chunk's time, in the model's order."""
    affordable = max(_MAX_PASSES // (2 * len(forward_s) * pp), 3) * pp
    if micro_batches <= affordable + pp:
        return _simulate(forward_s.tolist(), backward_s.tolist(), pp, micro_batches)
    # The steady state repeats every pp micro-batches, so a long step is extrapolated from two short ones.
    few = affordable - pp + micro_batches % pp
    short, longer = (_simulate(forward_s.tolist(), backward_s.tolist(), pp, m) for m in (few, few + pp))
    return short + (longer - short) * (micro_batches - few) / pp


def _simulate(forward_s: list[float], backward_s: list[float], pp: int, micro_batches: int) -> float:
    chunks = len(forward_s)
    queues = [order(pp, chunks // pp, micro_batches, stage)[::-1] for stage in range(pp)]
    clock = [0.0] * pp
    finished: dict[tuple[bool, int, int], float] = {}
    ready = list(range(pp))
    while ready:
        stage = ready.pop()
        queue = queues[stage]
        while queue:
            forward, micro_batch, local = queue[-1]
            chunk = local * pp + stage
            source = chunk - 1 if forward else chunk + 1
            start = finished.get((forward, micro_batch, source)) if 0 <= source < chunks else 0.0
            if start is None:
                break
            queue.pop()
            clock[stage] = max(clock[stage], start) + (forward_s if forward else backward_s)[chunk]
            finished[forward, micro_batch, chunk] = clock[stage]
            ready.append((stage + (1 if forward else -1)) % pp)
    return max(clock)
