"""Rules out layouts by bounds that hold whatever their split of the layers and their other details.

A row here is a parallel config with one micro-batch size. Its layers get the least time and the least memory
that any choice of the remaining details and of savers gives them. Each stage then has room for only so many
layers, within its memory and within a step time. If the model does not fit into that room, no layout of the
row does. Room is counted in the commonest kind of layer, so a hybrid's splits are also held to what all their
layers need.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raysearch.cost.critical_path import sharpness, sides, slower_of
from raysearch.cost.estimator import MEMORY_SIGMAS, Estimator, coordinates
from raysearch.cost.layer_costs import LayerCosts
from raysearch.cost.pairing import least_paired_s, net_share
from raysearch.cost.stages import Stages
from raysearch.cost.timing import BACKWARD, FORWARD
from raysearch.job.layouts import FULL, Floats, Ints, Layouts, Mask, Num, columns_read
from raysearch.job.submodels import SubModel, submodels
from raysearch.schedules import PIPELINE, schedule_of
from raysearch.schedules.paired import has_pairs
from raysearch.space.legal import Space
from raysearch.workload.builder import Builder
from raysearch.workload.optimizer import parameter_state

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 50_000, 30_000
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Rows:
    """With the same stages and schedule."""

    pipeline: Layouts
    """One layout that has those."""
    config: Ints
    cell: Ints
    """Rows of one cell have the same layers."""
    micro_batches: Ints
    first_layout: Ints
    """Its number in the space. The row's other layouts follow it."""
    layouts: Ints
    correction: Floats
    """The least factor by which whole runs correct its step time."""

    def take(self, rows: Num) -> "Rows":
        return replace(self, **{name: each[rows] for name, each in vars(self).items() if name != "pipeline"})


class _Budget(NamedTuple):
    """What each stage has left for one sub-model's layers. The arrays have shape (stages, rows)."""

    bytes: Floats
    seconds: Floats
    """For one micro-batch."""
    in_flight: Floats


class _Needs(NamedTuple):
    """The least for one layer, each of shape (kinds of layer, rows)."""

    state_bytes: Floats
    input_bytes: Floats
    """What it saves if it is recomputed."""
    saved_bytes: Floats
    peak_bytes: Floats
    seconds: Floats
    recompute_s: Floats


