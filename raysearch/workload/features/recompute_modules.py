"""The modules of Megatron's --recompute-modules. Core attention is `recompute=selective`, and each other is a
saver, so a list without core_attn is `recompute=none` with savers.
"""

from collections.abc import Iterator
from typing import ClassVar

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule, in_both
from raysearch.job.layouts import FULL, Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Block
from raysearch.workload.builder import Builder
from raysearch.workload.script_saver import ScriptSaver, uses_cuda_graphs
from raysearch.workload.spans import add_to_temporaries, between, discard, repeat, run_again

_FLAG, _OLD_MOE_FLAG = "recompute-modules", "moe-layer-recompute"
MODULE_SAVERS = {
    f"recompute_{module}": module
    for module in ("layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "shared_experts")
}
"""The word in the list for each saver's name."""
_OWN_MOE_LAYERS = ("moe-alltoall-overlap-comm", "moe-allgather-overlap-comm", "moe-fb-overlap")


def listed_modules(args: Arguments) -> tuple[str, ...]:
    """Those that a script has recomputed one by one."""
    granularity = "selective" if args.has("recompute-activations") else args.text("recompute-granularity")
    if granularity == "full" or not (granularity == "selective" or args.has(_OLD_MOE_FLAG)):
        return ()
    if args.unknown_in(_FLAG):
        args.text(_FLAG)
    listed = args.values(_FLAG) if args.has(_FLAG) else ("core_attn",)
    return (*listed, "moe") if args.has(_OLD_MOE_FLAG) and "moe" not in listed else listed


def selective_flags(layout: Layout, given: Arguments) -> Flags:
    """For a layout without full recompute. The script's order stays, and so do unknown modules."""
    wanted = {module: layout.setting(name) for name, module in MODULE_SAVERS.items()}
    wanted = {"core_attn": layout.recompute == "selective"} | wanted
    modules = tuple(each for each in dict.fromkeys((*listed_modules(given), *wanted)) if wanted.get(each, 1))
    is_default = modules == ("core_attn",) and not given.has(_FLAG)
    return {
        "recompute-granularity": bool(modules) and "selective",
        _FLAG: not is_default and modules,
        # Some of MindSpeed's layers look only for this.
        _OLD_MOE_FLAG: "moe" in modules and given.has(_OLD_MOE_FLAG),
    }


def has_own_norm(workload: Workload, block: Block) -> bool:
    """Transformer Engine fuses a layer's norm into the next linear layer, unless several modules read it."""
    is_fused = workload.stack.fused_kernels and not workload.stack.npu_kernels
    return not is_fused or bool(block.named("router", "key and value down"))


def _is_idle(name: str, workload: Workload) -> bool:
    """Whether the model lacks the module, or the framework's layers pay no heed to it."""
    model, is_mindspeed = workload.model, workload.stack.npu_kernels is not None
    acts = {
        "layernorm": has_own_norm(workload, Block()) or model.experts or model.latent_attention,
        "mla_up_proj": model.latent_attention and not is_mindspeed,
        "mlp": model.dense_layers,
        "moe": model.experts,
        "moe_act": model.experts and not is_mindspeed,
        "shared_experts": model.experts and model.experts.shared_ffn_hidden_size,
    }
    return bool(model.vision) or not acts[MODULE_SAVERS[name]]


def _rules(name: str, inside_moe: bool = False) -> tuple[Rule, ...]:
    idle = Rule(
        lambda w, x: (x.column(name) > 0) & _is_idle(name, w),
        lambda w, x: f"{name} does nothing to this model's layers",
        harmless=True,
    )
    beside_full = Rule(
        lambda w, x: (x.column(name) > 0) & (x.recompute == FULL),
        lambda w, x: f"{name} does nothing beside full recompute",
        harmless=True,
    )
    beside_moe = Rule(
        lambda w, x: (x.column(name) > 0) & (x.column("recompute_moe") > 0),
        lambda w, x: f"recompute_moe includes {name}",
        harmless=True,
    )
    return (idle, beside_full, beside_moe) if inside_moe else (idle, beside_full)


class _Listed(ScriptSaver):
    spelling = in_both(_FLAG)
    is_switch = False
    excluded_by: ClassVar[tuple[str, ...]] = ()
    """Flags beside which the framework refuses it, or does so with some versions of its libraries."""

    def is_offered(self, job: Job) -> bool:
        is_megatron = job.framework == "megatron" and job.workload.stack.fused_kernels
        return is_megatron and not _is_idle(self.name, job.workload)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from super().limits(job, args)
        if self.read(args, Layout()):
            if uses_cuda_graphs(args):
                yield self.on().replace(because=f"a CUDA graph keeps {self.name} as it is")
        elif self.is_offered(job):
            if uses_cuda_graphs(args):
                # What may be recomputed depends on the graph's scope and on dropout.
                yield self.never(f"a CUDA graph keeps {self.name} as it is")
            # Other layers than Megatron's own may pay no heed to the list.
            for flag in filter(args.has, (*self.excluded_by, "spec", "use-legacy-models")):
                yield self.never(f"--{flag} excludes {self.name}")

    def read(self, args: Arguments, layout: Layout) -> bool:
        return MODULE_SAVERS[self.name] in listed_modules(args)

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        return {_FLAG: layout.recompute != "full" and selective_flags(layout, given)[_FLAG]}


class RecomputeLayernorm(_Listed):
    """The output of a layer's norms is not kept, where they are not fused into the next linear layer."""

    name = "recompute_layernorm"
    rules = _rules(name)
    excluded_by = ("fp8-format", "fp4-format")
    acts_on = ("norm",)

    def finish(self, b: Builder, setting: Num) -> None:
        """Last, since a recomputed MLP keeps this output as its input."""
        if has_own_norm(b.workload, b.block):
            for norm in b.block.named("input norm", "pre-mlp norm"):
                run_again(b, [norm], setting, norm.inputs)
                discard(b, [norm.name], setting)
                # It is made again as soon as the gradient reaches the sublayer's end.
                for module in b.block[2:]:
                    add_to_temporaries(module, 2 * b.hidden * setting)


class RecomputeMlaUpProj(_Listed):
    """Latent attention's queries, keys and values are not kept, and are projected from the latents again."""

    name = "recompute_mla_up_proj"
    rules = _rules(name)
    excluded_by = ("fp8-format", "fp4-format", "experimental-attention-variant")
    acts_on = ("core attention",)

    def transform(self, b: Builder, setting: Num) -> None:
        if _is_idle(self.name, b.workload):
            return
        discard(b, ("query", "key", "value"), setting)
        for module in b.block.named("query up", "key and value up", "query rope", "key rope", "join heads"):
            repeat(module, setting)


class RecomputeMlp(_Listed):
    """A dense MLP keeps only its input, and runs again."""

    name = "recompute_mlp"
    rules = _rules(name)
    acts_on = ("activation",)

    def is_offered(self, job: Job) -> bool:
        model = job.workload.model
        return super().is_offered(job) and 4 * model.dense_layers >= model.num_layers

    def transform(self, b: Builder, setting: Num) -> None:
        if not b.block.named("pre-mlp norm") or b.block.named("router"):
            return
        # A norm that is fused into the first linear layer is part of the MLP.
        first = "fc1" if has_own_norm(b.workload, b.block) else "pre-mlp norm"
        modules = between(b.block, first, "residual")
        run_again(b, modules, setting, modules[0].inputs)


class RecomputeMoe(_Listed):
    """The router and all the experts keep only their input, and run again with their all-to-alls."""

    name = "recompute_moe"
    rules = _rules(name)
    also_reads = (_OLD_MOE_FLAG,)
    excluded_by = ("overlap-moe-expert-parallel-comm", "moe-paged-stash")
    acts_on = ("router", "dispatch")

    def read(self, args: Arguments, layout: Layout) -> bool:
        """MindSpeed's own layers of experts recompute by the older flag alone, or not at all."""
        is_ignored = args.has(*_OWN_MOE_LAYERS) or (
            args.has("moe-tp-extend-ep") and not args.has(_OLD_MOE_FLAG)
        )
        return super().read(args, layout) and not is_ignored

    def transform(self, b: Builder, setting: Num) -> None:
        assert b.model.experts
        if b.module.kind == "router":
            run_again(b, b.block[1:], setting, b.module.inputs)
        else:
            # The shared experts are in the block before, and what they save is back by now.
            shared = b.tokens * b.model.experts.shared_ffn_hidden_size / b.tp * (3 if b.model.gated else 2)
            run_again(b, between(b.block, "permute", "residual"), setting, remade=shared + b.hidden)


class RecomputeMoeAct(_Listed):
    """The output of the routed experts' activation function is not kept."""

    name = "recompute_moe_act"
    rules = (
        *_rules(name, inside_moe=True),
        Rule(
            lambda w, x: (x.column("recompute_moe_act") > 0) & (not w.stack.fuses("experts")),
            lambda w, x: "recompute_moe_act needs --moe-grouped-gemm",
        ),
    )
    excluded_by = ("fp8-format", "fp4-format", "use-transformer-engine-op-fuser")
    acts_on = ("activation",)

    def transform(self, b: Builder, setting: Num) -> None:
        if b.module.name == "experts' activation" and not _is_idle(self.name, b.workload):
            run_again(b, [b.module], setting, b.module.inputs)
            discard(b, [b.module.name], setting)


class RecomputeSharedExperts(_Listed):
    """The shared experts keep only their input, and run again."""

    name = "recompute_shared_experts"
    rules = _rules(name, inside_moe=True)
    excluded_by = ("moe-shared-expert-overlap",)
    acts_on = ("activation",)

    def transform(self, b: Builder, setting: Num) -> None:
        if b.block.named("router"):
            modules = between(b.block, "fc1", "router")
            run_again(b, modules, setting, modules[0].inputs)
