"""One layout's time and memory, by what they are spent on."""

from collections import defaultdict

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import memory_parts, state_bytes
from raysearch.cost.terms import (
    CONTENTION,
    HOST,
    LOSS,
    OPTIMIZER,
    OPTIMIZER_SWAP,
    STEP_HOST,
    SWAP,
    link_terms,
)
from raysearch.job import Layout, Workload
from raysearch.job.layouts import Floats, Layouts
from raysearch.journal.result import Explained


def explain(estimator: Estimator, workload: Workload, layout: Layout) -> Explained:
    return Explained(
        layout=layout,
        predicted=estimator.estimate(workload, layout),
        seconds=seconds_by_use(estimator, workload, layout),
        memory_gib=max(memory_by_stage(estimator, workload, layout), key=lambda parts: sum(parts.values())),
    )


def seconds_by_use(estimator: Estimator, workload: Workload, layout: Layout) -> dict[str, float]:
    """They add up to the predicted step time."""
    seconds = defaultdict[str, float](float)
    for uses, part_s in seconds_by_uses(estimator, workload, layout).items():
        seconds[uses[0]] += part_s
    return dict(seconds)


def seconds_by_uses(estimator: Estimator, workload: Workload, layout: Layout) -> dict[tuple[str, ...], float]:
    """The same in finer parts. The collectives of a recomputed pass have two uses."""
    return {
        uses: max(float(terms.sum()), 0) for uses, terms in terms_by_uses(estimator, workload, layout).items()
    }


def terms_by_uses(estimator: Estimator, workload: Workload, layout: Layout) -> dict[tuple[str, ...], Floats]:
    """Each of those parts by what it is made of: seconds for each of `TERMS`."""
    costs = estimator.costs(workload, Layouts.of([layout]))
    path = estimator.path(costs)
    X = estimator.features(path, "simulated")
    corrected = estimator.step_time.contributions(X)[0]
    factor = corrected / np.maximum(X[0, : len(corrected)], 1e-300)
    # While the host keeps ahead it costs nothing, so the device's terms are shown at their own length.
    scale = corrected.sum() / estimator.step_time.uncorrected_total(X)[0]
    factor[:HOST] = path.weights[:HOST] * scale
    device = _only(X[0, : len(corrected)] * factor, slice(HOST))

    own = path.slowest * costs.micro_batches.astype(float)
    steady = path.pipeline_terms(own)[:, 0] * factor
    recompute = path.pipeline_terms(own, only_recompute=True)[:, 0] * factor
    once, end = steady - recompute, path.step_end_terms()[:, 0] * factor
    host = _only(end, STEP_HOST)
    host[HOST] = corrected[: HOST + 1].sum() - device.sum()
    links = {f"{name} communication": link_terms(name) for name in ("tp", "cp", "ep", "pp")}
    recomputed_links: dict[tuple[str, ...], Floats] = {
        ("recompute", name): _only(recompute, terms) for name, terms in links.items()
    }
    parts: dict[tuple[str, ...], Floats] = {
        ("compute",): _only(once, slice(LOSS + 1)),
        ("recompute",): _only(recompute, slice(HOST)) - sum(recomputed_links.values()),
        **recomputed_links,
        **{(name,): _only(once, terms) for name, terms in links.items()},
        ("dp communication",): _only(corrected, link_terms("dp")),
        ("slowdown from overlap",): _only(once + end, CONTENTION),
        ("bubble",): device - _only(steady, slice(HOST)) - _only(end, CONTENTION),
        ("optimizer",): _only(end, [OPTIMIZER, OPTIMIZER_SWAP]),
        ("host",): host,
        ("swap",): _only(once, SWAP),
    }
    # Runs of the job itself say how long it takes, and not why.
    as_run = estimator.estimates(costs)[0].step_time_s / corrected.sum()
    return {uses: terms * as_run for uses, terms in parts.items()}


def _only(terms: Floats, kept: int | slice | list[int]) -> Floats:
    found = np.zeros_like(terms)
    found[kept] = terms[kept]
    return found


def memory_by_stage(estimator: Estimator, workload: Workload, layout: Layout) -> list[dict[str, float]]:
    """Each stage's GiB by what they hold."""
    costs, hardware = estimator.costs(workload, Layouts.of([layout]), all_stages=True), estimator.hardware
    held, stages = state_bytes(costs), []
    fitted = estimator.memory.contributions(memory_parts(costs)[..., 0].T)
    as_run = estimator.estimates(costs)[0].peak_allocated_gib / fitted.sum(1).max()
    for stage, parts in enumerate(fitted * as_run):
        state, activations, routed, *others = parts.tolist()
        whole = sum(float(size[stage, 0]) for size in held.values()) or 1
        stages.append(
            {
                **{name: state * float(size[stage, 0]) / whole for name, size in held.items()},
                "activations and logits": activations + routed,
                "temporaries": sum(others),
                "allocator": float(parts.sum()) * hardware.fragmentation,
                "runtime": hardware.runtime_gib,
            }
        )
    return stages
