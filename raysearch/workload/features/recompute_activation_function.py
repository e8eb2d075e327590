from collections.abc import Iterator

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver

_FLAG, _COUNT = "recompute-activation-function", "recompute-activation-function-num-layers"


class RecomputeActivationFunction(Saver):
    """An MLP's activation function runs again in the backward pass, so that its output is not kept."""

    name = "recompute_activation_function"
    spelling = {"mindspeed": _FLAG}
    follows = mindspeed.COUNTED_TOGETHER
    acts_on = ("activation",)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed":
            return
        yield from mindspeed.of_discarded_outputs(self, args)
        yield from mindspeed.not_added_beside(self, args, "use-fused-mlp|swiglu-limit .*")
        if job.workload.model.activation == "geglu":
            yield from mindspeed.not_added(self, args, "GeGLU, which it refuses")
        if job.workload.model.experts:
            beside = mindspeed.at_least("moe_zero_memory")
            yield mindspeed.not_where(self, "moe zero memory, which decides this itself", beside)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(_FLAG) and args.number(_COUNT) != 0

    def transform(self, b: Builder, setting: Num) -> None:
        b.discard_output(setting)


class RecomputeActivationFunctionLayers(LayerCount):
    """On how many of each chunk's layers, after those that are recomputed whole; 0 is all."""

    name, of = "recompute_activation_function_num_layers", "recompute_activation_function"
    spelling = {"mindspeed": _COUNT}
    follows = (of, *mindspeed.COUNTED_TOGETHER)
    rules = (mindspeed.only_with(name, of),)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from mindspeed.of_layer_count(self, job, args)
        if job.framework == "mindspeed":
            yield mindspeed.not_where(self, "recomputed MLPs", mindspeed.at_least("swap_attention", 2))

    def read(self, args: Arguments, layout: Layout) -> int:
        return mindspeed.layers_of_a_chunk(args, _COUNT, layout)
