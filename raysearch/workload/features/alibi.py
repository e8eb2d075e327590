from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.layers.core_attention import CoreAttention


class Alibi(Feature):
    """`--position-embedding-type alibi`: a bias on the attention scores takes the place of RoPE. It is a row
    for each head, or with `--square-alibi-mask` (`alibi=square`) as large as the scores."""

    name = "alibi"
    changes_training = True
    is_switch = False
    also_reads = (
        *("square-alibi-mask", "fill-neg-inf"),
        *("alibi-fusion-attn-type", "alibi-diagonal-opposite"),
    )
    acts_on = ("rope", "core attention")

    def read(self, args: Arguments, layout: Layout) -> str | int:
        if args.get("position-embedding-type") != "alibi":
            return 0
        return "square" if args.has("square-alibi-mask") else "row"

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.kind == "rope":
            b.module.operators, b.module.tensors = [], []
            return
        if b.options.flash_attention:
            # Each layer has its own. Counted for each micro-batch in flight, it errs on the safe side.
            b.save(b.tensor("causal mask", b.workload.seq_length**2, "byte"))
        if b.kept[self.name] == "square":
            core: CoreAttention = b.module.config
            bias = core.heads * b.tokens * b.workload.seq_length
            # All layers share the bias of a micro-batch, and that of one sample from which it was made.
            b.temporary(bias * (1 + 2 / b.x.micro_batch_size), "buffer")
            if b.options.flash_attention:
                # Each layer scales a copy of its own twice, and the kernel reads and keeps that.
                b.elementwise(5 * bias / 2, bias / 2, count=2)
                b.save(b.tensor("attention bias", bias))
