"""The terms into which a step's time is split, and how far each may be off before any run."""

from collections.abc import Sequence

import numpy as np

from raysearch.job.layouts import Floats

PURPOSES = ("tp", "cp", "ep")
"""Of the collectives inside a layer."""
# A rack is whatever tiers the hardware has between a node and the whole network, such as a superpod.
_LINK_PARTS = ("latency", "node", "rack", "network")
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
# A factor of two, as a standard deviation. With more, one wild run would pass for a fault.
_PLAIN_FAULT = 0.7
_PRODUCTS = ("matmul", "attention", "narrow matmul", "loss")
_MEMORY_BOUND = ("memory", "cast", "optimizer")
_LAUNCHES = ("host", "step host")


def link_terms(purpose: str) -> slice:
    first = TERMS.index(f"{purpose} latency")
    return slice(first, first + len(_LINK_PARTS))


def _of_links(part: str) -> tuple[str, ...]:
    return tuple(name for name in TERMS if name.endswith(f" {part}"))


def _covariance(causes: Sequence[tuple[Sequence[str], float]]) -> Floats:
    """Each cause moves the logs of its terms together, by its standard deviation."""
    effects = np.array([sigma * np.isin(TERMS, names) for names, sigma in causes])
    return np.asarray(effects.T @ effects)


def prior_covariance(probed: set[str], preset_spread: float = 1) -> Floats:
    """Terms with a common cause move together. `probed` names the causes that probes have measured."""

    def spread(cause: str, from_preset: float, from_probes: float) -> float:
        return from_probes if cause in probed else from_preset

    causes = [
        (TERMS, spread("operators", 0.08, 0.05)),
        (_PRODUCTS, spread("operators", 0.1, 0.04)),
        (("narrow matmul",), spread("narrow products", 0.15, 0.05)),
        (("cast",), 0.4),
        (("attention",), spread("operators", 0.3, 0.1)),
        (_MEMORY_BOUND, spread("operators", 0.2, 0.2)),
        (("memory",), 0.15),
        # Frameworks differ most in how they compute the logits and the loss.
        (("loss",), spread("operators", 0.4, 0.1)),
        (("kernel",), spread("operators", 0.7, 0.3)),
        (("optimizer",), 0.3),
        (_LAUNCHES, 0.45),
        (("step host",), 0.7),
        # What overlap costs. At about three times the preset's, nothing is hidden at all.
        (("contention",), 0.6),
        (("swap", "optimizer swap"), 0.5),
    ]
    for part, cause, from_preset in (
        ("latency", "node", 0.8),
        ("node", "node", 0.3),
        ("rack", "network", 0.5),
        ("network", "network", 0.5),
    ):
        names = _of_links(part)
        causes += [(names, spread(cause, from_preset, 0.25)), *(((name,), 0.35) for name in names)]
    covariance = np.eye(len(TERMS)) * 0.03**2 + _covariance(causes)
    return covariance if probed else covariance * preset_spread**2


def faults(probed: set[str]) -> dict[str, Floats]:
    """The ways in which a preset may be plainly wrong, and what each adds to the covariance.

    A probe rules its own out. Another device has all its rates off alike, but launches kernels as fast.
    """
    transfers = (*_of_links("node"), *_of_links("rack"), *_of_links("network"), "contention")
    rates = [((*_PRODUCTS, *_MEMORY_BOUND, *transfers), 0.8), (_PRODUCTS, 0.3), (_MEMORY_BOUND, 0.3)]
    # A surprise that all the runs share may lie in all terms. Blaming one would promise a false gain.
    causes = {"device": [(TERMS, 0.9)] if "operators" in probed else [(TERMS, 0.4), *rates]}
    if "node" not in probed:
        causes["node"] = [(_of_links("node"), _PLAIN_FAULT)]
    if "network" not in probed:
        causes["network"] = [(_of_links("network"), _PLAIN_FAULT)]
        # A cluster may lack a tier that its kind of device can have.
        causes["rack"] = [(_of_links("rack"), 2 * _PLAIN_FAULT)]
    causes |= {"overlap": [(("contention",), _PLAIN_FAULT)], "launches": [(_LAUNCHES, _PLAIN_FAULT)]}
    return {name: _covariance(each) for name, each in causes.items()}


def scatter() -> Floats:
    """How much each term varies between layouts for no known cause. Kernels do not."""
    of_networks = np.isin(TERMS, _of_links("latency") + _of_links("network"))
    return 0.12 * np.isin(TERMS, _LAUNCHES) + 0.2 * of_networks


def with_users_loop(covariance: Floats) -> Floats:
    """A script's logging, timers and checks are much of a proxy run's step, and little of the whole job's."""
    return covariance + _covariance([(("step host",), _DOUBT_OF_THE_USERS_LOOP)])


def with_timed_layers(covariance: Floats) -> Floats:
    """Where the layers were timed by themselves, what else a step takes lies outside them."""
    scale = np.ones(len(TERMS))
    scale[: link_terms("pp").start] = scale[HOST] = _DOUBT_LEFT_OF_TIMED_LAYERS
    narrowed: Floats = covariance * np.outer(scale, scale)
    return narrowed
