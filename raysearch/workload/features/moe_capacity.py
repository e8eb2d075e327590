from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import in_both
from raysearch.job.layout import feature_settings
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import dispatcher_in
from raysearch.workload.layers.routing import capacity_factor

_FACTOR, _PAD = "moe-expert-capacity-factor", "moe-pad-expert-input-to-capacity"


def _factor(args: Arguments) -> float:
    """0 where no token is dropped, which a negative value also asks for."""
    text = args.text(_FACTOR, "-1") if args.number("num-experts") else "-1"
    return 0 if text.startswith("-") else capacity_factor(text)


class CapacityFactor(Feature):
    """An expert takes at most this multiple of its even share of the tokens, and the rest are dropped."""

    name, spelling, is_switch = "capacity_factor", in_both(_FACTOR), False
    changes_training = True
    also_reads = ("moe-token-drop-policy",)

    def read(self, args: Arguments, layout: Layout) -> str | int:
        factor = _factor(args)
        return int(factor) if factor == int(factor) else str(factor)

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        if framework == "mindspeed" and dispatcher_in(workload) == "allgather":
            return "MindSpeed's allgather dispatcher has no capacity factor"
        return "moe-tp-extend-ep excludes a capacity factor" if flags.has("moe-tp-extend-ep") else None


class PadToCapacity(Feature):
    """Every expert's input is padded to its capacity, so shapes are static and no rank waits for another."""

    name, spelling = "pad_to_capacity", in_both(_PAD)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(_PAD) and _factor(args) > 0

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        if "capacity_factor" not in feature_settings(workload.stack.features):
            return "padding the experts needs a capacity, such as capacity-factor=1.25"
        if dispatcher_in(workload) == "deepep":
            return "deepep cannot pad the experts to their capacity. alltoall and hybridep can"
        return None
