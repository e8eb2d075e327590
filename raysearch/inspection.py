"""`raysearch inspect`: what was understood of an input."""

from typing import Any

from raysearch.cost.work import parameter_count
from raysearch.inputs.request import Request


def inspect(request: Request, notes: tuple[str, ...] = ()) -> dict[str, Any]:
    """What the input does not say is None."""
    layout, world_size = request.layout, request.devices[0] if request.devices else None
    if layout and world_size and "dp" not in layout.model_fields_set:
        layout = layout.replace(dp=max(world_size // layout.world_size, 1))
    return {
        "name": request.name,
        "model": request.model.model_dump() | {"parameters": parameter_count(request.model)},
        "seq_length": request.seq_length,
        "global_batch_size": request.global_batch_size,
        "world_size": world_size or (layout and layout.world_size),
        "layout": layout and layout.model_dump(),
        "notes": list(notes),
    }
