"""What is legal depends on the user's other flags, and on their release."""

import random
from pathlib import Path

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.stages import chunk_contents
from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.trial_args import for_a_trial
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import given_layouts, own_layout
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.job.stages import layers_by_chunk, splits
from raysearch.search.savers import cheapest_fits
from raysearch.search.shortlist import family, shortlist
from raysearch.space.legal import Space
from raysearch.space.limits import within_limits
from raysearch.workload.description import describe
from tests.frameworks.test_rewrite import EXPERTS, PP4, job_of
from tests.random_scripts import offered

CASES = Path(__file__).parents[1] / "cases"
LLM = "--use-flash-attn --tokenizer-not-use-fast"
DUALPIPEV = f"{LLM} {PP4} --schedules-method dualpipev --num-layers 24 --untie-embeddings-and-output-weights"


def case(name, **options):
    request, notes = read_request([str(CASES / name)], options)
    return request, job_to_plan(request, request.hardware or PRESETS["h100"], request.devices[0]), notes


def checkout(folder, minor):
    (core := folder / "megatron" / "core").mkdir(parents=True)
    (core / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\n")
    return {"env": [f"PYTHONPATH={folder}"]}


def written(request, job, layout):
    return Arguments(args_for(request.launch, job.framework, job.workload, layout))


@pytest.mark.parametrize(
    ("name", "quantity", "most"),
    [
        ("tp-above-groups.yaml", "tp", 2),
        ("expert-bias-etp.sh", "expert_tp", 1),
        ("mtp-long-context.sh", "cp", 1),
        ("unfused-attention.sh", "cp", 1),
    ],
)
def test_only_what_every_likely_release_accepts_is_offered(name, quantity, most):
    assert getattr(Space(case(name)[1]).layouts(), quantity).max() == most


@pytest.mark.parametrize(("minor", "has_cp"), [(8, False), (13, False), (14, True), (25, True)])
def test_a_checkout_shows_the_release(tmp_path, minor, has_cp):
    _, job, _ = case("mtp-long-context.sh", **checkout(tmp_path, minor))
    assert (Space(job).parallel_configs.cp.max() > 1) == has_cp


@pytest.mark.parametrize(
    ("flags", "most"), [("", 2), ("--tensor-model-parallel-size 4", 16), ("--eval-global-batch-size 64", 16)]
)
def test_the_scripts_own_layout_and_flags_show_the_release_too(flags, most):
    request, job = job_of(f"--num-layers 4 --group-query-attention --num-query-groups 2 {flags}")
    assert own_layout(request, job)[0] and Space(job).parallel_configs.tp.max() == most


@pytest.mark.parametrize(("cp", "most"), [(2, 2), (4, 16)])
def test_ulysses_repeats_query_groups_only_where_a_mindspeed_script_does(cp, most):
    flags = f"--context-parallel-size {cp} --context-parallel-algo ulysses_cp_algo"
    request, job = job_of(f"{LLM} --num-layers 4 --group-query-attention --num-query-groups 2 {flags}")
    assert own_layout(request, job)[0].cp == cp
    assert max(x.tp * x.cp for x in Space(job).parallel_configs if x.cp_method == "ulysses") == most


def test_no_op_layers_lift_short_stages_above_the_dense_layers():
    request, job = job_of(f"{LLM} {EXPERTS} --num-layers 14 --first-k-dense-replace 3")
    layout = Layout(dp=4, pp=4, first_stage_layers=4, last_stage_layers=2)
    assert within_limits(job, Layouts.of([layout, layout.replace(dp=2, pp=8)])).tolist() == [True, False]
    args = written(request, job, layout)
    assert (args.number("num-layers"), args.get("noop-layers")) == (16, "14,15")


def test_a_chunk_may_be_empty():
    request, job, notes = case("empty-end-chunk.sh")
    own, own_notes = own_layout(request, job)
    assert (own.pp, own.vpp, layers_by_chunk(job.workload.model, own)) == (4, 4, [1, *[2] * 14, 0])
    assert not own_notes and not any("illegal" in note for note in notes)
    assert Layouts.of([own, Layout()])[0] == own and written(request, job, own).words == request.launch.args


def test_the_loss_lies_in_the_last_chunk_even_if_that_has_no_layer():
    request, job, _ = case("empty-end-chunk.sh")
    description = describe(job.workload)
    chunks = chunk_contents(description, Layouts.of([own_layout(request, job)[0]]))
    (head,) = (n for n, kind in enumerate(description.kinds) if kind.role == "head")
    assert chunks.layers[head, :, 0].tolist() == [0] * 15 + [1]


def test_a_trial_of_a_batch_schedule_runs_at_its_last_size():
    request, job, _ = case("batch-schedule.sh")
    args = for_a_trial(written(request, job, Layout(dp=4, tp=2, pp=4)), 6, real_data=False)
    assert args.number("global-batch-size") == 256 and not args.has("step-batch-size-schedule")


def test_uneven_middle_stages_are_predicted_as_they_are():
    request, job = job_of(f"{LLM} {PP4} --num-layers 22 --num-layer-list 4,7,6,5")
    own, notes = own_layout(request, job)
    assert (own.language_layers, notes) == ((4, 7, 6, 5), ())


def test_two_interleaved_stages_need_their_sends_overlapped():
    request, job, notes = case("two-stage-interleave.sh")
    assert any("illegal" in note and "pp above 2" in note for note in notes)
    x = Space(job).parallel_configs
    assert own_layout(request, job)[0] is None and set(x.pp[x.vpp > 1]) == {4, 8}


def test_micro_batches_may_come_in_groups_that_pp_does_not_divide():
    request, job, notes = case("micro-batch-groups.sh")
    own, own_notes = own_layout(request, job)
    assert (own.pp, own.vpp, own_notes) == (4, 2, ()) and not any("illegal" in note for note in notes)
    assert given_layouts(request.model_copy(update={"compare": [own]}), job).compared == [own]


@pytest.mark.parametrize(("size", "is_legal"), [(4, True), (6, True), (12, True), (3, False), (7, False)])
def test_every_group_of_micro_batches_has_to_fill_the_pipeline(size, is_legal):
    flags = f"--num-layers 8 {PP4} --num-layers-per-virtual-pipeline-stage 1"
    request, job = job_of(f"{flags} --microbatch-group-size-per-virtual-pipeline-stage {size}")
    assert bool(own_layout(request, job)[0]) == is_legal


def test_a_layout_is_legal_at_every_size_of_a_ramp():
    x = Space(case("ramp-interleaved.sh")[1]).layouts()
    interleaved, at_once = x.vpp > 1, x.dp * x.micro_batch_size
    assert interleaved.any() and not (16 % at_once).any() and not (16 % (at_once * x.pp))[interleaved].any()


def test_no_global_batch_is_written_beside_a_schedule_unless_it_replaces_that():
    request, job, _ = case("batch-schedule.sh")
    layout, flags = Layout(dp=4, tp=2, pp=4), ("global-batch-size", "step-batch-size-schedule")
    assert list(written(request, job, layout).only(*flags)) == ["step-batch-size-schedule"]
    request, job, _ = case("batch-schedule.sh", global_batch_size=64)
    assert written(request, job, layout).only(*flags).words == ("--global-batch-size", "64")


@pytest.mark.parametrize(("ep", "stays"), [(4, True), (16, False)])
def test_optimizer_instances_divide_the_experts_dp_or_go(ep, stays):
    request, job, _ = case("optimizer-instances.sh")
    args = written(request, job, Layout(dp=16, ep=ep, zero_stage=1))
    assert args.has("num-distributed-optimizer-instances") == stays


def test_the_oldest_release_gets_short_end_chunks_in_its_own_words():
    _, job = job_of("--num-layers 14")
    layout = Layout(dp=4, pp=4, vpp=2, first_stage_layers=1, last_stage_layers=1)
    assert within_limits(job, Layouts.of([layout])).all()
    args = Arguments(framework_args("megatron", job.workload, layout))
    assert args.number("num-layers-per-virtual-pipeline-stage") == 2
    assert all(args.has(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss"))


@pytest.mark.parametrize("no_ops", ["", "--noop-layers 22,23", "--noop-layers 0,23"])
def test_no_two_layouts_of_a_dualpipev_script_launch_the_same_command(no_ops):
    request, job = job_of(f"{DUALPIPEV} {no_ops}")
    own, _ = own_layout(request, job)
    layouts = {own, *offered(job, 24, random.Random(0))}
    commands = [written(request, job, layout) for layout in layouts]
    assert len({args.words for args in commands}) == len(layouts) > 10
    assert [args.has("schedules-method") for args in commands] == [x.setting("dualpipev") for x in layouts]


def test_dualpipev_recomputes_the_flags_count_in_each_of_a_stages_two_chunks():
    block = "--recompute-granularity full --recompute-method block --recompute-num-layers"
    request, job = job_of(f"{DUALPIPEV} {block} 1")
    own, _ = own_layout(request, job)
    recomputed = chunk_contents(describe(job.workload), Layouts.of([own])).recomputed.sum(0)
    assert recomputed.ravel().tolist() == [1] * 8
    assert written(request, job, own.replace(recompute_num_layers=2)).get("recompute-num-layers") == "2"


def test_sequence_parallelism_keeps_to_the_multiple_that_lengths_are_padded_to():
    _, job = job_of(f"{LLM} --num-layers 8 --no-pad-to-seq-lengths --pad-to-multiple-of 2")
    x = Space(job).layouts()
    assert set(x.tp[x.sequence_parallel == 1]) == {2} and x.tp.max() > 2


@pytest.mark.parametrize(
    ("flag", "needs"),
    [
        ("recompute-in-bubble", f"{LLM} {PP4} --num-layers-per-virtual-pipeline-stage 1"),
        ("distribute-saved-activations", "--tensor-model-parallel-size 2 --recompute-granularity full"),
    ],
)
def test_a_flag_that_saves_memory_rules_layouts_out_and_is_never_dropped(flag, needs):
    request, job = job_of(f"--num-layers 8 --{flag} {needs}")
    layouts = offered(job, 12, random.Random(0))
    assert layouts and all(written(request, job, layout).has(flag) for layout in layouts)


def test_the_search_stays_exact_where_the_most_even_split_is_ruled_out():
    flags = f"{LLM} {EXPERTS} --expert-model-parallel-size 2 --moe-fb-overlap --moe-zero-memory level0"
    _, job = job_of(f"--num-layers 10 {flags}")
    job = job.replace(fix={"pp": (2,), "tp": (1,), "cp": (1,), "ep": (4,), "micro_batch_size": (1, 2)})
    estimator, every = Estimator(job.hardware, "bf16"), []
    switches = {"moe_fb_overlap": (0, 1), "moe_alltoall_overlap_comm": (0,)}
    job = job.replace(fix=job.fix | switches)
    for x in Space(job.replace(limits=())).layouts():
        first, last = splits(10, x.pp, x.vpp).T
        every.append(Layouts.of([x]).times(first_stage_layers=first, last_stage_layers=last))
    x = Layouts.joined(every)
    x = cheapest_fits(estimator, Space(job), x.take(within_limits(job, x)))
    assert (3, 1) in set(zip(x.first_stage_layers.tolist(), x.last_stage_layers.tolist(), strict=True))
    assert set(map(family, shortlist(estimator, Space(job), 1000))) == set(map(family, x))
