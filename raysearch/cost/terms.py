"""The terms into which a step's time is split, and how far each may be off before any run."""

import numpy as np

from raysearch.job.layouts import Floats

PURPOSES = ("tp", "cp", "ep")
"""Of the collectives inside a layer."""
_LINK_PARTS = ("latency", "node", "network")
# First the device's terms during the pipeline, then the host's, then those that follow the pipeline.
TERMS = (
    *("matmul", "attention", "memory", "kernel", "narrow matmul", "cast", "loss"),
    *(f"{purpose} {part}" for purpose in (*PURPOSES, "pp") for part in _LINK_PARTS),
    "contention",
    "swap",
    "host",
    *(f"dp {part}" for part in _LINK_PARTS),
    *("optimizer", "optimizer swap", "step host"),
)
MATMUL, ATTENTION, MEMORY, KERNEL, NARROW_MATMUL, CAST, LOSS = range(7)
CONTENTION, HOST, OPTIMIZER, STEP_HOST = map(TERMS.index, ("contention", "host", "optimizer", "step host"))
SWAP, OPTIMIZER_SWAP = map(TERMS.index, ("swap", "optimizer swap"))
_DOUBT_LEFT_OF_TIMED_LAYERS, _DOUBT_OF_THE_USERS_LOOP = 0.25, 1.5


def link_terms(purpose: str) -> slice:
    first = TERMS.index(f"{purpose} latency")
    return slice(first, first + len(_LINK_PARTS))


def prior_covariance(probed: set[str], preset_spread: float = 1) -> Floats:
    """Terms with a common cause move together. `probed` names the causes that probes have measured."""

    def spread(cause: str, from_preset: float, from_probes: float) -> float:
        return from_probes if cause in probed else from_preset

    causes = [
        (TERMS, spread("operators", 0.08, 0.05)),
        (("matmul", "attention", "narrow matmul", "loss"), spread("operators", 0.1, 0.04)),
        (("narrow matmul",), spread("narrow products", 0.15, 0.05)),
        (("cast",), 0.4),
        (("attention",), spread("operators", 0.3, 0.1)),
        (("memory", "cast", "optimizer"), spread("operators", 0.2, 0.2)),
        (("memory",), 0.15),
        # Frameworks differ most in how they compute the logits and the loss.
        (("loss",), spread("operators", 0.4, 0.1)),
        (("kernel",), spread("operators", 0.7, 0.3)),
        (("optimizer",), 0.3),
        (("host", "step host"), 0.45),
        (("step host",), 0.7),
        (("contention",), 0.6),
        (("swap", "optimizer swap"), 0.5),
    ]
    for part, cause, from_preset in (
        ("latency", "node", 0.8),
        ("node", "node", 0.3),
        ("network", "network", 0.5),
    ):
        names = tuple(name for name in TERMS if name.endswith(f" {part}"))
        causes += [(names, spread(cause, from_preset, 0.25)), *(((name,), 0.35) for name in names)]
    covariance = np.eye(len(TERMS)) * 0.03**2
    for names, sigma in causes:
        member = np.isin(TERMS, names)
        covariance += sigma**2 * np.outer(member, member)
    return covariance if probed else covariance * preset_spread**2


def with_timed_layers(covariance: Floats) -> Floats:
    """Where the layers were timed by themselves, what else a step takes lies outside them.

    The user's loop has its own logging, timers and checks. Those are much of a proxy run's step, and little
    of the whole job's.
    """
    scale = np.ones(len(TERMS))
    scale[: link_terms("pp").start] = scale[HOST] = _DOUBT_LEFT_OF_TIMED_LAYERS
    narrowed: Floats = covariance * np.outer(scale, scale)
    narrowed[STEP_HOST, STEP_HOST] += _DOUBT_OF_THE_USERS_LOOP**2
    return narrowed
