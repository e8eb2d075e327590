from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import in_both
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, Group, Tensor
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.narrow_optimizer import (
    hold_once,
    scale_state,
    tables_on_stage,
    trained_table,
)

_MODES = ("blockwise", "duplicated", "distributed")
_USUAL_STEPS = 5
# dist_muon deals the parameters out without ZeRO-1's flag.
_DEALT = "dist"
_MUON_BYTES, _ADAM_BYTES = 8, 12


def _is_muon(args: Arguments) -> bool:
    return args.get("optimizer") in ("muon", "dist_muon")


class _Matrix(NamedTuple):
    count: Num
    """In the whole model, on one rank of each stage."""
    whole: Num
    """The length of the side that tensor parallelism leaves whole."""
    split: Num
    """The other side's, before it is split."""
    of_experts: bool = False


def _matrices(b: Builder) -> Iterator[_Matrix]:
    model, hidden, heads = b.model, b.model.hidden_size, b.model.num_attention_heads
    kinds = model.layer_kinds + (model.mtp_kind,) * model.mtp_layers
    # Other mixers are taken to have matrices like attention's.
    layers, width = sum(kind.mixer != "none" for kind in kinds), model.head_width
    if latent := model.latent_attention:
        if latent.q_lora_rank:
            yield _Matrix(layers, hidden, latent.q_lora_rank)
        yield _Matrix(layers, latent.q_lora_rank or hidden, heads * (width + latent.rope_head_dim))
        yield _Matrix(layers, hidden, latent.kv_lora_rank + latent.rope_head_dim)
        yield _Matrix(layers, latent.kv_lora_rank, heads * (width + latent.v_head_dim))
        yield _Matrix(layers, hidden, heads * latent.v_head_dim)
    else:
        # The projection to queries, keys and values is taken apart.
        yield _Matrix(2 * layers, hidden, heads * width)
        yield _Matrix(2 * layers, hidden, model.kv_heads * width)
    dense, sparse = (sum(kind.mlp == mlp for kind in kinds) for mlp in ("dense", "experts"))
    for factor in (2 if model.gated else 1, 1):
        yield _Matrix(dense, hidden, factor * model.ffn_hidden_size)
        if experts := model.experts:
            if experts.shared_ffn_hidden_size:
                yield _Matrix(sparse, hidden, factor * experts.shared_ffn_hidden_size)
            local = experts.count / b.x.ep
            joined = local if _joins_experts(b.workload) else 1
            yield _Matrix(
                sparse * local / joined,
                experts.latent_size or hidden,
                factor * experts.ffn_hidden_size * joined,
                True,
            )


def _joins_experts(workload: Workload) -> bool:
    """MindSpeed's grouped experts have one matrix for all of a rank's."""
    npu = workload.stack.npu_kernels
    return bool(workload.model.experts and npu and npu.grouped_matmul)


def _owners(b: Builder, replicas: Num) -> Num:
    """How many ranks the parameters are dealt out to."""
    return np.where(b.x.zero_stage | (b.kept["muon"] == _DEALT), replicas, 1)


