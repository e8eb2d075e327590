"""The shape of a decoder-only transformer, with the vision encoder that may come before it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raysearch.job.layer_kinds import (
    SIZES_OF_MIXER,
    LayerKind,
    Mixer,
    Mlp,
    repeated,
    sample,
    shortest_pattern,
)
from raysearch.job.mixers import DeltaNet, Mamba, SparseAttention
from raysearch.job.value import Size, Value, Whole, omit_when_unset
from raysearch.job.vision import Vision

MAX_LAYERS = 1024
_VOCAB_MULTIPLE = 128
Part = Literal["encoder", "projector", "language"]
PARTS: tuple[Part, ...] = get_args(Part)


class Experts(Value):
    """The mixture-of-experts layers of a model."""

    count: Size = Field(le=4096)
    """Routed experts in each layer."""
    topk: Size
    """Experts that each token visits."""
    ffn_hidden_size: Size
    """Width of one routed expert."""
    shared_ffn_hidden_size: Whole = Field(0, ge=0, le=2**24)
    """Total width of the experts that every token visits; 0 for none."""
    leading_dense_layers: Whole = Field(0, ge=0)
    """How many of the first layers have an ordinary MLP instead."""
    router_bias: bool = False
    """Whether the router keeps a balancing bias for each expert. Counted as parameters, not trained."""
    shared_gate: bool = False
    """Whether a sigmoid gate scales the shared experts' output for each token."""
    latent_size: Size | None = None
    """Width to which tokens are projected before they are sent to the routed experts; null for none."""
    zero_count: Whole = Field(0, ge=0, le=4096)
    """Further experts that the router may choose, which compute nothing."""
    shortcut: bool = False
    """Whether a second mixer and a dense MLP follow in the same layer, and the routed experts' output skips
    them, as in LongCat. The layer's first MLP is then given as its shared experts."""

    _serialize = omit_when_unset("shared_gate", "latent_size", "zero_count", "shortcut")

    @model_validator(mode="after")
    def _consistent(self) -> "Experts":
        if self.shared_gate and not self.shared_ffn_hidden_size:
            raise ValueError("shared_gate needs shared experts; give shared_ffn_hidden_size")
        return self

    @property
    def choices(self) -> int:
        """How many experts the router scores."""
        return self.count + self.zero_count


class LatentAttention(Value):
    """Multi-head latent attention (MLA). The model's head_dim is the part of a head without RoPE."""

    q_lora_rank: Size | None = None
    """Width of the compressed query; null when the query is not compressed."""
    kv_lora_rank: Size
    """Width of the compressed keys and values."""
    rope_head_dim: Size
    """The part of a query or key head that carries RoPE."""
    v_head_dim: Size
    """Width of a value head."""


