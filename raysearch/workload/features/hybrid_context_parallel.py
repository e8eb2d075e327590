"""Rings with two levels. `context_parallel` describes their work."""

from collections.abc import Iterator, Sequence

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags, whole_number
from raysearch.job.dimension import Dimension, Rule
from raysearch.job.layouts import Layouts, Num
from raysearch.job.limit import Limit
from raysearch.workload.feature import Feature
from raysearch.workload.features.context_parallel import HYBRID, RING, ContextParallelMethod

_LEAST_DEGREE = 2


def _ring_size(x: Layouts) -> Num:
    return (x.cp_method == RING) * x.cp // np.maximum(x.column("ulysses_degree_in_cp"), 1)


def _leaves_a_ring(size: Num, ring: Num) -> Num:
    return (size >= _LEAST_DEGREE) & (size < ring) & (ring % np.maximum(size, 1) == 0)


class _AsInTheScript(Dimension):
    """It is searched between off and the script's value, unless `--fix` names others."""

    in_parallel_config, is_switch = True, False

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        layout = Layout(cp=args.size("context-parallel-size"))
        own = self.read(args, layout.replace(cp_method=ContextParallelMethod().read(args, layout)))
        if own and self.name not in job.fix:
            yield Limit(quantity=self.name, most=own, because=f"the script's {self.name} is {own}")

    def values(self, job: Job) -> Sequence[int]:
        return (0, *(limit.most for limit in job.limits if limit.quantity == self.name and limit.most))


class UlyssesDegree(_AsInTheScript, Feature):
    """Hybrid context parallelism: groups of this many ranks use Ulysses, and form the ring. It is tried at
    the script's value, and at those of `--fix`."""

    name = "ulysses_degree_in_cp"
    spelling = {"mindspeed": "ulysses-degree-in-cp", "megatron": "hierarchical-context-parallel-sizes"}
    follows = ("cp", "cp_method")
    searched = True
    rules = (
        Rule(
            lambda w, x: (
                (x.column("ulysses_degree_in_cp") > 0)
                & ~_leaves_a_ring(x.column("ulysses_degree_in_cp"), (x.cp_method == RING) * x.cp)
            ),
            lambda w, x: (
                f"ulysses_degree_in_cp={x.setting('ulysses_degree_in_cp')} needs a ring that it divides into "
                f"two groups or more, and cp is {x.cp}"
            ),
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> int:
        method = args.get("context-parallel-algo") or args.get("cp-comm-type")
        if layout.cp_method != "ring" or method not in HYBRID.values():
            return 0
        flag = next(filter(args.has, self.flags), None)
        # A run table may name the method alone.
        degree = whole_number(args.text(flag), flag) if flag else _LEAST_DEGREE * (layout.cp > _LEAST_DEGREE)
        return degree if _LEAST_DEGREE <= degree <= 2**24 else 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        degree = layout.setting(self.name)
        levels = degree and (degree, layout.cp // degree)
        return {self.spelling[framework]: degree if framework == "mindspeed" else levels}


class RingWindow(_AsInTheScript, Feature):
    """A double ring: inner rings of this many ranks form an outer one. It is tried at the script's value, and
    at those of `--fix`."""

    name = "cp_window_size"
    spelling = {"mindspeed": "cp-window-size"}
    follows = ("cp", "cp_method", "ulysses_degree_in_cp")
    searched = True
    rules = (
        Rule(
            lambda w, x: (
                (x.column("cp_window_size") > 0) & ~_leaves_a_ring(x.column("cp_window_size"), _ring_size(x))
            ),
            lambda w, x: (
                f"cp_window_size={x.setting('cp_window_size')} needs a ring that it divides into two windows "
                "or more"
            ),
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> int:
        size = args.size(*self.flags) if layout.cp_method == "ring" and args.has(*self.flags) else 0
        return size if size >= _LEAST_DEGREE else 0
