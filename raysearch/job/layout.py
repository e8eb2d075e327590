"""One way of spreading a training step over devices."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from raysearch.job.model import MAX_LAYERS
from raysearch.job.value import Size, Value, Whole, omit_when_unset

Recompute = Literal["none", "selective", "full"]
CpMethod = Literal["all_gather", "ring", "ulysses"]
WORDS: Mapping[str, tuple[str | None, ...]] = {
    "recompute": get_args(Recompute),
    "cp_method": (None, *get_args(CpMethod)),
}
"""The values of the dimensions that are neither switches nor numbers."""
LISTS = ("encoder_layers", "language_layers", "recomputed_layers")
DEGREES = ("dp", "tp", "pp", "cp", "ep", "encoder_pp", "encoder_tp", "encoder_dp")
"""Layouts that agree in these lay the model over the ranks alike."""
PASSES = (*DEGREES, "vpp", "micro_batch_size")
"""Layouts that agree in these also run the same passes. They differ in switches, recompute and the split."""

_SORTED = AfterValidator(lambda words: tuple(sorted(words)))
FeatureWords = Annotated[
    tuple[Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]+(=[\w.+-]{1,200})?$")], ...], _SORTED
]
"""Features that are on, as `packed`, or as `name=value` where one takes a number or a word."""
_CodedWords = Annotated[
    tuple[Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]+(=[0-9]{1,9})?$")], ...], _SORTED
]


def feature_settings(words: Iterable[str]) -> dict[str, Any]:
    """By each feature's name: a whole number, or else text."""
    values = {name.replace("-", "_"): value or "1" for name, _, value in (w.partition("=") for w in words)}
    return {name: int(value) if value.isdecimal() else value for name, value in values.items()}


def feature_words(settings: Mapping[str, Any]) -> tuple[str, ...]:
    names = {name.replace("_", "-"): value for name, value in settings.items() if value}
    return tuple(name if value == 1 else f"{name}={value}" for name, value in names.items())


def _with_counts(words: tuple[str, ...]) -> list[str]:
    """A saver's count of layers follows it after a colon, as in `recompute-norm:4`."""
    settings, shown = feature_settings(words), []
    for word, name in zip(words, settings, strict=True):
        if count := settings.get(f"{name}_num_layers"):
            shown.append(f"{word}:{count}")
        elif not (name.endswith("_num_layers") and name.removesuffix("_num_layers") in settings):
            shown.append(word)
    return shown


def _split_text(value: object) -> object:
    return re.split(r"\s*[+,]\s*", value) if isinstance(value, str) else value


LayersByStage = Annotated[
    tuple[Annotated[Whole, Field(ge=0, le=MAX_LAYERS)], ...],
    BeforeValidator(_split_text),
    Field(max_length=MAX_LAYERS),
]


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
    """Whether tp's collectives are cut up and hidden behind matrix products (MC2 or CoC on Ascend)."""
    fused_permute: bool = False
    """Whether tokens are sorted to their experts by fused kernels."""
    encoder_pp: Whole = Field(0, ge=0, le=256)
    """Stages of a vision encoder on devices of its own, which come first. 0 if it shares the pipeline."""
    encoder_tp: Size | None = None
    """Its tensor-parallel size on those devices. tp, pp and dp are then the language model's alone."""
    encoder_dp: Size | None = None
    """Its replicas there: a multiple of dp, since several may share the images of one micro-batch."""
    encoder_recompute: bool = False
    """Whether all the encoder's layers are computed again. `recompute` is the language model's."""
    encoder_layers: LayersByStage = ()
    """The encoder's layers on each of the encoder_pp + pp stages; empty for the even split."""
    language_layers: LayersByStage = ()
    """The language model's on the same stages, or without an encoder in each of the pp x vpp chunks."""
    recomputed_layers: LayersByStage = ()
    """How many of each chunk's first layers are recomputed, where one count does not say it. That count is
    then the largest of these."""

    features: _CodedWords = ()
    """The searched features that have no field above."""

    # What only some jobs need is left out of the others' JSON.
    _serialize = omit_when_unset(
        "encoder_pp", "encoder_tp", "encoder_dp", "encoder_recompute", *LISTS, "features"
    )

    def setting(self, name: str) -> Any:
        """The value of any dimension, whether it has a field or is among `features`."""
        return vars(self)[name] if name in vars(self) else feature_settings(self.features).get(name, 0)

    def with_settings(self, settings: Mapping[str, Any]) -> "Layout":
        if all(self.setting(name) == value for name, value in settings.items()):
            return self
        fields = {name: value for name, value in settings.items() if name in Layout.model_fields}
        others = {name: int(value) for name, value in settings.items() if name not in fields}
        return self.replace(**{"features": feature_words(feature_settings(self.features) | others)} | fields)

    @property
    def encoder_devices(self) -> int:
        """Those that hold nothing else."""
        return self.encoder_pp * (self.encoder_tp or 1) * (self.encoder_dp or 1)

    @property
    def stages(self) -> int:
        return self.encoder_pp + self.pp

    @property
    def world_size(self) -> int:
        return self.encoder_devices + self.tp * self.cp * self.dp * self.pp

    def ranks_of(self, stage: int) -> range:
        """Megatron orders ranks with the pipeline slowest."""
        if stage < self.encoder_pp:
            width, before = self.encoder_devices // self.encoder_pp, 0
        else:
            width, before, stage = self.tp * self.cp * self.dp, self.encoder_devices, stage - self.encoder_pp
        return range(before + stage * width, before + (stage + 1) * width)

    def stage_of(self, rank: int) -> int:
        return next(stage for stage in range(self.stages) if rank in self.ranks_of(stage))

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
        words += [*(word for word, on in switches.items() if on and word), *_with_counts(self.features)]
        if self.first_stage_layers:
            words.append(f"ends={self.first_stage_layers},{self.last_stage_layers}")
        if self.recompute != "none":
            layers = "+".join(map(str, self.recomputed_layers)) or self.recompute_num_layers
            words.append(f"recompute={self.recompute}:{layers}" if layers else f"recompute={self.recompute}")
        if self.encoder_pp:
            own = {"dp": self.encoder_dp, "tp": self.encoder_tp, "pp": self.encoder_pp}
            shown = [f"{name}={size}" for name, size in own.items() if name == "dp" or size != 1]
            words.append(f"encoder({' '.join(shown)})")
        if self.encoder_recompute:
            words.append("encoder-recompute")
        for name, sizes in (("encoder", self.encoder_layers), ("language", self.language_layers)):
            if sizes:
                words.append(f"{name}={'+'.join(map(str, sizes))}")
        return " ".join(words)
