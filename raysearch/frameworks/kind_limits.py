"""Limits that keep each layer the kind that it is, where a framework would start and train another model."""

import math
from collections.abc import Iterator

from raysearch.frameworks.architectures import ENCODER_DECODER, HYBRID_PROGRAMS, why_black_box
from raysearch.frameworks.hybrid import is_hybrid, needs_hybrid_stack
from raysearch.frameworks.layer_patterns import INTERLEAVED, INTERVAL
from raysearch.frameworks.layers import chunks, layer_numbers, recomputes_wasted
from raysearch.frameworks.own_layout import why_stages_refused
from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.validation import check as c
from raysearch.frameworks.validation.check import Training, pinned
from raysearch.job import Job
from raysearch.job.launch import Launch
from raysearch.job.limit import Limit
from raysearch.workload.features import FEATURES

PIPELINE_FIELDS = ("pp", "vpp", "first_stage_layers", "last_stage_layers")
# Their layers hand more than the hidden states to each other.
_COUPLED = f"share-kvstates retro-add-retriever retro-project-dir {ENCODER_DECODER}"
_BY_NUMBER = "compress-ratios n-hash-layers!=0|-1"
"""Flags of layers that are not described, which go by a layer's number."""
# They are part of the transformer's block or of its schedules, which a hybrid stack does not use.
_NEED_A_GPT_MODEL = (
    *("a2a_overlap", "cpu_offloading", "dualpipev", "moe_fb_overlap", "recompute_in_advance"),
    *("recompute_norm", "recompute_activation_function", "swap_attention"),
)
_READ_RELEASES = (16, 20)
"""A hybrid stack is known to do more from each of these on. The releases between them are not trusted to."""


def runs_hybrid_stack(t: Training, launch: Launch | None) -> bool:
    if launch:
        return is_hybrid(t.args) or bool(HYBRID_PROGRAMS.search(launch.entry_point))
    return needs_hybrid_stack(t.workload.model)


def hybrid_limits(t: Training) -> Iterator[Limit]:
    """What such a stack ignores in silence is not added. What the script has is trusted."""
    own, oldest, is_mindspeed = t.layout, t.version.releases[0], t.version.framework == "mindspeed"

    def not_added(quantity: str, what: str, is_own: object, most: int = 0) -> Iterator[Limit]:
        if not is_own:
            because = f"this hybrid stack may ignore {what}, so that is not searched"
            yield Limit(quantity=quantity, most=most, because=because)

    yield from not_added("listed_recompute", "recompute that differs by chunk", False)
    for name in _NEED_A_GPT_MODEL:
        yield from not_added(name, name.replace("_", " "), own.setting(name))
    if is_mindspeed:
        # Mamba has a method of its own there, which is not searched.
        yield from pinned(own, "a hybrid stack", "cp", "cp_method")
        return
    if oldest < _READ_RELEASES[0] or not (is_hybrid(t.args) or needs_hybrid_stack(t.workload.model)):
        yield from not_added("first_stage_layers", "uneven stages", own.first_stage_layers)
        yield from not_added("cp", "context parallelism", own.cp > 1, most=1)
    if not (is_hybrid(t.args) or needs_hybrid_stack(t.workload.model)):
        # There is no pattern to put the bars in.
        yield from not_added("vpp", "interleaving", own.vpp > 1, most=1)
    if oldest < _READ_RELEASES[1]:
        may_work = t.version.releases[-1] > _READ_RELEASES[0]
        yield from not_added("full", "full recompute", own.recompute == "full" and may_work)
        for name in (each.name for each in FEATURES if each.searched and each.name.startswith("offload_")):
            yield from not_added(name, "activation offload", own.setting(name))


def _period(t: Training) -> int:
    """The layers after which MindSpeed-LLM's rules repeat. Only for shared indexers does it take a list."""
    model = t.workload.model
    periods = [len(model.mlps), t.count(INTERVAL), 2 * t.args.has(INTERLEAVED)]
    if not model.sparse_attention:
        periods.append(len(model.mixers))
    return math.lcm(*filter(None, periods)) if t.version.runs_mindspeed_llm else 1


def _own_stages(t: Training, because: str) -> tuple[Limit, ...]:
    """The layouts for which the script's own flags go on splitting the layers."""
    names = [*PIPELINE_FIELDS, "dualpipev"]
    counts = range(1, max(chunks(t.args, t.layout.pp).sizes, default=0) + 1)
    if t.args.has("noop-layers") and any(recomputes_wasted(t.args, t.layout.pp, n) for n in counts):
        # Another count would move the no-op layers out of its way.
        names += ["recompute", "recompute_num_layers"]
    unlisted = Limit(
        quantity="listed_recompute", most=0, because=f"{because} keeps the no-op layers in place"
    )
    return (*pinned(t.layout, because, *names), unlisted)


def numbering_limits(job: Job, t: Training, launch: Launch | None) -> Iterator[Limit]:
    """No-op layers and --num-layer-list change the numbers by which MindSpeed-LLM chooses a layer's kind."""
    for flag in switched_on(t.args, _COUPLED):
        yield from pinned(t.layout, f"--{flag}", *PIPELINE_FIELDS)
        return
    if t.version.framework != "mindspeed":
        return
    if t.layout.language_layers and job.fix.get("language_layers") == t.layout.language_layers:
        return
    numbers = layer_numbers(t.args) if launch else []
    own_shift = math.gcd(*(number - place for place, number in enumerate(numbers)))
    # The user's own code may go by a layer's number too, unless the user has moved the numbers already.
    is_unknown = bool(launch and why_black_box(launch.entry_point, t.args)) and not own_shift
    is_exact, period = is_unknown or bool(switched_on(t.args, _BY_NUMBER)), _period(t)
    if not is_exact and period == 1:
        return
    own = _own_stages(t, "a layer's kind depends on its number, which") if launch else ()
    if own_shift and (is_exact or own_shift % period):
        yield from own
        return
    spared = own if launch and not (t.layout.language_layers or why_stages_refused(t.args, t.version)) else ()
    because = "these stages would renumber the layers, and a layer's kind "
    if not is_exact:
        because += f"repeats every {period} numbers"
        yield Limit(quantity="renumbering", multiple_of=period, unless=spared, because=because)
        return
    because += "may depend on its number"
    yield Limit(quantity="listed_stages", most=0, because=because)
    # MindSpeed itself has Megatron's flags for the two ends, which keep the numbers.
    where = () if t.version.runs_mindspeed_llm else (c.INTERLEAVED,)
    yield Limit(quantity="renumbering", most=0, where=where, unless=spared, because=because)
    yield Limit(quantity="listed_recompute", most=0, because=because)
