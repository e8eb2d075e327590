"""Rules out layouts by bounds that hold whatever their split of the layers and their other details.

A row here is a parallel config with one micro-batch size. Its layers get the least time and the least memory
that any choice of the remaining details and of savers gives them. Each stage then has room for only so many
layers, within its memory and within a step time. If the model does not fit into that room, no layout of the
row does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raysearch.cost.critical_path import sharpness, sides, slower_of
from raysearch.cost.estimator import MEMORY_SIGMAS, Estimator, coordinates
from raysearch.cost.layer_costs import LayerCosts
from raysearch.cost.pairing import least_paired_s, net_share
from raysearch.cost.timing import BACKWARD, FORWARD
from raysearch.job.layouts import FULL, Floats, Ints, Layouts, Mask, Num, columns_read
from raysearch.job.submodels import SubModel, submodels
from raysearch.schedules import PIPELINE, schedule_of
from raysearch.schedules.paired import has_pairs
from raysearch.space.legal import Space
from raysearch.workload.builder import Builder
from raysearch.workload.description import describe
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


class Pruner:
    def __init__(self, estimator: Estimator, space: Space) -> None:
        self._estimator, self._space, self._workload = estimator, space, space.job.workload
        self._description = description = describe(self._workload)
        totals, configs = description.before[:, -1], space.parallel_configs
        self.kinds = {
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
        fitting = [rows.take(self.can_reach(rows, np.inf)) for rows in groups]
        self.groups = [self._corrected(rows) for rows in fitting if len(rows.cell)]
        """The rows that may fit."""
        self._seconds = self._by_cell(self.groups or groups, self._layer_seconds, fewest)

    def floor_s(self, rows: Rows) -> Floats:
        """The step time with evenly loaded stages, no bubble and no recompute."""
        floor_s: Floats = self._seconds[-1][rows.cell] * rows.micro_batches * rows.correction
        return floor_s / int(rows.pipeline.stages[0])

    def can_reach(self, rows: Rows, step_s: float) -> Mask:
        """Which rows may have a layout that fits and takes at most `step_s`."""
        totals = self._description.before[:, -1]
        rooms = zip(self.room(rows, step_s), self.kinds.values(), strict=True)
        return np.asarray(np.all([(r.sum(0) >= totals[k]) & (r >= 0).all(0) for r, (_, k, _) in rooms], 0))

    def room(self, rows: Rows, step_s: float) -> Iterator[Floats]:
        """For each sub-model, the most layers of its commonest kind on each stage: shape (stages, rows)."""
        x, hardware = rows.pipeline, self._estimator.hardware
        schedule, stages, vpp, own = schedule_of(x), int(x.stages[0]), int(x.vpp[0]), int(x.encoder_pp[0])
        stage = np.arange(stages)[:, None]
        state_weight, *others, workspace_weight = self._estimator.memory.multipliers_
        usable = hardware.usable_bytes() * _ROUNDING / np.exp(MEMORY_SIGMAS * self._estimator.memory.noise_)
        usable -= workspace_weight * hardware.workspace_mib * 2**20
        in_flight = schedule.least_depth(stages, vpp, rows.micro_batches, stage)
        if step_s < np.inf:
            pipeline_s = step_s * _ROUNDING / rows.correction
            stage_s = schedule.most_stage_s(
                pipeline_s, self._seconds[-1][rows.cell], stages, rows.micro_batches, stage
            )
        for n, submodel in enumerate(self.kinds):
            mine = (stage < own if submodel.vision else stage >= own) | (own == 0)
            *parameters, activations = self._memory[n].take(rows.cell, -1)
            per_parameter = state_weight * self._state[n].take(rows.config, -1)
            entry_state, state, head_state = np.einsum("pkn,pn->kn", parameters, per_parameter)
            layer_input, saved, head_peak = min(others) * activations
            # In a pipeline that sub-models share, only its two outer ends have a place that is certain.
            has_entry = (stage == 0) & (stages > 1) & (n == len(self.kinds) - 1)
            has_head = (stage == schedule.stage_of(stages * vpp - 1, stages)) & (n == 0)
            free = usable - has_entry * entry_state - has_head * (head_state + head_peak)
            layers = free / (state + in_flight * layer_input)
            if step_s < np.inf:
                layer_s, recompute_s, head_s = self._seconds[3 * n : 3 * n + 3].take(rows.cell, -1)
                free_s, spared = stage_s - has_head * head_s, in_flight * (saved - layer_input)
                # With just as many layers recomputed as make them fit, time and memory run out together.
                both = (free * recompute_s + free_s * spared) / (
                    recompute_s * (state + in_flight * saved) + layer_s * spared
                )
                layers = np.minimum(layers, np.minimum(free_s / layer_s, both))
                # The stages together must have time for the whole model, whatever kinds of layer it has.
                layers *= (stage_s + 0 * stage).sum(0) >= self._seconds[-1][rows.cell]
            yield np.floor(layers) * mine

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
        cells, tables = np.flatnonzero(used), []
        for part in np.array_split(cells, 1 + len(cells) // _CELLS_AT_ONCE):
            x = self._cells.take(part).with_(**savers)
            costs = LayerCosts(timing, self._description, x, per_node, self._open)
            tables.append(function(costs).take(costs.row, -1))
        return np.asarray(np.concatenate(tables, -1).take(used.cumsum() - 1, -1))

    def _layer_memory(self, costs: LayerCosts) -> Floats:
        """Shape (sub-models, 5, 3, cells): parameters as `_state_bytes` sorts them, and activations.

        Parameters are the entry's, a layer's and the head's. The activations' bytes are the least that a
        layer saves, what it saves if it is not recomputed, and the head's peak.
        """
        sizes, found = costs.footprints, []
        for submodel, (entry, layer, head) in self.kinds.items():
            b = Builder(submodel.workload, submodel.layouts(costs.layouts))
            saved = sizes.saved_bytes[layer]
            least = np.minimum(b.hidden * b.element_bytes, saved) if self._may_recompute(submodel) else saved
            frozen = np.array([sizes.frozen_parameters, sizes.frozen_expert_parameters])
            trained = np.array([sizes.parameters, sizes.expert_parameters]) - frozen
            parameters = np.concatenate([trained, frozen])[:, [entry, layer, head]]
            found.append([*parameters, [least, saved, sizes.peak_bytes[head]]])
        return np.array(found)

    def _may_recompute(self, submodel: SubModel) -> bool:
        return (
            any(self._space.details["encoder_recompute"])
            if submodel.vision
            else FULL in self._space.details["recompute"]
        )

    def _state_bytes(self, x: Layouts) -> Floats:
        """Of one parameter, shape (sub-models, 4, layouts): dense and an expert's, trained and frozen."""
        found = []
        for own in (submodel.layouts(x) for submodel in self.kinds):
            copies = (own.dp * own.cp, np.maximum(own.expert_dp, 1))
            blocks = (
                parameter_state(self._workload, x, n, trained) for trained in (True, False) for n in copies
            )
            found.append([block.bytes("persistent") + np.zeros(len(x)) for block in blocks])
        return np.array(found)

    def _layer_seconds(self, costs: LayerCosts) -> Floats:
        """For each sub-model a layer's time, its recompute's and the head's, and last the whole model's."""
        hardware, totals = self._estimator.hardware, self._description.before[:, -1]
        weights = self._estimator.step_time.multipliers_
        seconds = costs.weighted_seconds(sides(weights))
        if (paired := has_pairs(costs.layouts)).any():
            backward_s = least_paired_s(costs, weights, net_share(hardware, weights)) - seconds[:, FORWARD, 0]
            seconds[:, BACKWARD, 0] = np.where(paired, backward_s, seconds[:, BACKWARD, 0])
        model_s = np.tensordot(totals, seconds.sum(1), 1)
        # The smooth maximum of the device's and the host's time lies above each of its tangents.
        tangent = (model_s / slower_of(model_s[0], model_s[1], hardware)) ** (sharpness(hardware) - 1)
        pass_s = np.einsum("kpsn,sn->kpn", seconds, tangent)
        found = [
            each
            for _, k, head in self.kinds.values()
            for each in (pass_s[k].sum(0), pass_s[k, FORWARD], pass_s[head].sum(0))
        ]
        return np.array([*found, (model_s * tangent).sum(0)])

    def _corrected(self, rows: Rows) -> Rows:
        predictor = self._estimator.step_time
        if not predictor.n_samples_:
            return rows
        x = self._space.parallel_configs.take(rows.config)
        x = x.with_(micro_batch_size=self._sizes[rows.cell % len(self._sizes)])
        smooth = self._least(x, lambda x: predictor.correction(coordinates(self._workload, x).T))
        return replace(rows, correction=smooth * self._estimator.own_runs(self._workload).time_factors(x))
