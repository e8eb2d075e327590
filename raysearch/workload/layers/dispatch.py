"""The dispatchers, which take tokens to their experts and back. Each module holds both ways."""

from collections.abc import Callable, Mapping

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Experts
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Group, Tensor
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.layers.routing import expert_degrees, is_padded, places_reached

Dispatcher = Callable[[Builder, Experts, Tensor], None]
"""The tensor is what reaches the busiest rank's experts."""

_FORWARD, _BACKWARD = Calls(forward=1), Calls(input_gradient=1)
_SMALL_BYTES = 4096
# From reading the token counts back until the next long kernel is under way. Assumed.
_LAUNCHES_AFTER_READING = 8
# From DeepEP 1.2's `config.hpp`, with its 20 cores. A row has room for 128 experts, weights and scales.
_DEEPEP_CHANNELS, _DEEPEP_ROW_HEADER_BYTES = 10, 2048


def small_kernels(b: Builder, calls: Calls, awaited: bool = False) -> None:
    """Launches that cost the host more than the device. The built-in trainer's probes time them already."""
    if b.options.fused_kernels:
        b.operator("stream", (_SMALL_BYTES,), calls)
        b.module.operators[-1].awaited = awaited


def _permute(b: Builder, experts: Experts, rows: Num, routed_rows: Num, width: Num) -> None:
    """`rows` are sorted by expert, and this rank has a routing map of `routed_rows`."""
    b.begin("permute", "permute")
    b.operator("route", (rows, experts.count, experts.topk, width))
    b.save(b.tensor("routing map", routed_rows * (experts.count * 2 + experts.topk * 24), "byte"))


def _begin_dispatch(b: Builder, experts: Experts, ranks: Num) -> None:
    b.begin("dispatch", "dispatch")
    if not is_padded(b):
        counts = b.tensor("token counts", 8 * experts.count * ranks, "byte")
        b.collective("all_gather", Group("ep", ranks, 1), counts, _FORWARD)
        small_kernels(b, Calls(forward=_LAUNCHES_AFTER_READING), awaited=True)


def _exchange(b: Builder, arriving: Tensor) -> None:
    """Among the ep ranks, and then each expert's etp ranks. Routing weights only travel there."""
    (ep, etp), hidden_size = expert_degrees(b), b.model.hidden_size
    ep_group, etp_group, sent = Group("ep", ep, etp), Group("ep", etp, 1), arriving.elements / etp
    b.collective("all_to_all", ep_group, b.tensor("tokens", sent), BOTH_PASSES.times(2))
    b.collective("all_to_all", ep_group, b.tensor("routing weights", sent / hidden_size), BOTH_PASSES)
    b.collective("all_gather", etp_group, arriving, BOTH_PASSES)
    b.collective("reduce_scatter", etp_group, arriving, BOTH_PASSES)


def _sort_by_expert(b: Builder, experts: Experts, elements: Num) -> None:
    """Tokens arrive by sender, and are copied into their experts' order and back."""
    b.begin("sort by expert")
    b.elementwise(2 * elements, 2 * elements, count=2 * (experts.count > expert_degrees(b)[0]))


def all_to_all(b: Builder, experts: Experts, arriving: Tensor) -> None:
    """A copy of each token goes to each of its experts."""
    (ep, etp), hidden_size = expert_degrees(b), b.model.hidden_size
    _permute(b, experts, b.own_tokens, b.own_tokens, hidden_size)
    _begin_dispatch(b, experts, ep * etp)
    _exchange(b, arriving)
    weights = b.tensor("routing weights", arriving.elements / hidden_size)
    b.collective("all_gather", Group("ep", etp, 1), weights, _FORWARD)
    b.collective("reduce_scatter", Group("ep", etp, 1), weights, _BACKWARD)
    _sort_by_expert(b, experts, arriving.elements)


def all_to_all_by_sequence(b: Builder, experts: Experts, arriving: Tensor) -> None:
    """The etp ranks first trade their parts of the sequence for parts of the hidden size."""
    (ep, etp), hidden_size = expert_degrees(b), b.model.hidden_size
    rows, etp_group = b.own_tokens * etp, Group("ep", etp, 1)
    _permute(b, experts, rows, rows, hidden_size / etp)
    _begin_dispatch(b, experts, ep)
    b.collective("all_gather", b.tp_group, b.tensor("router logits", b.tokens * experts.count), _FORWARD)
    b.collective("all_to_all", etp_group, b.tensor("own tokens", b.hidden), BOTH_PASSES.times(2))
    _exchange(b, arriving)
    # Collectives along the last dimension copy their tensor into order.
    b.elementwise(2 * arriving.elements, 2 * arriving.elements, count=2 * (etp > 1))
    _sort_by_expert(b, experts, arriving.elements / etp)