class Muon(Feature):
    """Matrices have one moment, and their updates are orthogonalized by Newton-Schulz iterations. Embeddings
    keep Adam. Sharding deals out whole parameters."""

    name = "muon"
    also_reads = (
        *(
            "muon-momentum",
            "muon-nesterov",
            "muon-use-nesterov",
            "muon-scale-mode",
            "muon-extra-scale-factor",
        ),
        *("muon-coefficient-type", "muon-no-split-qkv", "muon-scalar-optimizer"),
    )
    changes_training = True
    acts_on = ("optimizer state", "update")

    def read(self, args: Arguments, layout: Layout) -> int | str:
        return _DEALT if args.get("optimizer") == "dist_muon" else int(_is_muon(args))

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        setting = layout.setting(self.name)
        return {"optimizer": "dist_muon" if setting == _DEALT else "muon"} if setting else {}

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """Each rank orthogonalizes the piece that it has, so another cut is another training."""
        if not args.has(
            "num-layers", "encoder-num-layers", "hybrid-layer-pattern", "hybrid-override-pattern"
        ):
            return
        tp = args.size("tensor-model-parallel-size")
        kept = {}
        # Every release up to 0.19 has blockwise as its default.
        if args.text("muon-tp-mode", "blockwise") == "blockwise":
            kept["tp"] = tp
            if job.workload.model.experts:
                kept["expert_tp"] = args.size("expert-tensor-parallel-size", default=tp)
        if _joins_experts(job.workload):
            kept["ep"] = args.size("expert-model-parallel-size")
        for name, size in kept.items():
            because = f"Muon's updates depend on how its matrices are cut, which keeps {name} as it is"
            yield Limit(quantity=name, least=size, most=size, because=because)

    def transform(self, b: Builder, setting: Any) -> None:
        if b.module.kind == "update":
            self._orthogonalize(b)
            self._deal(b)
            return
        scale_state(b, "moments", 1 / 2)
        replicas = b.module.tensors[0].replicas
        owners = _owners(b, replicas)
        for tensor in b.module.tensors:
            tensor.elements = tensor.elements / np.where(b.x.zero_stage, 1, owners)
        if not b.options.overlap_param_gather:
            # All the ranks' new weights arrive in buffers of their own.
            b.module.tensors.append(
                Tensor("gathered weights", 1 * (owners > 1), b.workload.dtype, "temporary")
            )

    def finish(self, b: Builder, setting: Any) -> None:
        """The state of the fullest rank, beyond an even share of one moment for each parameter."""
        if b.block.named("embedding", "output layer"):
            owners, tables = _owners(b, b.x.dp * b.x.cp), tables_on_stage(b)
            # The deal turns round at its ends, so of two ranks one may get both tables.
            held = np.where(owners > 2, 1, tables)
            hold_once(b, trained_table(b) * (held * _ADAM_BYTES - tables * _MUON_BYTES / owners))
        elif b.block.named("experts' fc1") and _joins_experts(b.workload):
            first = b.block.named("experts' fc1")[0].parameters[0]
            # These matrices are few and large, so some ranks get one more than others.
            uneven = 1 - 1 / _owners(b, b.x.expert_dp)
            hold_once(b, first.elements * first.copies * first.trained * _MUON_BYTES * uneven)

    def _orthogonalize(self, b: Builder) -> None:
        mode, steps = b.kept.get("muon_tp_mode", "blockwise"), b.kept.get("muon_num_ns_steps", _USUAL_STEPS)
        for matrix in _matrices(b):
            tp, replicas = (b.x.expert_tp, b.x.expert_dp) if matrix.of_experts else (b.tp, b.x.dp * b.x.cp)
            count, group = np.ceil(matrix.count / b.x.pp / _owners(b, replicas)), Group("tp", tp, 1)
            sides = matrix.whole, np.ceil(matrix.split / (1 if mode == "duplicated" else tp))
            short, long = sides if mode == "distributed" else (np.minimum(*sides), np.maximum(*sides))
            each_step = Calls(forward=steps * count)
            for shape in ((short, long, short), (short, short, short), (short, short, long)):
                b.operator("linear", shape, each_step)
            b.elementwise(5 * short * (short + long), count=steps * count)
            if mode == "duplicated":
                b.collective("all_gather", group, b.tensor("moment", short * long, "fp32"), Calls(count))
            if mode == "distributed":
                b.collective("all_reduce", group, b.tensor("Gram matrix", short * short), each_step)

    def _deal(self, b: Builder) -> None:
        """Whole parameters do not line up with the buffers' shards, so the gradients are all-reduced."""
        reduce, gather = b.block.named("reduce gradients", "gather weights")
        if b.kept[self.name] == _DEALT:
            for call in [each for each in reduce.collectives if each.kind == "all_reduce"]:
                weights = b.tensor("weights", call.payload.elements)
                gather.collectives.append(replace(call, kind="all_gather", payload=weights))
        for call in reduce.collectives:
            call.kind = "all_reduce"


class MuonTpMode(Feature):
    """Whether Muon's iterations take each rank's piece of a matrix (`blockwise`), or the whole matrix on
    every rank (`duplicated`) or across them (`distributed`)."""

    name, spelling = "muon_tp_mode", in_both("muon-tp-mode")
    is_switch, changes_training = False, True

    def read(self, args: Arguments, layout: Layout) -> str | int:
        mode = args.text("muon-tp-mode", _MODES[0]) if _is_muon(args) else _MODES[0]
        if mode not in _MODES:
            raise InputError(f"--muon-tp-mode is {mode[:40]!r}: should be one of {', '.join(_MODES)}")
        return 0 if mode == _MODES[0] else mode


class MuonSteps(Feature):
    """Muon's Newton-Schulz iterations, where they are not 5."""

    name, spelling = "muon_num_ns_steps", in_both("muon-num-ns-steps")
    is_switch, changes_training = False, True

    def read(self, args: Arguments, layout: Layout) -> int:
        steps = args.size("muon-num-ns-steps", default=_USUAL_STEPS) if _is_muon(args) else _USUAL_STEPS
        return 0 if steps == _USUAL_STEPS else steps
