"""The schedules as dimensions: when they are offered, their flags, and the search's bounds."""

import random

import numpy as np
import pytest

from experiments import npu_memory
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import variables_for
from raysearch.inputs.layouts import own_layout
from raysearch.job import GIB
from raysearch.job.layouts import Layouts
from raysearch.job.stages import layers_by_chunk
from raysearch.report.overview import timed_step
from raysearch.search import shortlist as search
from raysearch.space.legal import Space
from tests import mindspeed
from tests.frameworks.test_legality import written
from tests.frameworks.test_rewrite import job_of
from tests.random_scripts import offered
from tests.search.test_shortlist import NO_SAVERS, everything

EXPERTS = (
    "--num-layers 8 --num-experts 8 --moe-router-topk 4 --moe-grouped-gemm --expert-model-parallel-size 2 "
    "--moe-token-dispatcher-type alltoall --untie-embeddings-and-output-weights"
)
OLD = f"{EXPERTS} --use-flash-attn --tokenizer-not-use-fast"
RECENT = f"{OLD} --moe-ffn-hidden-size 1024"
V = f"{RECENT} --pipeline-model-parallel-size 2 --schedules-method dualpipev --moe-fb-overlap"
A2A = f"{EXPERTS} --overlap-moe-expert-parallel-comm --delay-wgrad-compute"
WITHIN, PAIRS, DETACH = "moe_alltoall_overlap_comm", "moe_fb_overlap", "dualpipev_dw_detach"
SWITCHES = ("a2a_overlap", WITHIN, PAIRS, "dualpipev", DETACH)
SMALL = {"tp": (1,), "cp": (1,), "zero_stage": (1,), "fused_permute": (0,)}


def read(flags, **fix):
    request, job = job_of(flags)
    return request, job.replace(fix=SMALL | fix), own_layout(request, job)[0]


@pytest.mark.parametrize(
    ("flags", "tried"),
    [
        (EXPERTS, ()),
        (A2A, ("a2a_overlap",)),
        (OLD, ()),
        (RECENT, (WITHIN, PAIRS)),
        (f"{RECENT} --overlap-grad-reduce", (WITHIN,)),
        (f"{RECENT} --shared-expert-gate", ()),
        (f"{RECENT} --moe-token-dispatcher-type allgather", ()),
        (f"{RECENT} --moe-fb-overlap", SWITCHES[1:]),
    ],
)
def test_one_is_tried_only_where_the_script_shows_that_it_can_run(flags, tried):
    x = Space(read(flags)[1]).layouts()
    assert tuple(filter(x.may_have, SWITCHES)) == tried


@pytest.mark.parametrize("flags", [A2A, RECENT, f"{V} --noop-layers 7 --dualpipev-dw-detach"])
def test_their_flags_read_back(flags):
    request, job, own = read(flags)
    assert written(request, job, own).words == request.launch.args and not job.workload.stack.unmodelled
    for layout in offered(job, 24, random.Random(0)):
        args = written(request, job, layout)
        assert as_searched(args, job.workload, job.devices) == layout, args.words
        assert why_refused(args, job.workload, job.devices) is None, args.words
        assert args.has("delay-wgrad-compute") == bool(layout.setting("a2a_overlap"))