class Pruner:
    def __init__(self, estimator: Estimator, space: Space) -> None:
        self._estimator, self._space, self._workload = estimator, space, space.job.workload
        self.description = description = estimator.corrections.description(self._workload)
        totals, configs = description.before[:, -1], space.parallel_configs
        self._kinds = {
            sub: (
                *description.of(sub, "entry"),
                max(description.of(sub, "body"), key=lambda k: totals[k]),
                *description.of(sub, "head"),
            )
            for sub in submodels(self._workload)
        }
        """Each sub-model's entry, commonest layer and head, as places in `Description.kinds`."""

        self._open = {name: values for name, values in space.details.items() if name != "micro_batch_size"}
        self._sizes = np.array(sorted(space.details["micro_batch_size"]))
        rows, self._layers_of = configs.distinct(*description.dimensions)
        self._cells = configs.take(rows).times(micro_batch_size=self._sizes)
        groups, savers = list(self._all_rows()), space.saver_sets.columns
        most, fewest = ({name: pick(c) for name, c in savers.items()} for pick in (max, min))
        self._memory = self._by_cell(groups, self._layer_memory, most)
        self._state = self._least(configs.with_(**most), self._state_bytes)
        for n, group in enumerate(groups):
            groups[n] = group.take(self.can_reach(group, np.inf))
        self.groups = [self._corrected(rows) for rows in groups if len(rows.cell)]
        """The rows that may fit."""
        self._seconds = self._by_cell(self.groups, self._layer_seconds, fewest)

    def floor_s(self, rows: Rows) -> Floats:
        """The step time with evenly loaded stages, no bubble and no recompute."""
        floor_s: Floats = self._seconds[-1][rows.cell] * rows.micro_batches * rows.correction
        return floor_s / int(rows.pipeline.stages[0])

    def can_reach(self, rows: Rows, step_s: float) -> Mask:
        """Which rows may have a layout that fits and takes at most `step_s`."""
        totals, needs = self.description.before[:, -1], self._needs(rows, step_s)
        found = np.ones(len(rows.cell), bool)
        for submodel, (_, kind, _) in self._kinds.items():
            room = self._room(rows, step_s, needs, submodel)
            found &= (room.sum(0) >= totals[kind]) & (room >= 0).all(0)
        return found

    def admits(self, rows: Rows, step_s: float, stages: Stages) -> Mask:
        """The same for each of the splits that `stages` describes, shape (splits, rows)."""
        counts, needs = stages.contents.layers, self._needs(rows, step_s)
        found = np.ones((stages.index.shape[1], len(rows.cell)), bool)
        for submodel, (_, kind, _) in self._kinds.items():
            room = self._room(rows, step_s, needs, submodel)
            found &= (room[stages.index] >= counts[kind, ..., None]).all(0)
        if self.description.is_hybrid:
            language, (split, row) = next(iter(self._kinds)), np.nonzero(found)
            body, budget = self.description.of(language, "body"), self._budget(rows, step_s, needs, language)
            found[split, row] = _holds(
                _Budget._make(each[stages.index[:, split], row] for each in budget),
                _Needs._make(each[body][:, row] for each in needs),
                counts[body][..., split],
            )
        return found

    def _needs(self, rows: Rows, step_s: float) -> _Needs:
        state_weight, *others, _ = self._estimator.memory.multipliers_
        parameters, activations = np.split(self._memory.take(rows.cell, -1), [4])
        state = state_weight * np.einsum("pkn,kpn->kn", parameters, self._state.take(rows.config, -1))
        # The search for rows that fit comes before any are timed.
        seconds = self._seconds[:-1].take(rows.cell, -1) if step_s < np.inf else np.zeros((2, *state.shape))
        return _Needs(state, *min(others) * activations, *seconds.reshape(2, *state.shape))

    def _budget(self, rows: Rows, step_s: float, needs: _Needs, submodel: SubModel) -> _Budget:
        x, hardware, memory = rows.pipeline, self._estimator.hardware, self._estimator.memory
        schedule, stages, vpp = schedule_of(x), int(x.stages[0]), int(x.vpp[0])
        stage, (entry, _, head) = np.arange(stages)[:, None], self._kinds[submodel]
        usable = hardware.usable_bytes() * _ROUNDING / np.exp(MEMORY_SIGMAS * memory.noise_)
        usable -= memory.multipliers_[-1] * hardware.workspace_mib * 2**20
        # In a pipeline that sub-models share, only its two outer ends have a place that is certain.
        has_entry = (stage == 0) & (stages > 1) & (entry == 0)
        has_head = (stage == schedule.stage_of(stages * vpp - 1, stages)) & (not submodel.vision)
        free = usable - has_entry * needs.state_bytes[entry]
        free -= has_head * (needs.state_bytes[head] + needs.peak_bytes[head])
        free_s: Num = np.inf
        if step_s < np.inf:
            pipeline_s, model_s = step_s * _ROUNDING / rows.correction, self._seconds[-1][rows.cell]
            stage_s = schedule.most_stage_s(pipeline_s, model_s, stages, rows.micro_batches, stage)
            # The stages together must have time for the whole model, whatever kinds of layer it has.
            has_time = (stage_s + 0 * stage).sum(0) >= model_s
            free_s = (stage_s - has_head * needs.seconds[head]) * has_time
        in_flight = schedule.least_depth(stages, vpp, rows.micro_batches, stage)
        return _Budget(*np.broadcast_arrays(free, free_s, in_flight))

    def _room(self, rows: Rows, step_s: float, needs: _Needs, submodel: SubModel) -> Floats:
        """The most layers of the sub-model's commonest kind on each stage: shape (stages, rows)."""
        free, free_s, in_flight = self._budget(rows, step_s, needs, submodel)
        state, layer_input, saved, _, layer_s, recompute_s = (
            each[self._kinds[submodel][1]] for each in needs
        )
        layers = free / (state + in_flight * layer_input)
        if step_s < np.inf:
            spared = in_flight * (saved - layer_input)
            # With just as many layers recomputed as make them fit, time and memory run out together.
            both = (free * recompute_s + free_s * spared) / (
                recompute_s * (state + in_flight * saved) + layer_s * spared
            )
            layers = np.minimum(layers, np.minimum(free_s / layer_s, both))
        stage, own = np.arange(len(free))[:, None], int(rows.pipeline.encoder_pp[0])
        mine = (stage < own if submodel.vision else stage >= own) | (own == 0)
        return np.asarray(np.floor(layers) * mine)

    def _all_rows(self) -> Iterator[Rows]:
        configs = self._space.parallel_configs
        for group in configs.groups(*PIPELINE):
            config, size, first, count = self._space.micro_batch_sizes(group)
            cell = self._layers_of[config] * len(self._sizes) + np.searchsorted(self._sizes, size)
            micro_batches = self._workload.global_batch_size // (configs.dp[config] * size)
            rows = Rows(
                configs.take(group[:1]), config, cell, micro_batches, first, count, np.ones(len(cell))
            )
            for start in range(0, len(cell), _ROWS_AT_ONCE):
                yield rows.take(slice(start, start + _ROWS_AT_ONCE))

    def _least(self, x: Layouts, function: Callable[[Layouts], Floats]) -> Floats:
        """Of a function whose last axis is layouts, over every choice of the details that it reads."""
        variants = x
        for name in columns_read(function):
            variants = variants.times(**{name: self._open[name]}) if name in self._open else variants
        values = function(variants)
        least: Floats = values.reshape(*values.shape[:-1], len(x), -1).min(-1)
        return least

    def _by_cell(
        self, groups: Sequence[Rows], function: Callable[[LayerCosts], Floats], savers: Mapping[str, int]
    ) -> Floats:
        """A table whose last axis is cells, filled in for those that the rows have."""
        used = np.zeros(len(self._cells), bool)
        for rows in groups:
            used[rows.cell] = True
        timing, per_node = self._estimator.timing, self._estimator.hardware.devices_per_node
        cells, table = np.flatnonzero(used), np.zeros(0)
        for start in range(0, len(cells), _CELLS_AT_ONCE):
            part = cells[start : start + _CELLS_AT_ONCE]
            x = self._cells.take(part).with_(**savers)
            # A timing remembers what it has costed, and a large space needs little of that again.
            own = copy(timing) if len(cells) > _CELLS_AT_ONCE else timing
            costs = LayerCosts(own, self.description, x, per_node, self._open)
            values = function(costs).take(costs.row, -1)
            table = table if start else np.zeros((*values.shape[:-1], len(used)))
            table[..., part] = values
        return table

    def _layer_memory(self, costs: LayerCosts) -> Floats:
        """Shape (7, kinds of layer, cells): parameters as `_state_bytes` sorts them, and activations.

        The activations' bytes are the least that a layer saves, what it saves if it is not recomputed, and
        its peak.
        """
        sizes = costs.footprints
        least = sizes.saved_bytes.copy()
        for submodel in filter(self._may_recompute, self._kinds):
            b, body = (
                Builder(submodel.workload, submodel.layouts(costs.layouts)),
                self.description.of(submodel, "body"),
            )
            least[body] = np.minimum(b.hidden * b.element_bytes, least[body])
        frozen = np.array([sizes.frozen_parameters, sizes.frozen_expert_parameters])
        trained = np.array([sizes.parameters, sizes.expert_parameters]) - frozen
        return np.array([*trained, *frozen, least, sizes.saved_bytes, sizes.peak_bytes])

    def _may_recompute(self, submodel: SubModel) -> bool:
        return (
            any(self._space.details["encoder_recompute"])
            if submodel.vision
            else FULL in self._space.details["recompute"]
        )

    def _state_bytes(self, x: Layouts) -> Floats:
        """Of one parameter, shape (kinds of layer, 4, layouts): dense and an expert's, trained and frozen."""
        found = {}
        for submodel in self._kinds:
            own = submodel.layouts(x)
            copies = (own.dp * own.cp, np.maximum(own.expert_dp, 1))
            blocks = (
                parameter_state(self._workload, x, n, trained) for trained in (True, False) for n in copies
            )
            found[submodel] = [block.bytes("persistent") + np.zeros(len(x)) for block in blocks]
        return np.array([found[kind.submodel] for kind in self.description.kinds])

    def _layer_seconds(self, costs: LayerCosts) -> Floats:
        """Each kind of layer's time, then each one's recompute's, and last the whole model's."""
        hardware, totals = self._estimator.hardware, self.description.before[:, -1]
        weights = self._estimator.step_time.multipliers_
        seconds = costs.weighted_seconds(sides(weights))
        if (paired := has_pairs(costs.layouts)).any():
            backward_s = least_paired_s(costs, weights, net_share(hardware, weights)) - seconds[:, FORWARD, 0]
            seconds[:, BACKWARD, 0] = np.where(paired, backward_s, seconds[:, BACKWARD, 0])
        model_s = np.tensordot(totals, seconds.sum(1), 1)
        # The smooth maximum of the device's and the host's time lies above each of its tangents.
        tangent = (model_s / slower_of(model_s[0], model_s[1], hardware)) ** (sharpness(hardware) - 1)
        pass_s = np.einsum("kpsn,sn->kpn", seconds, tangent)
        return np.array([*pass_s.sum(1), *pass_s[:, FORWARD], (model_s * tangent).sum(0)])

    def _corrected(self, rows: Rows) -> Rows:
        predictor = self._estimator.step_time
        if not predictor.n_samples_:
            return rows
        x = self._space.parallel_configs.take(rows.config)
        x = x.with_(micro_batch_size=self._sizes[rows.cell % len(self._sizes)])
        smooth = self._least(x, lambda x: predictor.correction(coordinates(self._workload, x).T))
        return replace(rows, correction=smooth * self._estimator.own_runs(self._workload).time_factors(x))


def _holds(budget: _Budget, needs: _Needs, counts: Floats) -> Mask:
    """Whether every stage may hold its layers. `counts` has shape (kinds of layer, stages, rows)."""
    state, inputs, saved, _, seconds, _ = np.einsum("fkn,kcn->fcn", needs, counts)
    # What does not fit is recomputed, at best in the layers that spare the most for their time.
    lacking = np.maximum(saved - (budget.bytes - state) / np.maximum(budget.in_flight, 1e-9), 0)
    s_per_byte = (needs.recompute_s / np.maximum(needs.saved_bytes - needs.input_bytes, 1)).min(0)
    fits = (state + budget.in_flight * inputs <= budget.bytes) & (
        seconds + lacking * s_per_byte <= budget.seconds
    )
    return np.asarray((fits | ~counts.any(0)).all(0))
