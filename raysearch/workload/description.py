"""A model as a list of layers. Time, memory, FLOPs, probes and the report all read this one description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from raysearch.job import Model, Workload
from raysearch.job.layer_kinds import LayerKind, Mixer, Mlp
from raysearch.job.layouts import Floats, Layouts, columns_read
from raysearch.job.presets import PRESETS
from raysearch.job.submodels import Mode, SubModel, submodels
from raysearch.workload.block import Block, Calls
from raysearch.workload.builder import Builder, Describe
from raysearch.workload.features import with_features
from raysearch.workload.features.precision import bf16_layers
from raysearch.workload.footprint import footprint
from raysearch.workload.layers.attention import Attention
from raysearch.workload.layers.experts import routed_experts, router_and_shared_experts
from raysearch.workload.layers.gated_delta_net import gated_delta_net
from raysearch.workload.layers.latent_attention import latent_attention
from raysearch.workload.layers.mamba import mamba
from raysearch.workload.layers.mlp import dense_mlp
from raysearch.workload.layers.sliding_window import Windowed, narrow_to_window
from raysearch.workload.layers.sparse_attention import SparseLayer
from raysearch.workload.layers.vision import PatchEmbedding, Projector
from raysearch.workload.layers.vocabulary import Embedding, Loss, mtp_projection, vocab_rows
from raysearch.workload.layers.zero_experts import zero_experts
from raysearch.workload.operators import KINDS


def _attention(b: Builder) -> None:
    (latent_attention if b.model.latent_attention else Attention())(b)


_MIXERS: Mapping[Mixer, tuple[Describe, ...]] = {
    "attention": (_attention,),
    "window": (Windowed(_attention),),
    "sparse": (SparseLayer(owns_indexer=True),),
    "sparse_shared": (SparseLayer(owns_indexer=False),),
    "delta_net": (gated_delta_net,),
    "mamba": (mamba,),
    "none": (),
}
_MLPS: Mapping[Mlp, tuple[Describe, ...]] = {
    "dense": (dense_mlp,),
    "experts": (router_and_shared_experts, routed_experts),
    "none": (),
}


@dataclass(frozen=True)
class Sublayer:
    """Kinds of layer that have one in common share its description, and the work of timing that."""

    describe: Describe
    submodel: SubModel
    mode: Mode

    def block(self, x: Layouts) -> Block:
        """`x` are its sub-model's layouts."""
        block = self._built(x)
        if (mean := self.submodel.mean_micro_batch(x)) is None:
            return block
        # The longest micro-batch sets the memory, and the mean one the time.
        return Block(
            replace(usual, tensors=longest.tensors)
            for usual, longest in zip(self._built(mean), block, strict=True)
        )

    def _built(self, x: Layouts) -> Block:
        b = Builder(self.submodel.workload, x, trained=self.mode == "trained")
        self.describe(b)
        block = with_features(b)
        if b.window:
            narrow_to_window(block, b.window)
        if self.mode == "forward only":
            for module in block:
                for work in module.work:
                    work.calls = Calls(forward=work.calls.forward)
                module.tensors = [each for each in module.tensors if each.lifetime == "forward only"]
                for tensor in module.tensors:
                    tensor.lifetime = "temporary"
        return block

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """Its sub-model's layouts that agree in these have the same block."""
        return columns_read(self.block)


@dataclass(frozen=True)
class Layer:
    """A kind of layer."""

    name: str
    role: Literal["entry", "body", "head"]
    """A sub-model's entry lies with its first layer, and its head with its last."""
    submodel: SubModel
    sublayers: tuple[int, ...]
    """Their places in `Description.sublayers`."""


@dataclass(frozen=True)
class _Repeated:
    """A sublayer that runs again with the weights of its first use."""

    describe: Describe

    def __call__(self, b: Builder) -> None:
        self.describe(b)
        for module in b.block:
            module.parameters = []


@dataclass(frozen=True)
class _In16Bits:
    """A sublayer whose products stay wide, in a job whose others are narrow."""

    describe: Describe

    def __call__(self, b: Builder) -> None:
        b.kept.pop("precision", None)
        self.describe(b)


def _sublayers(model: Model, kind: LayerKind) -> tuple[Describe, ...]:
    mixer, mlp = _MIXERS[kind.mixer], _MLPS[kind.mlp]
    experts = model.experts if kind.mlp == "experts" else None
    if experts and experts.zero_count:
        mlp += (zero_experts,)
    if experts and experts.shortcut:
        mlp += (*mixer, dense_mlp)
    return mixer + mlp


def _language_layers(workload: Workload) -> list[tuple[str, tuple[Describe, ...]]]:
    """The entry, each layer and the head, as the name of its kind and its sublayers."""
    model, (first, last) = workload.model, bf16_layers(workload)
    layers = [(kind.name, _sublayers(model, kind)) for kind in model.layer_kinds]
    mtp: tuple[Describe, ...] = (
        Embedding(owns_weight=False),
        mtp_projection,
        *_sublayers(model, model.mtp_kind),
        Loss(owns_weight=False),
    )
    again = tuple(map(_Repeated, mtp)) if model.mtp_repeated else mtp
    depths = mtp + again * (model.mtp_layers - 1) if model.mtp_layers else ()
    for n, (name, parts) in enumerate(layers):
        if not first <= n < len(layers) - last:
            layers[n] = f"{name} in 16 bits", tuple(map(_In16Bits, parts))
    return [("embedding", (Embedding(),)), *layers, ("loss", (*depths, Loss()))]


