"""Which kernels run the delta net, Mamba and sparse attention. The layers read these settings themselves."""

from collections.abc import Iterator

from raysearch.errors import InputError
from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layout import feature_settings
from raysearch.job.limit import Limit
from raysearch.workload.feature import Feature
from raysearch.workload.layers.sparse_attention import has_kernel
from raysearch.workload.sharding import one_of

_MINDSPEED_CHUNK, _LONGEST_CHUNK = 256, 4096
_FUSED_INDEXER = ("use-fused-lightning-indexer", "use-fused-lightning-indexer-loss")
_SPARSE_ATTENTION = ("use-sparse-flash-attn", "enable-mla-absorb")
_SUMMED = "beside cp the indexer's fused loss is summed over the micro-batch, not averaged"
_KERNELS = ("unfused", "indexer", "attention", "all")


class TorchDeltaRule(Feature):
    """The delta rule runs as PyTorch's operators in fp32: on MindSpeed-LLM without `--use-triton-gdn`, and on
    Megatron with `--deterministic-mode`."""

    name = "torch_delta_rule"
    also_reads = ("use-triton-gdn",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        if args.number("full-attention-interval"):
            return not args.has("use-triton-gdn")
        return args.has("linear-attention-freq") and args.has("deterministic-mode")

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        is_fused = self.name not in feature_settings(workload.stack.features)
        is_needed = framework == "mindspeed" and workload.model.delta_net
        return {"use-triton-gdn": is_fused} if is_needed else {}


class ChunkSize(Feature):
    """The tokens that the delta net or Mamba takes at a time: MindSpeed-LLM's `--mamba-chunk-size`. By
    default Megatron's 64 and 128."""

    name = "chunk_size"
    is_switch = False
    also_reads = ("mamba-chunk-size",)

    def read(self, args: Arguments, layout: Layout) -> int:
        is_mindspeeds = args.number("full-attention-interval") or "mamba_spec" in " ".join(
            args.values("spec")
        )
        return args.size("mamba-chunk-size", default=_MINDSPEED_CHUNK) if is_mindspeeds else 0

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        size = feature_settings(job.workload.stack.features)[self.name]
        if not isinstance(size, int) or not 2 <= size <= _LONGEST_CHUNK:
            raise InputError(f"chunk-size is {size}: should be from 2 to {_LONGEST_CHUNK} tokens")
        yield from ()


class SparseKernels(Feature):
    """Which of sparse attention's parts have a kernel: `all`, the `indexer`, `attention`, or `unfused` for
    neither. By default all on Ascend, and neither elsewhere."""

    name = "sparse_kernels"
    is_switch = False
    also_reads = (*_FUSED_INDEXER, *_SPARSE_ATTENTION, "dsa-kernel-backend")

    def read(self, args: Arguments, layout: Layout) -> str | None:
        if args.has("enable-dsa-indexer"):
            # Either of the indexer's flags turns on the other.
            return _KERNELS[args.has(*_FUSED_INDEXER) + 2 * args.has("use-sparse-flash-attn")]
        return "all" if args.get("dsa-kernel-backend", "none") != "none" else None

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        one_of(_KERNELS, feature_settings(job.workload.stack.features)[self.name], "sparse-kernels")
        fused_loss = all(has_kernel(job.workload, part) for part in ("indexer", "attention"))
        if not args.has("enable-dsa-indexer"):
            return
        if not fused_loss:
            tp = args.size("tensor-model-parallel-size")
            because = "the indexer's unfused loss sees only a rank's own heads, which keeps tp as it is"
            yield Limit(quantity="tp", least=tp, most=tp, because=because)
        elif (weight := _weight_of_fused_loss(args)) > 1:
            because = f"{_SUMMED}, which keeps both as they are"
            yield Limit(quantity="cp", least=2, because=because)
            yield Limit(quantity="micro_batch_size", least=weight, most=weight, because=because)
        else:
            beside_cp = (Limit(quantity="cp", least=2, because=""),)
            yield Limit(quantity="micro_batch_size", most=1, where=beside_cp, because=_SUMMED)

    def note(self, args: Arguments) -> str | None:
        if self.read(args, Layout()) in (None, "unfused"):
            return None
        return (
            "sparse attention's kernels are timed as the matrix products that they compute, which no "
            "measurement has confirmed. Run before you trust a change of tp or cp"
        )


def _weight_of_fused_loss(args: Arguments) -> int:
    return args.size("micro-batch-size") if args.size("context-parallel-size") > 1 else 1
