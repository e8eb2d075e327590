"""The cost of every stage of some layouts, before whole runs correct it."""

from functools import cached_property, lru_cache

import numpy as np

from raysearch.cost.layer_costs import LayerCosts
from raysearch.cost.stages import Stages
from raysearch.cost.state import State, state_of
from raysearch.cost.timing import Described, Timing
from raysearch.job import Workload
from raysearch.job.layouts import FULL, Floats, Ints, Layouts, Num, columns_read
from raysearch.job.precision import is_microscaling
from raysearch.job.stages import SPLIT
from raysearch.job.submodels import submodels
from raysearch.workload.boundaries import boundaries
from raysearch.workload.description import Description
from raysearch.workload.features import LAYER_COUNTS
from raysearch.workload.footprint import Footprint
from raysearch.workload.layers.vocabulary import vocab_rows
from raysearch.workload.optimizer import STEP_END, step_end


@lru_cache(maxsize=64)
def _read_by_boundaries(workload: Workload) -> tuple[str, ...]:
    return columns_read(lambda x: boundaries(workload, x))


@lru_cache(maxsize=64)
def _read_by_step_end(workload: Workload) -> tuple[str, ...]:
    return columns_read(lambda x: step_end(workload, x, 1, 1, 1))


class Costs:
    """Each part is worked out when first needed, and only once for layouts that share it.

    Unless they say otherwise, arrays have the shape of `Stages`: (columns, layouts).
    """

    def __init__(
        self,
        timing: Timing,
        description: Description,
        layouts: Layouts,
        devices_per_node: int,
        all_stages: bool,
    ) -> None:
        self.description, workload = description, description.workload
        self.timing, self.workload, self.layouts = timing, workload, layouts
        self.hardware, self.devices_per_node = timing.hardware, devices_per_node
        self.micro_batches: Ints = workload.micro_batches(layouts)
        self.layers = LayerCosts(timing, self.description, layouts, devices_per_node)
        self.layer_counts = [
            each
            for each in LAYER_COUNTS
            if layouts.may_have(each.of)
            and (layouts.may_have(each.name) or (layouts.recompute == FULL).any())
        ]
        """Those whose saver some layers go without."""
        self.stages = Stages(self.description, layouts, all_stages, self.layer_counts)
        self.counts = self.stages.contents.layers
        """Of each kind of layer, shape (kinds, columns, layouts)."""
        language = submodels(workload)[0]
        (entry,), (head,) = (self.description.of(language, role) for role in ("entry", "head"))
        self.has_embedding, self.has_loss = self.counts[entry], self.counts[head]
        self._entry = entry

    @cached_property
    def exempt_layers(self) -> list[LayerCosts]:
        """For each of `layer_counts`, the layers that go without its saver."""
        return [self.layers.capped(each.of, each.otherwise) for each in self.layer_counts]

    @cached_property
    def trains_embedding(self) -> bool:
        return not self.layers.footprints.frozen_parameters[self._entry].any()

    @cached_property
    def footprints(self) -> Footprint:
        """Each field has shape (kinds of layer, layouts)."""
        return Footprint._make(table.take(self.layers.row, 1) for table in self.layers.footprints)

    def per_stage(self, per_layer: Floats) -> Floats:
        """A field of `footprints`, summed over each stage."""
        total: Floats = np.einsum("kcn,kn->cn", self.counts, per_layer)
        return total

    @cached_property
    def embedding_parameters(self) -> Floats:
        size: Floats = vocab_rows(self.workload.model, self.layouts.tp) * self.workload.model.hidden_size
        return size

    @cached_property
    def parameters(self) -> tuple[Floats, Floats]:
        """On one rank: all but the routed experts', and the routed experts'."""
        dense = self.per_stage(self.footprints.parameters) + self._embedding_copies
        return dense, self.per_stage(self.footprints.expert_parameters)

    @cached_property
    def trained_parameters(self) -> tuple[Floats, Floats]:
        if not self.has_frozen_parameters:
            return self.parameters
        (dense, experts), sizes = self.parameters, self.footprints
        frozen = self.per_stage(sizes.frozen_parameters) + self._embedding_copies * (
            not self.trains_embedding
        )
        return dense - frozen, experts - self.per_stage(sizes.frozen_expert_parameters)

    @cached_property
    def state(self) -> State:
        x, replicas = self.layouts, self.layouts.dp * self.layouts.cp
        if self.workload.model.vision:
            replicas = np.where(self.stages.index < x.encoder_pp, x.encoder_dp, replicas)
        counts: dict[bool, Num] = {True: self.trained_parameters}
        if self.has_frozen_parameters:
            counts[False] = np.subtract(self.parameters, self.trained_parameters)
        state = state_of(self.workload, x, replicas, counts)
        if not self.workload.is_narrow:
            return state
        unneeded = self.footprints.transposed_bytes * is_microscaling(self.hardware)
        return state.with_weight_copies(self.per_stage(self.footprints.weight_copies_bytes - unneeded))

    @property
    def has_frozen_parameters(self) -> bool:
        sizes = self.layers.footprints
        return bool(sizes.frozen_parameters.any() or sizes.frozen_expert_parameters.any())

    @property
    def _embedding_copies(self) -> Num:
        """A tied embedding is held only once, and multi-token prediction needs one on the last stage."""
        model = self.workload.model
        if model.tied_embeddings:
            return -self.has_loss * self.has_embedding * self.embedding_parameters
        return self.has_loss * (1 - self.has_embedding) * self.embedding_parameters if model.mtp_layers else 0

    @cached_property
    def boundaries(self) -> tuple[list[Described], Ints]:
        """A block for each kind of boundary, and each layout's row in them."""
        names = _read_by_boundaries(self.workload)
        rows, row = self.layouts.distinct(*names, "world_size")
        x = self.layouts.take(rows)
        return [Described(block, x.world_size) for block in boundaries(self.workload, x)], row

    @cached_property
    def boundary_seconds(self) -> Floats:
        """Shape (kinds of boundary, passes, terms, rows)."""
        return np.array(self.timing.of(self.boundaries[0], self.devices_per_node))

    @cached_property
    def step_end(self) -> tuple[list[Described], Ints]:
        """A block for each part of STEP_END, over (columns, rows) flattened, and each layout's row."""
        workload, model, index = self.workload, self.workload.model, self.stages.index
        names = _read_by_step_end(workload)
        rows, row = self.layouts.distinct(
            *names, "vpp", "dualpipev", *SPLIT, "encoder_pp", "encoder_tp", "encoder_dp"
        )
        shares = (model.tied_embeddings or model.mtp_layers > 0) and self.trains_embedding
        shared = (self.has_embedding != self.has_loss) * shares * self.embedding_parameters
        x = self.layouts.take(np.tile(rows, len(index)))
        if model.vision:
            x = x.of_encoder(1, where=index[:, rows].ravel() < x.encoder_pp)
        block = step_end(workload, x, *(size[:, rows].ravel() for size in (*self.trained_parameters, shared)))
        return [Described(block.named(name), x.world_size) for name in STEP_END], row

    @cached_property
    def step_end_seconds(self) -> Floats:
        """Shape (parts of STEP_END, terms, columns, rows)."""
        tables = np.array([table[0] for table in self.timing.of(self.step_end[0], self.devices_per_node)])
        return tables.reshape(*tables.shape[:2], len(self.stages.index), -1)

    def all_work(self) -> list[Described]:
        return [*self.layers.sublayers, *self.boundaries[0], *self.step_end[0]]
