"""One way of spreading a training step over devices."""

from typing import Literal, get_args

from pydantic import Field

from raysearch.job.value import Size, Value, Whole

Recompute = Literal["none", "selective", "full"]
RECOMPUTE_MODES: tuple[Recompute, ...] = get_args(Recompute)
CpMethod = Literal["all_gather", "ring", "ulysses"]
CP_METHODS: tuple[CpMethod, ...] = get_args(CpMethod)


class Layout(Value):
    tp: Size = 1
    """Tensor-parallel size."""
    pp: Size = 1
    """Pipeline stages."""
    vpp: Size = 1
    """Model chunks on each stage; 1 is no interleaving."""
    cp: Size = 1
    """Context-parallel size."""
    ep: Size = 1
    """Expert-parallel size. Experts are laid over the same ranks as tp, cp and dp."""
    dp: Size = 1
    """Data-parallel replicas."""
    micro_batch_size: Size = 1
    """Sequences in one forward pass."""
    sequence_parallel: bool = False
    """Whether norms and residuals are split along the sequence across tp."""
    zero_stage: Whole = Field(0, ge=0, le=1)
    """1 shards the optimizer's state across dp and cp."""
    recompute: Recompute = "none"
    """What is computed again in the backward pass: nothing, core attention, or whole layers."""
    recompute_num_layers: Size | None = None
    """With full recompute, how many of each chunk's first layers; null for all of them."""
    first_stage_layers: Size | None = None
    """Layers in the first of the pp x vpp chunks; null when the chunks are even."""
    last_stage_layers: Size | None = None
    """Layers in the last chunk; null when the chunks are even. The others share the rest equally."""
    etp: Size | None = None
    """Tensor-parallel size of the routed experts; null for the same as tp."""
    cp_method: CpMethod | None = None
    """How attention crosses the cp ranks; null when cp is 1."""
    tp_overlap: bool = False
    """Whether tp's collectives are cut up and hidden behind their matrix products (MC2 on Ascend)."""
    fused_permute: bool = False
    """Whether tokens are sorted to their experts by fused kernels."""

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def stage_of(self, rank: int) -> int:
        """Megatron orders ranks with the pipeline slowest."""
        return rank // (self.world_size // self.pp)

    def __str__(self) -> str:
        degrees = ("dp", "tp", "pp", "vpp", "cp", "ep")
        words = [f"{name}={getattr(self, name)}" for name in degrees if getattr(self, name) > 1]
        if self.etp:
            words.append(f"etp={self.etp}")
        words.append(f"mbs={self.micro_batch_size}")
        switches = {
            self.cp_method or "": self.cp > 1,
            "sp": self.sequence_parallel,
            "zero1": self.zero_stage,
            "tp-overlap": self.tp_overlap,
            "fused-permute": self.fused_permute,
        }
        words += [word for word, on in switches.items() if on and word]
        if self.first_stage_layers:
            words.append(f"ends={self.first_stage_layers},{self.last_stage_layers}")
        if self.recompute != "none":
            layers = f":{self.recompute_num_layers}" if self.recompute_num_layers else ""
            words.append(f"recompute={self.recompute}{layers}")
        return " ".join(words)
