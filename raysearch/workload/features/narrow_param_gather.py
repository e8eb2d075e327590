from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.job.precision import NARROW_BYTES
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.fsdp import replica_group, shard_groups
from raysearch.workload.features.precision import GATHERS, REUSED_BUFFER, gather_flags, recipe_in
from raysearch.workload.narrow_linear import stream, weight_elements
from raysearch.workload.recipes import recipe_of
from raysearch.workload.sharding import strategy_of


class NarrowParamGather(Feature):
    """The linear layers' weights are kept only in FP8 or FP4, and gathered so. MXFP8's travel in 16 bits."""

    name = "narrow_param_gather"
    changes_training = True
    also_reads = (*GATHERS, REUSED_BUFFER)
    acts_on = ("gather weights",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        # Megatron switches it off beside FSDP2.
        return args.has(*GATHERS) and bool(recipe_in(args)) and not args.has("use-torch-fsdp2")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if not layout.setting(self.name):
            return {}
        return gather_flags(workload.precision, framework == "megatron") | {"use-distributed-optimizer": True}

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if not (args.has(*GATHERS) or strategy_of(job.workload)):
            yield Limit(quantity="zero_stage", least=1, because="gathering narrow weights needs ZeRO-1")

    def transform(self, b: Builder, setting: Num) -> None:
        if b.workload.precision not in NARROW_BYTES or b.workload.precision == "mxfp8":
            return
        # Each stage is taken to have an embedding or an output layer, as the slowest ones do.
        tables = 1 + (b.x.pp == 1) * (not b.model.tied_embeddings)
        wide = tables * b.model.padded_vocab_size(b.tp) / b.tp * b.model.hidden_size
        saved = 1 - NARROW_BYTES[b.workload.precision] / b.element_bytes
        for call in b.module.collectives:
            narrow = np.maximum(call.payload.elements - wide, 0)
            call.payload = replace(call.payload, elements=call.payload.elements - saved * narrow)
            # Only the first has the dense weights.
            wide = 0

    def finish(self, b: Builder, setting: Num) -> None:
        """After FSDP has added its gathers."""
        strategy = strategy_of(b.workload)
        is_sharded = bool(strategy and strategy.stage == 3)
        gathers = [
            call for call in b.block.named("gather and scatter").collectives if call.kind == "all_gather"
        ]
        for module in b.block:
            copies = [each for each in module.tensors if each.name.startswith("narrow weights")]
            if not copies:
                continue
            b.module, elements = module, weight_elements(module)
            module.tensors.append(dropped := Tensor("weights", -elements, b.workload.dtype, "persistent"))
            if not is_sharded:
                continue
            shards = np.maximum(shard_groups(b, replica_group(b, module.kind == "expert linear"))[0].size, 1)
            for tensor in (*copies, dropped):
                tensor.elements = tensor.elements / shards
            if recipe_of(b.workload).scales_tensors:
                # The transposed copy is made for each backward pass, and freed.
                copies[1].elements = 0
                stream(b, 2 * elements, Calls(input_gradient=1), "transposed")
            # A block's narrow weights are all dense or all experts', which have the later gather.
            for call in gathers[-1:] if module.kind == "expert linear" else gathers[:1]:
                saved = 1 - NARROW_BYTES[b.workload.precision] / b.element_bytes
                call.payload.elements = call.payload.elements - saved * elements
