"""Plays a schedule out pass by pass, for many layouts at once. Times have shape (chunks, layouts)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Floats, Ints
from raysearch.schedules.schedule import Pass, Schedule

_MAX_PASSES = 4_000
_ENDS_AT_ONCE = 4_000_000


class TimedPass(NamedTuple):
    stage: int
    forward: bool
    micro_batch: int
    chunk: int
    start_s: float
    end_s: float


class _Graph(NamedTuple):
    """Passes are numbered from 1, each after all that it waits for."""

    passes: list[tuple[int, Pass]]
    """Each with its stage."""
    times: Ints
    """The index of each among the chunks' forward and then backward times."""
    waves: list[tuple[slice, Ints, Ints]]
    """Passes that can be timed together, with the pass before each on its stage and that of its input."""


def duration_s(
    schedule: Schedule, forward_s: Floats, backward_s: Floats, pp: int, micro_batches: int
) -> Floats:
    """Of the whole pipeline, for each layout."""

    def played(count: int) -> Floats:
        graph, seconds = _graph(schedule, pp, len(forward_s) // pp, count), np.vstack([forward_s, backward_s])
        parts = np.array_split(seconds, 1 + seconds.shape[1] * len(graph.passes) // _ENDS_AT_ONCE, 1)
        return np.concatenate([_ends(graph, part).max(0) for part in parts])

    affordable = int(np.clip(_MAX_PASSES // (2 * len(forward_s) * pp), 4, 8)) * pp
    if micro_batches <= affordable + pp:
        return played(micro_batches)
    # The steady state repeats every pp micro-batches, so a long step is extrapolated from two short ones.
    few = affordable - pp + micro_batches % pp
    short, longer = played(few), played(few + pp)
    return short + (longer - short) * (micro_batches - few) / pp


def timeline(
    schedule: Schedule, forward_s: Floats, backward_s: Floats, pp: int, micro_batches: int
) -> list[TimedPass]:
    """Of one layout."""
    graph, seconds = (
        _graph(schedule, pp, len(forward_s) // pp, micro_batches),
        np.vstack([forward_s, backward_s]),
    )
    ends = _ends(graph, seconds)[1:, 0]
    spans = zip(
        graph.passes, np.maximum(ends - seconds[graph.times, 0], 0).tolist(), ends.tolist(), strict=True
    )
    return [TimedPass(stage, *each, start, end) for (stage, each), start, end in spans]


def _ends(graph: _Graph, seconds: Floats) -> Floats:
    """0, and then when each pass ends."""
    ends = np.vstack([0 * seconds[0], seconds[graph.times]])
    for passes, previous, sources in graph.waves:
        ends[passes] += np.maximum(ends.take(previous, 0), ends.take(sources, 0))
    return ends


@lru_cache(maxsize=256)
def _graph(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> _Graph:
    chunks, latest = pp * vpp, [0] * pp
    queues = [schedule.order(pp, vpp, micro_batches, stage)[::-1] for stage in range(pp)]
    numbers: dict[tuple[bool, int, int], int] = {}
    passes, times, waves = list[tuple[int, Pass]](), [], []
    while any(queues):
        first, previous, sources = len(passes) + 1, [], []
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            forward, micro_batch, local = queue[-1]
            chunk = local * pp + stage
            sender = chunk - 1 if forward else chunk + 1
            source = numbers.get((forward, micro_batch, sender), first) if 0 <= sender < chunks else 0
            if source < first:
                passes.append((stage, queue.pop()))
                times.append(chunk if forward else chunks + chunk)
                previous.append(latest[stage])
                sources.append(source)
                numbers[forward, micro_batch, chunk] = latest[stage] = len(passes)
        assert sources, "every stage waits for another"
        waves.append((slice(first, len(passes) + 1), np.array(previous), np.array(sources)))
    return _Graph(passes, np.array(times), waves)
