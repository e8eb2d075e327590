"""Recompute of several modules of a block as one."""

from collections.abc import Sequence

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Block, HostWork, Module, Tensor
from raysearch.workload.builder import Builder


def add_to_temporaries(module: Module, elements: Num) -> None:
    for tensor in module.tensors:
        if tensor.lifetime == "temporary":
            tensor.elements = tensor.elements + elements


def repeat(module: Module, where: Num) -> None:
    for work in module.work:
        if not isinstance(work, HostWork):
            work.calls = work.calls._replace(recompute=work.calls.recompute + work.calls.forward * where)


def run_again(
    b: Builder, modules: Sequence[Module], where: Num, inputs: Sequence[Tensor] = (), remade: Num = 0
) -> None:
    """As one checkpoint, they keep only `inputs`. `remade` elements come back before the first does."""
    seen, input_names = set[str](), {tensor.name for tensor in inputs}
    for module in modules:
        repeat(module, where)
        for tensor in module.tensors:
            if tensor.lifetime == "saved" and tensor.name not in input_names:
                remade = remade + tensor.bytes * tensor.kept / b.element_bytes * (tensor.name not in seen)
                tensor.kept = np.logical_and(tensor.kept, np.logical_not(where))
                seen.add(tensor.name)
        add_to_temporaries(module, remade * where)
    b.module = modules[0]
    for tensor in inputs:
        # One that was offloaded stays on the host.
        moved = [each for each in b.module.tensors if each.lifetime == "on host" and each.name == tensor.name]
        b.save(tensor, where * (sum(each.elements for each in moved) == 0))


def discard(b: Builder, names: Sequence[str], where: Num) -> None:
    """Whatever saves these outputs gets them back only in the backward pass, as a copy of new ones."""
    for reader in b.block:
        for output in reader.tensors:
            if output.lifetime == "saved" and output.name in names:
                add_to_temporaries(reader, 2 * output.elements * output.kept * where)
                output.kept = np.logical_and(output.kept, np.logical_not(where))


def between(block: Block, first: str, after: str) -> list[Module]:
    names = [module.name for module in block]
    return block[names.index(first) : names.index(after)]
