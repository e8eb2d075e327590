"""Words for what layers have. `job.submodels` puts them into the model, and `layers` describes them."""

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.workload.feature import Feature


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

    def read(self, args: Arguments, layout: Layout) -> str | int:
        if args.get("position-embedding-type") != "alibi":
            return 0
        return "square" if args.has("square-alibi-mask") else "row"


class SlidingWindow(Feature):
    """Attention sees only this many tokens before each: `--sliding-window` or `--window-size`. It holds for
    every layer, unless the model says which have a window."""

    name = "sliding_window"
    changes_training = True
    is_switch = False
    also_reads = ("sliding-window", "window-size")

    def read(self, args: Arguments, layout: Layout) -> int:
        if args.has("window-attn-skip-freq"):
            # Only the model can say which layers those are.
            return 0
        before = (args.get("sliding-window") or args.get("window-size") or "").partition(",")[0]
        return int(before) if before.isascii() and before.isdecimal() and len(before) < 8 else 0


class PostNorm(Feature):
    """`--post-norm`: attention's and the MLP's outputs are normed before they join the residual stream."""

    name = "post_norm"
    changes_training = True
    also_reads = ("post-norm",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("post-norm")


class CappedLogits(Feature):
    """`--output-logit-softcapping`: the logits are divided, passed through tanh and multiplied."""

    name = "capped_logits"
    changes_training = True
    also_reads = ("output-logit-softcapping",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("output-logit-softcapping")
