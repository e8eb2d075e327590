"""The user's arguments for another layout, or for a proxy run of their model with fewer layers."""

from collections.abc import Iterable

from raysearch.errors import InputError
from raysearch.frameworks.flags import multimodal_flags
from raysearch.frameworks.hybrid import pattern_flags, read_pattern
from raysearch.frameworks.layer_patterns import layer_kinds, with_kinds, with_lists_carried
from raysearch.frameworks.layers import padded_count, real_layers, recomputes_wasted
from raysearch.frameworks.options import dtype_of
from raysearch.frameworks.own_layout import (
    as_searched,
    batch_sizes,
    own_training,
    read_layout,
    training,
    why_stages_refused,
)
from raysearch.frameworks.shape import mtp_depth
from raysearch.frameworks.stage_flags import STAGE_FLAGS, hybrid_stage_flags, stage_flags
from raysearch.frameworks.validation import failed
from raysearch.frameworks.validation.check import Training
from raysearch.frameworks.versions import Version
from raysearch.job import Framework, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.launch import Launch
from raysearch.job.model import MAX_LAYERS
from raysearch.space.dimensions import CHOSEN_TO_FIT, DIMENSIONS, KEPT_FEATURES
from raysearch.workload.features import LAYER_COUNTS

_STAGE_FIELDS = ("pp", "vpp", "dualpipev", "first_stage_layers", "last_stage_layers", "language_layers")
_SCHEDULE = "step-batch-size-schedule"
# They count layers that a black box's stand-in does not know.
_SHRINK_WITH_THE_LAYERS = ("decoder-num-layers", "n-hash-layers")


def args_for(launch: Launch, framework: Framework, workload: Workload, layout: Layout) -> list[str]:
    """Only what has to change does: for the user's own layout these are their own flags."""
    given = Arguments(launch.args, launch.unknowns)
    version = own_training(launch, framework, workload, layout.world_size).version
    if workload.model.vision:
        own = read_layout(given.with_("num-layers", MAX_LAYERS), layout.world_size)
    else:
        own = as_searched(given, workload, layout.world_size)

    def stays(fields: Iterable[str], flags: Iterable[str]) -> bool:
        same = all(own.setting(name) == layout.setting(name) for name in fields)
        return same and all(map(version.accepts, given.only(*flags)))

    args, recommended = given, Flags()
    for name, dimension in DIMENSIONS.items():
        if workload.model.vision and name in CHOSEN_TO_FIT:
            # The search has no savers for such a model, and the script may need its own.
            continue
        wanted = dimension.write(framework, workload, layout, given)
        if not stays((name, *dimension.follows), dimension.flags):
            kept = dimension.kept(own, layout)
            args = args.updated({flag: wanted.get(flag) for flag in dimension.flags if flag not in kept})
        recommended |= {flag: True for flag in dimension.recommended if wanted.get(flag)}
    if workload.model.vision:
        args = _for_workload(args.updated(multimodal_flags(layout)), workload)
        return list(_suited(training(args, workload, version, layout), is_own=True).words)
    is_proxy = _is_proxy_run(given, workload.model)
    stages_stay = stays(_STAGE_FIELDS, STAGE_FLAGS) and not (is_proxy or why_stages_refused(given, version))
    if stages_stay and not stays(("recompute", "recompute_num_layers", "recomputed_layers"), ()):
        count = read_layout(args).recompute_num_layers or 0
        stages_stay = not (layout.recomputed_layers or recomputes_wasted(args, own.pp, count))
    if not stages_stay:
        args = _restaged(given, args, version, workload.model, layout, is_proxy)
    is_own = layout == own and not is_proxy
    args = _for_workload(args if is_own else args.updated(recommended), workload)
    return list(_suited(training(args, workload, version, layout), is_own).words)


def _suited(t: Training, is_own: bool) -> Arguments:
    """Without the flags that are of no use beside the layout. The user's own loses only what is refused."""
    args = t.args
    for check in failed(t) if t.layout.dp * t.layout.cp == 1 else ():
        if check.limit.quantity == "zero_stage" and not check.optional:
            # With nothing to shard, ZeRO-1's flag is there only for the sake of other flags.
            args = args.updated({"use-distributed-optimizer": check.limit.least > 0})
            t = training(args, t.workload, t.version, t.layout)
    unsuited = [flag for check in failed(t) if check.refuses or not is_own for flag in check.flags]
    if not is_own:
        unsuited += [flag for each in KEPT_FEATURES if not each.suits(t.layout) for flag in each.flags]
    return args.without(*unsuited)