def all_gather(b: Builder, experts: Experts, arriving: Tensor) -> None:
    """Every rank gets all the tokens of its etp x ep ranks, and picks out those of its own experts."""
    (ep, etp), hidden_size = expert_degrees(b), b.model.hidden_size
    ranks = ep * etp
    group, gathered = Group("ep", ranks, 1), b.tensor("tokens", b.hidden * ranks)
    _permute(b, experts, b.own_tokens * etp, b.own_tokens * etp, hidden_size)
    b.temporary(gathered.elements + arriving.elements + 2 * b.hidden)
    b.begin("dispatch", "dispatch")
    small_kernels(b, Calls(forward=_LAUNCHES_AFTER_READING), awaited=True)
    scores = b.tensor("routing weights", b.own_tokens * ranks * experts.count)
    b.collective("all_gather", group, scores, Calls(forward=2))
    b.collective("reduce_scatter", group, scores, _BACKWARD)
    b.collective("all_gather", group, gathered, BOTH_PASSES)
    b.collective("reduce_scatter", group, gathered, BOTH_PASSES)
    b.temporary(gathered.elements * (ranks > 1), "buffer")
    # The outputs are summed into zeros of the gathered size, and so are the inputs' gradients.
    b.elementwise(gathered.elements, gathered.elements)


def flex(b: Builder, experts: Experts, arriving: Tensor) -> None:
    """DeepEP and HybridEP send a token once to each rank or node, and sort it by expert where it arrives."""
    ep, etp = expert_degrees(b)

    def share_sent(places: Num) -> Num:
        # Each of an expert's etp ranks needs the token.
        return places_reached(b, experts, np.minimum(places, ep)) * np.maximum(places / ep, 1) / visits

    visits = experts.topk * etp
    rows = arriving.elements / b.model.hidden_size / experts.topk
    _permute(b, experts, rows, b.own_tokens * etp, b.model.hidden_size)
    if b.kept["dispatcher"] == "hybridep":
        # Its own kernels sort them, whether or not the others are fused.
        b.module.operators, b.module.kind = [], "other"
        moved = arriving.elements * (1 + share_sent(ep * etp))
        b.elementwise(moved, moved, count=2)
    _begin_dispatch(b, experts, ep * etp)
    b.collective(
        "all_to_all", Group("ep", ep * etp, 1), b.tensor("tokens", arriving.elements), BOTH_PASSES.times(2)
    )
    b.module.collectives[-1].share_sent = share_sent
    # These lie outside torch's allocator, but take the same device's memory.
    if b.kept["dispatcher"] == "hybridep":
        b.temporary(_hybridep_bytes(b, experts, ep * etp) / b.element_bytes, "buffer")
    else:
        b.temporary(_deepep_bytes(b, ep * etp) / b.element_bytes, "buffer")


def _hybridep_bytes(b: Builder, experts: Experts, ranks: Num) -> Num:
    """It has room for every token of every rank, with its scales and a weight for each expert."""
    hidden_size = b.model.hidden_size
    return b.own_tokens * ranks * (2 * hidden_size + 4 * hidden_size / 128 + 4 * experts.count)


def _deepep_bytes(b: Builder, ranks: Num) -> Num:
    """Each channel has a queue for each rank of the node, and two for each node."""
    rows = np.select([ranks <= 8, ranks <= 64, ranks <= 128], [256, 288, 560], 720)
    queued = rows * np.minimum(ranks, 8) + 2 * 128 * (ranks // 8) * (ranks > 8)
    return _DEEPEP_CHANNELS * queued * (2 * b.model.hidden_size + _DEEPEP_ROW_HEADER_BYTES)


DISPATCHERS: Mapping[str, Dispatcher] = {
    "alltoall": all_to_all,
    "alltoall_seq": all_to_all_by_sequence,
    "allgather": all_gather,
    "deepep": flex,
    "hybridep": flex,
}


def dispatch(b: Builder, experts: Experts, arriving: Tensor) -> None:
    if (name := b.kept.get("dispatcher", "alltoall")) not in DISPATCHERS:
        raise InputError(f"dispatcher is {name}: should be one of {', '.join(DISPATCHERS)}")
    DISPATCHERS[name](b, experts, arriving)
