"""Flags to layouts and back, in both dialects, and what a trial leaves out."""

import random

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.own_layout import as_searched
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.shape import model_fields
from raysearch.frameworks.trial_args import for_a_trial
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.presets import PRESETS
from raysearch.search.shortlist import shortlist
from raysearch.space.legal import Space

SHAPE = (
    "--hidden-size 1024 --num-attention-heads 16 --swiglu --bf16 --position-embedding-type rope "
    "--vocab-size 32000 --seq-length 1024 --global-batch-size 64 --never-heard-of a b"
)
EXPERTS = "--num-experts 8 --moe-token-dispatcher-type alltoall --disable-bias-linear"
PP4 = "--pipeline-model-parallel-size 4"
CASES = {
    "megatron": f"--num-layers 22 {PP4} --decoder-first-pipeline-num-layers 6 "
    "--decoder-last-pipeline-num-layers 4",
    "megatron layout": f"--num-layers 14 {PP4} --pipeline-model-parallel-layout Et|(tt|)*6tL {EXPERTS} "
    "--moe-layer-freq [0]*2+[1]*12 --moe-permute-fusion",
    "layer list": f"--num-layers 22 {PP4} --num-layer-list 5,6,6,5 --use-flash-attn --sequence-parallel "
    "--tensor-model-parallel-size 2 --use-ascend-mc2 --context-parallel-size 2 "
    "--context-parallel-algo ulysses_cp_algo",
    "no-ops": f"--num-layers 24 {PP4} --noop-layers 0,23 --num-layers-per-virtual-pipeline-stage 3 "
    "--use-flash-attn "
    f"{EXPERTS} --first-k-dense-replace 2 --use-fused-moe-token-permute-and-unpermute",
}


def job_of(flags):
    request, _ = read_request(f"torchrun --nproc_per_node 16 pretrain_gpt.py {SHAPE} {flags}".split(), {})
    return request, job_to_plan(request, PRESETS["a100"], 16)


@pytest.mark.parametrize(
    ("name", "framework", "layers", "layout"),
    [
        ("megatron", "megatron", 22, "dp=4 pp=4 mbs=1 ends=6,4"),
        ("megatron layout", "megatron", 14, "dp=4 pp=4 vpp=2 mbs=1 fused-permute ends=1,1"),
        ("layer list", "mindspeed", 22, "tp=2 pp=4 cp=2 mbs=1 ulysses sp tp-overlap ends=5,5"),
        ("no-ops", "mindspeed", 22, "dp=4 pp=4 vpp=2 mbs=1 fused-permute ends=2,2"),
    ],
)
def test_the_scripts_own_layout_is_read_and_gives_back_its_own_flags(name, framework, layers, layout):
    request, job = job_of(CASES[name])
    own, _ = own_layout(request, job)
    assert (job.framework, job.workload.model.num_layers, str(own)) == (framework, layers, layout)
    assert args_for(request.launch, framework, job.workload, own) == list(request.launch.args)


@pytest.mark.parametrize("name", CASES)
def test_any_layout_reads_back_as_itself_with_the_same_model(name):
    request, job = job_of(CASES[name])
    layouts, estimator = Space(job).layouts(), Estimator(job.hardware, "bf16")
    sample = [layouts[row] for row in random.Random(0).sample(range(len(layouts)), 150)]
    for layout in sample + list(shortlist(estimator, Space(job), 20)):
        args = Arguments(args_for(request.launch, job.framework, job.workload, layout))
        assert as_searched(args, job.workload, 16) == layout, args.words
        assert model_fields(args) == model_fields(Arguments(request.launch.args))
        assert args.values("never-heard-of") == ("a", "b") and args.number("global-batch-size") == 64


@pytest.mark.parametrize("name", CASES)
def test_a_shortened_model_has_only_layers_like_the_last(name):
    request, job = job_of(CASES[name])
    workload = job.workload.replace(model=job.workload.model.shortened(2))
    args = Arguments(args_for(request.launch, job.framework, workload, Layout(pp=2)))
    assert job.workload.model.replace(**model_fields(args)) == workload.model and as_searched(
        args, workload, 2
    ) == Layout(pp=2)


def test_flags_that_stay_limit_the_search():
    _, job = job_of(
        "--num-layers 8 --use-distributed-optimizer --use-precision-aware-optimizer "
        "--rampup-batch-size 16 16 1000"
    )
    layouts = list(Space(job).layouts())
    assert layouts and all(x.zero_stage or x.dp * x.cp == 1 for x in layouts)
    assert all(16 % (x.dp * x.micro_batch_size) == 0 for x in layouts)


