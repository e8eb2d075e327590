from collections.abc import Iterator

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver

_FLAG, _COUNT = "recompute-norm", "recompute-norm-num-layers"
# It gives each layer a forward pass of its own, which would silently leave out the scaling, fails on the
# tokens that MTP hands to a layer, and knows only some of Transformer Engine's fused norms.
_NOT_IN_ITS_FORWARD = r"scale-depth .*|transformer-impl transformer_engine"


class RecomputeNorm(Saver):
    """The norms before attention and the MLP run again in the backward pass, so their output is not kept."""

    name = "recompute_norm"
    spelling = {"mindspeed": _FLAG}
    follows = mindspeed.COUNTED_TOGETHER
    acts_on = ("norm",)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed":
            return
        yield from mindspeed.of_discarded_outputs(self, args)
        yield from mindspeed.not_added_beside(self, args, _NOT_IN_ITS_FORWARD)
        if job.workload.model.mtp_layers:
            yield from mindspeed.not_added(self, args, "multi-token prediction")
        # It would free the norm's output while that is on its way to the host.
        yield mindspeed.not_where(self, "swapped attention", mindspeed.at_least("swap_attention"))

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(_FLAG) and args.number(_COUNT) != 0

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.name in ("input norm", "pre-mlp norm"):
            b.discard_output(setting)


class RecomputeNormLayers(LayerCount):
    """On how many of each chunk's layers, after those that are recomputed whole; 0 is all."""

    name, of = "recompute_norm_num_layers", "recompute_norm"
    spelling = {"mindspeed": _COUNT}
    follows = mindspeed.COUNTED_TOGETHER
    rules = (mindspeed.only_with(name, of),)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        return mindspeed.of_layer_count(self, job, args)

    def read(self, args: Arguments, layout: Layout) -> int:
        return mindspeed.layers_of_a_chunk(args, _COUNT, layout)
