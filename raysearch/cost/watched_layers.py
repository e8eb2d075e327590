"""Holds the layers that the hook watched in one run against their description."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.critical_path import slower_of
from raysearch.cost.terms import HOST, PURPOSES, TERMS, link_terms
from raysearch.job import Layout
from raysearch.job.layouts import Floats
from raysearch.job.lengths import Lengths
from raysearch.journal.records import LayerReport, TrainingReport
from raysearch.workload.corrected import Excess
from raysearch.workload.description import Description
from raysearch.workload.features import LAYER_COUNTS, SAVERS_IN_LAYERS

_COUNTS = Excess._fields[:4]
# Of a pass's time, however long its collectives are predicted to take.
_LEAST_COMPUTE = 0.25


class Watched(NamedTuple):
    """The layers of one kind in one run."""

    name: str
    """Of their `Layer`."""
    kind: int
    """As the hook tells kinds apart."""
    layout: Layout
    excess: Excess


def kinds_in_order(description: Description) -> list[int]:
    """Each layer's place in `Description.kinds`."""
    is_body = np.array([kind.role == "body" for kind in description.kinds])
    return list((np.diff(description.before) * is_body[:, None]).argmax(0))


def watched_in(costs: Costs, report: TrainingReport) -> Iterator[Watched]:
    """`costs` are of the run's one layout, with no corrections."""
    description, alike = costs.description, defaultdict[tuple[int, int], list[LayerReport]](list)
    for place, layer in zip(kinds_in_order(description), report.layers, strict=True):
        alike[place, layer.kind].append(layer)
    if report.head:
        head = next(n for n, kind in enumerate(description.kinds) if kind.role == "head")
        alike[head, 0].append(_with_the_heads_own_parameters(costs, head, report.head))
    for (place, kind), layers in alike.items():
        excess = (
            *_of_parameters(costs, place, layers),
            *_of_memory(costs, place, layers),
            *_of_time(costs, place, layers),
        )
        yield Watched(description.kinds[place].name, kind, costs.layouts[0], Excess._make(excess))


def _mean(layers: Sequence[LayerReport], name: str) -> float:
    values = [value for layer in layers if (value := getattr(layer, name)) is not None]
    return float(np.mean(values)) if values else np.nan


def _over(difference: float, described: float) -> float:
    return difference / described if described > 0 else np.nan


def _with_the_heads_own_parameters(costs: Costs, head: int, report: LayerReport) -> LayerReport:
    """The hook counts the embedding with it. Whatever is not described there is taken to be the head's."""
    whole, trained = np.ravel(costs.parameters), np.ravel(costs.trained_parameters)
    in_layers = costs.counts[:, 0, 0] * [kind.role == "body" for kind in costs.description.kinds]
    counts = {}
    for name, total in zip(_COUNTS, (*whole, *(whole - trained)), strict=True):
        described = getattr(costs.footprints, name)[:, 0]
        outside = total - in_layers @ described
        counts[name] = max(round(described[head] + getattr(report, name) - outside), 0)
    return report.replace(**counts)


def _of_parameters(costs: Costs, place: int, layers: Sequence[LayerReport]) -> Floats:
    # Both have the shape (all or frozen, dense or of experts).
    measured = np.reshape([_mean(layers, name) for name in _COUNTS], (2, 2))
    described = np.reshape([getattr(costs.footprints, name)[place, 0] for name in _COUNTS], (2, 2))
    if not (measured[0, 1] and described[0, 1]):
        # Megatron marks the experts' parameters only where they are spread.
        differences = (measured - described).sum(1) / described[0].sum()
        return np.asarray(differences.repeat(2))
    return np.ravel((measured - described) / described[0])


