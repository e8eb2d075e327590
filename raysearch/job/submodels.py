"""A job as a sequence of sub-models. A text-only job is a sequence of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from raysearch.errors import InputError
from raysearch.job.job import Workload
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Layouts
from raysearch.job.lengths import Lengths
from raysearch.job.model import Model
from raysearch.job.vision import Vision

Mode = Literal["trained", "frozen", "forward only"]
"""A frozen part still passes gradients back to a trained one before it. With none, it runs forward only."""
_OF_THE_LANGUAGE_MODEL = ("lora", "packed", "variable-lengths")


@dataclass(frozen=True)
class SubModel:
    name: Literal["language", "encoder"]
    workload: Workload
    """Its transformer and the length of its sequences, as if it were a job of its own."""
    mode: Mode
    head_mode: Mode
    """Of what follows its layers: the loss, or the projector."""
    vision: Vision | None = None
    """Set for the encoder."""

    @property
    def model(self) -> Model:
        return self.workload.model

    def layouts(self, x: Layouts) -> Layouts:
        """As its own ranks see them, with a column `tokens` for those of one micro-batch on one rank."""
        x = x.of_encoder(self.vision.tiles) if self.vision else x
        if "dpo" in self.workload.stack.features:
            x = x.with_(micro_batch_size=2 * x.micro_batch_size)
        return x.with_(tokens=self.workload.seq_length * x.micro_batch_size // x.cp)

    def mean_micro_batch(self, x: Layouts) -> Layouts | None:
        """Its layouts with the tokens of a mean micro-batch, if the lengths vary."""
        if self.vision or not (lengths := Lengths.of(self.workload)).vary:
            return None
        return x.with_(tokens=-(-lengths.padded(x.micro_batch_size) * x.micro_batch_size // x.cp))


@lru_cache(maxsize=64)
def submodels(workload: Workload) -> tuple[SubModel, ...]:
    """In the order of the backward pass, so that the language model is always the first."""
    frozen, vision = workload.model.frozen, workload.model.vision
    encoder: Mode = "forward only" if "encoder" in frozen else "trained"
    projector = _mode("projector" in frozen, encoder)
    language = _mode("language" in frozen, projector)
    kept = feature_settings(workload.stack.features)
    if "freeze_all_layers" in kept:
        encoder = projector = language = "forward only"
    elif "lora" in kept:
        language = "frozen"
    lengths = Lengths.of(workload)
    longest = workload.replace(seq_length=lengths.longest) if lengths.vary else workload
    if (model := with_layer_words(workload.model, kept)) is not workload.model:
        longest = longest.replace(model=model)
    found = [SubModel("language", longest, language, language)]
    if vision:
        features = [word for word in workload.stack.features if word not in _OF_THE_LANGUAGE_MODEL]
        own = workload.replace(
            model=_transformer(vision),
            seq_length=vision.seq_length,
            stack=workload.stack.replace(dropout=False, features=features),
        )
        found.append(SubModel("encoder", own, encoder, projector, vision))
    return tuple(found)


def with_layer_words(model: Model, kept: Mapping[str, Any]) -> Model:
    """The model with what the job's features say of its layers, so that both are described alike."""
    changes: dict[str, Any] = {}
    if "post_norm" in kept:
        changes["post_norms"] = True
    if "capped_logits" in kept:
        changes["capped_logits"] = True
    if "alibi" in kept and not model.latent_attention:
        changes |= {"positions": "alibi", "learned_positions": None}
    mixers = [kind.mixer for kind in model.layer_kinds]
    if (window := kept.get("sliding_window")) and "attention" in mixers and not model.sliding_window:
        if not isinstance(window, int):
            raise InputError(f"sliding-window is {window}: should be a number of tokens")
        changes["sliding_window"] = min(window, 2**24)
        changes["mixers"] = ["window" if mixer == "attention" else mixer for mixer in mixers]
    return model.replace(**changes) if changes else model


def _mode(frozen: bool, before: Mode) -> Mode:
    return "trained" if not frozen else "forward only" if before == "forward only" else "frozen"


def _transformer(vision: Vision) -> Model:
    shared = {name: value for name, value in vision if name in Model.model_fields}
    positions = None if vision.any_size else vision.seq_length
    return Model(**shared, vocab_size=1, linear_bias=True, learned_positions=positions)
