"""MindSpeed-LLM's recompute within latent attention. It stays as the script has it."""

from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.spans import between, discard, repeat, run_again


class MlaZeroMemory(Feature):
    """Latent attention keeps only its input, and runs again up to its output projection."""

    name = "mla_zero_memory"
    spelling = {"mindspeed": "mla-zero-memory"}

    def finish(self, b: Builder, setting: Num) -> None:
        if b.block.named("key and value down"):
            modules = between(b.block, "input norm", "output projection")[1:]
            run_again(b, modules, True, modules[0].inputs)
            discard(b, ["core attention", "absorbed values"], True)


class RecomputeMlaUpProjection(Feature):
    """Latent attention's queries, keys and values are not kept, and are projected from the latents again."""

    name = "mla_recompute_up_projection"
    spelling = {"mindspeed": "recompute-mla-up-proj"}

    def finish(self, b: Builder, setting: Num) -> None:
        if b.block.named("key and value up"):
            # The copies that are padded for the kernel are made afterwards, and stay.
            is_padded = bool(b.options.latent_head_multiple)
            discard(b, () if is_padded else ("query", "key", "value"), True)
            for module in b.block.named("query up", "key and value up", "query rope", "key rope"):
                repeat(module, True)