@pytest.mark.parametrize(("share", "dualpipev"), [(0.15, (0, 1)), (0.4, (1,)), (1, (1,))])
def test_the_search_finds_what_brute_force_finds(monkeypatch, share, dualpipev):
    monkeypatch.setattr(search, "_FIRST_ROWS", 4)
    monkeypatch.setattr(search, "_LEAST_BATCH", 40)
    _, job, _ = read(
        f"{V} --num-layers 12 --noop-layers 10,11", pp=(2, 4), ep=(4,), dualpipev=dualpipev, **NO_SAVERS
    )
    x = everything(space := Space(job))
    x, estimator = x.take(space.allows_split(x)), Estimator(job.hardware, "bf16")
    memory_gib = np.quantile(estimator.peak_high_bytes(job.workload, x), share) / GIB
    estimator = Estimator(job.hardware.replace(memory_gib=memory_gib, runtime_gib=0, fragmentation=0), "bf16")
    x = x.take(estimator.fits(job.workload, x))
    times_s, by_family = estimator.step_times_s(job.workload, x, "simulated"), {}
    for row in np.argsort(times_s)[:600]:
        by_family.setdefault(search.family(x[row]), times_s[row])
    found = search.shortlist(estimator, space, 30)
    assert found.may_have(PAIRS)
    found_s = estimator.step_times_s(job.workload, found, "simulated")
    np.testing.assert_allclose(found_s, list(by_family.values())[:30], rtol=0.0011)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (A2A, "a2a_overlap"),
        (f"{RECENT} --moe-fb-overlap", PAIRS),
        (f"{RECENT} --moe-alltoall-overlap-comm", WITHIN),
    ],
)
def test_an_overlap_hides_only_the_experts_traffic_and_not_for_free(flags, name):
    _, job, own = read(flags)
    estimator = Estimator(job.hardware, "bf16")
    on, off = (seconds_by_use(estimator, job.workload, x) for x in (own, own.with_settings({name: 0})))
    hidden_s = off["ep communication"] - on["ep communication"]
    slower_s = on["slowdown from overlap"] - off["slowdown from overlap"]
    assert hidden_s > 0 and slower_s == pytest.approx(hidden_s * job.hardware.overlap_cost, rel=0.15)
    assert on["compute"] == pytest.approx(off["compute"], rel=0.02) and sum(on.values()) < sum(off.values())


def test_a_lone_micro_batch_has_nothing_to_hide_behind():
    _, job, own = read(A2A)
    estimator, workload = Estimator(job.hardware, "bf16"), job.workload.replace(global_batch_size=own.dp)
    on, off = (estimator.estimate(workload, x) for x in (own, own.with_settings({"a2a_overlap": 0})))
    assert on.step_time_s == pytest.approx(off.step_time_s, rel=0.005)


def test_without_the_overlap_tp_gets_its_single_cuda_connection_back():
    request, _, own = read(A2A)
    on = own.replace(tp=2, dp=own.dp // 2)
    off = on.with_settings({"a2a_overlap": 0})
    launch = request.launch.replace(variables={"CUDA_DEVICE_MAX_CONNECTIONS": "32"})
    assert [variables_for(launch, x)["CUDA_DEVICE_MAX_CONNECTIONS"] for x in (on, off)] == ["32", "1"]


def test_dualpipevs_first_stage_has_both_ends_of_the_model():
    _, job, own = read(f"{V} --noop-layers 7")
    assert (own.vpp, layers_by_chunk(job.workload.model, own)) == (2, [2, 2, 2, 1])
    estimator = Estimator(job.hardware, "bf16")
    costs = estimator.costs(job.workload, Layouts.of([own]), all_stages=True)
    assert costs.counts[..., 0].tolist() == [[1, 0], [3, 4], [1, 0]]
    assert timed_step(estimator, job.workload, own, most_passes=1).shown_micro_batches == 4


@pytest.mark.parametrize(
    ("name", "case", "allocator_gib"),
    [
        ("dense", 0, 17.18),
        ("experts", 0, 15.78),
        ("experts", 1, 14.95),
        ("experts", 3, 16.73),
        ("latent", 0, 13.0),
        ("wide experts", 0, 32.7),
    ],
)
def test_the_first_stages_peak_is_that_of_torch_npus_allocator(tmp_path, name, case, allocator_gib):
    """From `python -m experiments.npu_memory schedules`."""
    *_, predicted_bytes = npu_memory.cases(mindspeed, f"schedules: {name}", tmp_path)[case]
    assert predicted_bytes / GIB == pytest.approx(allocator_gib, rel=0.03)
