"""Weight gradients that wait, so that they fill time in which a stage would be idle."""

from raysearch.job import Layout
from raysearch.workload.feature import Feature


class DelayWgradCompute(Feature):
    """Beside the all-to-all overlap, a layer's weight gradients wait, and hide traffic of their own.

    `cost.pairing` counts that. It needs a recent Transformer Engine, so the search never adds it.
    """

    name = "delay_wgrad_compute"
    spelling = {"megatron": "delay-wgrad-compute"}

    def suits(self, layout: Layout) -> bool:
        return bool(layout.setting("a2a_overlap"))
