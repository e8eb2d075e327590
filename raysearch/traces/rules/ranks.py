"""Rules that compare ranks."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from raysearch.traces.rules.finding import NOTICEABLE, Finding, ms
from raysearch.traces.summary import Rank

# Smaller transfers are bound by latency, so their bandwidths say little.
_LARGE_BYTES = 16e6


def _per_step(rank: Rank) -> float:
    return rank.total.compute / len(rank.totals)


def unbalanced_stages(ranks: Sequence[Rank]) -> Finding | None:
    stages = defaultdict(list)
    for rank in ranks:
        if rank.totals and rank.about.stage is not None:
            stages[rank.about.stage].append(rank)
    compute = {stage: statistics.median(map(_per_step, members)) for stage, members in stages.items()}
    if not compute or max(compute.values()) <= 1.1 * min(compute.values()):
        return None
    fast, *_, slow = sorted(compute, key=compute.__getitem__)
    return Finding(
        "unbalanced_stages",
        # The others wait for the slowest.
        (compute[slow] - compute[fast]) * len(stages[slow][0].totals),
        f"the pipeline stages are unbalanced: stage {slow} computes for {ms(compute[slow])} in a step, "
        f"and stage {fast} for {ms(compute[fast])}",
        f"Move layers off stage {slow}. `raysearch plan --measured` with this profile says how many",
        tuple(rank.rank for rank in stages[slow]),
    )


def slow_rank(ranks: Sequence[Rank]) -> Finding | None:
    """Only ranks with the same work are compared: of one stage, or else with about as many kernels."""

    def alike(a: Rank, b: Rank) -> bool:
        if a.about.stage is not None:
            return a.about.stage == b.about.stage
        return abs(a.kernels / len(a.totals) - b.kernels / len(b.totals)) <= 0.02 * a.kernels / len(a.totals)

    timed, found = [rank for rank in ranks if rank.totals], []
    for rank in sorted(timed, key=_per_step)[::-1]:
        usual = statistics.median(
            [_per_step(each) for each in timed if each is not rank and alike(rank, each)] or [0]
        )
        excess = (_per_step(rank) - usual) * len(rank.totals)
        if usual and _per_step(rank) > 1.05 * usual and excess > NOTICEABLE * rank.total.span:
            found.append((excess, rank.rank, _per_step(rank) / usual - 1))
    if not found:
        return None
    excess, worst, part = max(found)
    return Finding(
        "slow_rank",
        excess,
        f"rank {worst} computes for {part:.0%} longer than the ranks with the same work",
        "Check its device with `raysearch check`, and whether its data or its experts' load is larger",
        tuple(number for _, number, _ in sorted(found, reverse=True)),
    )


def slow_link(ranks: Sequence[Rank]) -> Finding | None:
    """Sound links of one kind differ by a tenth."""
    alike = defaultdict(list)
    for rank in ranks:
        for link in rank.links:
            if link.moved_bytes >= _LARGE_BYTES and link.time_ns:
                alike[link.transport, link.kind].append((link.moved_bytes / link.time_ns, rank.rank, link))
    found = []
    for links in alike.values():
        usual = statistics.median_high(rate for rate, _, _ in links)
        slow = (each for each in links if each[0] < 0.75 * usual)
        found += [
            (link.time_ns * (1 - rate / usual), number, rate, usual, link) for rate, number, link in slow
        ]
    if not found:
        return None
    cost, number, rate, usual, link = max(found)
    return Finding(
        "slow_link",
        cost,
        f"on rank {number}, the {link.transport} link {link.source}-{link.target} moves {link.kind} at "
        f"{rate:.1f} GB/s, and others at {usual:.1f}",
        "Check that link's cable, its switch and its retransmissions (hccn_tool)",
        tuple(dict.fromkeys(each[1] for each in sorted(found, reverse=True))),
    )
