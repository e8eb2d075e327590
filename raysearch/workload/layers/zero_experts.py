"""LongCat's experts that compute nothing: each returns its token, times the routing weight."""

from raysearch.workload.block import Group
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.layers.routing import expert_degrees


def zero_experts(b: Builder) -> None:
    """MindSpeed-LLM spreads them over the ep ranks, and sends their tokens through a second dispatcher."""
    experts, (ep, etp) = b.model.experts, expert_degrees(b)
    assert experts
    b.begin("zero experts")
    sent = b.tensor("zero experts' tokens", b.hidden * experts.topk * experts.zero_count / experts.choices)
    arriving = b.tensor(sent.name, sent.elements * etp)
    b.collective("all_to_all", Group("ep", ep, etp), sent, BOTH_PASSES.times(2))
    b.collective("all_gather", Group("ep", etp, 1), arriving, BOTH_PASSES)
    b.collective("reduce_scatter", Group("ep", etp, 1), arriving, BOTH_PASSES)
    # They are permuted, sorted by expert, scaled, and brought back into order.
    b.elementwise(2 * arriving.elements, 2 * arriving.elements, count=5)
    b.save(arriving)
    b.temporary(2 * arriving.elements + b.hidden)
