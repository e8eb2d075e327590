from collections.abc import Iterator

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.limit import Limit
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import dispatcher_in, dispatcher_of


class TpExtendEp(Feature):
    """The tp ranks share out whole experts, and do not split each one. Tokens cross tp x ep ranks at once."""

    name, spelling = "tp_extend_ep", {"mindspeed": "moe-tp-extend-ep"}

    def read(self, args: Arguments, layout: Layout) -> bool:
        """Older releases call the sequential dispatcher `alltoall`."""
        return args.has(*self.flags) and dispatcher_of(args) in ("alltoall", "alltoall_seq")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_on = layout.setting(self.name)
        return dict.fromkeys((*self.flags, "moe-permutation-async-comm"), True) if is_on else {}

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        is_sequential = dispatcher_in(workload) == "alltoall_seq"
        return None if is_sequential else "moe-tp-extend-ep needs dispatcher=alltoall_seq"

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """Beside today's `alltoall`, MindSpeed-LLM's router still splits its scores over tp, and crashes."""
        if dispatcher_of(args) == "alltoall" and args.size("tensor-model-parallel-size") == 1:
            yield Limit(quantity="tp", most=1, because="--moe-tp-extend-ep needs alltoall_seq for tp above 1")
