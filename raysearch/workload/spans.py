"""Recompute of several modules of a block as one."""

from collections.abc import Iterable

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Module
from raysearch.workload.builder import Builder


def recompute_span(b: Builder, modules: Iterable[Module], where: Num, kept: str) -> None:
    """They run again before the first of their backward passes, and save only the tensor called `kept`."""
    remade: dict[str, Num] = {}
    for module in modules:
        for work in module.work:
            work.calls = work.calls._replace(recompute=work.calls.recompute + work.calls.forward * where)
        for tensor in module.tensors:
            if tensor.lifetime == "saved" and tensor.name != kept:
                remade[tensor.name] = np.maximum(remade.get(tensor.name, 0), tensor.bytes * tensor.kept)
                tensor.kept = np.logical_and(tensor.kept, np.logical_not(where))
            elif tensor.lifetime == "temporary":
                tensor.elements = tensor.elements + sum(remade.values()) * where / b.element_bytes
