"""The shape of a vision encoder and its projector, and the images that they see."""

from typing import Literal

from pydantic import Field, model_validator

from raysearch.job.value import Size, Value, Whole


class Projector(Value):
    """Turns the encoder's patches into tokens of the language model."""

    merge: Size = Field(1, le=64)
    """The side of the square of patches that becomes one token."""
    pooled: bool = False
    """Whether those patches are averaged, rather than laid side by side."""
    norm: bool = False
    """Whether it begins with a norm."""
    ffn_hidden_size: Size | None = None
    """Width between its two linear layers, which have biases; null for one layer with none."""


class Images(Value):
    """What each sample holds. Its image tokens are part of its sequence length."""

    per_sample: Size = Field(1, le=4096)
    tiles: Size = Field(1, le=4096)
    """Pieces of an image, each of which the encoder sees alone."""
    tokens_per_tile: Size
    """What the language model gets of each."""

    @property
    def tokens(self) -> int:
        return self.per_sample * self.tiles * self.tokens_per_tile


class Vision(Value):
    num_layers: Size = Field(le=256)
    hidden_size: Size
    num_attention_heads: Size
    ffn_hidden_size: Size
    activation: Literal["swiglu", "geglu", "gelu"] = "gelu"
    norm: Literal["rms", "layer"] = "layer"
    qk_norm: bool = False
    patch_size: Size = Field(14, le=1024)
    """The side of a patch, in pixels."""
    channels: Size = Field(3, le=1024)
    """Values of one pixel. Qwen's encoders take two frames at once, so 6."""
    image_size: Size = 224
    """The side of a tile in pixels; with `any_size`, of the image that is assumed if none is given."""
    any_size: bool = False
    """Whether images keep their size and positions are rotary, rather than learned for one size."""
    max_tiles: Size = Field(1, le=1024)
    """A large image is cut into up to this many tiles."""
    thumbnail: bool = False
    """Whether an image of several tiles also gets one tile of the whole."""
    class_token: bool = False
    window: Size | None = None
    """Patches that attend to each other in a windowed layer; null if every layer sees the whole tile."""
    full_attention_layers: tuple[Whole, ...] = ()
    """With a window, the layers that have none, counted from 0."""
    projector: Projector = Projector()
    images: Images | None = None
    """Null for one image of `image_size`."""

    @model_validator(mode="after")
    def _consistent(self) -> "Vision":
        heads, side = self.num_attention_heads, self.patch_size * self.projector.merge
        if self.hidden_size % heads:
            raise ValueError(f"{heads} attention heads do not divide hidden_size {self.hidden_size}")
        if self.any_size and self.hidden_size // heads % 2:
            raise ValueError(f"RoPE needs an even head width, not {self.hidden_size // heads}")
        if self.image_size < side or self.image_size // self.patch_size % self.projector.merge:
            raise ValueError(f"image_size {self.image_size} is not a whole number of {side}-pixel tokens")
        if not self.any_size and self.shown.tokens_per_tile != self.native_tokens:
            raise ValueError(f"a tile of {self.image_size} pixels makes {self.native_tokens} tokens")
        return self

    @property
    def native_tokens(self) -> int:
        return (self.image_size // (self.patch_size * self.projector.merge)) ** 2

    @property
    def shown(self) -> Images:
        return self.images or Images(tokens_per_tile=self.native_tokens)

    @property
    def tiles(self) -> int:
        """In one sample."""
        return self.shown.per_sample * self.shown.tiles

    @property
    def patches(self) -> int:
        """In one tile."""
        return self.shown.tokens_per_tile * self.projector.merge**2

    @property
    def seq_length(self) -> int:
        return self.patches + self.class_token

    @property
    def patch_values(self) -> int:
        return self.channels * self.patch_size**2

    @property
    def projected_width(self) -> int:
        """Of one token as it enters the projector's first linear layer."""
        return self.hidden_size * (1 if self.projector.pooled else self.projector.merge**2)

    def windowed(self, layer: int) -> bool:
        return self.window is not None and layer not in self.full_attention_layers
