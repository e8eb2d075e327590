"""The user's arguments for a trial: a few steps that read no checkpoint and write nothing of theirs."""

import re

from raysearch.errors import InputError
from raysearch.frameworks.own_layout import as_searched, batch_sizes
from raysearch.frameworks.rewrite import args_for
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch

_CHECKPOINTS = (
    r"(no-)?(save|load)(-.*)?|.*-(save|load)(-(dir|path|interval))?"
    r"|(?!.*activation|checkpoint-num-layers).*(ckpt|checkpoint).*"
    r"|resume.*|non-persistent-.*|replication.*|enable-(hf2mg|mg2hf)-convert|(hf|mg)-cache-dir"
    r"|moe-use-upcycling"
)
_REPORTING = (
    r"(.*-)?(tensorboard|wandb|swanlab|mlflow|comet)(-.*)?|log-(progress|dir|file|path)|(pytorch-)?profiler?(-.*)?"
    r"|use-pytorch-profiler|record-memory-history|.*-(snapshot-path|logger-dir|tracker-filename)"
    r"|output-(dir|path)|moe-(per-layer-logging|routing-trace-.*)"
)
_CONTROL = (
    r"exit-.*|adlr-autoresume.*|enable-(ft-package|high-availability|worker-reboot|elastic-training)"
    r"|inprocess-.*|rampup-batch-size|step-batch-size-schedule|skip-train|eval-(only|on-start)"
)
# The format names no file, and Megatron refuses FSDP and legacy models beside any but their own.
_LEFT_OUT = re.compile(f"(?!ckpt-format$)({_CHECKPOINTS}|{_REPORTING}|{_CONTROL})")
_DATA = re.compile(r"((train|valid|test)-)?data-path|(per-split-)?data-args-path|data-cache-path")
# Mock data has no prompts, labels or documents, which these need.
_NEED_REAL_DATA = (
    "is-instruction-dataset",
    "is-pairwise-dataset",
    "sft",
    "stage",
    "reset-attention-mask",
    "mm-data",
)
_FP16_SCALE, _FP16_SKIPPED_STEPS = 4096, 12


def needs_real_data(args: Arguments) -> bool:
    return args.has(*_NEED_REAL_DATA) and not args.has("mock-data")


def exit_interval(args: Arguments, steps: int) -> int:
    """Steps that fp16's loss scaling skips do not count."""
    return steps + _FP16_SKIPPED_STEPS if args.has("fp16") else steps


def for_a_trial(args: Arguments, steps: int, real_data: bool) -> Arguments:
    last = exit_interval(args, steps)
    if sizes := batch_sizes(args):
        # A batch that grows is tried at its last size.
        args = args.with_("global-batch-size", sizes[-1])
    args = args.without(*filter(_LEFT_OUT.fullmatch, args)).updated(
        {"exit-interval": last, "log-interval": 1}
    )
    if args.has("fp16") and not args.has("loss-scale"):
        args = args.with_("initial-loss-scale", _FP16_SCALE)
    if args.has("eval-interval"):
        args = args.with_("eval-interval", last + 1)
    if args.has("eval-iters", "eval-interval"):
        args = args.with_("eval-iters", 0)
    # The index of a whole training's samples takes long to build. The learning rate keeps its schedule.
    samples = (last + 1) * args.number("global-batch-size", default=1)
    for unit, count in (("iters", last + 1), ("samples", samples)):
        if args.has(f"train-{unit}"):
            if not args.has(f"lr-decay-{unit}") and args.has("lr", "lr-decay-style"):
                args = args.with_(f"lr-decay-{unit}", args.text(f"train-{unit}"))
            args = args.with_(f"train-{unit}", count)
    data = list(filter(_DATA.fullmatch, args))
    if not data or real_data or needs_real_data(args):
        return args
    return args.without(*data).with_("mock-data").with_("split", "1,0,0")


def neutral_layout(launch: Launch, job: Job) -> Layout:
    """One whose flags stay the same when the script's own layout is edited, where the model allows that."""
    try:
        args_for(launch, job.framework, job.workload, Layout())
    except InputError:
        return as_searched(Arguments(launch.args, launch.unknowns), job.workload, job.devices)
    return Layout()
