"""What the built-in trainer is to build and run, in plain values. `cluster.plans` works them out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Degrees:
    """The sizes of Megatron's process groups."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int | None = None

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.cp * self.dp


@dataclass(frozen=True)
class Transformer:
    """Transformer layers, with the embedding and the output layer that it may have."""

    settings: Mapping[str, Any]
    """Arguments of Megatron's TransformerConfig."""
    dtype: str
    activation: str
    latent_attention: bool
    cp_method: str | None
    kinds: tuple[tuple[str, str], ...]
    """Each layer's mixer (attention, window or none) and MLP (dense, experts or none)."""
    window: int | None
    padded_vocab_size: int
    seq_length: int
    learned_positions: int | None
    rope: bool
    tied_embeddings: bool
    projection_bias: bool
    post_norms: bool
    capped_logits: bool

    @property
    def num_layers(self) -> int:
        return len(self.kinds)


@dataclass(frozen=True)
class VisionEncoder:
    transformer: Transformer
    spans: tuple[int, ...]
    """For each layer, how many patches attend to each other."""
    tiles: int
    """In one sample."""
    patches: int
    patch_values: int
    class_token: bool
    rotary: bool
    merged_patches: int
    """How many become one token."""
    pooled: bool
    projector_norm: bool
    projector_widths: tuple[int, int | None, int]
    """Of its input, between its two layers if it has two, and of its output."""


@dataclass(frozen=True)
class PipelineStage:
    """Of a vision-language model."""

    ranks: range
    encoder_layers: range
    language_layers: range
    output_shape: tuple[int, int, int]
    """Of what one rank passes on to the next stage."""
    takes_gradient: bool
    """Whether the next stage sends one back."""


@dataclass(frozen=True)
class Multimodal:
    encoder: VisionEncoder
    stages: tuple[PipelineStage, ...]
    encoder_degrees: Degrees | None
    """Where the encoder has devices of its own, which come first."""
    frozen: tuple[str, ...]


@dataclass(frozen=True)
class Training:
    language: Transformer
    degrees: Degrees
    """The language model's."""
    world_size: int
    layers_by_chunk: tuple[int, ...]
    """Chunk j lies on stage j mod pp. Empty with `multimodal`."""
    vocab_size: int
    global_batch_size: int
    micro_batch_size: int
    fp32_gradients: bool
    distributed_optimizer: bool
    fused_kernels: bool
    """Whether SwiGLU, RoPE and the experts' GEMMs are the device's own kernels."""
    multimodal: Multimodal | None = None
    limit_bytes: int | None = None
    fake_rank: int | None = None
    """Run only this rank, under torch's fake process group."""

    @property
    def tokens(self) -> int:
        """In an optimizer step."""
        return self.language.seq_length * self.global_batch_size

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // (self.degrees.dp * self.micro_batch_size)
