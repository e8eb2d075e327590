"""Megatron's two ways to have saved activations wait on the host: by module, and by whole layers."""

from collections.abc import Iterator, Sequence

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule, beside
from raysearch.job.layouts import SELECTIVE, Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Block, Calls, HostWork, Module, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import LayerCount
from raysearch.workload.features.recompute_modules import MODULE_SAVERS, has_own_norm
from raysearch.workload.script_saver import ScriptSaver, uses_cuda_graphs

_SWITCH, _LIST, _LAYERS = "fine-grained-activation-offloading", "offload-modules", "cpu-offloading-num-layers"
MODULES = ("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act")
_FEWEST_ELEMENTS = 2**20
# The layer that runs, and the one that is on its way out or back.
_LAYERS_ON_DEVICE = 2


def _offload(b: Builder, modules: Sequence[Module], where: Num, hiding_layers: Num = 1) -> Num:
    """What these save goes to the host, and leaves the device unless another module saves it too.

    Returns its bytes.
    """
    moved: dict[str, Num] = {}
    total_bytes: Num = 0
    for module in modules:
        for tensor in [each for each in module.tensors if each.lifetime == "saved"]:
            goes = np.logical_and(where, tensor.kept) & (tensor.elements >= _FEWEST_ELEMENTS)
            is_new = goes & np.logical_not(moved.get(tensor.name, False))
            moved[tensor.name] = np.logical_or(moved.get(tensor.name, False), goes)
            tensor.kept = np.logical_and(tensor.kept, ~goes)
            module.tensors.append(Tensor(tensor.name, tensor.elements * is_new, tensor.precision, "on host"))
            total_bytes = total_bytes + tensor.bytes * is_new
    b.module = b.block[0]
    # A block's copies share one link, so they hide behind its work together.
    if not b.module.host_work:
        both_ways = (Calls(forward=1), Calls(input_gradient=1))
        b.module.host_work += [
            HostWork("link", 0, calls, overlap_passes=hiding_layers) for calls in both_ways
        ]
    for copy in b.module.host_work:
        copy.bytes = copy.bytes + total_bytes
    return total_bytes


def _listed(args: Arguments) -> tuple[str, ...]:
    if not args.has(_SWITCH):
        return ()
    if args.unknown_in(_LIST):
        args.text(_LIST)
    return args.values(_LIST)


def _is_on(module: str) -> Limit:
    return Limit(quantity=f"offload_{module}", least=1, because=f"offload_{module}")


def _not_inside_recomputed_moe(name: str) -> Rule:
    return Rule(
        lambda w, x: (x.column(name) > 0) & (x.column("recompute_moe") > 0),
        lambda w, x: f"recompute_moe leaves nothing for {name}",
        waived=lambda framework, args: True,
    )


class _Offloaded(ScriptSaver):
    """It needs a recent Transformer Engine, set up by a variable. So the search tries the script's own list
    and none, and adds no module."""

    spelling = {"megatron": _LIST}
    companions = also_reads = (_SWITCH,)
    is_switch = False

    @property
    def module(self) -> str:
        return self.name.removeprefix("offload_")

    def saving(self, b: Builder) -> Sequence[Module]:
        """The modules of the block whose saved tensors go."""
        raise NotImplementedError

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from super().limits(job, args)
        listed = [each for each in _listed(args) if each in MODULES]
        if self.module not in listed:
            return
        if uses_cuda_graphs(args):
            yield self.on().replace(because=f"a CUDA graph keeps {self.name} as it is")
        if args.get("recompute-granularity") != "full":
            full = Limit(quantity="full", least=1, because="full recompute")
            yield self.never(f"full recompute leaves little for {self.name}", full)
        if (before := listed[listed.index(self.module) - 1]) != self.module:
            yield self.on().replace(where=(_is_on(before),), because=f"--{_LIST} stays whole or goes")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return self.module in _listed(args)

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        known = dict.fromkeys((*_listed(given), *MODULES))
        modules = tuple(each for each in known if each not in MODULES or layout.setting(f"offload_{each}"))
        return {_SWITCH: bool(modules), _LIST: modules}

    def transform(self, b: Builder, setting: Num) -> None:
        if modules := self.saving(b):
            b.temporary(_LAYERS_ON_DEVICE * _offload(b, modules, setting) / b.element_bytes, "staging")


class OffloadAttnNorm(_Offloaded):
    """The input of attention's norm waits on the host, where that is not fused into the next linear layer."""

    name = "offload_attn_norm"
    acts_on = ("core attention",)

    def saving(self, b: Builder) -> Block:
        return b.block.named("input norm") if has_own_norm(b.workload, b.block) else Block()


