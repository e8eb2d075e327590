"""The search against brute force: every legal layout, with every split and count of recomputed layers."""

import random

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, FrameworkOptions
from raysearch.job.layout import DEGREES
from raysearch.job.layouts import FULL, Layouts
from raysearch.job.presets import PRESETS
from raysearch.job.stages import splits
from raysearch.journal.records import Measurement, RecordedRun, TrainingProbe
from raysearch.search import shortlist as search
from raysearch.search.shortlist import family, shortlist
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.legal import Space
from tests.models import DEEPSEEK, FUSED, GPT, LLAMA_8B, QWEN_VL, SETUP, job, large_job, workload

NO_SAVERS = dict.fromkeys(CHOSEN_TO_FIT, (0,))
SIZES = {"hidden_size": 2048, "num_attention_heads": 16, "ffn_hidden_size": 8192, "vocab_size": 64000}
EXPERTS = {"count": 8, "topk": 2, "ffn_hidden_size": 2048, "leading_dense_layers": 2}
VISION = QWEN_VL.vision.replace(hidden_size=1024, ffn_hidden_size=4096, images={"tokens_per_tile": 512})
MODELS = [
    LLAMA_8B.replace(**SIZES),
    GPT.replace(**SIZES, learned_positions=2048),
    DEEPSEEK.replace(**SIZES, experts=EXPERTS, mtp_layers=1),
    QWEN_VL.replace(**SIZES, vision=VISION),
    QWEN_VL.replace(**SIZES, vision=VISION, frozen=("encoder",)),
]
OPTIONS = [
    FUSED,
    FrameworkOptions(),
    FrameworkOptions(fused_kernels=True, flash_attention=False, dropout=True),
]


def everything(space):
    x, layers, found = space.layouts(), space.job.workload.model.num_layers, []
    for own in map(x.take, x.groups("encoder_pp", "pp", "vpp")):
        if space.job.workload.model.vision:
            options = search._splits_of(space.job, own.take([0])).columns
            lists = {
                name: np.tile(options[name], (len(own), 1)) for name in ("encoder_layers", "language_layers")
            }
            own = own.take(np.arange(len(own)).repeat(len(options["pp"]))).with_(**lists)
        else:
            first, last = splits(layers, int(own.pp[0]), int(own.vpp[0])).T
            own = own.times(first_stage_layers=first, last_stage_layers=last)
        found += [own, own.take(own.recompute == FULL).times(recompute_num_layers=range(1, layers))]
    return Layouts.joined(found)


def drawn(seed):
    """A small job, and an estimator that every other seed fits to made-up runs. About a third of it fits."""
    draw = random.Random(seed)
    model = MODELS[seed % len(MODELS)].replace(num_layers=draw.randint(4, 9))
    devices = 4 if model.vision else draw.choice([4, 6, 8])
    work = workload(model, 2048, devices * draw.choice([1, 2, 6]), "bf16", stack=draw.choice(OPTIONS))
    own = job(
        work,
        devices,
        draw.choice(["a100", "ascend-910b", "h100", "cpu"]),
        fix={"cp": (1, 2)[: 2 - bool(model.vision)]} | NO_SAVERS,
    )
    x, prior = Space(own).layouts(), Estimator(own.hardware, "bf16")
    needed_gib = np.quantile(prior.peak_high_bytes(work, x), draw.uniform(0.02, 0.5)) * 1.05 / GIB
    own = own.replace(
        hardware=own.hardware.replace(memory_gib=needed_gib + own.hardware.runtime_gib, devices_per_node=4)
    )
    runs = []
    for layout in (x[draw.randrange(len(x))] for _ in range(6 * (seed % 2))):
        estimate, probe = (
            prior.estimate(work, layout),
            TrainingProbe(workload=work, layout=layout, devices_per_node=4),
        )
        outcome = RecordedRun(
            step_time_s=estimate.step_time_s * draw.uniform(0.7, 1.5),
            peak_allocated_gib=estimate.peak_allocated_gib * draw.uniform(0.95, 1.05),
        )
        runs.append(Measurement(setup=SETUP, probe=probe, outcome=outcome))
    return own, runs


def best_times_s(own, runs, count):
    estimator = Estimator(own.hardware, "bf16", runs)
    return estimator.step_times_s(own.workload, shortlist(estimator, Space(own), count), "simulated")


