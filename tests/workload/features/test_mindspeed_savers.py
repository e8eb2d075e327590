"""MindSpeed's savers together: how they are read, written and limited."""

import random

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import FULL, Layouts
from raysearch.job.presets import PRESETS
from raysearch.space.legal import Space
from raysearch.space.limits import broken_limits, within_limits
from raysearch.space.rules import RULES, why_illegal
from raysearch.workload.features import LAYER_COUNTS
from tests import mindspeed

BLOCK = "--recompute-granularity full --recompute-method block --recompute-num-layers"
UNIFORM = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
ACTIVATION = "--recompute-activation-function"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4"
EXPERTS = f"{mindspeed.EXPERTS} --moe-token-dispatcher-type alltoall --expert-model-parallel-size 2"
OVERLAPPED = f"{EXPERTS} --moe-alltoall-overlap-comm"
OF_STATE = {"reuse_fp32_param", "swap_optimizer"}
OF_LAYERS = {"recompute_activation_function", "recompute_norm", "swap_attention"}


def read(folder, flags):
    """The script's launch, its job and its layout."""
    text = mindspeed.script("--num-layers 16").replace("--nproc_per_node 2", "--nproc_per_node 8")
    (folder / "train.sh").write_text(text.replace(" | tee", f" {flags} | tee"))
    request, _ = read_request([str(folder / "train.sh")], {})
    job = job_to_plan(request, PRESETS["ascend-910b"], 8)
    return request.launch, job, as_searched(Arguments(request.launch.args), job.workload, 8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--swap-attention", "swap-attention"),
        (f"--swap-attention {UNIFORM}", "swap-attention=2"),
        (f"--swap-attention {BLOCK} 3", "swap-attention-num-layers=3 swap-attention=2"),
        ("--swap-attention --recompute-num-layers 3", "swap-attention-mlp-layers=3 swap-attention=2"),
        ("--swap-optimizer --swap-optimizer-times 4 --use-distributed-optimizer", "swap-optimizer"),
        ("--recompute-norm --recompute-norm-num-layers 0", ""),
        ("--recompute-norm-num-layers 2", ""),
        (
            f"{INTERLEAVED} --recompute-norm --recompute-norm-num-layers 4 "
            "--enable-recompute-layers-per-pp-rank",
            "recompute-norm recompute-norm-num-layers=2",
        ),
        (f"{INTERLEAVED} {BLOCK} 4 --recompute-in-advance", "recompute-in-advance"),
        (f"{OVERLAPPED} --moe-zero-memory disable", ""),
        (f"{OVERLAPPED} --moe-zero-memory level0 --moe-zero-memory-num-layers 2", "moe-zero-memory"),
        (
            f"{OVERLAPPED} {INTERLEAVED} {BLOCK} 1 --moe-zero-memory level1 --moe-zero-memory-num-layers 6",
            "moe-zero-memory-num-layers=2 moe-zero-memory=2",
        ),
    ],
)
def test_a_scripts_savers_are_read_and_its_flags_stay(tmp_path, flags, words):
    launch, job, own = read(tmp_path, flags)
    assert " ".join(own.with_settings({"moe_alltoall_overlap_comm": 0}).features) == words
    assert (own.recompute == "full") == ("granularity" in flags and "swap" not in flags)
    assert why_refused(Arguments(launch.args), job.workload, 8) is None
    assert args_for(launch, job.framework, job.workload, own) == list(launch.args)
    assert not job.workload.stack.unmodelled


