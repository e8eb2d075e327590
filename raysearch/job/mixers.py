"""The sizes of the token mixers that are not plain attention."""

from pydantic import Field, model_validator

from raysearch.job.value import Size, Value


class DeltaNet(Value):
    """The gated delta net, a linear attention."""

    key_heads: Size
    """Query and key heads."""
    value_heads: Size
    """Value heads, a multiple of the key heads."""
    key_head_dim: Size
    """Width of a query or key head."""
    value_head_dim: Size
    """Width of a value head."""
    conv_kernel: Size = Field(le=256)
    """Tokens that the causal convolution sees."""

    @model_validator(mode="after")
    def _consistent(self) -> "DeltaNet":
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.value_heads} value heads")
        return self

    @property
    def inner_size(self) -> int:
        return self.value_heads * self.value_head_dim

    @property
    def projection_size(self) -> int:
        """Queries, keys, values, the output's gate, and two numbers for each value head."""
        return 2 * (self.key_heads * self.key_head_dim + self.inner_size + self.value_heads)


class Mamba(Value):
    """Mamba 2, a state-space mixer."""

    heads: Size
    """Heads. With head_dim they give the inner width."""
    head_dim: Size
    """Width of one head."""
    state_size: Size
    """Numbers of state for each channel."""
    groups: Size
    """Groups of heads that share the state's input and output maps."""
    conv_kernel: Size = Field(le=256)
    """Tokens that the causal convolution sees."""

    @model_validator(mode="after")
    def _consistent(self) -> "Mamba":
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.heads} Mamba heads")
        return self

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def projection_size(self) -> int:
        """The input, the output's gate, the state's two maps, and a time step for each head."""
        return 2 * (self.inner_size + self.groups * self.state_size) + self.heads


class SparseAttention(Value):
    """DeepSeek's sparse attention: an indexer scores all keys, and each query attends to its best."""

    index_heads: Size
    """The indexer's query heads."""
    index_head_dim: Size
    """Width of one of them."""
    topk: Size
    """Keys that each query attends to."""
