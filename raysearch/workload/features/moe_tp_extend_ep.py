from collections.abc import Iterator

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.limit import Limit
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import dispatcher_of


class TpExtendEp(Feature):
    """The tp ranks share out whole experts, and do not split each one. Tokens cross tp x ep ranks at once."""

    name, spelling = "tp_extend_ep", {"mindspeed": "moe-tp-extend-ep"}

    def read(self, args: Arguments, layout: Layout) -> bool:
        """Older releases call the sequential dispatcher `alltoall`."""
        return args.has(*self.flags) and dispatcher_of(args) in ("alltoall", "alltoall_seq")

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        """Beside today's `alltoall`, MindSpeed-LLM's router still splits its scores over tp, and crashes."""
        if dispatcher_of(args) == "alltoall" and args.size("tensor-model-parallel-size") == 1:
            yield Limit(quantity="tp", most=1, because="--moe-tp-extend-ep needs alltoall_seq for tp above 1")
