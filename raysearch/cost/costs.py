"""The cost of every stage of some layouts, before whole runs correct it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from raysearch.cost.block import Block
from raysearch.cost.stages import EMBEDDING, HEAD, Stages
from raysearch.cost.terms import LOSS, Floats
from raysearch.cost.timing import Timing
from raysearch.cost.work import BLOCK_DIMENSIONS, describe, stage_boundary, step_end, vocab_part
from raysearch.job import Workload
from raysearch.space.layouts import Ints, Layouts

_BOUNDARY_DIMENSIONS = ("tp", "cp", "pp", "dp", "micro_batch_size", "sequence_parallel", "interleaved")
_STEP_END_DIMENSIONS = (
    *("tp", "cp", "ep", "etp", "dp", "pp", "vpp", "zero_stage", "sequence_parallel"),
    *("first_stage_layers", "last_stage_layers"),
)


@dataclass(frozen=True)
class Shared:
    """Seconds that many layouts have in common: layout i's are `table[row[i]]`."""

    table: Floats
    row: Ints

    def weighted_sums(self, weights: Floats) -> Floats:
        """For each layout, its entries' terms times its weights. `weights` is (layouts, entries)."""
        count, entries = weights.shape
        columns = (self.row[:, None] * entries + np.arange(entries)).ravel()
        table = self.table.reshape(-1, self.table.shape[-1])
        picker = csr_array((weights.ravel(), columns, np.arange(count + 1) * entries), (count, len(table)))
        sums: Floats = picker @ table
        return sums


class Costs:
    """Each part is worked out when first needed, and only once for layouts that share it."""

    def __init__(
        self, timing: Timing, workload: Workload, layouts: Layouts, stages: Stages, devices_per_node: int
    ) -> None:
        self.timing, self.workload, self.layouts, self.stages = timing, workload, layouts, stages
        self.hardware, self.devices_per_node = timing.hardware, devices_per_node
        self.micro_batches = workload.global_batch_size // (layouts.dp * layouts.micro_batch_size)
        rows, self._block_row = layouts.distinct(*BLOCK_DIMENSIONS, "world_size")
        self._distinct = layouts.take(rows)
        self.blocks = describe(workload, self._distinct)

    def per_block(self, name: str) -> Floats:
        """A field of `Block`, shape (blocks, 1, layouts)."""
        table = np.empty((len(self.blocks), len(self._distinct)))
        for row, block in zip(table, self.blocks, strict=True):
            row[:] = getattr(block, name)
        return table.take(self._block_row, 1)[:, None]

    def per_stage(self, name: str) -> Floats:
        """A field of `Block` summed over each stage, shape (columns, layouts)."""
        total: Floats = (self.stages.blocks * self.per_block(name)).sum(0)
        return total

    @cached_property
    def embedding_parameters(self) -> Floats:
        size: Floats = vocab_part(self.workload.model, self.layouts.tp) * self.workload.model.hidden_size
        return size

    @cached_property
    def parameters(self) -> Floats:
        """On one rank of each stage, apart from the routed experts'."""
        model, blocks = self.workload.model, self.stages.blocks
        # Multi-token prediction needs the embedding on the last stage, and a tied one is held only once.
        extra = blocks[HEAD] * (1 - blocks[EMBEDDING]) * (model.mtp_layers > 0 and not model.tied_embeddings)
        spared = blocks[HEAD] * blocks[EMBEDDING] * model.tied_embeddings
        total: Floats = self.per_stage("parameters") + (extra - spared) * self.embedding_parameters
        return total

    @cached_property
    def expert_parameters(self) -> Floats:
        return self.per_stage("expert_parameters")

    @cached_property
    def block_seconds(self) -> Shared:
        """A table of shape (rows, blocks, passes, terms)."""
        table = self._seconds(self.blocks, self._distinct)
        if not self.workload.model.mtp_layers:
            head = table[:, HEAD]
            head[..., LOSS], head[..., :LOSS] = head[..., :LOSS].sum(-1), 0
        return Shared(table, self._block_row)

    @cached_property
    def _boundary(self) -> tuple[Block, Layouts, Ints]:
        rows, row = self.layouts.distinct(*_BOUNDARY_DIMENSIONS)
        x = self.layouts.take(rows)
        return stage_boundary(self.workload, x), x, row

    @cached_property
    def boundary_seconds(self) -> Shared:
        """A table of shape (rows, passes, terms)."""
        block, x, row = self._boundary
        return Shared(self._seconds([block], x)[:, 0], row)

    @cached_property
    def _step_end(self) -> tuple[Sequence[Block], Layouts, Ints]:
        model, blocks = self.workload.model, self.stages.blocks
        rows, row = self.layouts.distinct(*_STEP_END_DIMENSIONS)
        has_copy = (blocks[EMBEDDING] != blocks[HEAD]) & (model.tied_embeddings or model.mtp_layers > 0)
        sizes = (self.parameters, self.expert_parameters, has_copy * self.embedding_parameters)
        x = self.layouts.take(np.tile(rows, len(self.stages.index)))
        return step_end(self.workload, x, *(size[:, rows].ravel() for size in sizes)), x, row

    @cached_property
    def step_end_seconds(self) -> Shared:
        """A table of shape (columns, rows, 3, terms), for reducing, updating and gathering."""
        blocks, x, row = self._step_end
        table = self._seconds(blocks, x)[:, :, 0]
        return Shared(table.reshape(len(self.stages.index), -1, *table.shape[1:]), row)

    def all_work(self) -> list[tuple[Block, Layouts]]:
        """Every block, with the layouts that its arrays run over."""
        ends, x, _ = self._step_end
        return [*((b, self._distinct) for b in self.blocks), self._boundary[:2], *((b, x) for b in ends)]

    def _seconds(self, blocks: Sequence[Block], x: Layouts) -> Floats:
        return self.timing.of(blocks, self.workload.dtype, x.world_size, self.devices_per_node)
