"""`--precision` beside a script or a log, whose flags it changes."""

from raysearch.errors import InputError
from raysearch.frameworks.options import dtype_of
from raysearch.frameworks.versions import RELEASES, Version, framework_of, version_of
from raysearch.job import Layout
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.launch import Launch
from raysearch.workload.features.precision import (
    GATHERS,
    PRECISION_FLAGS,
    Precision,
    gather_flags,
    overlaps_refused_with,
    precision_flags,
    recipe_in,
)


def in_precision(launch: Launch, precision: str) -> tuple[Launch, tuple[str, ...]]:
    """The launch with that precision's flags, and notes if they are not its own."""
    args = Arguments(launch.args, launch.unknowns)
    if (own := Precision().read(args, Layout())) == precision:
        return launch, ()
    version = version_of(launch, framework_of(launch) or "megatron")
    _require_support(args, version, precision)
    flags = _flags(args, precision)
    if own and args.has(*GATHERS):
        flags |= gather_flags(precision, can_reuse=version.releases[-1] > RELEASES[0])
    changed = args.without(*PRECISION_FLAGS).updated(flags)
    refused = list(filter(args.has, overlaps_refused_with(recipe_in(changed))))
    note = (
        f"--precision {precision} changes the training, which is in {own or dtype_of(args)} now. Every "
        f"layout, yours too, is taken with {' '.join(Arguments(()).updated(flags).words)}"
    )
    if refused:
        note += f", and without {' '.join(f'--{flag}' for flag in refused)}, which cannot run beside it"
    if launch.origin:
        note += ", and so best.sh has that. Your script stays as it is"
    notes = [note]
    if "transformer-impl" in flags and args.has("load", "pretrained-checkpoint"):
        notes.append(
            "Transformer Engine's layers name their weights otherwise than the local ones, so a checkpoint "
            "of your script may need a conversion"
        )
    return launch.replace(args=changed.without(*refused).words), tuple(notes)


def _require_support(args: Arguments, version: Version, precision: str) -> None:
    if args.has("use-legacy-models") and version.framework == "mindspeed":
        raise InputError(
            f"--precision {precision} needs mcore models, and the script has --use-legacy-models"
        )
    newest = Version("megatron", version.releases[-1:])
    if precision == "nvfp4" and version.framework == "megatron" and not newest.accepts("fp4-format"):
        raise InputError(
            f"--precision nvfp4 needs --fp4-format, which megatron-core 0.{newest.releases[0]} lacks"
        )


def _flags(args: Arguments, precision: str) -> Flags:
    """The script's format and recipe stay where they can. Megatron refuses `delayed` beside some flags."""
    recipe = args.get("fp8-recipe")
    if recipe not in ("tensorwise", "blockwise"):
        recomputes_casts = {"layernorm", "moe_act"} & set(args.values("recompute-modules"))
        recipe = "tensorwise" if args.has("first-last-layers-bf16") or recomputes_casts else None
    flags = precision_flags(precision, recipe)
    if "fp8-format" in flags and args.get("fp8-format") == "e4m3":
        flags["fp8-format"] = "e4m3"
    if args.get("transformer-impl") == "local":
        flags["transformer-impl"] = "transformer_engine"
    return flags
