"""A profile's kernels, collectives and memory, as measurements."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from raysearch.job import DTYPE_BYTES, Hardware, Layout, Workload
from raysearch.journal.records import (
    CollectiveKind,
    CollectiveProbe,
    CollectiveTiming,
    OperatorProbe,
    OperatorTiming,
    Outcome,
    Probe,
    RecordedStage,
    TrainingProbe,
)
from raysearch.space.rules import why_illegal
from raysearch.traces.analysis import Analysis
from raysearch.traces.kernels import NARROW_TYPES, Work
from raysearch.traces.summary import CollectiveUse, OperatorUse, Rank

_DISTURBANCES = ("operator_compilation", "garbage_collection", "frequency_drop")
_DISTURBED_PART = 0.02
_SHAPES_PER_KIND = 60
_NARROW_PRODUCT = re.compile(r"scaled_(grouped_)?mm|Quant\w*Mat[mM]ul")


def disturbance(analysis: Analysis) -> str | None:
    """What makes the profiled step unlike a steady one, if anything."""
    least = _DISTURBED_PART * max(rank.total.span for rank in analysis.ranks)
    return next(
        (f.evidence for f in analysis.findings if f.kind in _DISTURBANCES and f.cost_ns > least), None
    )


def operators(
    ranks: Sequence[Rank], dtype: str, has_encoder: bool = False
) -> Iterator[tuple[Probe, Outcome]]:
    """The shapes that take most time. Elementwise kernels hold for any type, and get `dtype`.

    No profile tells an encoder's attention from the causal kind, which is half the work, so with an encoder
    neither is used.
    """
    total_ns = Counter[Work]()
    typical_ns = defaultdict[Work, float](float)
    calls = Counter[Work]()
    for use in (use for rank in ranks for use in rank.operators):
        work = use.work and use.work._replace(dtype=use.work.dtype or dtype)
        if work and use.median_ns and work.dtype in DTYPE_BYTES:
            total_ns[work] += round(use.time_ns)
            typical_ns[work] += use.median_ns * use.calls
            calls[work] += use.calls
    seconds, taken = {work: typical_ns[work] / calls[work] / 1e9 for work in calls}, Counter[str]()
    for work, _ in total_ns.most_common():
        if work.backward or taken[work.op] == _SHAPES_PER_KIND or (has_encoder and work.op == "attention"):
            continue
        taken[work.op] += 1
        parts = [work._replace(backward=True)]
        if work.op in ("linear", "batched_matmul"):
            # The backward pass is two more products. The weight's gradient may be transposed.
            *batch, m, k, n = work.shape
            to_input, *to_weight = (
                work._replace(shape=(*batch, *s)) for s in ((m, n, k), (n, m, k), (k, m, n))
            )
            parts = [to_input, next(filter(seconds.__contains__, to_weight), to_weight[0])]
        backward_s = sum(seconds[part] for part in parts) if all(part in seconds for part in parts) else 0
        probe = OperatorProbe(op=work.op, shape=work.shape, dtype=work.dtype)
        yield probe, OperatorTiming(forward_s=seconds[work], backward_s=backward_s)


def _placement(use: CollectiveUse, devices_per_node: int) -> tuple[int, int]:
    """How many ranks take part, and on how many nodes. Either is 0 if it is not known."""
    size = use.group.size or 0
    nodes = len({member // devices_per_node for member in use.group.ranks})
    if use.kind != "send_recv":
        return size, nodes or (1 if use.network is False else 0)
    if use.network is None:
        return 2, nodes if size == 2 else 0
    return 2, 2 if use.network else 1


def collectives(ranks: Sequence[Rank], hardware: Hardware) -> Iterator[tuple[Probe, Outcome]]:
    """Without their waiting, and only those whose size and links are known."""
    found = defaultdict(list)
    for use in (use for rank in ranks for use in rank.collectives):
        size, nodes = _placement(use, hardware.devices_per_node)
        time_ns = use.fastest_ns if use.transfer_ns is None else use.transfer_ns / use.calls
        if use.kind in get_args(CollectiveKind) and use.payload_bytes and time_ns and nodes and size > 1:
            # HCCL's transfer time leaves out what it takes to start a call.
            start_s = 0 if use.transfer_ns is None else hardware.collective_us * 1e-6
            per_node = max(size // nodes, 1)
            found[use.kind, round(use.payload_bytes), size, per_node].append(time_ns / 1e9 + start_s)
    for (kind, payload_bytes, size, per_node), times_s in found.items():
        probe = CollectiveProbe(op=kind, payload_bytes=payload_bytes, group_size=size, per_node=per_node)
        yield probe, CollectiveTiming(time_s=min(times_s))


def _is_narrow(use: OperatorUse) -> bool:
    return bool(_NARROW_PRODUCT.search(use.name) or (use.work and use.work.dtype in NARROW_TYPES))


def stage(rank: Rank, workload: Workload, hardware: Hardware) -> tuple[TrainingProbe, RecordedStage] | str:
    """The rank as one stage of this workload's model, or the reason why it cannot be taken for that.

    The attention kernels give the micro-batch, the number of them, and the recompute. Stages are taken to
    be even, and not interleaved.
    """
    model, degrees = workload.model, rank.about.degrees
    attention = Counter[Work]()
    for use in rank.operators:
        if use.work and use.work.op == "attention":
            attention[use.work] += use.calls
    if any(map(_is_narrow, rank.operators)) != workload.is_narrow:
        return f"its products are not in the job's {workload.precision}"
    if any(kind.mixer != "attention" for kind in model.layer_kinds):
        return "its layers cannot be counted by their attention kernels"
    if "pp" not in degrees or rank.about.stage is None:
        return "the profile does not give its layout"
    if len({work.shape for work in attention}) != 1 or len(attention) != 2 or degrees.get("cp", 1) > 1:
        return "it does not have flash attention kernels of one shape"
    forward, backward = sorted(attention)
    (micro_batch_size, heads, _, tokens, _, width) = forward.shape
    layout = Layout.model_validate(dict(degrees))
    widths = {n for use in rank.operators if use.work and use.work.op == "linear" for n in use.work.shape[1:]}
    ours = (model.num_attention_heads, model.head_width, workload.seq_length)
    if (heads * layout.tp, width, tokens) != ours or model.hidden_size not in widths:
        return "its shapes are not those of this model and sequence length"
    layers, steps = model.num_layers / layout.pp, len(rank.totals)
    micro_batches = attention[backward] / steps / layers
    recomputed_layers = (attention[forward] / attention[backward] - 1) * layers
    sharded = any(use.kind == "reduce_scatter" and "dp" in use.group.name for use in rank.collectives)
    layout = layout.replace(
        micro_batch_size=micro_batch_size,
        zero_stage=1 if sharded else 0,
        recompute="full" if recomputed_layers >= 1 else "none",
        recompute_num_layers=round(recomputed_layers) if 1 <= recomputed_layers < layers else None,
    )
    if not (layers.is_integer() and micro_batches.is_integer()):
        return "its stages are uneven"
    ran = workload.replace(global_batch_size=int(micro_batches) * layout.dp * micro_batch_size)
    if reason := why_illegal(ran, layout):
        return reason
    first_rank = rank.about.stage * (layout.world_size // layout.pp)
    probe = TrainingProbe(
        workload=ran, layout=layout, devices_per_node=hardware.devices_per_node, fake_rank=first_rank
    )
    return probe, RecordedStage(
        compute_s=rank.total.compute / steps / 1e9, peak_bytes=rank.memory_bytes["peak_allocated"]
    )
