"""Under every layout that is offered, each layer stays the kind that it is."""

import random
from functools import cache

import pytest

from raysearch import api
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.limits import limits
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.secrets import shown_arguments
from raysearch.frameworks.shape import model_fields
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import read_request
from raysearch.job import Job, Layout, Model, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.presets import PRESETS
from raysearch.job.stages import with_recomputed, with_sizes
from raysearch.space.legal import Space
from raysearch.space.limits import broken_limits
from raysearch.space.rules import why_illegal
from tests.frameworks.layer_scripts import COMMON, EXPERTS, HYBRID_SPEC, LLM, PP, SMALL, TINY, request_of


@cache
def job_of(name):
    request = request_of(SMALL[name])
    return request, job_to_plan(request, PRESETS["a100"], 16)


def random_splits(layers, count):
    """With uneven chunks, and some with their own recompute in each."""
    draw = random.Random(0)
    for _ in range(count):
        pp, vpp = draw.choice([(2, 1), (2, 1), (4, 1), (4, 1), (2, 2), (2, 3), (4, 2)])
        sizes = [layers // (pp * vpp)] * (pp * vpp)
        sizes[draw.randrange(pp * vpp)] += layers - sum(sizes)
        for _ in range(draw.randrange(3)):
            giver, taker = draw.sample(range(pp * vpp), 2)
            moved = draw.randrange(sizes[giver])
            sizes[giver], sizes[taker] = sizes[giver] - moved, sizes[taker] + moved
        layout = with_sizes(Layout(dp=16 // pp, pp=pp, vpp=vpp), sizes)
        yield (
            with_recomputed(layout, sizes, [draw.randint(0, 1) for _ in sizes])
            if draw.random() < 0.2
            else layout
        )


def is_offered(job, layout):
    return not (broken_limits(job.limits, job.workload, layout) or why_illegal(job.workload, layout))


@pytest.mark.parametrize("name", SMALL)
def test_any_layout_reads_back_as_itself_with_the_same_layers(name):
    request, job = job_of(name)
    own, _ = own_layout(request, job)
    assert args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)
    space = Space(job).layouts()
    rows, _ = space.distinct("pp", "vpp")
    layouts = [space[int(row)] for row in [*rows, *random.Random(0).sample(range(len(space)), 5)]]
    layouts += [x for x in random_splits(job.workload.model.num_layers, 30) if is_offered(job, x)]
    assert any(x.pp > 1 for x in layouts)
    for layout in layouts:
        args = Arguments(args_for(request.launch, job.framework, job.workload, layout))
        assert as_searched(args, job.workload, 16) == layout, args.words
        assert job.workload.model.replace(**model_fields(args)) == job.workload.model
        assert why_refused(args, job.workload, 16) is None


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("layers", "pp"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 2)])
def test_a_proxy_runs_flags_give_the_shortened_model(name, layers, pp):
    request, job = job_of(name)
    short = job.workload.replace(model=job.workload.model.shortened(layers))
    args = Arguments(args_for(request.launch, job.framework, short, Layout(pp=pp)))
    written = short.model.replace(**model_fields(args))
    if name == "alternating on MindSpeed-LLM":
        assert sorted(written.layer_kinds) == sorted(short.model.layer_kinds)
    else:
        assert written == short.model
    assert as_searched(args, short, pp) == Layout(pp=pp)


