from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.workload.feature import Feature
from raysearch.workload.features.moe_dispatcher import dispatcher_of


class TpExtendEp(Feature):
    """The tp ranks share out whole experts, and do not split each one. Tokens cross tp x ep ranks at once."""

    name, spelling = "tp_extend_ep", {"mindspeed": "moe-tp-extend-ep"}

    def read(self, args: Arguments, layout: Layout) -> bool:
        """Older releases call the sequential dispatcher `alltoall`."""
        return args.has(*self.flags) and dispatcher_of(args) in ("alltoall", "alltoall_seq")