@pytest.mark.parametrize(
    "flags",
    [
        "",
        f"--swap-attention {BLOCK} 2 {ACTIVATION} --swap-optimizer --use-distributed-optimizer",
        f"{INTERLEAVED} {BLOCK} 2 --recompute-in-advance --enable-recompute-layers-per-pp-rank "
        f"{ACTIVATION} {ACTIVATION}-num-layers 2 --recompute-norm-num-layers 1 --reuse-fp32-param",
        f"{OVERLAPPED} --moe-zero-memory level1 --moe-zero-memory-num-layers 2",
    ],
    ids=["none", "swaps", "counts", "zero memory"],
)
def test_any_legal_savers_read_back_from_flags_that_mindspeed_takes(tmp_path, flags):
    launch, job, _ = read(tmp_path, flags)
    space, draw = Space(job), np.random.default_rng(0)
    x = space.take(draw.integers(space.count, size=6000))
    x = x.with_(**space.saver_sets.take(draw.integers(len(space.saver_sets), size=len(x))).columns)
    has_room = 16 // (x.pp * x.vpp) > 2
    counts = {
        c.name: draw.integers(2, size=len(x)) * (x.column(c.of) > c.otherwise) * has_room
        for c in LAYER_COUNTS
    }
    x = x.with_(
        **counts, recompute_num_layers=draw.integers(2, size=len(x)) * (x.recompute == FULL) * has_room
    )
    legal = [
        each for each in x.take(keeps_to(RULES, job.workload, x) & within_limits(job, x)) if each.features
    ]
    for layout in random.Random(0).sample(legal, 40):
        args = Arguments(args_for(launch, job.framework, job.workload, layout))
        assert as_searched(args, job.workload, 8) == layout, f"{layout}: {args.words}"
        assert why_refused(args, job.workload, 8) is None, args.words
        assert args.has("moe-alltoall-overlap-comm") or not args.has("moe-zero-memory")
        bare = Arguments(
            ["--num-layers", "16", "--num-experts", "8"][: 4 if job.workload.model.experts else 2]
        )
        bare = Arguments([*bare.words, *framework_args(job.framework, job.workload, layout)])
        assert as_searched(bare, job.workload, 8) == layout, bare.words


@pytest.mark.parametrize(
    ("flags", "withheld"),
    [
        ("", set()),
        ("--load ./old --no-load-optim", set()),
        ("--load ./old --use-distributed-optimizer", {"reuse_fp32_param"}),
        ("--load ./old", OF_STATE),
        ("--ckpt-format torch_dist", OF_STATE),
        ("--optimizer-selection fused_ema_adamw", OF_STATE),
        ("--disable-gloo-group", {"swap_optimizer"}),
        ("--enable-high-availability", {*OF_STATE, "swap_attention"}),
        ("--use-custom-fsdp --use-distributed-optimizer", {*OF_STATE, "swap_attention"}),
        ("--lora-target-modules linear_qkv", OF_STATE | OF_LAYERS),
        ("--spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec", OF_LAYERS),
        ("--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec", set()),
        ("--scale-depth 1.4", {"recompute_norm"}),
        ("--mtp-num-layers 1", {"recompute_norm", "swap_attention"}),
        ("--mtp-num-layers 1 --recompute-norm", {"swap_attention"}),
        ("--geglu", {"recompute_activation_function"}),
    ],
)
def test_a_saver_is_not_added_where_it_would_fail_or_change_the_training(tmp_path, flags, withheld):
    _, job, _ = read(tmp_path, flags)
    assert set(Space(job).saver_sets.columns) == (OF_STATE | OF_LAYERS) - withheld


