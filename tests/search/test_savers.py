"""The search over savers against brute force: every legal set of them, with every count of layers."""

import random

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, Layout
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import FULL, Layouts
from raysearch.job.stages import chunk_sizes
from raysearch.search.shortlist import family, shortlist
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.legal import Space
from raysearch.space.limits import within_limits
from raysearch.workload.description import parameter_count
from raysearch.workload.features import LAYER_COUNTS, SAVERS
from tests.models import DEEPSEEK, FUSED, LLAMA_8B, job, workload
from tests.search.test_shortlist import EXPERTS, SIZES, everything, in_small_steps  # noqa: F401

MODELS = [LLAMA_8B.replace(**SIZES), DEEPSEEK.replace(**SIZES, experts=EXPERTS, mtp_layers=0)]


def drawn(seed):
    """A small job that only a few layouts fit without savers."""
    draw = random.Random(seed)
    framework, preset = ("megatron", "a100") if seed % 3 == 2 else ("mindspeed", "ascend-910b")
    work = workload(MODELS[seed % 2].replace(num_layers=draw.choice([6, 8])), 4096, 16, "bf16", stack=FUSED)
    fix = {
        "cp": (1,),
        "tp": (1,),
        "pp": (1, 2),
        "micro_batch_size": (2, 4),
        "fused_permute": (0,),
        "ep": (1,),
    }
    own = job(work, 4, preset, fix=fix).replace(framework=framework)
    x = Space(own).layouts()
    peaks = Estimator(own.hardware, "bf16").peak_high_bytes(work, x.take(x.recompute == 0))
    needed_gib = peaks.min() * draw.uniform(0.8, 0.98) * (1 + own.hardware.fragmentation) / GIB
    return own.replace(hardware=own.hardware.replace(memory_gib=needed_gib + own.hardware.runtime_gib))


def with_every_way(space):
    x, sets, model = everything(space), space.saver_sets, space.job.workload.model
    x = x.take(x.recompute_num_layers < np.max(chunk_sizes(model.num_layers, x), 0))
    x = x.times(**sets.columns)
    for count in (each for each in LAYER_COUNTS if each.is_tried):
        some = x.take(x.column(count.of) > count.otherwise).times(**{count.name: range(1, model.num_layers)})
        most = np.max(chunk_sizes(model.num_layers, some), 0)
        has_room = some.column(count.name) + some.recompute_num_layers < most
        x = Layouts.joined(
            [x, some.take(has_room & ((some.recompute != FULL) | (some.recompute_num_layers > 0)))]
        )
    return x.take(keeps_to(space.late_rules, space.job.workload, x) & within_limits(space.job, x))


@pytest.mark.parametrize("seed", range(6))
def test_each_layout_gets_the_cheapest_way_to_fit_that_brute_force_finds(seed, in_small_steps):  # noqa: F811
    own = drawn(seed)
    estimator, space = Estimator(own.hardware, "bf16"), Space(own)
    x = with_every_way(space)
    x = x.take(estimator.fits(own.workload, x))
    times_s, by_family = estimator.step_times_s(own.workload, x, "simulated"), {}
    for row in np.argsort(times_s):
        by_family.setdefault(family(x[row]), times_s[row])
        if len(by_family) == 4:
            break
    found = shortlist(estimator, space, 4)
    assert any(map(found.may_have, CHOSEN_TO_FIT))
    assert estimator.fits(own.workload, found).all()
    found_s = estimator.step_times_s(own.workload, found, "simulated")
    np.testing.assert_allclose(found_s, list(by_family.values()), rtol=0.0011)


@pytest.mark.parametrize("seed", range(6))
def test_a_saver_never_shortens_a_step_or_leaves_more_on_the_device(seed):
    own, generator = drawn(seed), np.random.default_rng(seed)
    estimator, x = Estimator(own.hardware, "bf16"), Space(own).layouts(200)
    offered = {each.name: np.array(each.values(own)) for each in SAVERS}
    x = x.with_(**{name: generator.choice(values, len(x)) for name, values in offered.items()})

    def time_and_memory(x):
        costs = estimator.costs(own.workload, x)
        peaks = estimator.peak_bounds(costs, without_temporaries=True).max(0)
        return estimator.step_times_s(own.workload, x, "simulated"), peaks

    _, least_bytes = time_and_memory(x.with_(**{name: values.max() for name, values in offered.items()}))
    assert (least_bytes <= estimator.peak_high_bytes(own.workload, x)).all()
    x = x.take(keeps_to(Space(own).late_rules, own.workload, x))
    time_s, _ = time_and_memory(x)
    for name in (name for name, values in offered.items() if values.any()):
        assert (time_and_memory(x.with_(**{name: 0}))[0] <= time_s * (1 + 1e-9)).all(), name


def test_a_layout_that_fits_as_it_is_gets_no_saver():
    own = drawn(0)
    own = own.replace(hardware=own.hardware.replace(memory_gib=500))
    assert all(not each.features for each in shortlist(Estimator(own.hardware, "bf16"), Space(own), 10))


def test_a_count_covers_that_many_of_each_chunks_layers_after_those_recomputed_whole():
    own = drawn(0)
    work = own.workload.replace(model=own.workload.model.replace(num_layers=8))
    estimator, base = Estimator(own.hardware, "bf16"), Layout(dp=4, zero_stage=1, micro_batch_size=2)

    def saved_gib(whole, count):
        x = base.replace(recompute="full" if whole else "none", recompute_num_layers=whole or None)
        saver = {"recompute_activation_function": 1, "recompute_activation_function_num_layers": count}
        without, with_it = (estimator.estimate(work, each) for each in (x, x.with_settings(saver)))
        return without.peak_allocated_gib - with_it.peak_allocated_gib

    layer_gib = 2 * 4096 * SIZES["ffn_hidden_size"] * 2 / GIB
    for whole, count, layers in [(0, 0, 8), (0, 3, 3), (2, 3, 3), (2, 0, 6), (6, 5, 2)]:
        assert saved_gib(whole, count) == pytest.approx(layers * layer_gib)


@pytest.mark.parametrize("seed", range(3))
def test_a_folded_list_has_the_same_winner_and_savers_only_near_it(seed):
    own = drawn(seed)
    estimator, space = Estimator(own.hardware, "bf16"), Space(own)
    listed = shortlist(estimator, space, 10, fold=True)
    times_s = estimator.step_times_s(own.workload, listed, "simulated")
    assert listed[0] == shortlist(estimator, space, 1)[0]
    saving = [time_s for x, time_s in zip(listed, times_s, strict=True) if family(x).features != x.features]
    assert saving and max(saving) <= 1.1 * times_s[0]


def test_what_is_swapped_out_has_to_fit_the_host():
    own = drawn(0)
    swapped = Layout(dp=4, zero_stage=1, features=("swap-optimizer",))
    roomy = own.hardware.replace(memory_gib=60)
    estimate = Estimator(roomy, "bf16").estimate(own.workload, swapped)
    # The four ranks' shards are the whole state: an fp32 weight and two moments.
    assert estimate.host_memory_gib == pytest.approx(12 * parameter_count(own.workload.model) / GIB)
    assert estimate.verdict == "fits"
    cramped = Estimator(roomy.replace(host_memory_gib=estimate.host_memory_gib), "bf16")
    assert cramped.estimate(own.workload, swapped).verdict == "unknown"
    assert list(cramped.fits(own.workload, Layouts.of([swapped, swapped.replace(features=())]))) == [
        False,
        True,
    ]
