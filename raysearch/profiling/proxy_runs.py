"""Smaller training runs that stand in for the job: shallow ones to profile, narrow ones to validate."""

import itertools
import math

import numpy as np

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.job import Job, Layout
from raysearch.job.layouts import FULL, Layouts
from raysearch.job.stages import SPLIT
from raysearch.journal.records import TrainingProbe
from raysearch.space.rules import why_illegal, without_idle_settings
from raysearch.workload.features.context_parallel import ALL_GATHER, ULYSSES

# Layers on each stage, micro-batch size and ZeRO stage. They differ so that the fit can tell costs apart.
_DEPTHS = ((1, 2, 0), (2, 1, 1))
_MICRO_BATCHES_PER_STAGE = 2


def _parallel_configs(best_first: Layouts, devices: int) -> list[Layout]:
    """One layout of these devices for each way of communicating, in the degree that looks best.

    The way of the layout that looks best of all comes first.
    """
    x = best_first
    only_replicas = np.flatnonzero(x.dp == x.world_size)
    first_rows = {Layout(dp=devices): only_replicas[0] if only_replicas.size else len(x)}
    ways = (
        (("tp",), (x.tp > 1) & (x.sequence_parallel == 0)),
        (("tp", "sequence_parallel"), x.sequence_parallel == 1),
        (("cp", "cp_method"), x.cp_method == ALL_GATHER),
        (("cp", "cp_method"), x.cp_method == ULYSSES),
        (("pp",), x.pp > 1),
        (("ep",), x.ep > 1),
    )
    for (name, *switches), used in ways:
        degrees = np.gcd(getattr(x, name), devices)
        if (rows := np.flatnonzero(used & (degrees > 1))).size:
            example, degree = x[int(rows[0])], int(degrees[rows[0]])
            settings = {name: degree, **{switch: getattr(example, switch) for switch in switches}}
            config = Layout(dp=devices if name == "ep" else devices // degree).replace(**settings)
            first_rows[config] = rows[0]
    # Experts are spread over replicas, so a tie goes to them.
    return sorted(first_rows, key=lambda config: (first_rows[config], -config.ep))


def shallow_run(like: TrainingProbe, layout: Layout, layers_per_stage: int) -> TrainingProbe:
    """`like` with this layout, these few layers and a few micro-batches."""
    workload = like.workload.replace(
        model=like.workload.model.shortened(layers_per_stage * layout.pp),
        global_batch_size=_MICRO_BATCHES_PER_STAGE * layout.pp * layout.dp * layout.micro_batch_size,
    )
    return like.replace(workload=workload, layout=layout)


def shallow_runs(prior: Estimator, job: Job, best_first: Layouts, like: TrainingProbe) -> list[TrainingProbe]:
    """The model shortened to two depths, on all of one node. Every config at one depth comes first.

    `like` has the node, the limit on memory and the program.
    """
    probes, largest_batch = [], int(best_first.micro_batch_size.max())
    leanest = "full" if (best_first.recompute == FULL).any() else "none"
    configs, kinds = (
        _parallel_configs(best_first, like.devices_per_node),
        job.workload.model.layers_for_every_kind,
    )
    for (depth, batch, zero_stage), config in itertools.product(_DEPTHS, configs):
        can_shard = config.dp * config.cp > 1
        layout = config.replace(
            micro_batch_size=min(batch, largest_batch), zero_stage=zero_stage if can_shard else 0
        )
        lean = layout.replace(micro_batch_size=1, recompute=leanest, zero_stage=int(can_shard))
        for choice, layers in ((layout, depth * kinds), (layout, depth), (lean, depth)):
            probe = shallow_run(like, choice, layers)
            if not why_illegal(probe.workload, choice) and fits(prior, probe, job.hardware.memory_gib):
                probes.append(probe)
                break
    return probes + ([] if like.program else _sub_models_alone(prior, job, like))


def _sub_models_alone(prior: Estimator, job: Job, like: TrainingProbe) -> list[TrainingProbe]:
    """An encoder and a language model, each as a lone rank, so that the fit can tell their costs apart."""
    if not job.workload.model.vision:
        return []
    apart = shallow_run(like, Layout(encoder_pp=1, encoder_tp=1, encoder_dp=1), 2)
    return [probe for rank in range(2) if fits(prior, probe := apart.replace(fake_rank=rank))]


def fits(estimator: Estimator, probe: TrainingProbe, memory_gib: float = math.inf) -> bool:
    """Within its own limit and this one."""
    return estimator.estimate_probe(
        probe.replace(memory_gib=min(probe.memory_gib or math.inf, memory_gib))
    ).fits


def largest_faithful_run(
    estimator: Estimator,
    job: Job,
    layout: Layout,
    pool: Pool,
    device_gib: float,
    program: str | None = None,
    trusted: bool = False,
) -> TrainingProbe | None:
    """The whole job if the cluster holds it, else fewer replicas, else its slowest stage's first rank.

    Every rank of a proxy run does the work that it would do in the whole job. None if no device holds that.
    The user's `program` cannot run as a lone rank, and gets fewer stages instead. A `trusted` layout is run
    whole even if it is expected to be too large.
    """
    limit_gib = min(job.hardware.memory_gib, device_gib)
    whole = TrainingProbe(
        workload=job.workload,
        layout=layout,
        devices_per_node=pool.per_node,
        memory_gib=limit_gib,
        program=program,
    )
    if layout.world_size <= pool.devices and (
        trusted or estimator.estimate_probe(whole).verdict != "too_large"
    ):
        return whole
    options, replica = [], layout.world_size // layout.dp
    for dp in range(min(layout.dp, pool.devices // replica), 0, -1):
        workload = job.workload.replace(global_batch_size=job.workload.global_batch_size // layout.dp * dp)
        encoder_dp = layout.encoder_dp and layout.encoder_dp // layout.dp * dp
        narrow = without_idle_settings(workload, layout.replace(dp=dp, encoder_dp=encoder_dp))
        if not why_illegal(workload, narrow):
            # With fewer replicas ZeRO shards less, which may not fit.
            options.append(whole.replace(workload=workload, layout=narrow))
            break
    options += _fewer_stages(whole, pool.devices) if program else [_lone_rank(estimator, whole)]
    return next((probe for probe in options if fits(estimator, probe)), None)


def _lone_rank(estimator: Estimator, whole: TrainingProbe) -> TrainingProbe:
    workload, layout = whole.workload, whole.layout
    costs = estimator.costs(workload, Layouts.of([layout]), all_stages=True)
    stage = int(estimator.path(costs).stage_s.argmax())
    evenly_routed = workload.replace(stack=workload.stack.replace(routing_spread=0))
    return whole.replace(workload=evenly_routed, fake_rank=layout.ranks_of(stage)[0])


def _fewer_stages(whole: TrainingProbe, devices: int) -> list[TrainingProbe]:
    """The fewest replicas that the experts allow, and as many stages of the mean depth as fit."""
    workload, layout = whole.workload, whole.layout
    dp = math.lcm(layout.tp * layout.cp, (layout.etp or layout.tp) * layout.ep) // (layout.tp * layout.cp)
    if workload.model.vision or not 0 < (pp := devices // (layout.tp * layout.cp * dp)) < layout.pp:
        return []
    depth = max(workload.model.num_layers // (layout.pp * layout.vpp), 1) * layout.vpp
    short = layout.replace(dp=dp, pp=pp, vpp=layout.vpp if pp > 1 else 1)
    short = short.with_settings({name: Layout().setting(name) for name in SPLIT})
    short = without_idle_settings(workload, short)
    batch = 2 * _MICRO_BATCHES_PER_STAGE * pp * dp * layout.micro_batch_size
    shortened = workload.replace(model=workload.model.shortened(depth * pp), global_batch_size=batch)
    return [] if why_illegal(shortened, short) else [whole.replace(workload=shortened, layout=short)]
