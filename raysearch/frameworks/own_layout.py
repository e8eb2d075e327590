"""The layout and the batch that the flags select."""

import re

from raysearch.frameworks.hybrid import read_pattern
from raysearch.frameworks.layers import (
    END_FLAGS,
    chunks,
    padded_count,
    recomputed_by_chunk,
)
from raysearch.frameworks.stage_flags import STAGE_FLAGS
from raysearch.frameworks.validation import proven, refusal
from raysearch.frameworks.validation.check import Training
from raysearch.frameworks.versions import Version, version_of, version_of_flags
from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments, whole_number
from raysearch.job.launch import Launch
from raysearch.job.model import MAX_LAYERS
from raysearch.job.stages import layers_by_chunk, with_recomputed, with_sizes
from raysearch.schedules.interleaved import GROUP_SIZE_FLAGS
from raysearch.schedules.schedule import group_size
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.rules import why_illegal, without_idle_settings
from raysearch.workload.features import LAYER_COUNTS
from raysearch.workload.features.tp_2d import why_2d_refused

RECOMPUTE_COUNT = "recompute-num-layers"


def read_layout(args: Arguments, world_size: int | None = None) -> Layout:
    """As the framework would take it, whether or not it is legal. dp is what the world size leaves."""
    split = chunks(args, DIMENSIONS["pp"].read(args, Layout()))
    layout = Layout(vpp=min(split.vpp, 2**24))
    if len(set(split.sizes)) > 1:
        layout = layout.replace(
            first_stage_layers=split.sizes[0] or None, last_stage_layers=split.sizes[-1] or None
        )
    for name, dimension in DIMENSIONS.items():
        layout = layout.with_settings({name: dimension.read(args, layout)})
    return layout.replace(dp=max((world_size or 1) // layout.world_size, 1))


def with_stages(layout: Layout, args: Arguments) -> Layout:
    """With the split that the flags give, and with what each chunk then recomputes."""
    sizes = chunks(args, layout.pp).sizes
    if not 0 < len(sizes) <= MAX_LAYERS:
        return layout
    layout = with_sizes(layout, sizes)
    if layout.recompute != "full" or not layout.recompute_num_layers:
        return layout
    return with_recomputed(layout, sizes, recomputed_by_chunk(args, layout.pp, args.size(RECOMPUTE_COUNT)))


def as_searched(args: Arguments, workload: Workload, world_size: int) -> Layout:
    """As the search would name it: with no settings that do nothing."""
    return without_idle_settings(workload, with_stages(read_layout(args, world_size), args))


def is_approximate(args: Arguments, workload: Workload, layout: Layout) -> bool:
    """Whether it is predicted with another split, recompute or grouping of micro-batches than it has."""
    if layout.setting("dualpipev") and any(layout.setting(each.name) for each in LAYER_COUNTS):
        # MindSpeed counts these as if a stage had one chunk.
        return True
    modelled = str(group_size(layout.pp, workload.micro_batches(layout)))
    if layout.vpp > 1 and any(args.get(flag, modelled) != modelled for flag in GROUP_SIZE_FLAGS):
        return True
    return list(chunks(args, layout.pp).sizes) != layers_by_chunk(workload.model, layout)


def training(args: Arguments, workload: Workload, version: Version, layout: Layout) -> Training:
    """The framework looks for ZeRO-1's flag even where there is nothing to shard."""
    layout = layout.replace(zero_stage=DIMENSIONS["zero_stage"].read(args, layout))
    return Training(args, workload, version, layout, tuple(batch_sizes(args)))


def own_training(launch: Launch, framework: Framework, workload: Workload, world_size: int) -> Training:
    """The script as it is, on the releases that would start it. Its own world size comes first."""
    args, launcher = Arguments(launch.args, launch.unknowns), launch.launcher
    world_size = (launcher.nodes or 0) * (launcher.per_node or 0) or world_size
    if workload.model.vision:
        layout = read_layout(args.with_("num-layers", MAX_LAYERS), world_size)
    else:
        layout = as_searched(args, workload, world_size)
    return proven(training(args, workload, version_of(launch, framework), layout))


def why_stages_refused(args: Arguments, version: Version) -> str | None:
    """Why the framework would refuse the flags that split the layers."""
    pp, count = DIMENSIONS["pp"].read(args, Layout()), padded_count(args)
    split = chunks(args, pp)
    if not split.sizes:
        return f"its flags do not split the layers into pp={pp} x vpp={split.vpp} chunks"
    if (hybrid := read_pattern(args)) and len(hybrid.chunks) > 1 and args.has(*STAGE_FLAGS):
        return f"a hybrid pattern with | takes no --{next(filter(args.has, STAGE_FLAGS))}"
    if pp == 1 and args.has("num-layer-list"):
        return "--num-layer-list needs pp above 1"
    if pp == 2 and version.releases[-1] < 13 and all(map(args.has, END_FLAGS)):
        return f"before megatron-core 0.13, two stages cannot have both --{' and --'.join(END_FLAGS)}"
    has_one_chunk = split.vpp == 1 and args.has("num-layers-per-virtual-pipeline-stage")
    if has_one_chunk and (version.framework == "mindspeed" or (pp == 1 and version.releases[-1] < 14)):
        return "--num-layers-per-virtual-pipeline-stage needs a pipeline with two chunks or more on a stage"
    if pp > 1 and (dense := args.number("first-k-dense-replace", default=0)) >= max(count // pp, 1):
        return f"--first-k-dense-replace {dense} needs more than {dense} layers on a stage"
    return None


def why_refused(
    args: Arguments, workload: Workload, world_size: int, version: Version | None = None
) -> str | None:
    """Why no likely version of the framework would start with the script's layout on this many devices."""
    x, version = as_searched(args, workload, world_size), version or version_of_flags(args)
    if x.world_size != world_size:
        return f"tp={x.tp} x cp={x.cp} x pp={x.pp} does not divide {world_size} devices"
    return (
        why_stages_refused(args, version)
        or why_2d_refused(args, workload.model, x.tp)
        or why_illegal(workload, x, (version.framework, args))
        or refusal(training(args, workload, version, x))
    )


def batch_sizes(args: Arguments) -> list[int]:
    """Every global batch of a ramp-up or a schedule, the last one last. Empty if it is constant."""
    if args.has("step-batch-size-schedule"):
        flag = "step-batch-size-schedule"
        args.text(flag)
        sizes = re.findall(r":([^\s,]+)", " ".join(args.values(flag)))
        return sorted(whole_number(size, flag) for size in sizes)
    if len(ramp := args.values("rampup-batch-size")) == 3 and args.text("rampup-batch-size"):
        start, step = (whole_number(text, "rampup-batch-size") for text in ramp[:2])
        last = args.number("global-batch-size", default=start + step)
        return [start, min(start + step, last), last]
    return []


def global_batch_size(args: Arguments, world_size: int | None) -> int | None:
    """Without the flag it is one micro-batch for each replica, at the script's own world size."""
    if args.has("global-batch-size"):
        return args.number("global-batch-size")
    if sizes := batch_sizes(args):
        return sizes[-1]
    layout = read_layout(args, world_size)
    return layout.micro_batch_size * layout.dp if layout.world_size == world_size else None
