"""What Gemma 2 and Grok add to the usual layers."""

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.layers.vocabulary import vocab_rows


class PostNorm(Feature):
    """`--post-norm`: attention's and the MLP's outputs are normed before they join the residual stream."""

    name = "post_norm"
    changes_training = True
    also_reads = ("post-norm",)
    acts_on = ("other",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("post-norm")

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.name != "residual":
            return
        unfused = b.model.norm == "rms" and b.npu and not b.npu.rms_norm
        kind = "unfused_rms_norm" if unfused else f"{b.model.norm}_norm"
        b.operator(kind, (b.own_tokens, b.model.hidden_size))
        b.save(b.tensor("post norm input", b.hidden))
        b.save(b.tensor("post norm input in fp32", b.hidden, "fp32"), bool(unfused))


class CappedLogits(Feature):
    """`--output-logit-softcapping`: the logits are divided, passed through tanh and multiplied."""

    name = "capped_logits"
    changes_training = True
    also_reads = ("output-logit-softcapping",)
    acts_on = ("cross entropy",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("output-logit-softcapping")

    def transform(self, b: Builder, setting: Num) -> None:
        logits = b.tokens * vocab_rows(b.model, b.tp)
        b.elementwise(2 * logits, 7 / 3 * logits, count=3)
        b.module.tensors.insert(0, b.tensor("tanh of the logits", logits))
