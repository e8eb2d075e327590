from collections.abc import Sequence

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Job, Layout, Workload
from raysearch.job.dimension import Dimension, Rule, beside
from raysearch.job.layout import LISTS
from raysearch.job.layouts import Floats, Layouts, Mask, Num, padded
from raysearch.job.stages import SPLIT, chunk_sizes, layers_in_chunks, with_even_stages, with_sizes
from raysearch.schedules.schedule import Schedule, group_size

GROUP_SIZE_FLAGS = ("microbatch-group-size-per-virtual-pipeline-stage", "microbatch-group-size-per-vp-stage")


class Interleaved(Schedule):
    """Interleaved 1F1B: each stage has several chunks, and runs a group of micro-batches of each in turn."""

    overlaps_sends = True

    def runs(self, x: Layouts) -> Mask:
        return x.vpp > 1

    def warm_up_passes(self, pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
        return 2 * (pp - stage - 1) + (vpp - 1) * group_size(pp, micro_batches)

    def end_chunks_in_flight(self, x: Layouts) -> tuple[Num, Num]:
        # A second group of micro-batches enters the first chunk before the first group has left it.
        return 2 * x.pp - 1, 1

    def ends_take_turns(self, pp: Num, micro_batches: Num) -> Num:
        # It takes a second group of micro-batches.
        return micro_batches > pp

    def least_depth(self, pp: int, vpp: int, micro_batches: Num, stage: Num) -> Num:
        # The first chunk has more than its share of the passes in flight, and may be nearly empty.
        chunks = self.in_flight(pp, vpp, micro_batches, stage)
        others = (chunks - np.minimum(2 * pp - 1, micro_batches)) / (vpp - 1)
        return np.where(stage == 0, np.minimum(others, chunks / vpp), chunks / vpp)

    def receive_buffers(self, x: Layouts, is_last: Num) -> Num:
        # It asks ahead, and its last stage gets gradients early.
        return 3 + is_last * (x.pp + 2)

    def least_duration_s(self, forward_s: Floats, backward_s: Floats, pp: int, micro_batches: Num) -> Floats:
        chunk_s = (forward_s + backward_s).reshape(-1, pp, forward_s.shape[1])
        bound: Floats = (chunk_s[0].cumsum(0) - chunk_s[0] + micro_batches * chunk_s.sum(0)).max(0)
        return bound


def _bad_split(w: Workload, x: Layouts) -> Num:
    if w.model.vision:
        return x.vpp < 1
    first, middle, last = chunk_sizes(w.model.num_layers, x)
    uneven = x.first_stage_layers > 0
    by_ends = (
        (first + last + (x.pp * x.vpp - 2) * middle != w.model.num_layers)
        | (np.min([first, middle, last], axis=0) < 1)
        | (uneven != (x.last_stage_layers > 0))
        | (uneven & (x.pp == 1))
        | ((x.vpp > 1) & (np.maximum(first, last) > middle))
    )
    return np.where(x.lists_stages, (x.language_layers.sum(1) != w.model.num_layers) | uneven, by_ends)


def _why_split(w: Workload, x: Layout) -> str:
    ends = f" of {'+'.join(map(str, x.language_layers))}" if x.language_layers else ""
    if x.first_stage_layers:
        ends = f" with {x.first_stage_layers} first and {x.last_stage_layers or 'none'} last"
    return f"the {w.model.num_layers} layers do not split into pp={x.pp} x vpp={x.vpp} chunks{ends}"


def _bad_recompute_list(w: Workload, x: Layouts) -> Num:
    if not (listed := x.recomputed_layers).any():
        return np.zeros(len(x), bool)
    sizes = padded(layers_in_chunks(w.model, x), listed.shape[1])
    return (listed > sizes).any(1) | (listed.any(1) & (w.model.vision is not None))


class VirtualStages(Dimension):
    """Chunks on each stage. 1 is the 1F1B schedule, and more is the interleaved one or dualpipev."""

    name = "vpp"
    in_parallel_config, is_switch = True, False
    rules = (
        Rule(lambda w, x: (x.vpp > 1) & (x.pp == 1), lambda w, x: f"vpp={x.vpp} needs a pipeline"),
        Rule(
            lambda w, x: (x.vpp > 1) & (w.micro_batches(x) % x.pp != 0) & (x.column("dualpipev") == 0),
            lambda w, x: f"interleaving needs pp={x.pp} to divide the {w.micro_batches(x)} micro-batches",
            waived=beside(*GROUP_SIZE_FLAGS),
        ),
        Rule(_bad_split, _why_split),
        Rule(
            _bad_recompute_list,
            lambda w, x: (
                "each chunk's own recompute is not modelled with a vision encoder"
                if w.model.vision
                else f"the chunks have too few layers to recompute {'+'.join(map(str, x.recomputed_layers))}"
            ),
        ),
    )

    def completed(self, workload: Workload, layout: Layout) -> int:
        return 2 if layout.vpp == 1 and layout.setting("dualpipev") else layout.vpp

    def values(self, job: Job) -> Sequence[int]:
        model = job.workload.model
        most = max(model.num_layers // 2, *(len(job.fix.get(name, ())) for name in LISTS), 1)
        return (1,) if model.vision else range(1, most + 1)

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        model, x = job.workload.model, x.times(vpp=values)
        lists = {name: job.fix[name] for name in LISTS if name in job.fix}
        if model.vision and lists:
            raise InputError(f"{job.name} has a vision encoder, so its split is chosen and cannot be fixed")
        x = x if model.vision else with_even_stages(model.num_layers, x)
        for name, counts in lists.items():
            x = _with_fixed_list(model.num_layers, x, name, counts)
        return x


def _with_fixed_list(num_layers: int, x: Layouts, name: str, counts: tuple[int, ...]) -> Layouts:
    """Those that have a chunk for each entry."""
    text, x = "+".join(map(str, counts)), x.take((x.pp > 1) & (x.pp * x.vpp == len(counts)))
    if not len(x):
        raise InputError(f"--fix lists {text}, and no pipeline that is left has {len(counts)} chunks")
    if name == "recomputed_layers":
        return x.with_(recomputed_layers=np.tile(counts, (len(x), 1)))
    if sum(counts) != num_layers:
        raise InputError(f"--fix lists {text}, which is {sum(counts)} layers. The model has {num_layers}")
    named = Layouts.of(with_sizes(Layout(vpp=vpp), counts) for vpp in (1, 2)[: 1 + (len(counts) > 2)])
    named = named.take(np.minimum(x.vpp, 2) - 1)
    return x.with_(**{each: named.column(each) for each in SPLIT if each != "recomputed_layers"})
