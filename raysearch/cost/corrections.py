"""Corrects descriptions by the layers that the hook watched in the user's own runs.

A black box takes every correction. A described model takes those that are beyond a prediction's usual error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.timing import Timing
from raysearch.cost.watched_layers import Watched, kinds_in_order, watched_in
from raysearch.job import Workload
from raysearch.job.layer_kinds import repeated, shortest_pattern
from raysearch.job.layouts import Floats, Layouts
from raysearch.journal.records import Measurement, TrainingProbe, TrainingReport
from raysearch.workload.corrected import Anchors, Corrected, Excess
from raysearch.workload.description import Description, Layer, Sublayer, describe

# The fit of whole runs takes up what lies within these.
_USUAL_ERROR = Excess(0.02, 0.02, 0.02, 0.02, 0.1, 0.25, 0.5, 0.5, 0.25, 0.25, 0.25)
# What else the model's forward pass held is freed as the head ends, and passes for a saving of the head.
_USUAL_ERROR_OF_THE_HEAD = _USUAL_ERROR._replace(saved_bytes=0.25)
_TIMES = np.isin(Excess._fields, ("forward_s", "backward_s"))
# Beyond any distance between layouts, so that another kind of layer stands in only where nothing else can.
_OTHER_KIND = 100


class Disagreement(NamedTuple):
    layer: str
    quantity: str
    """A field of `Excess`."""
    excess: float


class _Run(NamedTuple):
    probe: TrainingProbe
    report: TrainingReport


class Corrections:
    def __init__(self, timing: Timing, measurements: Iterable[Measurement]) -> None:
        self._timing, self._descriptions = timing, dict[Workload, Description]()
        self._runs = [
            _Run(m.probe, m.outcome)
            for m in measurements
            if isinstance(m.probe, TrainingProbe) and isinstance(m.outcome, TrainingReport)
            if m.outcome.layers
        ]
        self._watched = dict[int, list[Watched]]()

    @property
    def has_timed_a_black_box(self) -> bool:
        return any(
            run.probe.workload.stack.black_box and run.report.layers[0].forward_s for run in self._runs
        )

    def description(self, workload: Workload) -> Description:
        if not self._runs:
            return describe(workload)
        if workload not in self._descriptions:
            is_needed = self.watched(workload) and (workload.stack.black_box or self.disagreements(workload))
            self._descriptions[workload] = self._corrected(workload) if is_needed else describe(workload)
        return self._descriptions[workload]

    def watched(self, workload: Workload) -> list[Watched]:
        """In the runs of these layers, at any depth."""
        for number in self._numbers(workload):
            if number not in self._watched:
                probe, report = self._runs[number]
                x, plain = Layouts.of([probe.layout]), describe(probe.workload)
                costs = Costs(self._timing, plain, x, probe.devices_per_node, all_stages=False)
                self._watched[number] = list(watched_in(costs, report))
        return [each for number in self._numbers(workload) for each in self._watched[number]]

    def disagreements(self, workload: Workload) -> list[Disagreement]:
        watched, found = self.watched(workload), []
        for name in dict.fromkeys(each.name for each in watched):
            typical = _typical(np.array([each.excess for each in watched if each.name == name]).T)
            errors = _USUAL_ERROR_OF_THE_HEAD if name == "loss" else _USUAL_ERROR
            found += [
                Disagreement(name, quantity, excess)
                for quantity, excess, usual in zip(Excess._fields, typical, errors, strict=True)
                if not 1 / (1 + usual) <= 1 + excess <= 1 + usual
            ]
        return found

    def _numbers(self, workload: Workload) -> list[int]:
        """Of the runs of these layers, those of the code that ran last."""
        own = [n for n, run in enumerate(self._runs) if run.probe.workload.has_the_layers_of(workload)]
        return [n for n in own if self._runs[n].probe.program == self._runs[own[-1]].probe.program]

    def _corrected(self, workload: Workload) -> Corrected:
        plain, sublayers = describe(workload), list[Sublayer]()
        kinds, before, anchors = [], [], []
        for place, layer in enumerate(plain.kinds):
            for kind, counts in self._told_apart(plain, place):
                first = len(sublayers)
                sublayers += [plain.sublayers[n] for n in layer.sublayers]
                kinds.append(replace(layer, sublayers=tuple(range(first, len(sublayers)))))
                before.append(counts)
                anchors.append(self._anchors(plain, layer, kind))
        return Corrected(workload, sublayers, kinds, np.array(before), anchors)

    def _told_apart(self, plain: Description, place: int) -> Iterator[tuple[int, Floats]]:
        """The kinds that the hook found among the layers of one described kind, each with its `before`.

        The layers beyond the deepest run are taken to repeat its pattern.
        """
        layer, runs = plain.kinds[place], (self._runs[number] for number in self._numbers(plain.workload))
        seen = max((_kinds_seen(run, layer.name) for run in runs), key=len)
        if layer.role != "body" or not seen:
            yield 0, plain.before[place]
            return
        own = np.flatnonzero(np.diff(plain.before[place]))
        kinds = np.array(repeated(shortest_pattern(seen), len(own)))
        for kind in dict.fromkeys(kinds.tolist()):
            yield kind, np.bincount(own[kinds == kind] + 1, minlength=plain.before.shape[1]).cumsum() * 1.0

    def _anchors(self, plain: Description, layer: Layer, kind: int) -> Anchors:
        workload = plain.workload
        watched, is_black_box = self.watched(workload), bool(workload.stack.black_box)
        ends = {each.name for each in plain.kinds if each.role != "body"}
        is_open_to_others = is_black_box and layer.role == "body"
        own = [
            each
            for each in watched
            if each.name == layer.name or (is_open_to_others and each.name not in ends)
        ]
        wrong = [each.quantity for each in self.disagreements(workload) if each.layer == layer.name]
        is_taken = np.isin(Excess._fields, wrong) | is_black_box
        excess = np.reshape([each.excess for each in own], (-1, len(Excess._fields))).T
        return Anchors(
            Layouts.of(each.layout for each in own),
            _OTHER_KIND * np.array([(each.name != layer.name) + (each.kind != kind) for each in own]),
            np.where(is_taken[:, None], excess, np.nan),
        )


def _kinds_seen(run: _Run, name: str) -> Sequence[int]:
    description = describe(run.probe.workload)
    pairs = zip(kinds_in_order(description), run.report.layers, strict=True)
    return [layer.kind for place, layer in pairs if description.kinds[place].name == name]


def _typical(excess: Floats) -> list[float]:
    """Of each row. Times are noisy, so they get the median. The others are exact, and get the largest."""
    rows = (row[np.isfinite(row)] for row in excess)
    return [
        float((np.median(row) if is_time else row[np.abs(row).argmax()]) if len(row) else 0)
        for row, is_time in zip(rows, _TIMES, strict=True)
    ]
