"""Chooses the probes. The choice rests on the preset alone, so a second run asks for the same ones."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.cost.links import members_by_tier
from raysearch.cost.timing import Described, Timing
from raysearch.job import GIB, Hardware, Job, Layout
from raysearch.job.hardware import Tier
from raysearch.job.layouts import Floats, Layouts
from raysearch.journal.records import CollectiveKind, CollectiveProbe, OperatorProbe, Probe, TrainingProbe
from raysearch.profiling.black_box_runs import black_box_runs
from raysearch.profiling.proxy_runs import shallow_runs
from raysearch.workload.block import Block
from raysearch.workload.operators import KINDS

_SHAPES = defaultdict(lambda: 5, linear=36, attention=10, full_attention=8, stream=8)
_NARROW_SHAPES, _SCALED_BLOCK = 20, 128
_GROUPS_PER_LINK = 3
_SIZES_PER_GROUP = 4
_LONGEST_OPERATOR_S = 0.4
_LARGEST_PAYLOAD_BYTES = {"cpu": 2**26, "cuda": 2**29, "npu": 2**29}
# A probe's tensors may take this part of a device's memory.
_MEMORY_PART = 0.2
SECONDS_PER_PROXY_RUN, SECONDS_PER_RUN = 0.6, 4.0
# Warming up, timed and profiled.
_STEPS_PER_PROXY_RUN = 8
# Of the user's own program: loading its libraries, and building its model and data.
_PROGRAM_START_S = {"cpu": 15, "cuda": 60, "npu": 60}


@dataclass(frozen=True)
class Probes:
    operators: Sequence[OperatorProbe]
    collectives: Sequence[CollectiveProbe]
    proxy_runs: Sequence[TrainingProbe]

    def __iter__(self) -> Iterator[Probe]:
        return iter([*self.operators, *self.collectives, *self.proxy_runs])


def choose_probes(
    prior: Estimator,
    job: Job,
    layouts: Layouts,
    pool: Pool,
    device_gib: float,
    program: str | None = None,
    trials_follow: bool = False,
    own: Layout | None = None,
) -> Probes:
    """Probes that cover these layouts, of which the best comes first, cut down to what the pool can run."""
    like = TrainingProbe(
        workload=job.workload,
        layout=Layout(),
        devices_per_node=pool.per_node,
        memory_gib=device_gib,
        program=program,
    )
    if is_black_box := job.workload.stack.black_box:
        proxy_runs = black_box_runs(prior, job, layouts, like, own)
    else:
        proxy_runs = shallow_runs(prior, job, layouts, like)
    if program and trials_follow and not is_black_box:
        step_s = prior.estimate(job.workload, layouts[0]).step_time_s
        proxy_runs = _in_the_time_of_a_trial(proxy_runs, prior, pool, step_s)
    work = prior.costs(job.workload, layouts).all_work()
    for run in proxy_runs:
        work += prior.costs(run.workload, Layouts.of([run.layout])).all_work()
    budget_bytes, blocks = _MEMORY_PART * device_gib * GIB, [block for block, _ in work]
    return Probes(
        _operators(prior.timing, job, blocks, budget_bytes)
        + _narrow_products(prior.timing, job, blocks, budget_bytes),
        _collectives(job, work, pool, min(_LARGEST_PAYLOAD_BYTES[pool.kind], budget_bytes / 2)),
        proxy_runs,
    )


def _in_the_time_of_a_trial(
    proxy_runs: Sequence[TrainingProbe], prior: Estimator, pool: Pool, step_s: float
) -> list[TrainingProbe]:
    """The first proxy runs, side by side on the nodes.

    A proxy run of the user's program pays for a start as a trial does, and teaches less. So where the start
    is most of a trial, each node runs one proxy run.
    """
    trial_s = _PROGRAM_START_S[prior.hardware.device] + _STEPS_PER_PROXY_RUN * step_s
    proxy_run_s = max((rough_time_s(run, prior, pool.per_node) for run in proxy_runs), default=trial_s)
    return list(proxy_runs[: pool.nodes * max(int(trial_s / proxy_run_s), 1)])


def start_time_s(run: TrainingProbe, hardware: Hardware) -> float:
    """Roughly, until its first step."""
    return _PROGRAM_START_S[hardware.device] if run.program else 1


def rough_time_s(probe: Probe, prior: Estimator, per_node: int) -> float:
    """For how long a probe holds its nodes: for the progress bar, the budget and --dry-run."""
    if isinstance(probe, TrainingProbe):
        steps_s = _STEPS_PER_PROXY_RUN * prior.estimate_probe(probe).step_time_s
        return start_time_s(probe, prior.hardware) + steps_s
    return 0.4 if probe.kind == "collective" else 0.2 / per_node


def _rows(*columns: object) -> Floats:
    return np.stack(np.broadcast_arrays(*map(np.atleast_1d, columns)), 1)  # type: ignore[arg-type]


def spread_out(points: Floats, count: int) -> Floats:
    """Up to `count` distinct rows that cover the rest on a log scale: each the farthest from those taken."""
    points = np.unique(points, axis=0)
    logs = np.log(points)
    distance = np.linalg.norm(logs - logs.mean(0), axis=1) + 1
    taken: list[int] = []
    while len(taken) < min(count, len(points)):
        taken.append(int(distance.argmax()))
        to_newest = np.linalg.norm(logs - logs[taken[-1]], axis=1)
        distance = np.minimum(distance, to_newest) if len(taken) > 1 else to_newest
    return points[sorted(taken)]


def _operators(timing: Timing, job: Job, blocks: Sequence[Block], budget_bytes: float) -> list[OperatorProbe]:
    shapes, dtype = defaultdict(list), job.workload.dtype
    for op in (op for block in blocks for op in block.operators):
        rows = _rows(op.calls.forward + op.calls.backward, *op.shape)
        shapes[op.kind].append(np.unique(np.ceil(rows[(rows > 0).all(1), 1:]), axis=0))
    return [
        OperatorProbe(op=kind, shape=tuple(map(int, shape)), dtype=dtype)
        for kind, found in shapes.items()
        if len(needed := np.concatenate(found))
        for shape in spread_out(_affordable(timing, kind, dtype, needed, budget_bytes), _SHAPES[kind])
    ]


def _narrow_products(
    timing: Timing, job: Job, blocks: Sequence[Block], budget_bytes: float
) -> list[OperatorProbe]:
    """An expert's is timed by itself. Each side is filled up to whole blocks of scales."""
    precision = job.workload.precision
    products = (op for block in blocks for op in block.operators if op.kind != "stream")
    found = [_rows(*op.shape[-3:]) for op in products if op.precision == precision != job.workload.dtype]
    if not found:
        return []
    shapes = _affordable(timing, "linear", precision, np.maximum(np.concatenate(found), 1), budget_bytes)
    # cuBLAS takes blockwise scales four to a row.
    side = _SCALED_BLOCK * (4 if precision == "blockwise fp8" else 1)
    return [
        OperatorProbe(op="linear", shape=tuple(map(int, shape)), dtype=precision)
        for shape in spread_out(np.ceil(shapes / side) * side, _NARROW_SHAPES)
    ]


