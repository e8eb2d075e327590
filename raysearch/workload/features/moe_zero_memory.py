from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule
from raysearch.job.layouts import FULL, Layouts, Num
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.block import Calls, Module
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount, Saver
from raysearch.workload.spans import add_to_temporaries, repeat

_FLAG, _COUNT = "moe-zero-memory", "moe-zero-memory-num-layers"
_LEVELS = ("disable", "level0", "level1")
_LEVEL_1 = _LEVELS.index("level1")
_OVERLAPS = _ALL_TO_ALL, _FORWARD_BACKWARD = "moe-alltoall-overlap-comm", "moe-fb-overlap"


class MoeZeroMemory(Saver):
    """The experts' tokens are sent again and their activation recomputed: 1 is level0. With 2, level1, their
    first product is recomputed too."""

    name = "moe_zero_memory"
    follows = ("moe_zero_memory_num_layers", *mindspeed.COUNTED_TOGETHER)
    spelling = {"mindspeed": _FLAG}
    is_switch = False
    acts_on = ("dispatch", "router")
    rules = (
        Rule(
            lambda w, x: (x.column("moe_zero_memory") > 0) & (w.model.experts is None),
            lambda w, x: "moe_zero_memory needs a model with experts",
            harmless=True,
        ),
        Rule(
            lambda w, x: x.column("moe_zero_memory") > _LEVEL_1,
            lambda w, x: "moe_zero_memory should be 1 for level0, or 2 for level1",
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return range(len(_LEVELS)) if job.workload.model.experts and any(super().values(job)) else (0,)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """`frameworks.validation` has those of the overlap itself."""
        if job.framework != "mindspeed" or not (experts := job.workload.model.experts):
            return
        if not args.has(*_OVERLAPS):
            because = f"moe zero memory needs a script with --{' or --'.join(_OVERLAPS)}"
            yield Limit(quantity=self.name, most=0, because=because)
            return
        # It sends the tokens again without dropping or padding any.
        others = r"moe-expert-capacity-factor .*|swiglu-limit .*|shared-expert-gate"
        yield from mindspeed.not_added_beside(self, args, mindspeed.OTHER_LAYERS, others)
        if args.has(_FORWARD_BACKWARD):
            yield mindspeed.not_where(self, f"--{_FORWARD_BACKWARD} above level0", most=1)
        ranks = mindspeed.at_least("tp_ep" if args.has("moe-tp-extend-ep") else "ep", experts.count)
        yield mindspeed.not_where(self, "one expert a rank above level0", ranks, most=1)

    def read(self, args: Arguments, layout: Layout) -> int:
        level = args.text(_FLAG)
        if level == "level1" and (args.has(_FORWARD_BACKWARD) or _at_level_1(args, layout) == 0):
            level = "level0"
        return _LEVELS.index(level) if level in _LEVELS else 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        if framework != "mindspeed" or not (level := layout.setting(self.name)):
            return {}
        return {_FLAG: _LEVELS[level]}

    def finish(self, b: Builder, setting: Num) -> None:
        routed = bool(b.block.named("dispatch"))
        names = ("experts' fc1", "experts' activation") if routed else ("fc1", "activation")
        if not (routed or b.block.named("router")) or not b.block.named(*names):
            return
        first, activation = b.block.named(*names)
        # The activation's own recompute has done the same already.
        where = (setting > 0) & (b.x.column("recompute_activation_function") == 0)
        b.module = activation
        b.discard_output(where)
        repeat(first, setting == _LEVEL_1)
        _discard(b, first.name, setting == _LEVEL_1)
        if routed:
            _send_again(b, first, setting)
            _hold_copies(b, first, activation, setting)


def _hold_copies(b: Builder, first: Module, activation: Module, setting: Num) -> None:
    """What only the overlapped layer has."""
    assert b.model.experts
    second, b.module = b.block.named("experts' fc2", "combine")
    # It keeps its output, unless it adds the shared experts' to that or is recomputed whole.
    is_kept = (setting > 0) & (b.x.column("swap_attention") < 2)
    b.save(b.tensor("experts' output", b.hidden), is_kept & (not b.model.experts.shared_ffn_hidden_size))
    # Level1 copies new tokens and a new product to where the old ones were. Where only the first layers do,
    # the later ones have made room by then.
    needs_room = (setting == _LEVEL_1) & (b.x.column(MoeZeroMemoryLayers.name) == 0)
    add_to_temporaries(second, (first.inputs[0].elements + activation.inputs[0].elements) * needs_room)


def _discard(b: Builder, name: str, where: Num) -> None:
    """A saved tensor is made again before the backward pass of its sublayer."""
    remade: Num = 0
    for tensor in b.block.tensors:
        if tensor.lifetime == "saved" and tensor.name == name:
            remade = np.maximum(remade, tensor.elements * tensor.kept * where)
            tensor.kept = np.logical_and(tensor.kept, np.logical_not(where))
        elif tensor.lifetime == "temporary":
            tensor.elements = tensor.elements + remade


def _send_again(b: Builder, first: Module, setting: Num) -> None:
    """At level0 they travel while the first product's input gradient is computed."""
    _discard(b, "dispatched tokens", setting > 0)
    # They are held as they arrive, and again in their experts' order.
    add_to_temporaries(first, first.inputs[0].elements * (setting > 0))
    product = first.operators[0]
    flops = 2.0 * np.prod(np.broadcast_arrays(*product.shape), 0) * product.calls.input_gradient
    for module in b.block.named("permute", "dispatch", "sort by expert"):
        # These modules also hold the tokens' way back.
        for operator in module.operators:
            again = operator.calls.forward * (setting > 0) / 2
            operator.calls = operator.calls._replace(recompute=operator.calls.recompute + again)
        for call in [each for each in module.collectives if each.payload.name == "tokens"]:
            window = flops * (setting < _LEVEL_1)
            module.collectives.append(replace(call, calls=Calls(recompute=setting > 0), overlap_flops=window))


def _whole(args: Arguments, layout: Layout) -> int:
    """How many of each chunk's first layers are recomputed whole. Its count includes them."""
    by_block = args.get("recompute-granularity") == "full" and args.get("recompute-method") == "block"
    whole = by_block and not args.has("swap-attention")
    return mindspeed.layers_of_a_chunk(args, "recompute-num-layers", layout) if whole else 0


def _at_level_1(args: Arguments, layout: Layout) -> int | None:
    """None for all. The flag counts the layers of a stage."""
    count = min(args.number(_COUNT, default=0), 2**24)
    if args.get("recompute-method") == "uniform" and not args.has("swap-attention"):
        return None
    return max(count // layout.vpp - _whole(args, layout), 0) if count > 0 else None


def _counts_too_many(w: Workload, x: Layouts) -> Num:
    count, size = x.column("moe_zero_memory_num_layers"), -(-w.model.num_layers // (x.pp * x.vpp))
    whole = np.where((x.recompute == FULL) & (x.recompute_num_layers == 0), size, x.recompute_num_layers)
    return (count > 0) & (count + whole > size)


class MoeZeroMemoryLayers(LayerCount):
    """How many of each chunk's layers, after those that are recomputed whole, have level1 and not level0;
    0 is all."""

    name, of, otherwise = "moe_zero_memory_num_layers", "moe_zero_memory", 1
    spelling = {"mindspeed": _COUNT}
    follows = (of, *mindspeed.COUNTED_TOGETHER)
    rules = (
        mindspeed.only_with(name, of, _LEVEL_1),
        Rule(_counts_too_many, lambda w, x: "moe_zero_memory_num_layers counts more layers than are left"),
    )

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        return mindspeed.of_layer_count(self, job, args)

    def read(self, args: Arguments, layout: Layout) -> int:
        return _at_level_1(args, layout) or 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        count = layout.setting(self.name)
        return {_COUNT: count and (count + (layout.recompute_num_layers or 0)) * layout.vpp}
