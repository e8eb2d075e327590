from collections.abc import Iterator, Sequence

from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Rule
from raysearch.job.layouts import FULL
from raysearch.job.limit import Limit
from raysearch.workload import mindspeed
from raysearch.workload.feature import Feature

# It brings an interleaved schedule of its own, which refuses or lacks these.
_NOT_IN_ITS_SCHEDULE = (
    r"moe-fb-overlap|schedules-method .*|optimize-(vpp-)?send-recv-comm|ampipe-degree .*|stage (?!sft$).*"
    r"|no-overlap-p2p-communication|no-align-grad-reduce|distribute-saved-activations"
    r"|microbatch-group-size-.*|overlap-p2p-communication-warmup-flush|calculate-per-token-loss"
    r"|variable-seq-lengths|no-pad-to-seq-lengths|defer-embedding-wgrad-compute"
)


class RecomputeInAdvance(Feature):
    """The model's last layer is not recomputed, and chunks of one layer recompute while they wait for their
    gradient."""

    name = "recompute_in_advance"
    spelling = {"mindspeed": "recompute-in-advance"}
    follows = mindspeed.COUNTED_TOGETHER
    searched = needs_fused_kernels = True
    rules = (
        Rule(
            lambda w, x: (x.column("recompute_in_advance") > 0) & ((x.recompute != FULL) | (x.vpp == 1)),
            lambda w, x: "recompute_in_advance needs interleaving and full recompute",
            harmless=True,
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return (0,) if job.workload.model.vision else super().values(job)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if job.framework != "mindspeed":
            return
        yield from mindspeed.not_added_beside(self, args, mindspeed.OTHER_LAYERS, _NOT_IN_ITS_SCHEDULE)
        if job.workload.model.mtp_layers:
            yield from mindspeed.not_added(self, args, "multi-token prediction")
        for listed in ("listed_stages", "listed_recompute"):
            yield mindspeed.not_where(self, "chunks that all differ", mindspeed.at_least(listed))
        yield Limit(
            quantity="samples_in_a_round",
            divides=job.workload.global_batch_size,
            where=(mindspeed.at_least(self.name),),
            because="recompute in advance needs pp to divide the micro-batches",
        )
