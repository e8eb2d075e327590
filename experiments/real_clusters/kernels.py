"""The operator and communication predictors on recorded micro-benchmarks."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sweeps import SEEDS

from raysearch.cost.timing import FORWARD, Timing
from raysearch.job.presets import PRESETS
from raysearch.journal.records import (
    CollectiveProbe,
    CollectiveTiming,
    Measurement,
    OperatorProbe,
    OperatorTiming,
    Setup,
)
from raysearch.profiling.probes import spread_out

SETUP = Setup(device="cuda", device_name="recorded", software="recorded", busy_devices=1)
KINDS = {"alltoall": "all_to_all", "p2p": "send_recv"}


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def _operator(op: str, shape: list[str], row: dict[str, str]) -> Measurement:
    probe = OperatorProbe(op=op, shape=tuple(map(int, shape)), dtype="bf16")
    timing = OperatorTiming(forward_s=float(row["latency"]) / 1e3, backward_s=0)
    return Measurement(setup=SETUP, probe=probe, outcome=timing)


def _collective(op: str, payload_bytes: float, ranks: str, time_s: float) -> Measurement:
    probe = CollectiveProbe(
        op=KINDS.get(op, op), payload_bytes=int(payload_bytes), group_size=int(ranks), per_node=int(ranks)
    )
    return Measurement(setup=SETUP, probe=probe, outcome=CollectiveTiming(time_s=time_s))


def tables(folder: Path) -> Iterator[tuple[str, str, int, list[Measurement]]]:
    """Name, preset, points to fit on, and all the points."""
    for gpu in ("a100", "h100"):
        rows = [row for row in _rows(folder / f"{gpu}_gemm.csv") if row["gemm_dtype"] == "bfloat16"]
        yield f"{gpu}_gemm", gpu, 100, [_operator("linear", [r["m"], r["k"], r["n"]], r) for r in rows]
    columns = ("batch_size", "num_heads", "num_key_value_heads", "isl", "isl", "head_dim")
    rows = _rows(folder / "a100_attention.csv")
    yield "a100_attention", "a100", 100, [_operator("attention", [r[c] for c in columns], r) for r in rows]
    for gpu in ("a100", "h100"):
        points = [
            _collective(r["op_name"], 2 * int(r["message_size"]), r["num_gpus"], float(r["latency"]) / 1e3)
            for r in _rows(folder / f"{gpu}_nccl.csv")
            if r["nccl_dtype"] == "half"
        ]
        yield f"{gpu}_nccl", gpu, 40, points
    points = [
        _collective(r["op"], float(r["message_mib"]) * 2**20, r["group_size"], float(r["time_us"]) / 1e6)
        for r in _rows(folder / "ascend910c_hccl.csv")
    ]
    yield "ascend910c_hccl", "ascend-910c", 40, points


def _describe(point: Measurement) -> tuple[list[int], float]:
    probe, outcome = point.probe, point.outcome
    if isinstance(probe, OperatorProbe):
        return list(probe.shape), outcome.forward_s
    return [probe.payload_bytes, probe.group_size, probe.per_node], outcome.time_s


def _predictor(timing: Timing, point: Measurement) -> Callable[[np.ndarray], np.ndarray]:
    op = point.probe.op
    if isinstance(point.probe, CollectiveProbe):
        kind = timing.collectives.KINDS.index(op)
        # Each group lies in one node, and so in one of every further tier.
        columns = [0, 1, *[2] * (len(timing.hardware.network()) - 1)]
        return lambda X: timing.collectives.predict(np.insert(X[:, columns], 0, kind, axis=1))
    return lambda shapes: timing.operator(op, "bf16", FORWARD).predict(
        timing.features(op, "bf16", shapes)[FORWARD]
    )


def _as_run_would_choose(
    X: np.ndarray, kinds: np.ndarray, count: int, generator: np.random.Generator
) -> list[int]:
    """The same spreading rule as the probes use, on a random half of each kind."""
    chosen = []
    for kind in np.unique(kinds):
        rows = generator.permutation(np.flatnonzero(kinds == kind))
        rows = rows[: max(len(rows) // 2, count // len(set(kinds)))]
        for point in spread_out(X[rows], count // len(set(kinds))):
            chosen.append(rows[(X[rows] == point).all(1).argmax()])
    return chosen


def held_out(preset: str, count: int, points: list[Measurement]) -> dict[str, float]:
    """Mean error on the unseen points. The baseline is the time of the nearest seen point."""
    X, y = (np.array(column, float) for column in zip(*map(_describe, points), strict=True))
    kinds = np.array([point.probe.op for point in points])
    errors: dict[str, list[float]] = {"random": [], "spread": [], "nearest": []}
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        samples = {"random": generator.choice(len(y), count, replace=False)}
        samples["spread"] = np.array(_as_run_would_choose(X, kinds, count, generator))
        for name, seen in samples.items():
            timing = Timing(PRESETS[preset], [points[i] for i in seen])
            predicted = np.empty(len(y))
            for kind in np.unique(kinds):
                rows = np.flatnonzero(kinds == kind)
                predicted[rows] = _predictor(timing, points[rows[0]])(X[rows])
            errors[name].append(np.delete(np.abs(predicted / y - 1), seen).mean())
        seen = samples["random"]
        distance = np.abs(np.log(X)[:, None] - np.log(X)[seen]).sum(2) + 100 * (kinds[:, None] != kinds[seen])
        errors["nearest"].append(np.delete(np.abs(y[seen][distance.argmin(1)] / y - 1), seen).mean())
    return {name: float(np.mean(values)) for name, values in errors.items()}
