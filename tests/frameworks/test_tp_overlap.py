"""MC2 and CoC: what a script's flags really turn on, where overlap is offered, and how it is written."""

import pytest

from raysearch.errors import InputError
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import read_hardware, read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.presets import PRESETS, preset_for
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.legal import Space, require_space
from tests.ascend_jobs import DENSE, estimate
from tests.inputs.test_run_tables import noted

SCRIPT = (
    "torchrun --nproc_per_node 16 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --num-attention-heads 16 "
    "--swiglu --bf16 --position-embedding-type rope --vocab-size 32000 --seq-length 1024 --use-fused-swiglu "
    "--global-batch-size 16 --tensor-model-parallel-size 4 --sequence-parallel"
)
EXPERTS = "--num-experts 8 --moe-token-dispatcher-type alltoall --disable-bias-linear"
FUSED_COC = "--use-ascend-coc --coc-fused-kernel"
A2, A3 = PRESETS["ascend-910b"], PRESETS["ascend-910c"]


def read(flags, hardware=A2):
    request, notes = read_request(f"{SCRIPT} {flags}".split(), {})
    return request, job_to_plan(request, hardware, 16), notes


@pytest.mark.parametrize(
    ("flags", "overlaps", "note"),
    [
        ("--use-ascend-mc2", True, None),
        (FUSED_COC, True, None),
        ("--use-ascend-coc --coc-parallel-num 4", True, None),
        ("--use-mc2", False, "The flag that does is --use-ascend-mc2"),
        ("--use-ascend-coc", False, "--use-ascend-coc overlaps nothing"),
        ("--use-ascend-coc --coc-parallel-num 4 --coc-mode 0", False, "--use-ascend-coc overlaps nothing"),
    ],
)
def test_a_script_overlaps_only_if_its_flags_do_something(flags, overlaps, note):
    request, job, notes = read(flags)
    own, _ = own_layout(request, job)
    assert own.tp_overlap == overlaps
    assert [note in each for each in notes if "no tp overlap" in each] == ([True] if note else [])
    assert args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)


def test_a_run_tables_note_overlaps_only_with_the_flag_that_works():
    assert noted("use-ascend-mc2").layout.tp_overlap
    assert not noted("use-mc2").layout.tp_overlap


@pytest.mark.parametrize(
    ("flags", "tp", "written"),
    [
        ("", 2, "--use-ascend-mc2"),
        ("--use-mc2", 4, "--use-ascend-mc2"),
        ("--use-mc2", 2, "--use-ascend-mc2"),
        ("--use-ascend-coc --coc-parallel-num 4", 2, "--use-ascend-coc --coc-parallel-num 4"),
        (FUSED_COC, 8, FUSED_COC),
        (FUSED_COC, 4, FUSED_COC),
        (FUSED_COC, 2, "--use-ascend-coc --coc-parallel-num 2"),
        ("--use-ascend-coc", 4, "--use-ascend-coc --coc-parallel-num 2"),
    ],
)
def test_overlap_is_written_in_the_scripts_own_way(flags, tp, written):
    request, job, _ = read(flags)

    def overlap_flags(**settings):
        layout = Layout(micro_batch_size=2, **settings)
        args = Arguments(args_for(request.launch, job.framework, job.workload, layout))
        return " ".join(args.only(*DIMENSIONS["tp_overlap"].flags).words)

    assert overlap_flags(tp=tp, dp=16 // tp, sequence_parallel=True, tp_overlap=True) == written
    assert overlap_flags(pp=2, dp=8) == ""


@pytest.mark.parametrize(
    ("hardware", "flags", "offered"),
    [
        (A2, "", True),
        (A3, "", False),
        (A3, "--use-mc2", False),
        (A3, "--use-ascend-mc2", True),
        (A3, FUSED_COC, True),
        (preset_for("npu", "Ascend910_9382")[0], "", False),
        (preset_for("npu", "Ascend950PR")[0], "", False),
        (read_hardware({"base": "ascend-910b", "name": "ours"}), "", True),
        (read_hardware({"base": "ascend-910c", "name": "ours"}), "", False),
        (A2, EXPERTS, False),
        (A2, f"{EXPERTS} {FUSED_COC}", True),
    ],
)
def test_mc2_is_offered_only_where_mindspeed_supports_it(hardware, flags, offered):
    _, job, _ = read(flags, hardware)
    assert Space(job).layouts().tp_overlap.any() == offered


def test_a_job_file_gets_no_mc2_on_a3_even_if_it_is_fixed():
    def space(hardware, **given):
        return require_space(job_to_plan(read_request("experiments/qwen3-0.6b.yaml", given)[0], hardware, 8))

    assert not space(A3).layouts().tp_overlap.any()
    assert space(A2, fix={"tp_overlap": (1,)}).layouts().tp_overlap.all()
    with pytest.raises(InputError, match="MC2, which MindSpeed does not support on ascend-910c"):
        space(A3, fix={"tp_overlap": (1,)})


@pytest.mark.parametrize(("tp", "keeps_the_kernel"), [(2, True), (4, False), (8, True)])
def test_coc_is_timed_as_its_fused_kernel_only_where_the_layout_keeps_that(tmp_path, tp, keeps_the_kernel):
    layout = Layout(tp=tp, dp=8 // tp, sequence_parallel=True, tp_overlap=True)
    coc = f"{DENSE} --tensor-model-parallel-size 2 --use-ascend-coc"
    fused, in_python = (
        estimate(tmp_path, f"{coc} {flags}", layout).step_time_s
        for flags in ("--coc-fused-kernel", "--coc-parallel-num 2")
    )
    assert fused < 0.999 * in_python if keeps_the_kernel else fused == pytest.approx(in_python)
