from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import in_both
from raysearch.job.layout import feature_settings
from raysearch.workload.feature import Feature
from raysearch.workload.layers.dispatch import DISPATCHERS

_FLAG, _BACKEND, _OLD_DEEPEP = "moe-token-dispatcher-type", "moe-flex-dispatcher-backend", "moe-enable-deepep"
FLEX_BACKENDS = ("deepep", "hybridep")


def dispatcher_of(args: Arguments) -> str | None:
    """None without experts."""
    if not args.number("num-experts"):
        return None
    kind = args.get(_FLAG, "allgather")
    if kind == "flex":
        return "hybridep" if args.get(_BACKEND) == "hybridep" and not args.has(_OLD_DEEPEP) else "deepep"
    return kind if kind in DISPATCHERS else "alltoall"


def dispatcher_in(workload: Workload) -> str:
    return str(feature_settings(workload.stack.features).get("dispatcher", "alltoall"))


class Dispatcher(Feature):
    """How tokens reach their experts, if not by `alltoall`: `allgather`, `alltoall_seq`, `deepep` or
    `hybridep`."""

    name, spelling, is_switch = "dispatcher", in_both(_FLAG), False
    also_reads = (
        *(_BACKEND, _OLD_DEEPEP, "moe-permute-fusion-into-hybridep", "moe-flex-dispatcher-num-sms"),
        *("moe-deepep-num-sms", "moe-hybridep-num-sms"),
    )

    def read(self, args: Arguments, layout: Layout) -> str | None:
        kind = dispatcher_of(args)
        return None if kind == "alltoall" else kind

    def note(self, args: Arguments) -> str | None:
        flag, known = (_BACKEND, FLEX_BACKENDS) if args.get(_FLAG) == "flex" else (_FLAG, DISPATCHERS)
        if args.has("num-experts") and args.has(flag) and args.get(flag) not in known:
            return (
                f"the value of --{flag} is not known, so the script is read as having {dispatcher_of(args)}"
            )
        return None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        kind = layout.setting(self.name)
        if kind in FLEX_BACKENDS:
            return {_FLAG: "flex", _BACKEND: kind}
        return {_FLAG: kind} if kind else {}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        if (kind := dispatcher_in(workload)) in FLEX_BACKENDS and framework == "mindspeed":
            return f"mindspeed has no {kind}. Its dispatchers are alltoall, alltoall_seq and allgather"
        return None
