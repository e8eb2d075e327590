"""Kinds of training after pretraining."""

import numpy as np

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.workload.block import Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature


def _padding_mask(b: Builder) -> None:
    """MindSpeed-LLM masks the padding with a byte for each pair of tokens, which all layers share."""
    if b.npu and "packed" not in b.kept and not b.options.dense_mask:
        pairs = b.tokens**2 * b.x.cp / b.x.micro_batch_size
        b.save(b.tensor("padding mask", pairs, "byte"), b.module.kind == "embedding" or b.x.pp > 1)


class Sft(Feature):
    """Supervised fine-tuning. The work is pretraining's, since a prompt is left out only of the loss."""

    name = "sft"
    changes_training = True
    acts_on = ("embedding", "cross entropy")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has("sft") or args.get("stage") == "sft"

    def transform(self, b: Builder, setting: Num) -> None:
        _padding_mask(b)


class Dpo(Feature):
    """Each sample is a chosen and a rejected sequence, and a frozen copy of the model reads both as well."""

    name = "dpo"
    changes_training = True
    also_reads = ("dpo-beta", "dpo-loss-type", "dpo-label-smoothing", "pref-ftx", "ref-model")
    acts_on = ("embedding", "cross entropy", "model state")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.get("stage") == "dpo"

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.kind == "model state":
            b.module.tensors.append(Tensor("reference weights", 1, b.workload.dtype, "persistent"))
            return
        if b.module.kind == "cross entropy":
            # Copies of the logits in fp32, as the allocator shows them. With tp the log-softmax is unfused.
            wide = b.module.inputs[0].elements * 4 / b.element_bytes
            b.temporary(wide * np.where(b.tp > 1, 5, 3))
        _padding_mask(b)

    def finish(self, b: Builder, setting: Num) -> None:
        if b.block[0].kind not in ("model state", "reduce gradients"):
            # Unlike the forward pass, the reference's is not repeated when a whole layer is recomputed.
            for work in (work for module in b.block for work in module.work):
                work.calls = work.calls._replace(recompute=work.calls.recompute + work.calls.forward)


class FreezeAllLayers(Feature):
    """Nothing is trained, and only the forward pass runs, as when a teacher's logits are stored."""

    name = "freeze_all_layers"
    spelling = {"megatron": "freeze-all-layers"}
    changes_training = True
    acts_on = ("cross entropy",)

    def transform(self, b: Builder, setting: Num) -> None:
        (logits,) = b.module.inputs
        b.temporary(logits.elements * (1 + 4 / b.element_bytes), "forward only")
