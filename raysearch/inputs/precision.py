"""`--precision` beside a script or a log, whose flags it changes."""

from raysearch.frameworks.options import dtype_of
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.workload.features.precision import PRECISION_FLAGS, Precision, gather_flags, precision_flags


def in_precision(launch: Launch, precision: str) -> tuple[Launch, tuple[str, ...]]:
    """The launch with that precision's flags, and a note if they are not its own."""
    args = Arguments(launch.args, launch.unknowns)
    if (own := Precision().read(args, Layout())) == precision:
        return launch, ()
    flags = precision_flags(precision, "tensorwise" if args.has("first-last-layers-bf16") else None)
    if args.get("transformer-impl") == "local":
        flags["transformer-impl"] = "transformer_engine"
    if own and args.has("fp8-param-gather", "fp4-param-gather"):
        flags |= gather_flags(precision)
    added = " ".join(Arguments(()).updated(flags).words)
    note = (
        f"--precision {precision} changes the training, which is in {own or dtype_of(args)} now. Every "
        f"layout, yours too, is taken with {added}"
    )
    if launch.origin:
        note += ", and so best.sh has that. Your script stays as it is"
    return launch.replace(args=args.without(*PRECISION_FLAGS).updated(flags).words), (note,)
