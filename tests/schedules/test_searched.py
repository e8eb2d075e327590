"""The schedules as dimensions: when they are offered, their flags, and the search's bounds."""

import json
import random

import numpy as np
import pytest

from experiments import npu_memory
from raysearch import api
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use
from raysearch.frameworks.layers import real_layers
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import variables_for
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import read_request
from raysearch.job import GIB
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.job.stages import layers_by_chunk
from raysearch.report.overview import timed_step
from raysearch.search import shortlist as search
from raysearch.space.legal import Space
from raysearch.workload.features.dualpipev import Dualpipev
from tests import mindspeed
from tests.frameworks.test_legality import written
from tests.frameworks.test_rewrite import SHAPE, job_of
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
GATHERING = (
    f"{RECENT} --moe-token-dispatcher-type allgather --moe-permutation-async-comm --disable-bias-linear"
)
GREEDY = "--moe-router-load-balancing-type group_limited_greedy --moe-router-group-topk 1"
# No release before 0.18 has this flag, and none before 0.14 the other.
SINCE_18, SINCE_14 = f"{EXPERTS} --eval-global-batch-size 64", f"{EXPERTS} --overlap-moe-expert-parallel-comm"
MEGATRONS, GATHER = ("a2a_overlap", "delay_wgrad_compute"), "moe_allgather_overlap_comm"
WITHIN, PAIRS, DETACH = "moe_alltoall_overlap_comm", "moe_fb_overlap", "dualpipev_dw_detach"
SWITCHES = (*MEGATRONS, GATHER, WITHIN, PAIRS, "dualpipev", DETACH)
SMALL = {"tp": (1,), "cp": (1,), "zero_stage": (1,), "fused_permute": (0,)}


def read(flags, **fix):
    request, job = job_of(flags)
    return request, job.replace(fix=SMALL | fix), own_layout(request, job)[0]


@pytest.mark.parametrize(
    ("flags", "tried"),
    [
        (EXPERTS, ()),
        (A2A, MEGATRONS),
        (SINCE_14, MEGATRONS),
        (f"{SINCE_14} --overlap-grad-reduce", ("a2a_overlap",)),
        (f"{SINCE_18} --overlap-grad-reduce", MEGATRONS),
        (f"{SINCE_18} --moe-use-legacy-grouped-gemm", ("a2a_overlap",)),
        (f"{SINCE_18} --moe-shared-expert-overlap", ()),
        (f"{SINCE_18} --moe-token-dispatcher-type allgather", ()),
        (f"{SINCE_18} --recompute-method uniform", ()),
        (f"{SINCE_18} --sft", ()),
        (GATHERING, (GATHER,)),
        (f"{GATHERING} {GREEDY}", ()),
        (f"{RECENT} {GREEDY}", (WITHIN,)),
        (f"{RECENT} --use-global-aux-loss", ()),
        (OLD, ()),
        (RECENT, (WITHIN, PAIRS)),
        (f"{RECENT} --overlap-grad-reduce", (WITHIN,)),
        (f"{RECENT} --shared-expert-gate", ()),
        (f"{RECENT} --moe-token-dispatcher-type allgather", ()),
        (f"{RECENT} --moe-fb-overlap", SWITCHES[3:]),
    ],
)
def test_one_is_tried_only_where_the_script_shows_that_it_can_run(flags, tried):
    x = Space(read(flags)[1]).layouts()
    assert tuple(filter(x.may_have, SWITCHES)) == tried


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (f"{GATHERING} {GREEDY} --moe-allgather-overlap-comm", GATHER),
        (f"{RECENT} {GREEDY} --moe-fb-overlap", PAIRS),
        (f"{SINCE_14} --sft", "a2a_overlap"),
    ],
)
def test_one_stays_on_where_the_training_would_differ_without_it(flags, name):
    x = Space(read(flags)[1]).layouts()
    assert len(x) and x.column(name).all()


@pytest.mark.parametrize(
    ("minor", "forward_step", "fix", "tried"),
    [
        (16, "return_schedule_plan=False", {}, MEGATRONS),
        (16, "", {}, ()),
        (16, "", {"a2a_overlap": (0, 1)}, MEGATRONS),
        (13, "return_schedule_plan=False", {}, ()),
        (13, "", {"a2a_overlap": (0, 1)}, ()),
        (None, "", {"delay_wgrad_compute": (1,)}, MEGATRONS),
    ],
)
def test_megatrons_overlap_needs_a_release_and_an_entry_point(tmp_path, minor, forward_step, fix, tried):
    request, _ = read_request(script_in(tmp_path, minor, forward_step), {"fix": SMALL | fix})
    x = Space(job_to_plan(request, PRESETS["h100"], 16)).layouts()
    assert len(x) and tuple(filter(x.may_have, SWITCHES)) == tried


