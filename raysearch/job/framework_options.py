"""How the training software executes a model, whatever the layout. The defaults are the built-in trainer."""

import math
from collections.abc import Iterable
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from raysearch.job.layout import FeatureWords
from raysearch.job.value import Value, Whole, omit_when_unset

# A judgement, not a measurement: a feature that is worth a flag moves a step by a tenth or so.
USUAL_DOUBT = 0.2

TimeUse = Literal[
    "compute",
    "recompute",
    "tp communication",
    "cp communication",
    "ep communication",
    "pp communication",
    "dp communication",
    "bubble",
    "optimizer",
    "host",
]

Kernel = Literal[
    "activation",
    "gelu",
    "rope",
    "softmax",
    "router",
    "experts",
    "gradient accumulation",
    "experts' accumulation",
]


class NpuKernels(Value):
    """Which of torch_npu's fused kernels run. MindSpeed has a flag for each."""

    swiglu: bool = True
    rope: bool = True
    rms_norm: bool = True
    grouped_matmul: bool = True
    coc_pieces: Whole = Field(0, ge=0, le=8)
    """What CoC cuts a product into where tp's collectives are overlapped; 0 if one kernel does both."""
    fused_coc_tp: Whole = Field(0, ge=0)
    """The script's tp, if it has CoC's fused kernel. Only that tp and the documented one keep the kernel."""

    _serialize = omit_when_unset("coc_pieces", "fused_coc_tp")


class Ignored(Value):
    """A feature that changes time or memory and is left out of the description, and how far it may reach."""

    flags: tuple[str, ...]
    """As the user has them, such as `--lora-r 8`. An absent one reads `no --use-fused-rmsnorm`."""
    state: tuple[float, float] = (1, 1)
    """The least and the most that it may multiply weights, gradients and optimizer state by."""
    activations: tuple[float, float] = (1, 1)
    """The same for activations, logits and temporaries."""
    shrinks: tuple[TimeUse, ...] = ()
    """What it may take most of the time out of. A gain that comes from these is not claimed."""
    doubt: float = USUAL_DOUBT
    """How far it may move a step's time, as the logarithm of a factor."""

    @property
    def is_slight(self) -> bool:
        """Whether it moves a run by no more than a prediction's usual error."""
        moves_memory = any(abs(factor - 1) > 0.05 for factor in (*self.state, *self.activations))
        return self.doubt <= USUAL_DOUBT / 2 and not moves_memory

    @property
    def is_of_flags(self) -> bool:
        """The others are doubts about the data, which no run on a sample of it can settle."""
        return all("--" in flag[:5] for flag in self.flags)

    def __str__(self) -> str:
        return ", ".join(self.flags)


class BlackBox(Value):
    """A model with no description. The workload's `Model` is then a stand-in, which proxy runs correct."""

    reason: str
    """As a clause."""
    flags_digest: str
    """Of the flags that no layout changes, since any of them may shape the model."""
    has_fixed_depth: bool = False
    """Whether its code refuses fewer layers."""


class FrameworkOptions(Value):
    flash_attention: bool = True
    """False if the attention scores are written to memory."""
    fused_kernels: bool = False
    """Whether Transformer Engine's, Apex's or MindSpeed's fused kernels run."""
    npu_kernels: NpuKernels | None = None
    """On an NPU these decide for their own operators, in place of `fused_kernels`."""
    fused_cross_entropy: bool = False
    """Whether the loss is one kernel that keeps no fp32 copy of the logits."""
    compiled_cross_entropy: bool = False
    """Whether the loss is Megatron's native fusion, which has fewer kernels but keeps the fp32 softmax."""
    unfused: tuple[Kernel, ...] = ()
    """What runs as a chain of PyTorch's operators, whatever `fused_kernels` says."""
    latent_head_multiple: Whole = Field(0, ge=0, le=1024)
    """Latent attention's queries, keys and values are padded to one width, a multiple of this; 0 if not."""
    dense_mask: bool = False
    """Whether the data loader puts a mask of sequence x sequence bytes on the device for each sample."""
    dropout: bool = False
    """Whether attention and the residuals have dropout."""
    grad_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """Precision in which gradients are accumulated and reduced; null for Megatron's default."""
    overlap_grad_reduce: bool = False
    """Whether gradients are reduced during the last backward pass."""
    overlap_param_gather: bool = False
    """Whether ZeRO-1 gathers weights during the first forward pass."""
    blocking_sends: bool = False
    """Whether the interleaved schedule waits for its sends, on the more than two stages that allow it."""
    routing_spread: float = Field(0.15, ge=0, le=10)
    """Standard deviation of an expert's load over its mean; 0 if routing is forced to be even."""
    features: FeatureWords = ()
    """Features that are modelled and not searched, so that every layout has them."""
    unmodelled: tuple[str, ...] = ()
    """Features that change time or memory in ways that the description leaves out."""
    ignored: SkipJsonSchema[tuple[Ignored, ...]] = ()
    """How far each of those may reach, where a script or a log named it."""
    black_box: SkipJsonSchema[BlackBox | None] = None

    _serialize = omit_when_unset(
        *("npu_kernels", "compiled_cross_entropy", "unfused", "latent_head_multiple", "dense_mask"),
        *("blocking_sends", "features", "ignored", "black_box"),
    )

    def fuses(self, kernel: Kernel) -> bool:
        return self.fused_kernels and kernel not in self.unfused

    def widening(self, log_half_widths: Iterable[float]) -> list[float]:
        """The factor by which the unmodelled features move the ends of each interval of step times."""
        doubts = {str(each): each.doubt for each in self.ignored}
        doubt = math.hypot(*(doubts.get(name, USUAL_DOUBT) for name in self.unmodelled))
        return [math.exp(math.hypot(half, doubt) - half) for half in log_half_widths]
