from collections.abc import Iterator

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Rule
from raysearch.job.layouts import Layouts, Mask
from raysearch.job.limit import Limit
from raysearch.workload.mindspeed import at_least
from raysearch.workload.schedule_switch import OTHER_EXPERTS, ScheduleSwitch, first_matching

_FLAG = "schedules-method"
_NOT_IN_ITS_SCHEDULE = (
    r"variable-seq-lengths|no-pad-to-seq-lengths|reset-.*|optimize-(vpp-)?send-recv-comm|rampup-batch-size .*"
    r"|no-overlap-p2p-communication|microbatch-group-size-.*|overlap-p2p-communication-warmup-flush"
    r"|defer-embedding-wgrad-compute|enable-recompute-layers-per-pp-rank|use-global-aux-loss"
    r"|enable-high-availability|enable-(hf2mg|mg2hf)-convert"
)


def uses_dualpipev(args: Arguments) -> bool:
    return args.get(_FLAG) == "dualpipev"


def passes_megatrons_split(args: Arguments) -> bool:
    """Megatron validates the split that it would make itself, before MindSpeed makes another."""
    if args.has("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"):
        return True
    ends = sum(args.has(f"account-for-{part}-in-pipeline-split") for part in ("embedding", "loss"))
    return (args.number("num-layers", default=0) + ends) % args.size("pipeline-model-parallel-size") == 0


def unbuilt_layers(args: Arguments) -> range:
    """MindSpeed deals equal chunks from both ends of the model, and silently leaves out what remains."""
    if not uses_dualpipev(args) or not passes_megatrons_split(args):
        return range(0)
    count, pp = args.number("num-layers", default=0), args.size("pipeline-model-parallel-size")
    each_way = count // (2 * pp) * pp
    return range(each_way, count - each_way) if each_way and pp > 1 else range(0)


def _on(x: Layouts) -> Mask:
    return x.column("dualpipev") > 0


class Dualpipev(ScheduleSwitch):
    """Each stage has two chunks, one from each end of the model, so vpp is 2. The first stage has both the
    embedding and the loss."""

    name = "dualpipev"
    spelling = {"mindspeed": _FLAG}
    in_parallel_config, is_switch = True, False
    refused_beside = (
        r"overlap-grad-reduce|use-custom-fsdp|tp-2d|recompute-in-bubble"
        r"|use-multiparameter-pipeline-model-parallel"
    )
    # Recompute differs by chunk through a flag that only interleaving reads.
    excludes = ("swap_attention", "recompute_in_advance", "listed_recompute")
    needed_by = "mla-swap-core-attn-out"
    rules = (
        Rule(lambda w, x: _on(x) & (x.pp == 1), lambda w, x: "dualpipev needs pp above 1", harmless=True),
        Rule(lambda w, x: _on(x) & (x.vpp != 2), lambda w, x: "dualpipev has two chunks on a stage: vpp=2"),
        Rule(lambda w, x: _on(x) & (x.cp > 1), lambda w, x: "dualpipev needs cp=1"),
        Rule(
            lambda w, x: _on(x) & (w.micro_batches(x) < 2 * x.pp - 1),
            lambda w, x: f"dualpipev needs {2 * x.pp - 1} micro-batches, and has {w.micro_batches(x)}",
        ),
        Rule(
            lambda w, x: _on(x) & w.model.tied_embeddings,
            lambda w, x: "dualpipev needs an output layer that is not tied to the embedding",
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> bool:
        return uses_dualpipev(args)

    def note(self, args: Arguments) -> str | None:
        if not (unbuilt := unbuilt_layers(args)):
            return None
        count = args.number("num-layers", default=0)
        return (
            f"dualpipev builds only {count - len(unbuilt)} of the script's {count} layers, since its "
            "chunks are equal whatever the other flags say. Every layout here trains those. To train them "
            "all, pad --num-layers to a multiple of 2 x pp with --noop-layers"
        )

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        return {_FLAG: layout.setting(self.name) and "dualpipev"} if framework in self.spelling else {}

    def may_be_added(self, job: Job, args: Arguments) -> bool:
        """The forward-backward overlap came with it, and is what it gains most from."""
        is_usual = not first_matching(args, f"{OTHER_EXPERTS}|{_NOT_IN_ITS_SCHEDULE}")
        return args.has("moe-fb-overlap") and is_usual and not job.workload.model.mtp_layers

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield from (general := list(super().limits(job, args)))
        if not general or uses_dualpipev(args):
            return
        # MindSpeed finds a layer's place in its chunk as if a stage had one.
        for saver in ("recompute_norm", "recompute_activation_function"):
            yield self.off_beside("a saver on only some layers", at_least(f"{saver}_num_layers"))
            yield self.off_beside(
                "a saver on only some layers", at_least(saver), at_least("recompute_num_layers")
            )
        yield self.off_beside("a saver on only some layers", at_least("moe_zero_memory_num_layers"))
