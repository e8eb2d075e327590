"""What the delta net and Mamba share. Both carry a state along the sequence, a chunk of tokens at a time."""

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Group, Tensor
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.modules import column_linear

INPUT = "mixer input"
_USUAL_CHUNK = {"delta_net": 64, "mamba": 128}


def chunk_size(b: Builder, mixer: str) -> int:
    return int(b.kept.get("chunk_size", _USUAL_CHUNK[mixer]))


def chunks_of_a_sequence(b: Builder, chunk: int) -> Num:
    """The last is padded. A rank sees whole sequences, whatever cp is."""
    return np.ceil(b.tokens * b.x.cp / b.x.micro_batch_size / chunk)


def input_projection(b: Builder, normed: Tensor, size: int) -> Tensor:
    # Neither of a mixer's two projections ever has a bias.
    b.model = b.model.model_copy(update={"linear_bias": False})
    if b.npu:
        # MindSpeed-LLM builds these layers from Megatron's local ones, which have no narrow products.
        b.kept.pop("precision", None)
    return column_linear(b, INPUT, normed, b.model.hidden_size, size / b.tp)


def trade_tokens_for_heads(b: Builder, elements: Num, pieces: int = 1) -> None:
    """Or back. Under cp a rank runs some of the heads over the whole sequence, in its natural order."""
    group, is_split = Group("cp", b.x.cp, b.tp), b.x.cp > 1
    b.collective(
        "all_to_all", group, b.tensor("heads", elements / pieces), BOTH_PASSES.times(pieces * is_split)
    )
    b.elementwise(2 * elements, 2 * elements, count=3 * is_split)


def convolution(b: Builder, size: Num, fused: bool) -> None:
    """Causal, by channel, with SiLU after it. The backward pass reads it twice, for input and weights."""
    if fused:
        b.elementwise(2 * size, 3 * size)
        return
    b.elementwise(2 * size, 3 * size, count=3)
    b.save(b.tensor("convolution", size))
