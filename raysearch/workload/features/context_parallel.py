from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule, beside
from raysearch.job.layout import WORDS
from raysearch.job.layouts import Layouts, Mask, Num
from raysearch.workload.block import Calls, Group
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.feature import Feature
from raysearch.workload.layers.core_attention import CoreAttention
from raysearch.workload.layers.sparse_attention import has_kernel

ALL_GATHER, RING, ULYSSES = map(WORDS["cp_method"].index, ("all_gather", "ring", "ulysses"))
_VALUES = {
    "megatron": {"all_gather": "all_gather", "ring": "p2p", "ulysses": "a2a"},
    "mindspeed": {
        "all_gather": "kvallgather_cp_algo",
        "ring": "megatron_cp_algo",
        "ulysses": "ulysses_cp_algo",
    },
}
HYBRID = {"megatron": "a2a+p2p", "mindspeed": "hybrid_cp_algo"}
"""A ring whose members are groups that use Ulysses."""
_METHODS = {"allgather": "all_gather"} | {
    v: method for each in _VALUES.values() for method, v in each.items()
}
# Without it a ring's sends and receives share one group, and so wait for each other.
_SEND_RECV_OVERLAP = "use-cp-send-recv-overlap"


class Spread(NamedTuple):
    """How attention crosses the ranks that share a sequence."""

    method: Num
    ranks: Group
    ulysses: Num
    """How many neighbours trade their tokens for heads. The method acts between such groups."""
    window: Num = 1
    """Above 1, a ring is an outer one of inner rings of this size."""
    heads_of: Num = 1
    """Each rank has the heads of this many tensor-parallel ranks, and that much less of the sequence."""


def ulysses_ranks(x: Layouts) -> Num:
    return np.where(x.cp_method == ULYSSES, x.cp, np.maximum(x.column("ulysses_degree_in_cp"), 1))


def _too_few_query_groups(w: Workload, x: Layouts) -> Num:
    """MindSpeed then repeats them for every attention head."""
    ranks, is_mindspeed = x.tp * ulysses_ranks(x), w.stack.npu_kernels is not None and w.stack.fused_kernels
    repeats = (ranks > w.model.kv_heads) & is_mindspeed
    return (ulysses_ranks(x) > 1) & (w.model.kv_heads % ranks != 0) & ~repeats


def _ulysses_needs(x: Layout, heads: str) -> str:
    degree = x.setting("ulysses_degree_in_cp")
    ranks = f"ulysses_degree_in_cp={degree}" if degree else f"cp={x.cp}"
    return f"Ulysses needs tp={x.tp} x {ranks} to divide the {heads}"


def _method_of_sparse_attention(w: Workload) -> int:
    """The chosen keys may lie anywhere, so a rank needs them all. MindSpeed-LLM's mask suits only Ulysses."""
    return ULYSSES if w.stack.npu_kernels and not has_kernel(w, "attention") else ALL_GATHER


