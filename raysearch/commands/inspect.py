"""`raysearch inspect`: what was understood of an input."""

from collections import Counter
from typing import Any

from raysearch.frameworks.black_box import why_measured_alone
from raysearch.frameworks.options import options_of
from raysearch.frameworks.secrets import Secrets
from raysearch.inputs.request import Request
from raysearch.job import Model
from raysearch.job.arguments import Arguments
from raysearch.journal.allow_list import each_text
from raysearch.workload.description import parameter_count


def _features(request: Request) -> list[str]:
    """Those that every layout keeps, and the words that were given."""
    own = request.stack.features
    if launch := request.launch:
        own = options_of(Arguments(launch.args, launch.unknowns), request.framework or "megatron").features
    return list(dict.fromkeys((*own, *request.words)))


def _layers(model: Model) -> dict[str, int]:
    """How many layers there are of each kind, without multi-token prediction."""
    words = {
        "attention": "latent attention" if model.latent_attention else "attention",
        "window": "sliding-window attention",
        "sparse": "sparse attention",
        "sparse_shared": "sparse attention without an indexer",
        "delta_net": "gated delta net",
        "dense": "MLP",
    }
    return dict(
        Counter(
            " + ".join(words.get(part, part) for part in kind if part != "none") for kind in model.layer_kinds
        )
    )


def inspect(request: Request, notes: tuple[str, ...] = ()) -> dict[str, Any]:
    """What the input does not say is None."""
    layout, world_size = request.layout, request.devices[0] if request.devices else None
    if layout and world_size and "dp" not in layout.model_fields_set:
        layout = layout.replace(dp=max(world_size // layout.world_size, 1))
    sizes: dict[str, int | None] = {"parameters": parameter_count(request.model)}
    if "vocab_size" in request.unsaid:
        sizes = dict.fromkeys(("vocab_size", "parameters"))
    if black_box := why_measured_alone(request.launch, request.black_box):
        sizes["parameters"] = None
        notes += (
            f"it is a black box, as {black_box}. `run` measures its layers and counts their parameters",
        )
    launch = request.launch and request.launch.model_dump(mode="json", include={"entry_point", "directory"})
    understood = {
        "name": request.name,
        "model": request.model.model_dump() | sizes,
        "layers": None if black_box else _layers(request.model),
        "black_box": black_box,
        "seq_length": request.seq_length,
        "global_batch_size": request.global_batch_size,
        "world_size": world_size or (layout.world_size if layout and not launch else None),
        "layout": layout and layout.model_dump(),
        "dtype": request.dtype,
        "framework": request.framework,
        "features": _features(request),
        "launch": launch,
        "notes": list(notes),
    }
    return dict(each_text(understood, Secrets.of(request.launch).hide_in_prose))