def _is_proxy_run(args: Arguments, model: Model) -> bool:
    return (tuple(layer_kinds(args)), mtp_depth(args)) != (model.layer_kinds, model.mtp_layers)


def _with_layers(
    args: Arguments, version: Version, model: Model, layout: Layout, is_proxy: bool
) -> Arguments:
    """With the model's number of layers, in the layout's chunks."""
    new = args.without("encoder-num-layers")
    flags: Flags = dict.fromkeys(STAGE_FLAGS)
    if not (pattern := read_pattern(args)):
        flags |= {"num-layers": model.num_layers} | stage_flags(version, model, layout)
        flags.pop("first-k-dense-replace", None)
        return new.updated(flags)
    has_bars = len(pattern.chunks) > 1
    pattern = pattern.with_layers(model.layer_kinds) if is_proxy else pattern
    pattern, split = hybrid_stage_flags(pattern, model, layout, has_bars)
    new = new.updated(flags | split | {"num-layers": args.has("num-layers") and model.num_layers})
    return new.updated(pattern_flags(new, pattern))


def _restaged(
    given: Arguments, args: Arguments, version: Version, model: Model, layout: Layout, is_proxy: bool
) -> Arguments:
    """With the layers split anew, and every flag that counts or lists layers in step with that.

    `given` are the script's own flags, and `args` have the layout's degrees already.
    """
    moved = with_lists_carried(given, _with_layers(args, version, model, layout, is_proxy))
    kinds = model.layer_kinds
    # MindSpeed-LLM cannot start a period of experts with a dense layer. To a proxy run the order is nothing.
    orders = (kinds, kinds[::-1], sorted(kinds, key=lambda kind: kind.mlp)) if is_proxy else (kinds,)
    if (new := next(filter(None, (with_kinds(moved, order) for order in orders)), None)) is None:
        raise InputError(
            f"with {layout}, no flags of the framework would give each layer the kind that it has"
        )
    count = padded_count(new)
    for flag in _SHRINK_WITH_THE_LAYERS if is_proxy else ():
        if (layers := args.number(flag, default=0)) > 0:
            new = new.with_(flag, -(-layers * model.num_layers // len(real_layers(given))))
    for flag in filter(new.has, (flag for each in LAYER_COUNTS for flag in each.flags)) if is_proxy else ():
        new = new.with_(flag, min(new.number(flag, default=0), count // layout.pp))
    if not model.mtp_layers:
        new = new.without("mtp-num-layers", "num-nextn-predict-layers", "mtp-mem-efficient-logits")
    return new


def _for_workload(args: Arguments, workload: Workload) -> Arguments:
    # Megatron refuses a global batch beside a schedule of them.
    if not args.has(_SCHEDULE) or batch_sizes(args)[-1:] != [workload.global_batch_size]:
        args = args.without(_SCHEDULE).with_("global-batch-size", workload.global_batch_size)
    length_flag = next(filter(args.has, ("seq-length", "encoder-seq-length")), "seq-length")
    args = args.with_(length_flag, workload.seq_length)
    flag = "max-position-embeddings"
    if args.unknown_in(flag) is None and args.number(flag, default=workload.seq_length) < workload.seq_length:
        args = args.with_(flag, workload.seq_length)
    if dtype_of(args) != workload.dtype:
        args = args.updated({name: name == workload.dtype for name in ("bf16", "fp16")})
    return args


def variables_for(launch: Launch, layout: Layout) -> dict[str, str]:
    """What the script exports, and what Megatron asks for beside this layout. It may hold secrets."""
    args, overlaps = Arguments(launch.args), layout.setting("a2a_overlap")
    if overlaps and not args.has("overlap-moe-expert-parallel-comm"):
        # With one connection the all-to-alls would wait for the computation that is to hide them.
        return launch.variables | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    fsdp = args.has("use-torch-fsdp2", "use-megatron-fsdp", "use-custom-fsdp")
    if layout.tp * layout.cp == 1 or fsdp or overlaps:
        return dict(launch.variables)
    return launch.variables | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def require_known(launch: Launch, words: Iterable[str]) -> None:
    """Refuse arguments that are about to be run and hold something that only the script could work out."""
    args = Arguments(words, launch.unknowns)
    for flag in args:
        if unknown := args.unknown_in(flag):
            raise InputError(f"a trial needs --{flag}, which is not known. {unknown}")
