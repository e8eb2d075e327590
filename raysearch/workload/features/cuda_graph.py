from functools import reduce

import numpy as np

from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Num
from raysearch.workload.block import Block
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.feature import Feature
from raysearch.workload.layers.dispatch import small_kernels
from raysearch.workload.layers.routing import is_padded
from raysearch.workload.script_saver import uses_cuda_graphs

_IMPL, _SCOPE, _MODULES = "cuda-graph-impl", "cuda-graph-scope", "cuda-graph-modules"
_PARTS = ("attn", "mlp", "moe", "moe_router", "moe_preprocess")
_WHOLE_STEP = "full_iteration"
# The inputs are copied in, the graph is replayed, and its Python wraps the outputs.
_LAUNCHES_PER_REPLAY = 3


class CudaGraph(Feature):
    """CUDA graphs replay kernels that the host then need not launch: those of whole layers, of parts such as
    `attn+moe_router`, or of the `full_iteration`."""

    name, spelling, is_switch = "cuda_graph", {"megatron": _IMPL}, False
    companions = (_SCOPE,)
    also_reads = (_SCOPE, _MODULES, "enable-cuda-graph", "external-cuda-graph", "cuda-graph-warmup-steps")

    def read(self, args: Arguments, layout: Layout) -> str | bool:
        if not uses_cuda_graphs(args):
            return False
        named = " ".join((*args.values(_IMPL), *args.values(_SCOPE), *args.values(_MODULES)))
        words = named.replace(",", " ").replace("+", " ").split()
        if _WHOLE_STEP in words:
            return _WHOLE_STEP
        return "+".join(part for part in (*_PARTS, "mamba") if part in words) or True

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if not (scope := layout.setting(self.name)):
            return {}
        if scope == _WHOLE_STEP:
            # That check reads the loss back, which a graph cannot.
            return {_IMPL: "local", _SCOPE: scope, "no-check-for-nan-in-loss-and-grad": True}
        return {_IMPL: "transformer_engine", _SCOPE: scope != 1 and tuple(str(scope).split("+"))}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        kept, known = feature_settings(workload.stack.features), (*_PARTS, "mamba", "full", _WHOLE_STEP)
        parts = set(" ".join((*flags.values(_SCOPE), *flags.values(_MODULES))).replace("+", " ").split())
        if unknown := sorted(parts - set(known)):
            return f"a CUDA graph has no part {unknown[0][:60]!r}. Its parts are {', '.join(known)}"
        if not workload.model.experts:
            return (
                "a graph of moe parts needs a model with experts"
                if any("moe" in each for each in parts)
                else None
            )
        if "moe_preprocess" in parts and "moe_router" not in parts:
            return "a graph of moe_preprocess needs moe_router too"
        if {"moe", "moe_router"} <= parts:
            return "a graph of moe holds the router already: leave out moe_router"
        is_static = "pad_to_capacity" in kept or kept.get("dispatcher") == "hybridep"
        if (whole := parts & {"moe", _WHOLE_STEP}) and not is_static:
            return (
                f"a graph of {min(whole)} cannot wait for the experts' token counts. Pad the experts to a "
                "capacity, or use cuda-graph=attn,moe_router"
            )
        return None

    def finish(self, b: Builder, setting: Num) -> None:
        if not (captured := _captured(b, setting)):
            return
        for module in captured:
            module.graphed = True
            for operator in module.operators:
                operator.awaited = False
        if setting == _WHOLE_STEP or b.block.named("dispatch"):
            return
        b.begin("graph")
        small_kernels(b, BOTH_PASSES.times(_LAUNCHES_PER_REPLAY))
        # Each micro-batch in flight has a graph with its own input, and their pool lends nothing to the rest.
        b.save(b.tensor("graph input", b.hidden))
        temporaries = (each.elements for each in captured.tensors if each.lifetime == "temporary")
        b.temporary(reduce(np.maximum, temporaries, 0), "staging")


def _captured(b: Builder, setting: str | int) -> Block:
    block, parts = b.block, _PARTS if setting == 1 else str(setting).split("+")
    if setting == _WHOLE_STEP:
        return block if not block.named("update", "model state") else Block()
    if block.named("dispatch"):
        # A graph cannot wait for the host. HybridEP can keep the token counts on the device.
        is_static = is_padded(b) or b.kept.get("dispatcher") == "hybridep"
        if "moe" in parts and is_static:
            return block
        return block.named("permute") if "moe_preprocess" in parts and "dispatcher" not in b.kept else Block()
    if block.named("router"):
        is_captured = "moe" in parts or "moe_router" in parts
    else:
        is_captured = bool(block.named("core attention") and "attn" in parts)
        is_captured |= bool(block.named("pre-mlp norm") and "mlp" in parts)
    return Block(block if is_captured else ())
