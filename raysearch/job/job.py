"""What is trained, and the question asked about it."""

from functools import lru_cache
from types import MappingProxyType
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator

from raysearch.job.framework_options import FrameworkOptions
from raysearch.job.hardware import DeviceKind, Hardware
from raysearch.job.layer_kinds import SIZES_OF_MIXER
from raysearch.job.layout import feature_settings
from raysearch.job.limit import Limit
from raysearch.job.model import Model
from raysearch.job.precision import FP8_RECIPES, JobPrecision, Narrow
from raysearch.job.value import Size, Value

Dtype = Literal["fp32", "bf16", "fp16"]
Framework = Literal["megatron", "mindspeed"]
DTYPE_BYTES = MappingProxyType({"fp32": 4, "bf16": 2, "fp16": 2})
TORCH_DTYPE_NAMES = MappingProxyType(
    {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
)
_DEPTH = ("num_layers", "mixers", "mlps", "mtp_layers", "mtp_repeated")
Devices = Annotated[Size, Field(le=2**17)]
GlobalBatchSize = Annotated[Size, Field(le=2**20)]


class Workload(Value):
    """Everything that a layout must leave unchanged."""

    model: Model
    seq_length: Size
    """Tokens in a sequence."""
    global_batch_size: GlobalBatchSize
    """Sequences in an optimizer step."""
    dtype: Dtype
    """Precision of weights and activations."""
    stack: FrameworkOptions = FrameworkOptions()

    @model_validator(mode="after")
    def _positions_cover_the_sequence(self) -> "Workload":
        positions = self.model.learned_positions
        if positions and self.seq_length > positions:
            raise ValueError(
                f"seq_length {self.seq_length} is longer than the model's {positions} learned positions"
            )
        if (vision := self.model.vision) and vision.shown.tokens > self.seq_length:
            raise ValueError(
                f"a sample's images take {vision.shown.tokens:,} tokens, more than seq_length "
                f"{self.seq_length}"
            )
        return self

    @model_validator(mode="after")
    def _precision_is_known(self) -> "Workload":
        kept = feature_settings(self.stack.features)
        for name, known in (("precision", get_args(JobPrecision)), ("fp8_recipe", FP8_RECIPES)):
            if name in kept and kept[name] not in known:
                given = f"{name.replace('_', '-')} is {str(kept[name])[:40]!r}"
                raise ValueError(f"{given}: should be one of {', '.join(known)}")
        return self

    @property
    def tokens(self) -> int:
        """Tokens in an optimizer step."""
        return self.seq_length * self.global_batch_size

    @property
    def precision(self) -> Dtype | Narrow:
        """Of the layers' linear products."""
        kept = feature_settings(self.stack.features)
        precision: Dtype | Narrow = kept.get("precision", self.dtype)
        return "blockwise fp8" if (precision, kept.get("fp8_recipe")) == ("fp8", "blockwise") else precision

    @property
    def is_narrow(self) -> bool:
        return self.precision != self.dtype

    @property
    def grad_dtype(self) -> Dtype:
        """Megatron accumulates gradients in fp32 unless it trains in fp16."""
        return self.stack.grad_dtype or ("fp16" if self.dtype == "fp16" else "fp32")

    @property
    def grad_bytes(self) -> int:
        return DTYPE_BYTES[self.grad_dtype]

    def has_the_layers_of(self, other: "Workload", any_options: bool = False) -> bool:
        """Whether the two differ only in their depth and their batch, as a job and its proxy runs do."""
        is_same_work = (self.seq_length, self.dtype) == (other.seq_length, other.dtype)
        return is_same_work and (any_options or self.stack == other.stack) and _alike(self.model, other.model)

    def micro_batches(self, layout: Any) -> Any:
        """In a step, for a `Layout` or for `Layouts`."""
        return self.global_batch_size // (layout.dp * layout.micro_batch_size)


@lru_cache(maxsize=1024)
def _alike(ours: Model, theirs: Model) -> bool:
    # A shortened model lacks the sizes of the kinds of layer that it has none of.
    sizes = ("experts", *SIZES_OF_MIXER.values())
    lacking = [name for name in sizes if not (getattr(ours, name) and getattr(theirs, name))]
    left_out: dict[str, Any] = {"experts": {"leading_dense_layers"}} | dict.fromkeys(
        [*_DEPTH, *lacking], True
    )
    return ours.model_dump(exclude=left_out) == theirs.model_dump(exclude=left_out)


class Job(Value):
    """Which layout trains this workload fastest on this many devices?"""

    name: str
    workload: Workload
    devices: Devices
    """The target world size."""
    hardware: Hardware
    framework: Framework = "megatron"
    """Whose flags must be able to express the layout."""
    fix: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The values that the user allows for some dimensions, coded as in `Layouts`."""
    limits: tuple[Limit, ...] = ()
    """What the hardware and the other flags of the user's script demand of a layout."""


def default_dtype(device: DeviceKind) -> Dtype:
    return "fp32" if device == "cpu" else "bf16"