def _affordable(timing: Timing, kind: str, dtype: str, shapes: Floats, budget_bytes: float) -> Floats:
    """Halve shapes until each is quick and small enough to probe. The predictors extrapolate back."""
    names, shapes = KINDS[kind].shape, np.unique(shapes, axis=0)
    for _ in range(64):
        passes = list(enumerate(timing.features(kind, dtype, shapes)))
        seconds = sum(timing.operator(kind, dtype, direction).predict(X) for direction, X in passes)
        large = (seconds > _LONGEST_OPERATOR_S) | (np.max([X[:, 2] for _, X in passes], 0) > budget_bytes)
        if not large.any():
            break
        for row in np.flatnonzero(large):
            if kind == "attention":
                halved = ["batch"] if shapes[row, 0] > 1 else ["queries", "keys"]
                columns = [names.index(name) for name in halved]
            elif kind == "full_attention":
                columns = [names.index("batch" if shapes[row, 0] > 1 else "length")]
            else:
                columns = [0] if shapes[row, 0] > 256 else [int(shapes[row].argmax())]
            shapes[row, columns] = np.ceil(shapes[row, columns] / 2)
    return shapes


def _collectives(
    job: Job, work: Sequence[Described], pool: Pool, largest_bytes: float
) -> list[CollectiveProbe]:
    """For each kind of collective in each tier: a few groups, each at a few sizes."""
    payloads: dict[tuple[CollectiveKind, bool, int], dict[tuple[int, int], list[float]]]
    payloads = defaultdict(lambda: defaultdict(list))
    network = job.hardware.network()
    for block, world_size in work:
        for call in block.collectives:
            members = members_by_tier(network, call.kind == "send_recv", *call.group[1:], world_size)
            rows = _rows(call.calls.forward + call.calls.backward, call.payload.bytes, *members)
            for _, payload, *counts in np.unique(rows[(rows > 0).all(1)], axis=0).tolist():
                for nodes, local, beyond in _groups(call.kind, counts, network, pool):
                    payloads[call.kind, nodes > 1, beyond][nodes * local, local].append(payload)
    probes = []
    for (kind, _, beyond), groups in payloads.items():
        for size, local in spread_out(np.array(list(groups)), _GROUPS_PER_LINK).tolist():
            # Powers of two, so that the next model can reuse them.
            powers = np.log2(np.clip(groups[size, local], 1024, largest_bytes))
            steps = np.unique(np.linspace(powers.min(), powers.max(), _SIZES_PER_GROUP).round())
            probes += [
                CollectiveProbe(
                    op=kind, payload_bytes=2 ** int(power), group_size=size, per_node=local, beyond=beyond
                )
                for power in steps
            ]
    return probes


def _groups(
    kind: CollectiveKind, members: Sequence[float], network: Sequence[Tier], pool: Pool
) -> Iterator[tuple[int, int, int]]:
    """For each tier that a call crosses, a group that the pool holds: nodes, ranks in each, and `beyond`."""
    local = min(int(members[0]), pool.per_node)
    nodes, *further = (int(outer // inner) for inner, outer in pairwise(members))
    for tier, count in zip(network[1:], further, strict=False):
        # Even a small pool may have nodes in two racks. The profiler sees whether it does.
        in_pool = max(math.ceil(pool.nodes * network[0].devices / tier.devices), min(pool.nodes, 2))
        if min(count, in_pool) > 1:
            yield min(count, in_pool), local, tier.devices
    nodes = min(nodes, pool.nodes)
    if kind == "send_recv" and nodes * local < 2:
        local = min(2, pool.per_node)
    if nodes * local > 1:
        yield nodes, local, 0
