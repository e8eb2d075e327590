"""Attention sinks: each head's softmax has one more term, which is learned and belongs to no key."""

from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder


def sinks(b: Builder, heads: Num) -> None:
    """Flash attention needs nothing more than these weights."""
    b.begin("sinks")
    b.weight(heads)


def join_sinks(b: Builder, scores: Num) -> None:
    """Unfused attention copies the scores to put the sinks beside them, and pads their gradient to match."""
    b.elementwise(2 * scores, 3 * scores)
