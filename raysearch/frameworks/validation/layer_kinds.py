"""The frameworks' checks of a layout against the kinds of layer."""

from collections.abc import Iterator

from raysearch.frameworks.hybrid import is_hybrid, needs_hybrid_stack
from raysearch.frameworks.validation import check as c
from raysearch.frameworks.validation.check import Check, Training, before, condition, needs

_HYBRID = "a hybrid stack"
_EVEN = condition("equal stages", "first_stage_layers", most=0)
_NOT_LISTED = condition("equal stages between its two ends", "listed_stages", most=0)
_NOT_SELECTIVE = condition("selective recompute off", "selective", most=0)


def _of_hybrid_stack(t: Training) -> Iterator[Check]:
    if t.version.framework == "mindspeed":
        # It would ignore the flags of an uneven split, and leave out the layers that are left over.
        yield from needs(_HYBRID, _EVEN, c.NOT_INTERLEAVED)
        if any(kind.mixer != "mamba" for kind in t.workload.model.layer_kinds):
            # Its checkpoints would hand a transformer layer's pair of outputs to the next layer.
            yield from needs(f"{_HYBRID} with attention or MLPs", c.NOT_FULL_RECOMPUTE)
        return
    yield from needs(_HYBRID, c.NOT_INTERLEAVED, _NOT_LISTED, releases=before(17))
    yield from needs(_HYBRID, _EVEN, c.NO_CP, releases=before(13))


def checks(t: Training) -> Iterator[Check]:
    model, is_mindspeed = t.workload.model, t.version.framework == "mindspeed"
    if is_hybrid(t.args) or needs_hybrid_stack(model):
        yield from _of_hybrid_stack(t)
    if model.attention_gate and not is_mindspeed:
        # Above them a rank takes its part of the queries, but all of the gate.
        groups = condition(f"tp to divide the {model.kv_heads} query groups", "tp", divides=model.kv_heads)
        yield from needs("gated attention", groups, releases=before(17))
    if model.delta_net and is_mindspeed:
        yield from needs("MindSpeed-LLM's gated delta net", c.NO_TP, c.NO_CP)
    elif model.delta_net:
        yield from needs("the gated delta net", c.NO_CP, releases=before(17))
    if model.sparse_attention and not is_mindspeed:
        # Its checkpoint does not pass on the indexer's inputs.
        yield from needs("sparse attention", c.NO_CP, _NOT_SELECTIVE, releases=before(17))
    if any(kind.mixer == "sparse_shared" for kind in model.layer_kinds):
        words = "each chunk to start with a layer that has one"
        yield from needs("sharing an indexer", condition(words, "chunks_without_indexer", most=0))