def test_a_loaded_optimizer_state_keeps_the_reuse_of_fp32_parameters(tmp_path):
    _, job, _ = read(tmp_path, "--load ./old --reuse-fp32-param --use-distributed-optimizer")
    assert Space(job).saver_sets.column("reuse_fp32_param").all()


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        ("", {"swap_optimizer": 1}, "needs ZeRO-1"),
        ("", {"swap_optimizer": 1, "zero_stage": 1, "reuse_fp32_param": 1}, "excludes reuse"),
        ("", {"swap_attention": 1, "recompute": "full"}, "excludes full recompute"),
        ("", {"swap_attention": 1, "recompute_norm": 1}, "beside swapped attention"),
        ("", {"recompute_in_advance": 1, "recompute": "full"}, "needs interleaving"),
        (
            "",
            {"pp": 2, "dp": 2, "first_stage_layers": 9, "last_stage_layers": 7, "recompute_norm": 1}
            | {"recompute": "full", "recompute_num_layers": 2},
            "uneven stages",
        ),
        (EXPERTS, {"moe_zero_memory": 1}, "needs moe_alltoall_overlap_comm"),
        (OVERLAPPED, {"moe_zero_memory": 1, "ep": 1}, "needs ep above 1"),
        (OVERLAPPED, {"moe_zero_memory": 2, "ep": 8, "etp": 1}, "one expert a rank"),
    ],
)
def test_what_mindspeed_cannot_run_has_a_reason(tmp_path, flags, settings, reason):
    _, job, own = read(tmp_path, flags)
    layout = own.with_settings(settings)
    limits = [limit.because for limit in broken_limits(job.limits, job.workload, layout)]
    assert reason in (why_illegal(job.workload, layout) or limits[0])


@pytest.mark.parametrize("flags", ["", f"{OVERLAPPED} --n-shared-experts 1"], ids=["dense", "experts"])
def test_no_saver_shortens_a_step_or_keeps_more_beside_any_others(tmp_path, flags):
    _, job, own = read(tmp_path, flags)
    x, estimator = Layouts.of([own.replace(zero_stage=1)]), Estimator(job.hardware, "bf16")
    sizes = dict.fromkeys(OF_STATE | OF_LAYERS, 2) | {"swap_attention": 3, "moe_zero_memory": 3}
    for name, size in sizes.items():
        x = x.times(**{name: range(size)})
    seconds = estimator.step_times_s(job.workload, x, "simulated").reshape(*sizes.values())
    saved = estimator.costs(job.workload, x).footprints.saved_bytes.sum(0).reshape(*sizes.values())
    for axis, name in enumerate(sizes):
        assert np.diff(seconds, axis=axis).min() > -1e-9 and np.diff(saved, axis=axis).max() < 1, name


def test_a_swapped_optimizer_gets_zeros_flag_with_nothing_to_shard(tmp_path):
    launch, job, _ = read(tmp_path, "")
    layout = Layout(tp=4, pp=2, features=("swap-optimizer",))
    written = args_for(launch, job.framework, job.workload, layout)
    for args in (written, framework_args(job.framework, job.workload, layout)):
        assert {"--swap-optimizer", "--use-distributed-optimizer"} <= set(args)


WIDE = (
    "--num-layers 10 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8"
)
SPARSE = (
    f"{mindspeed.EXPERTS} --num-layers 6 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 "
    "--qk-layernorm --num-experts 32 --moe-router-topk 8 --expert-model-parallel-size 4 --fix-router"
)


@pytest.mark.parametrize(
    ("flags", "allocator_gib"),
    [
        (f"{WIDE} --swap-attention --reuse-fp32-param", 18.93),
        (f"{WIDE} --swap-attention {BLOCK} 2 {ACTIVATION}", 17.17),
        (f"{SPARSE} --swap-attention {ACTIVATION}", 7.73),
        (f"{SPARSE} --moe-alltoall-overlap-comm --moe-zero-memory level0", 7.97),
    ],
    ids=["swap", "swap by block", "swap beside experts", "level0"],
)
def test_the_first_stages_peak_is_that_of_torch_npus_allocator(tmp_path, flags, allocator_gib):
    shared = (
        "--vocab-size 31999 --seq-length 8192 --max-position-embeddings 8192 --global-batch-size 32 "
        "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --use-distributed-optimizer"
    )
    _, job, own = read(tmp_path, f"{flags} {shared}")
    estimator = Estimator(job.hardware, "bf16")
    peaks, *_ = estimator.peaks(estimator.costs(job.workload, Layouts.of([own]), all_stages=True))
    assert peaks[0, 0] / 2**30 == pytest.approx(allocator_gib, rel=0.03)
