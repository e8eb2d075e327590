"""Stages of a model that mixes kinds of layer, against brute force."""

import itertools

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import memory_parts
from raysearch.job import GIB, Experts, LayerKind, Layout
from raysearch.job.layouts import Layouts
from raysearch.search import listed_stages
from raysearch.search.cuts import even_cuts
from raysearch.search.savers import cheapest_fits
from raysearch.search.shortlist import family, shortlist
from raysearch.space.legal import Space
from tests.models import LLAMA_8B, large_job
from tests.search.test_shortlist import NO_SAVERS, everything
from tests.workload.test_description import costs_of

KINDS = {
    "*": LayerKind("attention", "none"),
    "w": LayerKind("window", "none"),
    "-": LayerKind("none", "dense"),
    "E": LayerKind("none", "experts"),
}
SIZES = LLAMA_8B.replace(
    vocab_size=32000, sliding_window=256, experts=Experts(count=4, topk=3, ffn_hidden_size=14336)
)


def hybrid(pattern):
    return SIZES.with_layers([KINDS[letter] for letter in pattern])


def space_with_memory(job, share):
    """Devices have this share of the least memory that a layout needs without recompute."""
    x = Space(job).layouts()
    needed = Estimator(job.hardware, "bf16").peak_high_bytes(job.workload, x.take(x.recompute == 0)).min()
    hardware = job.hardware.replace(memory_gib=share * needed / GIB, runtime_gib=0, fragmentation=0)
    return Estimator(hardware, "bf16"), Space(job.replace(hardware=hardware))


def every_split(layers, chunks):
    cuts = np.array([(0, *each, layers) for each in itertools.combinations(range(1, layers), chunks - 1)])
    return np.diff(cuts)


@pytest.mark.parametrize("seed", range(5))
def test_even_cuts_make_the_slowest_chunk_fastest(seed):
    layer_s = np.random.default_rng(seed).choice([1.0, 2.5, 7.0], 13)
    before_s = np.append(0, layer_s.cumsum())

    def slowest_s(sizes):
        return (np.diff(before_s[np.append(0, sizes.cumsum())]) + np.array([0.5, 0, 0, 0, 9])).max()

    found = np.diff(even_cuts(before_s, (0.5, 9), 5))
    assert found.min() > 0 and slowest_s(found) == min(map(slowest_s, every_split(13, 5)))


@pytest.mark.parametrize(
    ("pattern", "pp", "share"),
    [
        ("w-w-w-*-wwwwEEE-E*E-w-", 5, 0.7),
        ("EE*Ew-ww-www*-ww-wE", 5, 3),
        ("ww-wE*-ww-wE*-ww-wE", 6, 0.85),
    ],
)
def test_listed_stages_come_within_a_lists_penalty_of_the_best_split(pattern, pp, share):
    fix = dict.fromkeys(("tp", "cp", "ep", "vpp", "micro_batch_size"), (1,))
    fix |= NO_SAVERS | {"pp": (pp,), "zero_stage": (0,), "recompute": (0, 2)}
    job = large_job(hybrid(pattern), pp, 32, fix=fix)
    estimator, space = space_with_memory(job, share)
    leaders = shortlist(estimator, space, 3)
    sizes = every_split(len(pattern), pp)
    plain = Layouts.of([leaders[0].replace(first_stage_layers=None, last_stage_layers=None)])
    every = plain.take(0 * sizes[:, 0]).with_(language_layers=sizes, recompute_num_layers=0)

    def least_s(x):
        return estimator.step_times_s(job.workload, x, "simulated").min()

    best_s = least_s(cheapest_fits(estimator, space, every.times(recompute=(0, 2))))
    found = Layouts.of(listed_stages.with_listed_stages(estimator, space, leaders))
    assert least_s(found) <= best_s * 1.0051 < least_s(leaders)


@pytest.mark.parametrize(("pattern", "share"), [("w-wE*-w-", 1.5), ("EwEw*-ww", 0.9), ("w*w*w*w*E", 4)])
def test_the_search_finds_what_brute_force_finds(pattern, share, monkeypatch):
    # So that a small space is pruned as hard as a large one.
    monkeypatch.setattr("raysearch.search.shortlist._FIRST_ROWS", 4)
    monkeypatch.setattr("raysearch.search.shortlist._LEAST_BATCH", 40)
    job = large_job(hybrid(pattern), 4, 8, fix=NO_SAVERS | {"cp": (1,)})
    estimator, space = space_with_memory(job, share)
    x, by_family = everything(space), {}
    x = x.take(estimator.fits(job.workload, x))
    times_s = estimator.step_times_s(job.workload, x, "simulated")
    for row in np.argsort(times_s)[:2000]:
        by_family.setdefault(family(x[row]), times_s[row])
    found_s = estimator.step_times_s(job.workload, shortlist(estimator, space, 5), "simulated")
    np.testing.assert_allclose(found_s, list(by_family.values())[:5], rtol=0.0011)


def test_heavy_layers_in_early_chunks_are_in_flight_for_longer():
    def activations(pattern):
        costs = costs_of(large_job(hybrid(pattern)).workload, Layout(pp=2, vpp=2), "a100")
        return memory_parts(costs)[1:4, 0, 0].sum()

    # The first stage has the first and the third layer.
    assert activations("Eww-") > 1.2 * activations("wwE-")
