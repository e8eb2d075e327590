"""A language model's two ends: the embedding, and the output layer with the loss."""

from dataclasses import dataclass

from raysearch.job import Model
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.layers.soft_capping import soft_cap
from raysearch.workload.modules import column_linear, dropout, norm

_LONGEST_NPU_ROW = 65_535


def vocab_rows(model: Model, tp: Num) -> Num:
    """Of the embedding, on one rank."""
    return model.padded_vocab_size(tp) / tp


@dataclass(frozen=True)
class Embedding:
    owns_weight: bool = True

    def __call__(self, b: Builder) -> None:
        b.begin("embedding", "embedding")
        width, vocab = b.model.hidden_size, vocab_rows(b.model, b.tp)
        whole, calls = b.tensor("embedding", b.tokens * width), Calls(1, weight_gradient=int(b.trained))
        b.operator("embedding", (b.tokens, vocab, width), calls)
        gradient = b.weight(vocab * width) if self.owns_weight else b.accumulate(vocab * width)
        b.temporary(gradient + whole.elements)
        if positions := b.model.learned_positions:
            b.operator("embedding", (b.tokens, positions, width), calls)
            b.weight(positions * width)
        b.elementwise(2 * whole.elements, 2 * whole.elements)
        if b.model.vision:
            # The image tokens take their places.
            b.elementwise(2 * whole.elements, 2 * whole.elements * b.trained)
        # With learned positions or images the sum is reduced whole, and only then split along the sequence.
        scatters = b.sp * (not positions and not b.model.vision)
        b.collective("all_reduce", b.tp_group, whole, Calls(forward=1 - scatters))
        b.collective("reduce_scatter", b.tp_group, whole, Calls(forward=scatters))
        b.collective("all_gather", b.tp_group, whole, Calls(input_gradient=b.sp))
        b.save(b.tensor("tokens and positions", 16 * b.tokens, "byte"))
        dropout(b)


@dataclass(frozen=True)
class Loss:
    owns_weight: bool = True

    def __call__(self, b: Builder) -> None:
        width, vocab = b.model.hidden_size, vocab_rows(b.model, b.tp)
        normed = norm(b, "final norm", b.own_tokens, width)
        logits = column_linear(b, "output layer", normed, width, vocab, self.owns_weight)
        if b.npu:
            # The backward products rearrange rows that are too long, and read them several times.
            b.elementwise(0, 4 * logits.elements, count=2 * (vocab > _LONGEST_NPU_ROW))
        b.begin("cross entropy", "cross entropy", logits)
        if b.model.capped_logits:
            soft_cap(b, "logits", logits.elements)
            b.temporary(2 * logits.elements)
        fused, compiled = b.options.fused_cross_entropy, b.options.compiled_cross_entropy
        if fused:
            b.elementwise(3 * logits.elements, 2 * logits.elements)
            b.save(logits)
            b.temporary(0)
        else:
            wide = logits.elements * 4 / b.element_bytes
            # torch.compile does not update the softmax by an index in place, but in a copy. MindSpeed
            # switches the compiler off.
            copy = wide * (compiled and not b.npu)
            if compiled:
                b.elementwise(logits.elements + 5 * wide, logits.elements + 2 * wide + 2 * copy)
            else:
                b.operator("cross_entropy", (b.tokens, vocab))
            b.save(b.tensor("softmax", logits.elements, "fp32"))
            # In half precision the logits, or their gradient, lie beside the softmax.
            b.temporary(logits.elements * (b.element_bytes < 4) + copy)
        sums = b.tensor("sums", b.tokens, "fp32")
        b.collective("all_reduce", b.tp_group, sums, Calls(2 if fused or compiled else 3))


def mtp_projection(b: Builder) -> None:
    """Multi-token prediction joins the next token's embedding to the hidden state."""
    width = b.model.hidden_size
    for name in ("embedding norm", "hidden norm"):
        norm(b, name, b.own_tokens, width)
    column_linear(b, "mtp projection", b.tensor("joined", 2 * b.hidden), 2 * width, width / b.tp)
    b.begin("mtp gather")
    b.collective("all_gather", b.tp_group, b.tensor("projection", b.tokens * width), Calls(1, b.sp))
