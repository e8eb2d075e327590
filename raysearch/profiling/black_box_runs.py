"""The proxy runs of a black box: each way to split its layers once, at two depths in turn."""

import math
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.job import Job, Layout
from raysearch.job.layouts import Layouts
from raysearch.journal.records import TrainingProbe
from raysearch.profiling.proxy_runs import fits, shallow_run
from raysearch.space.rules import why_illegal, without_idle_settings
from raysearch.workload.features import IN_LAYERS, SAVERS_IN_LAYERS

_LEAST_DEPTH = 2


def _on_one_node(job: Job, example: Layout, devices: int, cp: int = 1, pp: int = 1) -> Layout:
    """With the example's tp, and its experts spread as far as the node allows."""
    layout = Layout(
        tp=example.tp,
        sequence_parallel=example.sequence_parallel,
        etp=example.etp,
        cp=cp,
        cp_method=example.cp_method if cp > 1 else None,
        pp=pp,
        dp=devices // (example.tp * cp * pp),
    )
    if experts := job.workload.model.experts if example.ep > 1 else None:
        layout = layout.replace(ep=math.gcd(experts.count, devices // pp // (layout.etp or layout.tp)))
    return layout


def _parallel_configs(job: Job, x: Layouts, devices: int, own: Layout | None) -> list[Layout]:
    """Each tp as it looks best, with the user's own first. Then one with cp, and one with a pipeline."""
    x = x.take(devices % x.tp == 0)
    by_tp = {layout.tp: layout for layout in x.take(np.sort(np.unique(x.tp, return_index=True)[1]))}
    examples = [*([own] if own and devices % own.tp == 0 else []), *by_tp.values()]
    configs = {(each.tp, each.sequence_parallel): _on_one_node(job, each, devices) for each in examples}
    found, rest = list(configs.values()), devices // x.tp
    for row in np.flatnonzero(np.gcd(x.cp, rest) > 1)[:1]:
        found.append(_on_one_node(job, x[row], devices, cp=math.gcd(x.cp[row], rest[row])))
    for row in np.flatnonzero((x.pp > 1) & (rest % 2 == 0))[:1]:
        found.append(_on_one_node(job, x[row], devices, pp=2))
    return found


def _with_the_layers_of(own: Layout, config: Layout) -> Iterator[Layout]:
    """What the script does inside its layers, in as much of it as is legal. A schedule that pairs passes
    hides the layers from the hook, so it comes last."""
    settings = {
        each: own.setting(each.name) for each in IN_LAYERS if each.name not in ("cp_method", "recompute")
    }
    config = config.replace(recompute="selective" if own.recompute == "selective" else "none")
    yield config.with_settings({each.name: v for each, v in settings.items() if not each.in_parallel_config})
    yield config.with_settings(
        {each.name: v for each, v in settings.items() if each.name in SAVERS_IN_LAYERS}
    )
    yield config.with_settings({each.name: v for each, v in settings.items()})


def black_box_runs(
    prior: Estimator, job: Job, best_first: Layouts, like: TrainingProbe, own: Layout | None
) -> list[TrainingProbe]:
    """`like` has the node, the limit on memory and the program. The first config runs at both depths."""
    model, box = job.workload.model, job.workload.stack.black_box
    has_fixed_depth = box and box.has_fixed_depth
    deep = min(2 * max(model.layers_for_every_kind, _LEAST_DEPTH), model.num_layers)
    # Layers, micro-batch size and ZeRO stage. They differ so that the fit can tell costs apart.
    sizes = ((-(-deep // 2), min(2, int(best_first.micro_batch_size.max())), 0), (deep, 1, 1))
    configs, found = _parallel_configs(job, best_first, like.devices_per_node, own), []
    wanted = [*zip(configs, cycle(sizes)), *((config, sizes[1]) for config in configs[:1])]
    for config, (depth, batch, zero_stage) in wanted:
        # The stand-in decides what fits, so each has smaller ones to fall back on.
        for layers, samples, sharded in ((depth, batch, zero_stage), (depth, 1, 1), (-(-depth // 2), 1, 1)):
            sized = config.replace(micro_batch_size=samples, zero_stage=sharded)
            layouts = (
                without_idle_settings(job.workload, x) for x in _with_the_layers_of(own or sized, sized)
            )
            runs = (shallow_run(like, x, -(-layers // x.pp)) for x in layouts)
            if has_fixed_depth:
                runs = (run.replace(workload=run.workload.replace(model=model)) for run in runs)
            run = next((run for run in runs if not why_illegal(run.workload, run.layout)), None)
            if run and fits(prior, run, job.hardware.memory_gib):
                found.append(run)
                break
    return list(dict.fromkeys(found))