@pytest.fixture
def in_small_steps(monkeypatch):
    """So that a small space is pruned as hard as a large one."""
    monkeypatch.setattr(search, "_FIRST_ROWS", 4)
    monkeypatch.setattr(search, "_LEAST_BATCH", 40)


@pytest.mark.parametrize("seed", range(10))
def test_the_search_finds_what_brute_force_finds(seed, in_small_steps):
    own, runs = drawn(seed)
    estimator, x = Estimator(own.hardware, "bf16", runs), everything(Space(own))
    x = x.take(estimator.fits(own.workload, x))
    times_s, by_family = estimator.step_times_s(own.workload, x, "simulated"), {}
    for row in np.argsort(times_s):
        by_family.setdefault(family(x[row]), times_s[row])
        if len(by_family) == 5:
            break
    # An uneven split has to gain 0.1%.
    np.testing.assert_allclose(best_times_s(own, runs, 5), list(by_family.values()), rtol=0.0011)


@pytest.mark.parametrize("seed", range(15, 20))
def test_folding_leaves_out_just_the_variants_that_save_too_little_memory(seed, in_small_steps):
    own, runs = drawn(seed)
    estimator, space, expected = Estimator(own.hardware, "bf16", runs), Space(own), []
    every, leanest = shortlist(estimator, space, 150), {}
    for layout, peak in zip(every, estimator.peak_ranges(own.workload, every).T, strict=True):
        config = tuple(getattr(layout, name) for name in DEGREES)
        parts = {config: 1, (config, layout.vpp, layout.micro_batch_size): 0.9}
        expected += (
            [layout]
            if all(all(peak < part * leanest.get(key, np.inf)) for key, part in parts.items())
            else []
        )
        leanest |= {key: np.minimum(peak, leanest.get(key, np.inf)) for key in parts}
    assert list(shortlist(estimator, space, 6, fold=True)) == expected[:6] != list(every)[:6]
    assert next(iter(shortlist(estimator, space, 6, without=[every[0]], fold=True))) == every[1]


@pytest.mark.parametrize("seed", range(10, 15))
def test_no_narrower_search_finds_a_faster_winner(seed, in_small_steps):
    (own, runs), draw = drawn(seed), random.Random(seed)
    (best_s,), x = best_times_s(own, runs, 1), Space(own).layouts()
    assert best_times_s(own, runs, 30).min() >= 0.995 * best_s
    narrower = [own.replace(hardware=own.hardware.replace(memory_gib=own.hardware.memory_gib * 0.9))]
    for name in ("recompute", *draw.sample(["tp", "pp", "vpp", "micro_batch_size", "zero_stage"], 2)):
        value = FULL if name == "recompute" else int(draw.choice(x.column(name)))
        narrower.append(own.replace(fix=own.fix | {name: (value,)}))
    for each in narrower:
        assert best_times_s(each, runs, 1).min(initial=np.inf) >= 0.995 * best_s, each.fix


def test_a_pipeline_with_too_many_splits_to_list_gets_nearly_the_best(monkeypatch):
    own, runs = drawn(8)
    own = own.replace(fix={"pp": (4,), "encoder_pp": (0,)})
    listed_s = best_times_s(own, runs, 5)
    monkeypatch.setattr(search, "_MOST_LISTED_SPLITS", 0)
    np.testing.assert_allclose(best_times_s(own, runs, 5), listed_s, rtol=0.005)


def test_qwen3_30b_in_32_gib_gets_the_few_recomputed_layers_that_make_a_faster_layout_fit():
    sizes = {
        "num_layers": 48,
        "hidden_size": 2048,
        "num_query_groups": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    }
    model = LLAMA_8B.replace(**sizes, qk_norm=True, experts={"count": 128, "topk": 8, "ffn_hidden_size": 768})
    own = large_job(model, devices=32, global_batch_size=128).replace(
        hardware=PRESETS["a100"].replace(memory_gib=32), fix=NO_SAVERS
    )
    narrow = own.replace(
        fix={"tp": (4,), "pp": (4,), "vpp": (1,), "micro_batch_size": (2,), "recompute": (FULL,)} | NO_SAVERS
    )
    (found,) = shortlist(Estimator(own.hardware, "bf16"), Space(narrow), 1)
    assert 1 <= found.recompute_num_layers < 12
    assert best_times_s(own, [], 1) <= best_times_s(narrow, [], 1)