def script_in(folder, minor, forward_step="return_schedule_plan=False"):
    """Beside a checkout of this release."""
    if minor:
        (folder / "megatron" / "core").mkdir(parents=True)
        (folder / "megatron" / "core" / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\n")
    (folder / "train.py").write_text(f"def forward_step(data, model, {forward_step}): ...\n")
    (folder / "train.sh").write_text(
        "export CUDA_DEVICE_MAX_CONNECTIONS=1\n"
        f"torchrun --nproc_per_node 16 {folder}/train.py {SHAPE} {EXPERTS}\n"
    )
    return [str(folder / "train.sh")]


def test_best_sh_gets_the_overlap_with_its_connections_and_says_so(tmp_path):
    (script,), fix = script_in(tmp_path, 16), {"ep": 8, "tp": 2, "pp": 1, "cp": 1, "micro_batch_size": 1}
    result = api.plan(script, hardware="h100", fix=fix, top=1, work_dir=tmp_path / "work")
    best = (tmp_path / "work" / "best.sh").read_text()
    assert "--overlap-moe-expert-parallel-comm" in best and "CUDA_DEVICE_MAX_CONNECTIONS=32" in best
    assert any("torch 2.6" in note and "--fix a2a_overlap=0" in note for note in result.notes)


def test_a_stored_job_holds_the_delay_on_through_its_kept_features(tmp_path):
    _, job, _ = read(SINCE_14)
    stack = {"fused_kernels": True, "features": ["delay-wgrad-compute"]}
    fields = {"model": job.workload.model.model_dump(mode="json"), "stack": stack, "seq_length": 1024}
    (tmp_path / "job.json").write_text(json.dumps(fields | {"global_batch_size": 64}))
    request, _ = read_request([str(tmp_path / "job.json")], {"fix": SMALL})
    x = Space(job_to_plan(request, PRESETS["h100"], 16)).layouts()
    assert len(x) and all(x.column(name).all() for name in MEGATRONS)


@pytest.mark.parametrize(
    "flags",
    [
        *(A2A, SINCE_18, RECENT, f"{GATHERING} --moe-allgather-overlap-comm"),
        f"{V} --noop-layers 7 --dualpipev-dw-detach",
        f"{V} --num-layers 11 --account-for-loss-in-pipeline-split",
    ],
)
def test_their_flags_read_back(flags):
    request, job, own = read(flags)
    assert written(request, job, own).words == request.launch.args and not job.workload.stack.unmodelled
    for layout in offered(job, 24, random.Random(0)):
        args = written(request, job, layout)
        assert as_searched(args, job.workload, job.devices) == layout, args.words
        assert why_refused(args, job.workload, job.devices) is None, args.words
        assert len(real_layers(args)) == job.workload.model.num_layers


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--num-layers 11 --account-for-loss-in-pipeline-split", [2, 2, 2, 2]),
        ("--num-layers 10 --noop-layers 9", [2, 2, 2, 1]),
        ("--num-layers 8 --account-for-loss-in-pipeline-split", None),
        ("--num-layers 9", None),
    ],
)
def test_dualpipev_is_legal_where_megatrons_own_split_is_and_builds_equal_chunks(flags, sizes):
    request, job, own = read(f"{V} {flags}")
    args = Arguments(request.launch.args)
    assert (why_refused(args, job.workload, job.devices) is None) == bool(sizes)
    assert ("builds only 8 of" in (Dualpipev().note(args) or "")) == bool(sizes)
    assert not sizes or layers_by_chunk(job.workload.model, own) == sizes


_TWELVE = f"{V} --num-layers 12 --noop-layers 10,11"


@pytest.mark.parametrize(
    ("flags", "share", "fix", "name"),
    [
        (_TWELVE, 0.15, {"dualpipev": (0, 1)}, PAIRS),
        (_TWELVE, 0.4, {"dualpipev": (1,)}, PAIRS),
        (_TWELVE, 1, {"dualpipev": (1,)}, PAIRS),
        (SINCE_18, 0.6, {"pp": (1, 2)}, "delay_wgrad_compute"),
        (GATHERING, 0.3, {"pp": (1, 2)}, GATHER),
    ],
)
def test_the_search_finds_what_brute_force_finds(monkeypatch, flags, share, fix, name):
    monkeypatch.setattr(search, "_FIRST_ROWS", 4)
    monkeypatch.setattr(search, "_LEAST_BATCH", 40)
    _, job, _ = read(flags, **{"pp": (2, 4), "ep": (4,)} | fix | NO_SAVERS)
    x = everything(space := Space(job))
    x, estimator = x.take(space.allows_split(x)), Estimator(job.hardware, "bf16")
    memory_gib = np.quantile(estimator.peak_high_bytes(job.workload, x), share) / GIB
    estimator = Estimator(job.hardware.replace(memory_gib=memory_gib, runtime_gib=0, fragmentation=0), "bf16")
    x = x.take(estimator.fits(job.workload, x))
    times_s, by_family = estimator.step_times_s(job.workload, x, "simulated"), {}
    for row in np.argsort(times_s)[:600]:
        by_family.setdefault(search.family(x[row]), times_s[row])
    found = search.shortlist(estimator, space, 30)
    assert found.may_have(name)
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
    off = dict.fromkeys((name, "delay_wgrad_compute"), 0)
    on, off = (seconds_by_use(estimator, job.workload, x) for x in (own, own.with_settings(off)))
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
        ("gathered", 0, 3.78),
        ("gathered", 1, 3.81),
        ("wide experts", 0, 32.7),
    ],
)
def test_the_first_stages_peak_is_that_of_torch_npus_allocator(tmp_path, name, case, allocator_gib):
    """From `python -m experiments.npu_memory schedules`."""
    *_, predicted_bytes = npu_memory.cases(mindspeed, f"schedules: {name}", tmp_path)[case]
    assert predicted_bytes / GIB == pytest.approx(allocator_gib, rel=0.03)