def staged(*sizes, pp=None):
    pp = pp or len(sizes)
    return with_sizes(Layout(dp=16 // pp, pp=pp, vpp=len(sizes) // pp), sizes)


@pytest.mark.parametrize(
    ("name", "layout", "reason"),
    [
        ("interval", staged(8, 16), None),
        ("interval", staged(11, 13), "repeats every 4"),
        ("interval", staged(6, 6, 6, 6, pp=2), None),
        ("gemma", staged(6, 7, 7, 6, pp=2), "repeats every 2"),
        ("gemma", staged(7, 7, 7, 5, pp=2), None),
        ("interval with no-ops", staged(11, 11), "keeps pp as it is"),
        ("leading dense", staged(2, 20), "would turn the rest into experts"),
        ("leading dense", staged(3, 19), None),
        ("glm", staged(10, 12), None),
        ("glm", staged(11, 11), "start with a layer that has one"),
        ("mamba on MindSpeed-LLM", staged(9, 11), "equal stages"),
        ("old pattern", staged(3, 3, 3, 3, pp=2), "not interleaved"),
        ("old pattern", Layout(dp=16, recompute="full"), "may ignore full recompute"),
        ("bars", staged(3, 9, 4, 6, pp=2), None),
        ("interval", Layout(dp=8, tp=2), "tp=1"),
        ("delta net", Layout(dp=8, cp=2, cp_method="ulysses"), "cp=1"),
    ],
    ids=str,
)
def test_a_layout_that_would_train_another_model_is_ruled_out(name, layout, reason):
    _, job = job_of(name)
    reasons = [limit.because for limit in broken_limits(job.limits, job.workload, layout)]
    assert any(reason in each for each in reasons) if reason else not reasons, reasons


@pytest.mark.slow
@pytest.mark.parametrize("name", ["interval", "gemma", "glm", "leading dense", "ratios"])
def test_the_stages_that_the_search_balances_keep_the_layers(name):
    request, job = job_of(name)
    command = ["torchrun", "--nproc_per_node", "16", "pretrain_gpt.py", *request.launch.args]
    result = api.plan(command, hardware="a100", fix={"pp": [2, 4], "tp": 1, "micro_batch_size": 1}, top=10)
    assert result.candidates
    for candidate in result.candidates:
        args = Arguments(args_for(request.launch, job.framework, job.workload, candidate.layout))
        assert job.workload.model.replace(**model_fields(args)) == job.workload.model
        assert why_refused(args, job.workload, 16) is None


def test_a_layout_that_no_flags_can_keep_the_kinds_under_is_not_written():
    request, job = job_of("interval")
    with pytest.raises(InputError, match="give each layer the kind"):
        args_for(request.launch, job.framework, job.workload, staged(11, 13))


def test_no_op_layers_get_shared_indexers_marked_one_by_one():
    request, job = job_of("glm")
    args = Arguments(args_for(request.launch, job.framework, job.workload, staged(6, 4, 8, 4, pp=2)))
    assert args.text("index-topk-pattern") == "CCCSSSCC" "CSSSCCCC" "CSSSCSSS" "CSSSCCCC"  # fmt: skip


@pytest.mark.parametrize(("no_ops", "starts"), [("7,62,63", True), ("8,62,63", False)])
def test_fb_overlap_is_refused_only_for_the_no_op_layer_that_mindspeed_looks_at(no_ops, starts):
    request = request_of(
        f"{TINY} {LLM} {EXPERTS} --num-layers 64 --noop-layers {no_ops} {PP} 8 --expert-model-parallel-size 2"
        " --num-layers-per-virtual-pipeline-stage 2 --moe-fb-overlap --moe-grouped-gemm"
    )
    job = job_to_plan(request, PRESETS["ascend-910b"], 16)
    own, _ = own_layout(request, job)
    assert bool(own) == starts
    assert not own or args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)


def test_best_sh_gets_the_bars_through_a_string_of_options(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(
        f'PATTERN="M-M*-M-M*-M-"\noptions="{COMMON} {TINY} {HYBRID_SPEC} --hybrid-layer-pattern $PATTERN"\n'
        "torchrun --nproc_per_node 2 pretrain_hybrid.py $options\n"
    )
    result = api.plan(script, hardware="a100", fix={"pp": 2, "vpp": 2}, work_dir=tmp_path / "out", top=1)
    best, _ = read_request(str(tmp_path / "out" / "best.sh"), {})
    assert Arguments(best.launch.args).text("hybrid-layer-pattern").count("|") == 3
    assert best.model == result.job.workload.model


@pytest.mark.parametrize("framework", ["megatron", "mindspeed"])
@pytest.mark.parametrize("name", SMALL)
def test_a_model_without_a_script_is_limited_too(name, framework):
    job = job_of(name)[1].replace(framework=framework)
    found, layers = limits(job, None), job.workload.model.num_layers
    assert not broken_limits(found, job.workload, Layout(dp=16))
    if name in ("interval", "gemma"):
        shifted = staged(layers // 2 - 1, layers // 2 + 1)
        assert bool(broken_limits(found, job.workload, shifted)) == (framework == "mindspeed")


@pytest.mark.parametrize(
    ("flag", "value", "is_shown"),
    [
        ("--index-topk-pattern", "CCCSSSCC" * 10, True),
        ("--hybrid-layer-pattern", "DE" * 12 + "|" + "MEGE" * 6 + "/DE", True),
        ("--index-topk-pattern", "CCFSq81KzpW0xvT7hh3B", False),
    ],
    ids=["marks", "symbols", "a key"],
)
def test_a_letter_for_each_layer_is_no_secret(flag, value, is_shown):
    assert (shown_arguments([flag, value]) == (flag, value)) == is_shown


def test_a_hybrid_model_without_a_script_gets_its_stages_as_bars():
    _, job = job_of("bars")
    args = Arguments(framework_args("megatron", job.workload, staged(3, 9, 4, 6, pp=2)))
    assert args.text("hybrid-layer-pattern") == "M-M|*EM-M-M*E|MEM-|M*E-M-/*-/*-"
    assert not args.has("num-layers-per-virtual-pipeline-stage", "pipeline-model-parallel-layout")


def stand_in(flags, program="pretrain_gpt.py", framework="megatron"):
    args = Arguments(f"{COMMON} {TINY} {flags}".split())
    launch = Launch(entry_point=program, args=args.words, directory="/nowhere")
    model = Model(**model_fields(args), vocab_size=32000)
    workload = Workload(model=model, seq_length=1024, global_batch_size=64, dtype="bf16")
    return launch, Job(
        name="stand-in", workload=workload, hardware=PRESETS["a100"], devices=16, framework=framework
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--num-layers 6 --experimental-attention-variant kda --linear-attention-freq [1,1,0]*2 --rank 8",
            "--num-layers 2 --experimental-attention-variant kda --linear-attention-freq [1,0] --rank 8",
        ),
        ("--encoder-num-layers 12 --decoder-num-layers 24", "--decoder-num-layers 4 --num-layers 2"),
        (
            "--num-layers 8 --noop-layers 7 --compress-ratios 0 0 4 128 4 128 4 --n-hash-layers 3",
            "--num-layers 2 --compress-ratios 4 128 --n-hash-layers 1",
        ),
        (
            f"{HYBRID_SPEC} --hybrid-layer-pattern KMKM|KMKM {PP} 2",
            f"{HYBRID_SPEC} --hybrid-layer-pattern KM",
        ),
    ],
)
def test_a_black_box_keeps_its_flags_in_a_proxy_run(flags, expected):
    launch, job = stand_in(flags)
    short = job.workload.replace(model=job.workload.model.shortened(2))
    args = Arguments(args_for(launch, "megatron", short, Layout()))
    wanted = Arguments(expected.split())
    assert args.only(*wanted).words == wanted.words


@pytest.mark.parametrize(
    ("flags", "layout", "is_ruled_out"),
    [
        ("--spec my_lab.spec layer_spec", staged(10, 14), True),
        ("--spec my_lab.spec layer_spec", staged(12, 12), False),
        ("", staged(10, 14), False),
        # Its user has moved the numbers already.
        (f"--spec my_lab.spec layer_spec {PP} 2 --num-layer-list 11,13", staged(10, 14), False),
        (f"--n-hash-layers 3 {PP} 2 --num-layer-list 11,13", staged(10, 14), True),
        ("--share-kvstates", staged(12, 12), True),
    ],
    ids=str,
)
def test_the_layers_of_a_black_box_keep_their_numbers(flags, layout, is_ruled_out):
    launch, job = stand_in(f"--num-layers 24 {LLM} {flags}", framework="mindspeed")
    assert bool(broken_limits(limits(job, launch), job.workload, layout)) == is_ruled_out