def _of_memory(costs: Costs, place: int, layers: Sequence[LayerReport]) -> list[float]:
    """A black box keeps its savers. Otherwise they would be blamed on the plain layer."""
    layout, sizes = costs.layouts[0], costs.footprints
    has_savers = layout.recompute == "selective" or any(map(layout.setting, SAVERS_IN_LAYERS))
    layers_differ = layout.recompute == "full" or any(layout.setting(each.name) for each in LAYER_COUNTS)
    if has_savers and (layers_differ or not costs.workload.stack.black_box):
        return [np.nan, np.nan]
    saved, peak = sizes.saved_bytes[place, 0], sizes.peak_bytes[place, 0]
    more_saved, higher = _mean(layers, "saved_bytes") - saved, _mean(layers, "peak_bytes") - peak
    if not costs.workload.stack.black_box:
        # A kernel that accumulates a gradient itself hands autograd an empty one, which lasts a moment.
        empty_bytes = min(sizes.placeholder_bytes[place, 0], 2 * sizes.largest_parameter[place, 0])
        higher -= np.clip(higher, 0, empty_bytes)
    excess = [_over(more_saved, saved), _over(higher, peak)]
    if Lengths.of(costs.workload).vary or _depends_on_routing(costs, place):
        # The description allows for the worst of the data, which a few steps need not meet.
        return list(np.maximum(excess, 0))
    return excess


def _depends_on_routing(costs: Costs, place: int) -> bool:
    """Whether a difference may be only the router's. A black box's stand-in errs by more than that."""
    return bool(costs.footprints.routed_bytes[place, 0]) and not costs.workload.stack.black_box


def _described_traffic_bytes(costs: Costs, place: int, purpose: str) -> float:
    blocks = (costs.layers.sublayers[n].block for n in costs.description.kinds[place].sublayers)
    calls = (call for block in blocks for call in block.collectives if call.group.purpose == purpose)
    made = ((call, (call.calls.forward + call.calls.backward) * (call.group.size > 1)) for call in calls)
    return float(sum(np.sum(call.payload.bytes * count) for call, count in made))


def _of_traffic(costs: Costs, place: int, layers: Sequence[LayerReport]) -> dict[str, float]:
    """For each purpose."""
    layout, seen = costs.layouts[0], dict.fromkeys(PURPOSES, 0.0)
    for call in (call for layer in layers for call in layer.collectives if call.purpose in seen):
        seen[call.purpose] += call.total_bytes / len(layers)
    described = {purpose: _described_traffic_bytes(costs, place, purpose) for purpose in PURPOSES}
    of_experts = ["ep"]
    if described["ep"] and (layout.etp or layout.tp) > 1:
        # Some dispatchers gather the experts' tokens in tp's own group, so only the sum is known.
        of_experts.append("tp")
        for sizes in (seen, described):
            sizes["tp"] = sizes["ep"] = sizes["tp"] + sizes["ep"]
    excess = {purpose: _over(seen[purpose] - size, size) for purpose, size in described.items()}
    if layout.tp_overlap:
        # A kernel that overlaps its own collective, as MC2 does, hides that from the hook.
        excess |= dict.fromkeys(of_experts if "tp" in of_experts else ["tp"], np.nan)
    return excess | dict.fromkeys(of_experts if _depends_on_routing(costs, place) else (), np.nan)


def _of_time(costs: Costs, place: int, layers: Sequence[LayerReport]) -> list[float]:
    """Of each pass's computation, and then of each purpose's traffic."""
    measured_s = np.array([_mean(layers, "forward_s"), _mean(layers, "backward_s")])
    is_the_datas = Lengths.of(costs.workload).vary and not costs.workload.stack.black_box
    if is_the_datas or not (measured_s > 0).all():
        return [np.nan] * (2 + len(PURPOSES))
    terms_s = costs.layers.weighted_seconds(np.eye(len(TERMS)))[place, ..., 0]
    described_traffic_s, traffic_s, traffic = np.zeros(2), np.zeros(2), _of_traffic(costs, place, layers)
    for purpose, excess in traffic.items():
        own_s = terms_s[:, link_terms(purpose)].sum(1)
        described_traffic_s += own_s
        traffic_s += own_s * (1 + np.nan_to_num(excess))
    described_s = slower_of(terms_s[:, :HOST].sum(1), terms_s[:, HOST], costs.hardware)
    compute_s = np.maximum(measured_s - traffic_s, _LEAST_COMPUTE * measured_s)
    return [*(compute_s / (described_s - described_traffic_s) - 1), *traffic.values()]
