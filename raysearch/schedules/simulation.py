"""Plays a schedule out pass by pass, for many layouts at once. Times have shape (chunks, layouts)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Floats, Ints, Num
from raysearch.schedules.schedule import Pass, Schedule

_MAX_PASSES = 4_000
_ENDS_AT_ONCE = 4_000_000
_BLOCK_OF = {"whole": 1, "inputs": 2, "weights": 3}
"""Where `_seconds` has each part of a backward pass."""


class ChunkTimes(NamedTuple):
    """Each has shape (chunks in the model's order, layouts)."""

    forward_s: Floats
    backward_s: Floats
    saved_s: Num = 0
    """What its layers gain where they run in a pair."""
    weights_s: Num = 0
    """The part of the backward pass that can be delayed."""


class TimedPass(NamedTuple):
    stage: int
    forward: bool
    micro_batch: int
    chunk: int
    start_s: float
    end_s: float


class _Graph(NamedTuple):
    """A step is a pass or a pair of them. Steps are numbered from 1, each after all that it waits for."""

    steps: list[tuple[int, tuple[Pass, ...]]]
    """Each with its stage."""
    times: Ints
    """The index of each in `_seconds`."""
    pairs: Ints
    """The chunks whose forward and backward passes run together, shape (2, pairs)."""
    waves: list[tuple[slice, Ints]]
    """Steps that can be timed together, and those that each waits for, with a row for each cause."""


def duration_s(schedule: Schedule, times: ChunkTimes, pp: int, micro_batches: int) -> Floats:
    """Of the whole pipeline, for each layout."""

    def played(count: int) -> Floats:
        graph = _graph(schedule, pp, len(times.forward_s) // pp, count)
        seconds = _seconds(graph, times)
        parts = np.array_split(seconds, 1 + seconds.shape[1] * len(graph.steps) // _ENDS_AT_ONCE, 1)
        return np.concatenate([_ends(graph, part).max(0) for part in parts])

    affordable = int(np.clip(_MAX_PASSES // (2 * len(times.forward_s) * pp), 4, 8)) * pp
    if micro_batches <= affordable + pp:
        return played(micro_batches)
    # The steady state repeats every pp micro-batches, so a long step is extrapolated from two short ones.
    few = affordable - pp + micro_batches % pp
    short, longer = played(few), played(few + pp)
    return short + (longer - short) * (micro_batches - few) / pp


def timeline(schedule: Schedule, times: ChunkTimes, pp: int, micro_batches: int) -> list[TimedPass]:
    """Of one layout. The passes of a pair are shown one after the other."""
    graph = _graph(schedule, pp, len(times.forward_s) // pp, micro_batches)
    seconds, found = _seconds(graph, times), []
    ends = _ends(graph, seconds)[1:, 0]
    starts = np.maximum(ends - seconds[graph.times, 0], 0)
    for (stage, passes), start_s, end_s in zip(graph.steps, starts.tolist(), ends.tolist(), strict=True):
        cuts = [start_s, *[start_s + (end_s - start_s) / 3] * (len(passes) - 1), end_s]
        found += [TimedPass(stage, *each[:3], *cuts[n : n + 2]) for n, each in enumerate(passes)]
    return found


def _seconds(graph: _Graph, times: ChunkTimes) -> Floats:
    """What `graph.times` indexes. Of two chunks in a pair, the shorter decides how much is hidden."""
    if graph.times.max() < 2 * len(times.forward_s):
        return np.vstack(times[:2])
    (first, second), (forward_s, backward_s, saved_s, weights_s) = graph.pairs, np.broadcast_arrays(*times)
    paired_s = forward_s[first] + backward_s[second] - np.minimum(saved_s[first], saved_s[second])
    return np.vstack([forward_s, backward_s, backward_s - weights_s, weights_s, paired_s])


def _ends(graph: _Graph, seconds: Floats) -> Floats:
    """0, and then when each step ends."""
    ends = np.vstack([0 * seconds[0], seconds[graph.times]])
    for steps, awaited in graph.waves:
        ends[steps] += ends.take(awaited, 0).max(0)
    return ends


def _steps(order: list[Pass]) -> list[tuple[Pass, ...]]:
    steps = list[tuple[Pass, ...]]()
    for each in order:
        steps.append((*steps.pop(), each) if each.paired else (each,))
    return steps


@lru_cache(maxsize=256)
def _graph(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> _Graph:
    chunks, latest, places = pp * vpp, [0] * pp, schedule.chunks_by_stage(pp, vpp).tolist()
    queues = [_steps(schedule.order(pp, vpp, micro_batches, stage))[::-1] for stage in range(pp)]
    numbers: dict[tuple[bool, int, int], int] = {}
    pairs: dict[tuple[int, ...], int] = {}
    steps, times, waves = list[tuple[int, tuple[Pass, ...]]](), [], []
    while any(queues):
        first, awaited = len(steps) + 1, []
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            passes = [(each.forward, each.micro_batch, places[each.chunk][stage]) for each in queue[-1]]
            inputs = [(forward, batch, chunk + (-1 if forward else 1)) for forward, batch, chunk in passes]
            sources = [numbers.get(each, first) if 0 <= each[2] < chunks else 0 for each in inputs]
            if max(sources) >= first:
                continue
            own, part = tuple(chunk for *_, chunk in passes), queue[-1][0].part
            if len(own) > 1:
                times.append(4 * chunks + pairs.setdefault(own, len(pairs)))
            else:
                times.append(own[0] + chunks * (0 if passes[0][0] else _BLOCK_OF[part]))
            steps.append((stage, queue.pop()))
            awaited.append((latest[stage], sources[0], sources[-1])[: 2 + schedule.pairs])
            latest[stage] = len(steps)
            if part != "weights":
                numbers |= dict.fromkeys(passes, len(steps))
        assert awaited, "every stage waits for another"
        waves.append((slice(first, len(steps) + 1), np.transpose(awaited)))
    return _Graph(steps, np.array(times), np.array(list(pairs), np.int64).reshape(-1, 2).T, waves)
