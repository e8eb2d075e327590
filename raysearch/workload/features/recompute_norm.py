from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver


class RecomputeNorm(Saver):
    """The norms before attention and the MLP run again in the backward pass, so their output is not kept."""

    name = "recompute_norm"
    spelling = {"mindspeed": "recompute-norm"}
    acts_on = ("norm",)

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.name in ("input norm", "pre-mlp norm"):
            b.discard_output(setting)


class RecomputeNormLayers(LayerCount):
    """On how many of each chunk's layers, after those that are recomputed whole; 0 is all."""

    name, of = "recompute_norm_num_layers", "recompute_norm"
    spelling = {"mindspeed": "recompute-norm-num-layers"}