class OffloadQkvLinear(_Offloaded):
    """What the projections to queries, keys and values save waits on the host."""

    name = "offload_qkv_linear"
    acts_on = ("core attention",)

    def saving(self, b: Builder) -> Sequence[Module]:
        kinds = [module.kind for module in b.block]
        return b.block[has_own_norm(b.workload, b.block) : kinds.index("core attention")]


class OffloadCoreAttn(_Offloaded):
    """Queries, keys and values wait on the host, unless core attention is recomputed."""

    name = "offload_core_attn"
    acts_on = ("core attention",)

    def saving(self, b: Builder) -> Block:
        return b.block.named("core attention")

    def transform(self, b: Builder, setting: Num) -> None:
        super().transform(b, setting * (b.x.recompute != SELECTIVE))


class OffloadAttnProj(_Offloaded):
    """The input of attention's output projection waits on the host."""

    name = "offload_attn_proj"
    acts_on = ("core attention",)
    rules = (
        Rule(
            lambda w, x: x.column("offload_attn_proj") > x.column("offload_core_attn"),
            lambda w, x: "offload_attn_proj needs offload_core_attn",
        ),
    )

    def saving(self, b: Builder) -> Block:
        return b.block.named("output projection")


class OffloadMlpNorm(_Offloaded):
    """The input of the norm before the experts waits on the host."""

    name = "offload_mlp_norm"
    acts_on = ("router",)

    def saving(self, b: Builder) -> Block:
        return b.block.named("pre-mlp norm")


class OffloadExpertFc1(_Offloaded):
    """The tokens that reach a rank's grouped experts wait on the host."""

    name = "offload_expert_fc1"
    acts_on = ("dispatch",)
    rules = (_not_inside_recomputed_moe(name),)

    def saving(self, b: Builder) -> Block:
        return b.block.named("experts' fc1") if b.options.fuses("experts") else Block()


class OffloadMoeAct(_Offloaded):
    """The input of the grouped experts' activation function waits on the host."""

    name = "offload_moe_act"
    acts_on = ("dispatch",)
    rules = (_not_inside_recomputed_moe(name),)

    def saving(self, b: Builder) -> Block:
        return b.block.named("experts' activation") if b.options.fuses("experts") else Block()


class CpuOffloading(ScriptSaver):
    """All that some layers save waits on the host. It is searched only where the script has it."""

    name = "cpu_offloading"
    spelling = {"megatron": _LAYERS}
    follows = ("cpu_offloading_num_layers",)
    is_switch = False
    acts_on = ("core attention", "activation", "router")
    rules = (
        Rule(
            lambda w, x: (x.column("cpu_offloading") > 0) & (x.pp > 1),
            lambda w, x: f"--{_LAYERS} needs pp=1",
        ),
        Rule(
            lambda w, x: (
                (x.column("cpu_offloading") > 0) & (sum(map(x.column, ("recompute", *MODULE_SAVERS))) > 0)
            ),
            lambda w, x: f"--{_LAYERS} needs recompute off",
            # That flag turns recompute on only after Megatron's check.
            waived=beside("moe-layer-recompute"),
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.number(_LAYERS, default=0) > 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        # The last layer is about to be used, so Megatron refuses to offload it.
        most = workload.model.num_layers - 1
        return {_LAYERS: layout.setting(self.name) and min(layout.setting(self.follows[0]) or most, most)}

    def transform(self, b: Builder, setting: Num) -> None:
        """The copies are spread over the whole pass, so a few layers' hide behind the work of many.

        Transformer Engine lets a layer start only once another has left, so those on their way need no room.
        """
        if b.module.kind == "activation" and b.block.named("router"):
            # The router stands for this block.
            return
        layers, count = b.model.num_layers, b.x.column(self.follows[0])
        _offload(b, b.block, setting, layers / np.where(count > 0, count, layers))


class CpuOffloadingLayers(LayerCount):
    """How many of the first layers; 0 is all but the last."""

    name, of = "cpu_offloading_num_layers", "cpu_offloading"

    def read(self, args: Arguments, layout: Layout) -> int:
        count, layers = args.number(_LAYERS, default=0), args.number("num-layers", default=0)
        if count < 0 or 0 < layers <= count:
            raise InputError(f"--{_LAYERS} is {count}: should be below the model's {layers} layers")
        return 0 if count == layers - 1 else count
