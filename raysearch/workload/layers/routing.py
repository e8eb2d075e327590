"""How many tokens reach a rank's experts, and to how many places each token travels."""

import math
import re
from contextlib import suppress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Experts
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder

# The correlation between the experts that two tokens of one sequence choose. Chosen with the Qwen3-235B runs
# in view, which were timed with both real and forced routing.
_ALIKE_IN_A_SEQUENCE = 0.13
_LEAST_CAPACITY, _MOST_CAPACITY = 0.001, 4096


class Load(NamedTuple):
    """The rows of the busiest expert-parallel rank, over what even routing with no capacity gives it."""

    now: Num
    """In one layer and micro-batch. The other ranks wait for it."""
    lasting: Num
    """Over all that a rank has in flight, whose bursts cancel out."""


def expert_degrees(b: Builder) -> tuple[Num, Num]:
    """How many ranks share out the experts, and how many split each one."""
    ep, etp = b.x.ep, b.x.expert_tp
    return (ep * etp, np.ones_like(etp)) if "tp_extend_ep" in b.kept else (ep, etp)


def capacity_factor(setting: object) -> float:
    with suppress(ValueError):
        if _LEAST_CAPACITY <= (factor := float(str(setting))) <= _MOST_CAPACITY:
            return factor
    raise InputError(
        f"the experts' capacity factor is {str(setting)[:40]!r}: "
        f"should be a number from {_LEAST_CAPACITY} to {_MOST_CAPACITY}"
    )


def is_padded(b: Builder) -> bool:
    """If not, the host reads each layer's token counts back, and so cannot run ahead of the device."""
    return "pad_to_capacity" in b.kept and "capacity_factor" in b.kept


def busiest_load(b: Builder, experts: Experts) -> Load:
    (ep, etp), spread = expert_degrees(b), b.options.routing_spread
    capacity = capacity_factor(b.kept["capacity_factor"]) if "capacity_factor" in b.kept else math.inf
    if is_padded(b):
        # This dispatcher routes the tokens of all the tp ranks together.
        routed = b.own_tokens * (etp if b.kept.get("dispatcher") == "alltoall_seq" else 1)
        share = routed * experts.topk / experts.count
        padded = np.ceil(share * capacity) / share
        return Load(padded, padded)

    local, tokens = experts.count / ep, b.own_tokens * etp
    lasting = spread**2 / local + (spread > 0) / (tokens * experts.topk)
    # The built-in trainer's tokens are random, and so are independent.
    alike = _ALIKE_IN_A_SEQUENCE * (spread > 0) * b.options.fused_kernels
    sequences = np.maximum(tokens * ep / b.workload.seq_length, 1)
    burst = alike * (experts.count / experts.topk - 1) / local / sequences
    # Blom's formula for the expected largest of n normal draws.
    sizes, which = np.unique(ep, return_inverse=True)
    largest = np.array([NormalDist().inv_cdf((n - 0.375) / (n + 0.25)) for n in sizes.tolist()])[which]
    # An expert gets each token at most once.
    most = np.minimum(ep, min(capacity, experts.count / experts.topk))
    return Load._make(np.minimum(1 + largest * np.sqrt(v), most) for v in (lasting + burst, lasting))


def expert_groups(setting: object) -> tuple[int, int]:
    """How many a token chooses, and how many there are."""
    match = re.fullmatch(r"(\d{1,4})of(\d{1,4})", str(setting))
    chosen, groups = map(int, match.groups()) if match else (0, 0)
    if not 0 < chosen <= groups:
        raise InputError(f"expert-groups is {setting}: should be the chosen groups of all, as in 4of8")
    return chosen, groups


def places_reached(b: Builder, experts: Experts, places: Num) -> Num:
    """How many of these ranks or nodes, which share the experts equally, hold any that a token visits."""
    chosen, groups = expert_groups(b.kept.get("expert_groups", "1of1"))
    # First its groups, and then its experts among theirs.
    open_places = _occupied(chosen, groups, np.minimum(places, groups)) * np.maximum(places / groups, 1)
    return _occupied(experts.topk, max(experts.count * chosen // groups, experts.topk), open_places)


def _occupied(drawn: int, total: int, parts: Num) -> Num:
    """How many of the equal parts of `total` things are expected to hold one of those drawn."""
    left = total - np.arange(drawn)
    missed = np.maximum(1 - total / np.expand_dims(parts, -1) / left, 0).prod(-1)
    return parts * (1 - missed)
