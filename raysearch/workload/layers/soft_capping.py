"""Soft-capping: attention's scores or the logits are divided, passed through tanh and multiplied."""

from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder


def soft_cap(b: Builder, name: str, elements: Num) -> None:
    b.elementwise(2 * elements, 7 / 3 * elements, count=3)
    b.save(b.tensor(f"tanh of the {name}", elements))
