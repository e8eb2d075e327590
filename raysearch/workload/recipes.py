"""The recipes by which FP8 and FP4 scale their tensors."""

from typing import NamedTuple

from raysearch.job import Workload
from raysearch.job.layout import feature_settings


class Recipe(NamedTuple):
    reads: int
    """How often a cast reads its tensor."""
    multiple: int
    """What each side of a matrix must be a multiple of."""
    scales_tensors: bool = False
    """Whether one copy serves a product by rows and one by columns, at most after a transpose."""
    finds_maximum: bool = False
    """Whether a cast first needs the tensor's largest value, from all the ranks that have a part of it."""


RECIPES = {
    "delayed": Recipe(1, 16, scales_tensors=True),
    "tensorwise": Recipe(2, 16, scales_tensors=True, finds_maximum=True),
    "blockwise": Recipe(1, 128),
    "mxfp8": Recipe(1, 32),
    # Its copy by columns is read apart, for a Hadamard transform.
    "nvfp4": Recipe(3, 32, finds_maximum=True),
}


def recipe_name(workload: Workload) -> str | None:
    kept = feature_settings(workload.stack.features)
    return kept.get("fp8_recipe", "delayed") if kept.get("precision") == "fp8" else kept.get("precision")


def recipe_of(workload: Workload) -> Recipe:
    return RECIPES[str(recipe_name(workload))]