class Model(Value):
    num_layers: Size = Field(le=MAX_LAYERS)
    """Transformer layers."""
    hidden_size: Size
    """Width of the residual stream."""
    num_attention_heads: Size
    """Query heads."""
    vocab_size: Size
    """Tokens in the vocabulary, before Megatron pads it."""
    ffn_hidden_size: Size
    """Width of a dense MLP."""
    num_query_groups: Size | None = None
    """Key and value heads; by default one for each query head."""
    head_dim: Size | None = None
    """Width of one head; by default hidden_size / num_attention_heads."""
    activation: Literal["swiglu", "geglu", "gelu", "relu2"] = "swiglu"
    """The MLP's activation. The first two are gated, and the last is the squared ReLU."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm or LayerNorm."""
    learned_positions: Size | None = None
    """Rows of a learned position table; null for RoPE, or for what `positions` says."""
    tied_embeddings: bool = False
    """Whether the output layer reuses the embedding."""
    linear_bias: bool = False
    """Whether every linear layer of attention and the MLPs has a bias, experts and router included."""
    qkv_bias: bool = False
    """Whether the query, key and value projection has a bias."""
    qk_norm: bool = False
    """Whether each query and key head is normalised."""
    experts: Experts | None = None
    """Null for a dense model."""
    latent_attention: LatentAttention | None = None
    """Null for ordinary attention."""
    mtp_layers: Whole = Field(0, ge=0, le=8)
    """Multi-token prediction depth. Each adds a layer and another pass through the output layer."""
    mtp_repeated: bool = False
    """Whether every depth of multi-token prediction runs the same layer, so that only one has weights."""
    vision: Vision | None = None
    """Null for a text-only model. All the fields above are the language model's."""
    frozen: tuple[Part, ...] = ()
    """The parts whose weights are not trained."""
    minor_parameters: Whole = Field(0, ge=0, le=2**32)
    """In small vectors that are counted but not costed, such as further norms and layer scales."""
    mixers: tuple[Mixer, ...] = Field((), max_length=MAX_LAYERS)
    """Each layer's token mixer, as a pattern that repeats. By default the one whose sizes are given, or
    attention. `sparse_shared` attends to the keys that the last `sparse` layer chose."""
    mlps: tuple[Mlp, ...] = Field((), max_length=MAX_LAYERS)
    """Each layer's MLP, as a pattern that repeats. By default experts, if the model has any."""
    sliding_window: Size | None = None
    """Tokens that a `window` layer attends to."""
    sparse_attention: SparseAttention | None = None
    """The sizes of `sparse` and `sparse_shared` layers."""
    delta_net: DeltaNet | None = None
    """The sizes of `delta_net` layers."""
    mamba: Mamba | None = None
    """The sizes of `mamba` layers."""
    positions: Literal["alibi", "none"] | None = None
    """What takes the place of RoPE: ALiBi's bias on the scores, or nothing."""
    attention_sinks: bool = False
    """Whether each head's softmax has a learned term that takes weight from the keys."""
    attention_gate: bool = False
    """Whether a sigmoid gate, projected with the queries, scales attention's output."""
    projection_bias: bool = False
    """Whether attention's output projection has a bias."""
    qk_norm_across_heads: bool = False
    """Whether `qk_norm` normalises all of a token's heads together, with a weight for each."""
    post_norms: bool = False
    """Whether the mixer's and the MLP's outputs are normed too, before they join the residual stream."""
    capped_scores: bool = False
    """Whether attention's scores are soft-capped by tanh."""
    capped_logits: bool = False
    """Whether the logits are soft-capped by tanh."""

    # What only a few jobs need is left out of the others' JSON.
    _serialize = omit_when_unset(
        *("mtp_repeated", "vision", "frozen", "minor_parameters", "mixers", "mlps", "sliding_window"),
        *("sparse_attention", "delta_net", "mamba", "positions", "attention_sinks", "attention_gate"),
        *("projection_bias", "qk_norm_across_heads", "post_norms", "capped_scores", "capped_logits"),
    )

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, fields: Any) -> Any:
        """A pattern that says what the default says is dropped, so that equal models compare equal."""
        if not isinstance(fields, dict):
            return fields
        defaults = {"mixers": _default_mixer(fields), "mlps": "experts" if fields.get("experts") else "dense"}
        return fields | {
            name: ()
            for name, default in defaults.items()
            if isinstance(pattern := fields.get(name), list | tuple) and all(k == default for k in pattern)
        }

    @field_validator("mixers", "mlps")
    @classmethod
    def _shortest(cls, pattern: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        layers = info.data.get("num_layers", len(pattern))
        if len(pattern) > layers:
            raise ValueError(f"lists {len(pattern)} layers, but num_layers is {layers}")
        return shortest_pattern(repeated(pattern, layers))

    @field_validator("frozen")
    @classmethod
    def _in_order(cls, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return tuple(part for part in PARTS if part in parts)

    @model_validator(mode="after")
    def _consistent(self) -> "Model":
        heads, experts = self.num_attention_heads, self.experts
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"{heads} attention heads do not divide hidden_size {self.hidden_size}; give head_dim"
            )
        if heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} query groups do not divide {heads} attention heads")
        rotated = self.latent_attention.rope_head_dim if self.latent_attention else self.head_width
        if self.has_rope and rotated % 2:
            raise ValueError(f"RoPE needs an even head width, not {rotated}")
        if self.latent_attention and (self.kv_heads != heads or self.learned_positions):
            raise ValueError("latent attention takes neither query groups nor learned positions")
        if experts and experts.topk > experts.count:
            raise ValueError(f"a token cannot visit {experts.topk} of {experts.count} experts")
        if experts and experts.leading_dense_layers >= self.num_layers:
            raise ValueError(
                f"{experts.leading_dense_layers} leading dense layers leave none of the "
                f"{self.num_layers} layers for the experts"
            )
        if self.frozen and not self.vision:
            raise ValueError("only a model with a vision encoder can have frozen parts")
        if self.frozen == PARTS:
            raise ValueError("with every part frozen there is nothing to train")
        self._check_layers()
        self._check_attention()
        return self

    def _check_layers(self) -> None:
        kinds = self.layer_kinds
        mixers = [kind.mixer for kind in kinds]
        for name in dict.fromkeys(SIZES_OF_MIXER.values()):
            users = [mixer for mixer in mixers if SIZES_OF_MIXER.get(mixer) == name]
            if users and not getattr(self, name):
                raise ValueError(f"`mixers` has {users[0]} layers; give their size under `{name}`")
            if getattr(self, name) and not users:
                raise ValueError(f"`{name}` is given, but no layer uses it; list the layers under `mixers`")
        if self.expert_layers and not self.experts:
            raise ValueError("`mlps` has layers of experts; give their sizes under `experts`")
        if self.experts and not self.expert_layers:
            raise ValueError("`experts` is given, but `mlps` leaves no layer for them")
        if (empty := LayerKind("none", "none")) in kinds:
            raise ValueError(f"layer {kinds.index(empty) + 1} has neither a mixer nor an MLP")
        if "sparse_shared" in mixers and "sparse" not in mixers[: mixers.index("sparse_shared")]:
            raise ValueError("a sparse_shared layer needs a sparse layer before it, whose keys it shares")

    def _check_attention(self) -> None:
        if self.positions and self.learned_positions:
            raise ValueError(f"give either learned_positions or `positions: {self.positions}`")
        if self.qk_norm_across_heads and not self.qk_norm:
            raise ValueError("qk_norm_across_heads needs qk_norm")
        if self.sparse_attention and not self.latent_attention:
            raise ValueError("sparse attention needs latent_attention")
        for name in ("attention_gate", "qk_norm_across_heads", "positions"):
            if self.latent_attention and getattr(self, name):
                raise ValueError(f"latent attention with `{name}` is not described")

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def has_rope(self) -> bool:
        return not (self.learned_positions or self.positions)

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        """Each layer's mixer and MLP, without multi-token prediction."""
        mixers = self.mixers or (_default_mixer(vars(self)),)
        mlps = self.mlps or ("experts" if self.experts else "dense",)
        return _layer_kinds(mixers, mlps, self.leading_dense_layers, self.num_layers)

    @property
    def mtp_kind(self) -> LayerKind:
        """A layer of multi-token prediction has the last attention and the last MLP of the model."""
        kinds = self.layer_kinds[::-1]
        mixer = next((kind.mixer for kind in kinds if kind.attends), kinds[0].mixer)
        mlp = next((kind.mlp for kind in kinds if kind.mlp != "none"), kinds[0].mlp)
        return LayerKind("sparse" if mixer == "sparse_shared" else mixer, mlp)

    @property
    def dense_layers(self) -> int:
        """How many layers have an ordinary MLP, wherever they lie."""
        return sum(kind.mlp == "dense" for kind in self.layer_kinds)

    @property
    def expert_layers(self) -> int:
        return sum(kind.mlp == "experts" for kind in self.layer_kinds)

    @property
    def attention_layers(self) -> int:
        return sum(kind.attends for kind in self.layer_kinds)

    @property
    def layers_for_every_kind(self) -> int:
        """The fewest layers with which `shortened` keeps every kind that follows the leading dense layers."""
        return len(set(self.layer_kinds[self.leading_dense_layers :]))

    @property
    def leading_dense_layers(self) -> int:
        return self.experts.leading_dense_layers if self.experts else 0

    def padded_vocab_size(self, tp: Any) -> Any:
        """Megatron pads the vocabulary so that each rank's part is a multiple of 128."""
        multiple = _VOCAB_MULTIPLE * tp
        return -(-self.vocab_size // multiple) * multiple

    def with_layers(self, kinds: Sequence[LayerKind]) -> "Model":
        """The model with just these layers, and without the sizes that none of them needs."""
        mlps, experts = [kind.mlp for kind in kinds], None
        if self.experts and "experts" in mlps:
            leading = mlps.index("experts")
            if mlps != ["dense"] * leading + ["experts"] * (len(mlps) - leading):
                leading = 0
            experts, mlps = self.experts.replace(leading_dense_layers=leading), mlps[leading:]
        mixers = [kind.mixer for kind in kinds]
        unused = set(SIZES_OF_MIXER.values()) - {SIZES_OF_MIXER.get(mixer) for mixer in mixers}
        return self.replace(
            num_layers=len(kinds), mixers=mixers, mlps=mlps, experts=experts, **dict.fromkeys(unused)
        )

    def shortened(self, num_layers: int) -> "Model":
        """The same model with only some layers: one of each kind in turn, but no leading dense ones."""
        vision = self.vision
        if vision and (depth := min(num_layers, vision.num_layers)) < vision.num_layers:
            # With two layers or more, the encoder keeps one of each kind.
            full = (depth - 1,) if depth > 1 and vision.full_attention_layers else ()
            vision = vision.replace(num_layers=depth, full_attention_layers=full)
        kinds = sample(self.layer_kinds[self.leading_dense_layers :], num_layers)
        return self.with_layers(kinds).replace(mtp_layers=0, vision=vision)


def _default_mixer(fields: dict[str, Any]) -> Mixer:
    return next((mixer for mixer, name in SIZES_OF_MIXER.items() if fields.get(name)), "attention")


@lru_cache(maxsize=256)
def _layer_kinds(
    mixers: tuple[Mixer, ...], mlps: tuple[Mlp, ...], leading_dense_layers: int, num_layers: int
) -> tuple[LayerKind, ...]:
    pairs = enumerate(zip(repeated(mixers, num_layers), repeated(mlps, num_layers), strict=True))
    return tuple(LayerKind(mixer, "dense" if n < leading_dense_layers else mlp) for n, (mixer, mlp) in pairs)
