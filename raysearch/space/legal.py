"""Every legal layout of a job, and why the others are refused."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from raysearch.errors import InputError
from raysearch.job import Job, Layout, Value
from raysearch.space.layouts import ALL_GATHER, RING, ULYSSES, Layouts
from raysearch.space.rules import RULES
from raysearch.space.stages import with_even_stages

MAX_LAYOUTS = 20_000_000


class Refusal(Value):
    layouts: int
    """How many combinations this rule was the first to refuse."""
    example: str
    """The reason for one of them."""


@dataclass(frozen=True)
class Space:
    layouts: Layouts
    refusals: tuple[Refusal, ...]


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def _choices(job: Job) -> dict[str, list[int]]:
    """The values to try for each dimension, in the order in which they are chosen."""
    model, fused, degrees = job.workload.model, job.workload.stack.fused_kernels, divisors(job.devices)
    experts = model.experts
    # MindSpeed's MC2 excludes experts with grouped matrix products.
    overlaps = fused and not (experts and job.framework == "mindspeed")
    choices = {
        "tp": degrees,
        "cp": degrees,
        "pp": degrees,
        "cp_method": [RING if fused else ALL_GATHER, ULYSSES],
        "etp": degrees if experts else [0],
        "ep": divisors(experts.count) if experts else [1],
        "micro_batch_size": divisors(job.workload.global_batch_size),
        "vpp": list(range(1, max(model.num_layers // 2, 1) + 1)),
        "sequence_parallel": [0, 1],
        "tp_overlap": [0, 1] if overlaps else [0],
        "fused_permute": [0, 1] if fused and experts else [0],
        "zero_stage": [0, 1],
        "recompute": [0, 1, 2],
        "recompute_num_layers": [0],
    }
    return {name: list(job.fix.get(name, values)) for name, values in choices.items()}


def _without_idle_methods(x: Layouts, methods: int) -> Layouts:
    """At cp=1 all the methods are the same layout, so one of each run of them stays, with none."""
    x = x.take((x.cp > 1) | (np.arange(len(x)) % methods == 0))
    return replace(x, cp_method=x.cp_method * (x.cp > 1))


def legal_space(job: Job) -> Space:
    """Choose one dimension at a time and drop what breaks a rule, so that the full grid is never built.

    Layouts that differ only in their stage sizes or in how many layers they recompute are one entry,
    with the most even stages; `cost.refine` chooses among them.
    """
    workload, choices = job.workload, _choices(job)
    layouts, refusals = Layouts.of([Layout()]), []
    untried = math.prod(map(len, choices.values()))

    def refuse(broken: NDArray[np.bool_], reason: str) -> None:
        nonlocal layouts
        kept = layouts.take(~broken)
        refusals.append(Refusal(layouts=(len(layouts) - len(kept)) * untried, example=reason))
        layouts = kept

    for name, values in choices.items():
        if len(layouts) * len(values) > MAX_LAYOUTS:
            raise InputError(f"the space has over {MAX_LAYOUTS:,} layouts; narrow it with --fix")
        layouts, untried = layouts.times(**{name: values}), untried // len(values)
        if name == "cp_method":
            layouts = _without_idle_methods(layouts, len(values))
        if name == "pp":
            if (broken := job.devices % layouts.world_size != 0).any():
                x = layouts[int(broken.argmax())]
                refuse(broken, f"tp={x.tp} x cp={x.cp} x pp={x.pp} does not divide {job.devices} devices")
            layouts = replace(layouts, dp=job.devices // layouts.world_size)
            if "dp" in job.fix and (broken := (layouts.dp[:, None] != job.fix["dp"]).all(1)).any():
                refuse(broken, f"dp={layouts.dp[broken.argmax()]} is not among the fixed values")
        if name == "etp":
            if "etp" not in job.fix and (broken := layouts.etp > layouts.tp).any():
                refuse(broken, "an etp above tp is tried only when --fix asks for it")
            layouts = replace(layouts, etp=np.where(layouts.etp == layouts.tp, 0, layouts.etp))
        if name == "vpp":
            layouts = with_even_stages(workload.model.num_layers, layouts)
        for rule in RULES:
            if rule.dimension == name and (broken := rule.broken(workload, layouts)).any():
                refuse(broken, rule.why(workload, layouts[int(broken.argmax())]))
    return Space(layouts, tuple(refusals))


def require_space(job: Job) -> Space:
    """The legal space, which must not be empty."""
    space = legal_space(job)
    if not len(space.layouts):
        reasons = "; ".join(refusal.example for refusal in reversed(space.refusals[-3:]))
        advice = "Loosen --fix, or change" if job.fix else "Change"
        raise InputError(
            f"no layout of {job.name} is legal on {job.devices} devices: {reasons}. "
            f"{advice} the device count or the global batch."
        )
    return space