class ContextParallelMethod(Feature):
    """How attention crosses the cp ranks: `ring` or `ulysses`. The built-in trainer has `all_gather` in place
    of `ring`."""

    name = "cp_method"
    spelling = {"mindspeed": "context-parallel-algo", "megatron": "cp-comm-type"}
    companions = (
        *("use-ulysses-allgather-kv", "context-parallel-kv-cache-policy", "context-parallel-cache-interval"),
        _SEND_RECV_OVERLAP,
    )
    follows = ("cp", "ulysses_degree_in_cp")
    recommended = (_SEND_RECV_OVERLAP,)
    searched = in_parallel_config = True
    acts_on = ("core attention",)
    rules = (
        Rule(
            lambda w, x: (x.cp == 1) & (x.cp_method > 0),
            lambda w, x: "cp=1 goes with no cp_method",
            harmless=True,
        ),
        Rule(lambda w, x: (x.cp > 1) & (x.cp_method == 0), lambda w, x: f"cp={x.cp} goes with a cp_method"),
        Rule(
            lambda w, x: (
                (x.cp > 1) & (x.cp_method != _method_of_sparse_attention(w)) & bool(w.model.sparse_attention)
            ),
            lambda w, x: (
                f"this sparse attention needs cp_method={WORDS['cp_method'][_method_of_sparse_attention(w)]}"
            ),
        ),
        Rule(
            _too_few_query_groups,
            lambda w, x: _ulysses_needs(x, f"{w.model.kv_heads} query groups"),
            waived=lambda framework, args: framework == "mindspeed",
        ),
        Rule(
            lambda w, x: (
                (ulysses_ranks(x) > 1) & (w.model.num_attention_heads % (x.tp * ulysses_ranks(x)) != 0)
            ),
            lambda w, x: _ulysses_needs(x, f"{w.model.num_attention_heads} attention heads"),
        ),
        Rule(
            lambda w, x: (x.cp_method == RING) & (not w.stack.fused_kernels),
            lambda w, x: (
                "ring attention needs the framework's fused kernels, which the built-in trainer lacks"
            ),
            waived=beside("transformer-impl"),
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        if job.workload.model.sparse_attention:
            return (_method_of_sparse_attention(job.workload),)
        return (RING if job.workload.stack.fused_kernels else ALL_GATHER, ULYSSES)

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        return Layouts.joined([x.take(x.cp == 1), x.take(x.cp > 1).times(cp_method=values)])

    def is_among(self, x: Layouts, values: Sequence[int]) -> Mask:
        return np.where(x.cp == 1, True, super().is_among(x, values))

    def completed(self, workload: Workload, layout: Layout) -> Any:
        usual = "ring" if workload.stack.fused_kernels else "all_gather"
        if workload.model.sparse_attention:
            usual = str(WORDS["cp_method"][_method_of_sparse_attention(workload)])
        return layout.cp_method or (usual if layout.cp > 1 else None)

    def as_built_in_trainer_runs_it(self, value: Any) -> Any:
        return "all_gather" if value == "ring" else value

    def read(self, args: Arguments, layout: Layout) -> str | None:
        if layout.cp == 1:
            return None
        return _METHODS.get(args.text("context-parallel-algo") or args.text("cp-comm-type"), "ring")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        method = layout.cp_method and _VALUES[framework][layout.cp_method]
        return {
            self.spelling[framework]: HYBRID[framework] if layout.setting("ulysses_degree_in_cp") else method,
            _SEND_RECV_OVERLAP: framework == "mindspeed" and layout.cp_method == "ring",
        }

    def transform(self, b: Builder, setting: Num) -> None:
        window = np.maximum(b.x.column("cp_window_size"), 1)
        attend_across(b, Spread(setting, Group("cp", b.x.cp, b.tp), ulysses_ranks(b.x), window))


def attend_across(b: Builder, spread: Spread) -> None:
    """Describes `b.module`, a core attention, anew."""
    core: CoreAttention = b.module.config
    length, (purpose, ranks, stride) = b.workload.seq_length, spread.ranks
    inner = Group(purpose, spread.ulysses, stride)
    outer = Group(purpose, ranks // inner.size, stride * inner.size)
    gathers, ring, ulysses = spread.method == ALL_GATHER, spread.method == RING, inner.size > 1
    query, output = (b.tokens * core.heads * size for size in (core.width, core.kernel_value_width))
    too_few = ulysses & (core.kv_heads * spread.heads_of < inner.size)
    repeats = np.where(too_few, core.heads / core.kv_heads, 1)
    keys_values = core.keys_values(b) * repeats
    gathered = b.tensor("gathered keys and values", outer.size * keys_values, kept=gathers)
    exchanged = b.tensor("exchanged heads", query + keys_values, kept=ulysses)

    # Each of a rank's two pieces of the sequence attends to all that comes before it. The kernel saves
    # what was gathered or exchanged, in place of the rank's own tensors.
    in_pieces, rearranged = gathers | ring, gathers | ulysses
    queries = np.where(in_pieces, length / (2 * outer.size), length)
    b.module.operators, b.module.collectives, b.module.tensors = [], [], []
    replace(
        core,
        kv_heads=core.kv_heads * repeats,
        queries=queries,
        keys=np.where(in_pieces, (length + queries) / 2, core.keys),
        calls=np.where(in_pieces, 2, 1),
        head_split=inner.size / spread.heads_of,
        copies_output=rearranged,
        saved_queries=[exchanged, *(replace(t, kept=t.kept & ~ulysses) for t in core.saved_queries)],
        saved_keys_values=[
            gathered,
            *(replace(t, kept=t.kept & ~rearranged) for t in core.saved_keys_values),
        ],
    ).describe(b)

    b.collective("all_gather", outer, gathered, Calls(forward=gathers))
    b.collective("reduce_scatter", outer, gathered, Calls(input_gradient=gathers))
    b.elementwise(4 * gathered.elements, 8 * gathered.elements, count=gathers)
    (temporary,) = (tensor for tensor in b.module.tensors if tensor.lifetime == "temporary")
    temporary.elements = temporary.elements + gathers * (3 * outer.size - 1) * keys_values

    # A ring passes keys and values on while it attends to them, and their gradients too on the way back.
    # In a double ring, a hop between windows has a whole round of the window to hide behind.
    hop_flops, windows = (query + output) * length / outer.size, outer.size // spread.window
    # MindSpeed goes back from where its forward pass ended, so the gradients need no last hop to get home.
    between, back = Group(purpose, windows, outer.stride * spread.window), windows - bool(b.npu)
    rings = [(between, windows - 1, back, spread.window)]
    if b.x.may_have("cp_window_size"):
        hops = outer.size - windows
        rings.append((Group(purpose, spread.window, outer.stride), hops, hops, 1))
    sent, with_gradients = (b.tensor("keys and values", copies * keys_values) for copies in (1, 2))
    for group, forward, backward, steps in rings:
        b.collective("send_recv", group, sent, Calls(ring * forward), steps * hop_flops)
        returning = Calls(input_gradient=ring * backward)
        b.collective("send_recv", group, with_gradients, returning, 2.5 * steps * hop_flops)
    if b.npu:
        _ring_in_python(b, ring, outer.size, output, query, keys_values)
    else:
        b.elementwise(2 * output, 2 * (query + keys_values), count=ring * (outer.size - 1))

    for size in ((query + output) / 2, keys_values / 2):
        b.collective("all_to_all", inner, b.tensor("heads", size), BOTH_PASSES.times(2 * ulysses))
        b.elementwise(4 * size, 4 * size, count=2 * ulysses)


def _ring_in_python(b: Builder, ring: Num, steps: Num, output: Num, query: Num, keys_values: Num) -> None:
    """The kernels around MindSpeed's ring, as torch_npu launches them."""
    # Keys and values are joined, and copied into the buffers that travel.
    b.elementwise(1.6 * keys_values, count=5 * ring)
    b.elementwise(0, 1.6 * keys_values + query / 10, count=10 * ring)
    # Each step adds to three gradients, and each but the first merges its output with the earlier ones'.
    b.elementwise(0, query + keys_values, count=3 * ring * steps)
    kernels, moved = (4, 5 * output) if FusedRingUpdate.name in b.kept else (21, 33 * output)
    b.elementwise(moved / kernels, count=kernels * ring * (steps - 1))


class FusedRingUpdate(Feature):
    """`--use-fused-ring-attention-update`: one kernel merges a ring's outputs, in place of 18 in fp32."""

    name = "fused_ring_update"
    also_reads = ("use-fused-ring-attention-update",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(*self.also_reads)
