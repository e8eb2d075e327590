"""A description with what was measured of its layers. The description gives the shape between the runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Floats, Layouts, Num
from raysearch.workload.description import Description
from raysearch.workload.footprint import Footprint


class Excess(NamedTuple):
    """What was measured less what is described, as a part of the latter. NaN where it was not measured."""

    parameters: Num
    expert_parameters: Num
    frozen_parameters: Num
    frozen_expert_parameters: Num
    """These two are parts of all the parameters, and of all the experts'."""
    saved_bytes: Num
    peak_bytes: Num
    forward_s: Num
    backward_s: Num
    """Without the collectives."""
    tp_bytes: Num
    cp_bytes: Num
    ep_bytes: Num


def _places(x: Layouts) -> Floats:
    """Shape (layouts, coordinates). A run counts e times less for each unit of distance.

    Nothing says how an unknown layer is split, so a run at the same tp outweighs all others.
    """
    split = [8 * np.log2(x.tp), 8 * x.sequence_parallel, 4 * x.cp_method]
    return np.column_stack([*split, *(2 * np.log2(size) for size in (x.cp, x.ep, x.expert_tp))])


class Anchors:
    """The measurements that bear on one kind of layer."""

    def __init__(self, x: Layouts, remoteness: Floats, excess: Floats) -> None:
        """`remoteness` is a further distance for those of other kinds. `excess` is (fields, measurements)."""
        self._places, self._remoteness, self._is_known = _places(x), remoteness, np.isfinite(excess)
        # Part of a layer's memory does not grow with the micro-batch. Two sizes in one place show how much.
        share, self._fixed = 1 / x.micro_batch_size, np.zeros_like(excess)
        _, group = np.unique(np.column_stack([self._places, remoteness]), axis=0, return_inverse=True)
        for field, number in product(
            map(Excess._fields.index, ("saved_bytes", "peak_bytes")), set(group.flat)
        ):
            own = (group.ravel() == number) & self._is_known[field]
            if len(set(share[own])) > 1:
                self._fixed[field, own] = max(np.polyfit(share[own], excess[field, own], 1)[0], 0)
        self._growing = np.nan_to_num(excess) - self._fixed * share

    def at(self, x: Layouts) -> Floats:
        """The mean of the nearest, shape (fields, layouts). 0 for what none has measured."""
        weights = np.exp(-np.abs(_places(x) - self._places[:, None]).sum(2) - self._remoteness[:, None])
        total = self._is_known @ weights
        excess = self._growing @ weights + self._fixed @ weights / x.micro_batch_size
        return np.asarray(np.maximum(excess / np.where(total > 0, total, 1), -1))


@dataclass(frozen=True)
class Corrected(Description):
    """No two kinds share a sublayer here, since each has its own corrections."""

    anchors: Sequence[Anchors]
    """For each kind."""

    @property
    def is_hybrid(self) -> bool:
        return super().is_hybrid or len({kind.name for kind in self.kinds}) < len(self.kinds)

    def excess(self, x: Layouts) -> Excess:
        """Each field has shape (kinds, layouts)."""
        return Excess._make(np.stack([each.at(x) for each in self.anchors], 1))


def corrected(sizes: Footprint, excess: Excess, plain: Footprint) -> Footprint:
    """`plain` is without the savers that the runs lacked. They save nothing of what is not described."""

    def memory_bytes(name: str) -> Floats:
        own = getattr(excess, name)
        more = getattr(plain, name) * np.maximum(own, 0)
        return np.asarray(getattr(sizes, name) * (1 + np.minimum(own, 0)) + more)

    dense, experts, saved_bytes = sizes.parameters, sizes.expert_parameters, memory_bytes("saved_bytes")
    all_dense, all_experts = dense * (1 + excess.parameters), experts * (1 + excess.expert_parameters)
    share_saved = saved_bytes / np.maximum(sizes.saved_bytes, 1)
    return sizes._replace(
        parameters=all_dense,
        expert_parameters=all_experts,
        frozen_parameters=np.clip(sizes.frozen_parameters + dense * excess.frozen_parameters, 0, all_dense),
        frozen_expert_parameters=np.clip(
            sizes.frozen_expert_parameters + experts * excess.frozen_expert_parameters, 0, all_experts
        ),
        saved_bytes=saved_bytes,
        routed_bytes=sizes.routed_bytes * share_saved,
        leading_bytes=sizes.leading_bytes * share_saved,
        peak_bytes=np.maximum(memory_bytes("peak_bytes"), saved_bytes),
    )
