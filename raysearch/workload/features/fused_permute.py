from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature


class FusedPermute(Feature):
    """Fused kernels sort tokens to their experts and back."""

    name = "fused_permute"
    spelling = {"megatron": "moe-permute-fusion", "mindspeed": "use-fused-moe-token-permute-and-unpermute"}
    searched = needs_fused_kernels = True
    changes_memory = False
    acts_on = ("permute",)
    rules = (
        Rule(
            lambda w, x: (x.fused_permute == 1) & (w.model.experts is None),
            lambda w, x: "fused token permutation needs a model with experts",
            harmless=True,
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(*self.flags) and bool(args.number("num-experts"))

    def transform(self, b: Builder, setting: Num) -> None:
        route = b.module.operators[0]
        route.calls = route.calls.times(1 - setting)
        rows, _, topk, width = route.shape
        moved = (topk + 1) * rows * width
        b.elementwise(moved / 4, moved / 2, count=6 * setting)
