import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.options import options_of
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.trial_args import for_a_trial
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.journal.records import TrainingProbe
from raysearch.profiling.proxy_runs import shallow_runs
from raysearch.workload.description import model_flops
from tests.ascend_jobs import DENSE, EXPERTS, estimate, job_of

LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
SHORT = f"{DENSE} --num-layers 4 --vocab-size 31999"


def trained(folder, flags, layout):
    job = job_of(folder, flags)
    costs = Estimator(job.hardware, "bf16").costs(job.workload, Layouts.of([layout]))
    return [count.item() for count in costs.trained_parameters]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (LORA, {"lora", "lora-r=16"}),
        (f"{LORA} --lora-r 8 --lora-fusion", {"lora", "lora-r=8", "lora-fusion"}),
        (
            "--lora-target-modules query_key_value dense",
            {"lora", "lora-r=16", "lora-target-modules=linear_proj+linear_qkv"},
        ),
        ("--lora-r 8 --lora-fusion", set()),
    ],
)
def test_its_flags_are_read_and_count_as_modelled(flags, words):
    found, plain = (options_of(Arguments(each.split()), "mindspeed") for each in (flags, ""))
    assert (set(found.features) - set(plain.features), found.unmodelled) == (words, plain.unmodelled)


def test_only_the_adapters_are_trained(tmp_path):
    widths = (4096 + 6144) + (4096 + 4096) + (4096 + 28672) + (14336 + 4096)
    assert trained(tmp_path, f"{DENSE} {LORA} --lora-r 8", Layout(dp=8)) == [10 * 8 * widths, 0]
    only_qkv = f"{DENSE} --lora-target-modules linear_qkv"
    assert trained(tmp_path, only_qkv, Layout(dp=4, tp=2)) == [10 * 16 * (4096 + 3072), 0]


def test_each_of_a_ranks_experts_has_its_own_adapters(tmp_path):
    dense, experts = trained(tmp_path, f"{EXPERTS} {LORA}", Layout(dp=8, ep=8))
    assert experts == 4 * 16 * 16 * (1536 + 768)
    assert dense == 4 * 16 * (16 * 2 * 2048 + (2048 + 5120) + (4096 + 2048))


def test_ep_stays_since_it_decides_which_experts_share_an_adapter(tmp_path):
    job = job_of(tmp_path, f"{EXPERTS} {LORA} --expert-model-parallel-size 2")
    assert ("ep", 2, 2) in [(limit.quantity, limit.least, limit.most) for limit in job.limits]


def test_a_frozen_weight_costs_four_flops_a_token_and_not_six(tmp_path):
    full, adapted = (model_flops(job_of(tmp_path, flags).workload) for flags in (DENSE, f"{DENSE} {LORA}"))
    assert 2 / 3 < adapted / full < 0.7


def test_fusion_is_faster(tmp_path):
    plain, fused = (estimate(tmp_path, f"{DENSE} {LORA} {f}", Layout(dp=8)) for f in ("", "--lora-fusion"))
    assert fused.step_time_s < plain.step_time_s < estimate(tmp_path, DENSE, Layout(dp=8)).step_time_s


@pytest.mark.parametrize(
    ("flags", "layout", "allocator_gib"),
    [
        ("", Layout(dp=8, zero_stage=1), 5.120),
        ("--lora-fusion --lora-r 64", Layout(dp=2, tp=4, micro_batch_size=2, sequence_parallel=True), 2.168),
    ],
)
def test_the_peak_is_that_of_torch_npus_allocator(tmp_path, flags, layout, allocator_gib):
    predicted = estimate(tmp_path, f"{SHORT} {LORA} {flags}", layout)
    assert predicted.peak_allocated_gib == pytest.approx(allocator_gib, rel=0.03)


def test_a_proxy_run_keeps_the_adapters_and_the_users_data(tmp_path):
    flags = f"{LORA} --lora-r 8 --stage sft --no-pad-to-seq-lengths"
    job = job_of(tmp_path, f"{SHORT} {flags}")
    request, _ = read_request([str(tmp_path / "train.sh")], {"global_batch_size": 32})
    best_first = Layouts.of([Layout(dp=4, tp=2, sequence_parallel=True)])
    like = TrainingProbe(
        workload=job.workload, layout=Layout(), devices_per_node=8, memory_gib=61, program="a"
    )
    probes = shallow_runs(Estimator(job.hardware, "bf16"), job, best_first, like)
    assert len(probes) == 4
    for probe in probes:
        args = Arguments(args_for(request.launch, job.framework, probe.workload, probe.layout))
        trial = for_a_trial(args, 3, real_data=False)
        assert flags in " ".join(trial.words)
        assert (trial.has("data-path"), trial.number("num-layers")) == (True, probe.workload.model.num_layers)
