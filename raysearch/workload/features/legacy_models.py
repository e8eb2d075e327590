from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.layers.core_attention import CoreAttention


class LegacyModels(Feature):
    """`--use-legacy-models`: the layers from before megatron-core copy more around flash attention."""

    # It has no spelling, so that the flag is still named among those that are not modelled in full.
    name = "legacy_models"
    acts_on = ("core attention",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("use-legacy-models")

    def transform(self, b: Builder, setting: Num) -> None:
        """Keys and values are repeated for every head. They, the queries and the output are transposed."""
        core: CoreAttention = b.module.config
        size, copies = b.tokens * core.heads * core.width, 4 + 2 * (core.heads > core.kv_heads)
        b.elementwise(2 * size, 2 * size, count=copies * b.options.flash_attention)
