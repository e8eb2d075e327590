"""Kinds of training after pretraining."""

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature


class Sft(Feature):
    """Supervised fine-tuning. The work is pretraining's, since a prompt is left out only of the loss."""

    name = "sft"
    changes_training = True

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("sft") or args.get("stage") == "sft"


class FreezeAllLayers(Feature):
    """Nothing is trained, and only the forward pass runs, as when a teacher's logits are stored."""

    name = "freeze_all_layers"
    spelling = {"megatron": "freeze-all-layers"}
    changes_training = True
    acts_on = ("cross entropy",)

    def transform(self, b: Builder, setting: Num) -> None:
        (logits,) = b.module.inputs
        b.temporary(logits.elements * (1 + 4 / b.element_bytes), "forward only")
