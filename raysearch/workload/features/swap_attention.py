"""MindSpeed's --swap-attention, beside which the flags of full recompute recompute only the MLP.

With `block` the first layers are swapped and recomputed, and the others are left alone. With `uniform` all
are. With a count and no method all are swapped, and the first are recomputed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule
from raysearch.job.layouts import FULL, SELECTIVE, Num, coded
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.block import Calls, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver
from raysearch.workload.spans import run_again

FLAG, _COUNT = "swap-attention", "recompute-num-layers"
WITH_MLP = 2
_LEAST_BYTES = 2**19
# The norm before attention is not swapped, and neither are slices or what has no gradient.
_STAY = ("input norm input", "qkv", "dropout mask")
# A ring saves views of these that it makes itself, without a gradient.
_INPUTS = ("query", "key", "value", "value copy", "exchanged heads")


def recompute_flags(layout: Layout) -> Flags:
    """What selects the layers that it acts on."""
    if layout.setting(SwapAttention.name) != WITH_MLP:
        return {}
    if count := layout.setting(RecomputedMlps.name):
        return {_COUNT: count}
    count = layout.setting(SwappedLayers.name)
    method = "block" if count else "uniform"
    return {"recompute-granularity": "full", "recompute-method": method, _COUNT: count or 1}


def _counted(args: Arguments, layout: Layout, method: str) -> int:
    applies = args.has(FLAG) and args.text("recompute-method") == method
    count = mindspeed.layers_of_a_chunk(args, _COUNT, layout) if applies else 0
    is_all = count * layout.pp * layout.vpp >= args.number("num-layers", default=2**24)
    return 0 if is_all else count


class SwapAttention(Saver):
    """What attention saves waits on the host. With 2 the MLP is recomputed as well."""

    name = "swap_attention"
    spelling = {"mindspeed": FLAG}
    follows = mindspeed.COUNTED_TOGETHER
    is_switch = False
    acts_on = ("core attention", "activation", "router")
    rules = (
        Rule(
            lambda w, x: (x.column("swap_attention") > 0) & (x.recompute == FULL),
            lambda w, x: "swap_attention excludes full recompute; swap_attention=2 recomputes the MLP",
        ),
        Rule(
            lambda w, x: (x.column("swap_attention") == WITH_MLP) & (x.recompute == SELECTIVE),
            lambda w, x: "swap_attention=2 excludes selective recompute",
        ),
        Rule(
            lambda w, x: x.column("swap_attention") > WITH_MLP,
            lambda w, x: "swap_attention should be 1, or 2 to recompute the MLP as well",
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return (0, 1, WITH_MLP) if any(super().values(job)) else (0,)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed":
            return
        if args.values("lora-target-modules"):
            yield Limit(quantity=self.name, most=0, because=f"MindSpeed refuses --{FLAG} beside LoRA")
        refused = r"schedules-method .*|moe-fb-overlap|enable-high-availability"
        # It expects each backward pass in the usual schedule's order, and after its own forward pass.
        other_passes = r"microbatch-group-size-.*|stage (?!sft$).*|mla-zero-memory|recompute-mla-up-proj"
        # Both free the storage of tensors that a backward pass will need, and neither knows of the other.
        fsdp = r"use-(custom|megatron)-fsdp|use-torch-fsdp2"
        yield from mindspeed.not_added_beside(
            self, args, mindspeed.OTHER_LAYERS, refused, other_passes, fsdp, "swap-modules .*"
        )
        if not job.workload.stack.flash_attention:
            yield from mindspeed.not_added(self, args, "attention without --use-flash-attn")
        if job.workload.model.mtp_layers:
            yield from mindspeed.not_added(self, args, "multi-token prediction")
        yield mindspeed.not_where(self, "selective recompute", mindspeed.at_least("selective"))
        yield from mindspeed.not_on_uneven_stages(self)
        yield mindspeed.not_where(self, "moe zero memory", mindspeed.at_least("moe_zero_memory"), most=1)

    def read(self, args: Arguments, layout: Layout) -> int:
        if not args.has(FLAG):
            return 0
        method = args.text("recompute-method")
        if method == "uniform" or args.number(_COUNT, default=0) > 0:
            return WITH_MLP
        return int(method != "block")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        """`Recompute` writes the rest."""
        return {FLAG: layout.setting(self.name) > 0} if framework == "mindspeed" else {}

    def completed(self, workload: Workload, layout: Layout) -> int:
        setting: int = layout.setting(self.name)
        return WITH_MLP if setting and layout.recompute == "full" else setting

    def finish(self, b: Builder, setting: Num) -> None:
        if b.block.named("core attention"):
            _swap(b, setting > 0)
        elif b.block.named("fc1", "router", "dispatch"):
            mlp = [module for module in b.block if module.name not in ("pre-mlp norm", "residual")]
            # Their input stays saved as it is, or discarded.
            run_again(b, mlp, setting == WITH_MLP, [replace(each, kept=False) for each in mlp[0].inputs])


def _swap(b: Builder, where: Num) -> None:
    """The tensors leave while the MLP runs forward, and come back while it runs backward."""
    sizes: dict[str, Num] = {}
    for tensor in b.block.tensors:
        stays = tensor.name in _STAY or tensor.name.endswith(("statistics", "cosines and sines"))
        if tensor.lifetime == "saved" and not stays:
            # A norm's output that is discarded afterwards travels all the same.
            travels = tensor.kept | (tensor.name == "input norm")
            sizes[tensor.name] = np.maximum(sizes.get(tensor.name, 0), tensor.bytes * travels)
    total, flops = np.maximum(sum(sizes.values()), 1), _mlp_flops(b)
    in_a_ring = b.x.cp_method == coded("cp_method", "ring")
    # Where only the first layers swap, the later ones have made room by the time that theirs come back.
    needs_room = b.x.column(SwappedLayers.name) == 0
    b.begin("swap")
    for name, size in sizes.items():
        window = flops * size / total
        leaves = where & (size >= _LEAST_BYTES) & ~(in_a_ring & (name in _INPUTS))
        moved = b.offload(name, leaves, window, 2 * window)
        if name == "input norm":
            b.host_link(size * leaves - moved, Calls(forward=1), window)
            b.host_link(size * leaves - moved, Calls(input_gradient=1), 2 * window)
        b.module.tensors.append(Tensor(name, moved * needs_room, "byte", "staging"))


def _mlp_flops(b: Builder) -> Num:
    model, experts = b.model, b.model.experts
    width = model.ffn_hidden_size
    if experts:
        width = experts.topk * experts.ffn_hidden_size + experts.shared_ffn_hidden_size
    return 2 * (3 if model.gated else 2) * b.tokens * model.hidden_size * width / b.tp


class SwappedLayers(LayerCount):
    """With swap_attention=2, how many of each chunk's layers are swapped and recomputed; 0 is all."""

    name, of = "swap_attention_num_layers", "swap_attention"
    is_tried = False
    rules = (mindspeed.only_with(name, of, WITH_MLP),)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        return mindspeed.of_layer_count(self, job, args)

    def read(self, args: Arguments, layout: Layout) -> int:
        return _counted(args, layout, "block")

    def completed(self, workload: Workload, layout: Layout) -> int:
        return int((layout.setting(self.of) and layout.recompute_num_layers) or layout.setting(self.name))


class RecomputedMlps(LayerCount):
    """With swap_attention=2, on how many of each chunk's layers the MLP is recomputed; 0 is all."""

    name, of, otherwise = "swap_attention_mlp_layers", "swap_attention", 1
    rules = (
        mindspeed.only_with(name, of, WITH_MLP),
        Rule(
            lambda w, x: x.column("swap_attention_mlp_layers") * x.column(SwappedLayers.name) > 0,
            lambda w, x: "swap_attention_mlp_layers excludes swap_attention_num_layers",
        ),
    )

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        return mindspeed.of_layer_count(self, job, args)

    def read(self, args: Arguments, layout: Layout) -> int:
        return _counted(args, layout, "")