def _encoder_layers(encoder: SubModel, language_width: int) -> list[tuple[str, tuple[Describe, ...]]]:
    vision = encoder.vision
    assert vision
    full = ("encoder", (Attention(vision.seq_length), dense_mlp))
    windowed = ("windowed encoder", (Attention(vision.window), dense_mlp))
    return [
        ("patch embedding", (PatchEmbedding(vision),)),
        *(windowed if vision.windowed(layer) else full for layer in range(vision.num_layers)),
        ("projector", (Projector(vision, language_width, encoder_learns=encoder.mode == "trained"),)),
    ]


@dataclass(frozen=True)
class Description:
    workload: Workload
    sublayers: Sequence[Sublayer]
    kinds: Sequence[Layer]
    before: Floats
    """How many of each kind the first n layers have, shape (kinds, layers + 1). An encoder's come first."""

    @property
    def is_hybrid(self) -> bool:
        """Whether kinds of layer take turns, apart from leading dense ones."""
        return self.workload.model.layers_for_every_kind > 1

    def of(self, submodel: SubModel, role: str) -> list[int]:
        """Places in `kinds`."""
        return [
            n for n, kind in enumerate(self.kinds) if (kind.submodel.name, kind.role) == (submodel.name, role)
        ]

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """Layouts that agree in these have the same layers."""
        return columns_read(lambda x: [each.block(each.submodel.layouts(x)) for each in self.sublayers])

    def whole_model(self) -> list[tuple[float, Block]]:
        """The blocks of one sequence on one device, each with how often it occurs."""
        blocks = [each.block(each.submodel.layouts(Layouts(1))) for each in self.sublayers]
        pairs = zip(self.kinds, self.before[:, -1], strict=True)
        return [(count, blocks[n]) for kind, count in pairs for n in kind.sublayers]


@lru_cache(maxsize=64)
def describe(workload: Workload) -> Description:
    sublayers: dict[Sublayer, int] = {}
    places: dict[Layer, list[int]] = {}
    start = 0
    for sub in reversed(submodels(workload)):
        listed = (
            _encoder_layers(sub, workload.model.hidden_size) if sub.vision else _language_layers(sub.workload)
        )
        end = start + sub.model.num_layers
        for number, (name, parts) in enumerate(dict.fromkeys(listed)):
            role: Literal["entry", "body", "head"] = "body" if number else "entry"
            role, mode = ("head", sub.head_mode) if name == listed[-1][0] else (role, sub.mode)
            own = tuple(sublayers.setdefault(Sublayer(part, sub, mode), len(sublayers)) for part in parts)
            found = [n for n, each in enumerate(listed, start - 1) if each[0] == name]
            places[Layer(name, role, sub, own)] = np.clip(found, start, end - 1).tolist()
        start = end
    table = np.array([np.bincount(np.add(found, 1), minlength=start + 1) for found in places.values()])
    return Description(workload, list(sublayers), list(places), table.cumsum(1).astype(float))


def parameter_count(model: Model) -> int:
    """As model cards count them: without the vocabulary's padding or multi-token prediction."""
    length = model.vision.shown.tokens if model.vision else 1
    # Unvalidated, since the images may be longer than a table of learned positions.
    workload = Workload.model_construct(
        model=model.replace(mtp_layers=0), seq_length=length, global_batch_size=1, dtype="bf16"
    )
    sizes = [(count, footprint(block)) for count, block in describe(workload).whole_model()]
    total = sum(count * np.sum(size.parameters + size.expert_parameters) for count, size in sizes)
    table, padded = (rows * model.hidden_size for rows in (model.vocab_size, vocab_rows(model, 1)))
    total += table * (1 if model.tied_embeddings else 2) - 2 * padded
    if model.experts and model.experts.router_bias:
        total += model.experts.choices * model.expert_layers
    return round(float(total)) + model.minor_parameters


def model_flops(workload: Workload) -> float:
    """Useful FLOPs of a step, as Megatron counts them for MFU: causal attention, and no recompute."""
    dropless = [word for word in workload.stack.features if "capacity" not in word]
    options = workload.stack.replace(flash_attention=True, fused_kernels=True, features=dropless)
    ideal = workload.replace(stack=options)
    total = 0.0
    for count, block in describe(ideal).whole_model():
        for op in block.operators:
            forward, _ = KINDS[op.kind].demand(PRESETS["cpu"], 2, *op.shape)
            passes = op.calls.forward + 2 * KINDS[op.kind].backward_calls(op.calls)
            total += count * np.sum(passes * forward.flops)
    return float(total) * workload.global_batch_size