@pytest.mark.parametrize(
    ("flags", "methods"),
    [
        ("--context-parallel-size 2", {"ring", "ulysses"}),
        ("--window-size 128,0", set()),
        ("--window-size 128,0 --context-parallel-size 2 --cp-comm-type a2a", {"ulysses"}),
        (
            "--position-embedding-type alibi --use-flash-attn --context-parallel-size 2 "
            "--context-parallel-algo megatron_cp_algo",
            {"ring"},
        ),
    ],
)
def test_a_window_or_alibi_keeps_the_scripts_kind_of_context_parallelism(flags, methods):
    _, job = job_of(f"--num-layers 2 {flags}")
    assert {x.cp_method for x in Space(job).layouts()} == {None, *methods}


def test_a_trial_saves_loads_converts_and_reports_nothing():
    harmful = (
        "--save a --save-interval 9 --load a --pretrained-checkpoint a --enable-hf2mg-convert "
        "--mg-save-dir a "
        "--dataloader-save a --non-persistent-ckpt-type local --lora-load a --async-save --tensorboard-dir a "
        "--log-timers-to-tensorboard --wandb-project a --use-wandb --profile --profile-save-path a "
        "--log-progress --adlr-autoresume --rampup-batch-size 1 1 9 --data-path 1 a 2 b --data-cache-path a"
    )
    kept = "--lr 1e-4 --moe-router-load-balancing-type none --checkpoint-activations --global-batch-size 8"
    args = for_a_trial(Arguments(f"{kept} --train-samples 9000 {harmful}".split()), 6, real_data=False)
    short = (
        "--train-samples 56 --exit-interval 6 --log-interval 1 --lr-decay-samples 9000 "
        "--mock-data --split 1,0,0"
    )
    assert " ".join(args.words) == f"{kept} {short}"
    assert for_a_trial(Arguments(harmful.split()), 6, real_data=True).values("data-path") == (
        "1",
        "a",
        "2",
        "b",
    )


@pytest.mark.parametrize(
    "needs_its_format",
    ["--use-megatron-fsdp --ckpt-format fsdp_dtensor", "--use-legacy-models --ckpt-format=torch"],
)
def test_a_trial_keeps_the_checkpoint_format_and_nothing_that_uses_it(needs_its_format):
    uses = "--save a --load a --ckpt-step 9 --ckpt-convert-format torch --moe-use-upcycling"
    args = for_a_trial(Arguments(f"{needs_its_format} {uses}".split()), 6, real_data=False)
    assert " ".join(args.words) == f"{needs_its_format} --exit-interval 6 --log-interval 1"


@pytest.mark.parametrize(("method", "overlaps"), [("ring", True), ("ulysses", False)])
def test_mindspeeds_ring_gets_send_receive_overlap(method, overlaps):
    request, job = job_of(CASES["layer list"])
    words = args_for(request.launch, job.framework, job.workload, Layout(dp=4, cp=4, cp_method=method))
    assert ("--use-cp-send-recv-overlap" in words) == overlaps


def test_a_ring_without_that_overlap_gets_it_in_every_layout_but_the_scripts_own():
    request, job = job_of(CASES["layer list"].replace("ulysses_cp_algo", "megatron_cp_algo"))
    own, _ = own_layout(request, job)
    assert args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)
    other = args_for(request.launch, job.framework, job.workload, own.replace(micro_batch_size=2))
    assert "--use-cp-send-recv-overlap" in other


BLOCK = "--recompute-granularity full --recompute-method block --recompute-num-layers"


@pytest.mark.parametrize(("noops", "recomputed"), [("0,23", (1, 2, 2, 2, 2, 2, 2, 2)), ("2,23", ())])
def test_a_leading_no_op_layer_uses_up_a_recompute(noops, recomputed):
    flags = f"--num-layers 24 {PP4} --num-layers-per-virtual-pipeline-stage 3 --noop-layers {noops} {BLOCK} 2"
    request, job = job_of(flags)
    own, notes = own_layout(request, job)
    assert (own.recompute_num_layers, own.recomputed_layers, notes) == (2, recomputed, ())
    assert args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)


def test_a_layout_that_recomputes_some_layers_moves_the_no_ops_out_of_their_way():
    request, job = job_of(CASES["no-ops"])
    own, _ = own_layout(request, job)
    layout = own.replace(recompute="full", recompute_num_layers=1)
    args = Arguments(args_for(request.launch, job.framework, job.workload, layout))
    assert args.text("noop-layers") == "2,23" and as_searched(args, job.workload, 16) == layout
