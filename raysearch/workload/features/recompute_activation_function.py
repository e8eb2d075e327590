from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver


class RecomputeActivationFunction(Saver):
    """An MLP's activation function runs again in the backward pass, so that its output is not kept."""

    name = "recompute_activation_function"
    spelling = {"mindspeed": "recompute-activation-function"}
    acts_on = ("activation",)

    def transform(self, b: Builder, setting: Num) -> None:
        b.discard_output(setting)


class RecomputeActivationFunctionLayers(LayerCount):
    """On how many of each chunk's layers, after those that are recomputed whole; 0 is all."""

    name, of = "recompute_activation_function_num_layers", "recompute_activation_function"
    spelling = {"mindspeed": "recompute-activation-function-num-layers"}
