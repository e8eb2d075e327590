"""The search of every stage's layers and recompute, against brute force."""

import itertools

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.best import handed_back
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import args_for
from raysearch.job import GIB
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.search.listed_stages import with_listed_stages
from raysearch.search.ranking import sort_candidates
from raysearch.search.savers import cheapest_fits
from raysearch.search.shortlist import shortlist
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.legal import Space
from tests.frameworks.test_rewrite import PP4, job_of
from tests.models import ranked

LLM = "--use-flash-attn --tokenizer-not-use-fast"
LAYOUT_STRING = "--pipeline-model-parallel-layout Et*26L"
SIZES = "--num-layers 26 --seq-length 8192"


def tight(flags, share, **fix):
    """A job whose devices have this share of the memory that it needs without recompute."""
    request, job = job_of(flags)
    details = {"tp": (1,), "cp": (1,), "pp": (4,), "vpp": (1,), "micro_batch_size": (1,), "zero_stage": (1,)}
    job = job.replace(fix=dict.fromkeys(CHOSEN_TO_FIT, (0,)) | details | {"recompute": (0, 2)} | fix)
    x = Space(job).layouts()
    needed = Estimator(job.hardware, "bf16").peak_high_bytes(job.workload, x.take(x.recompute == 0)).min()
    job = job.replace(
        hardware=job.hardware.replace(memory_gib=share * needed / GIB, runtime_gib=0, fragmentation=0)
    )
    return request, Estimator(job.hardware, "bf16"), Space(job)


def seconds(estimator, space, layouts):
    return estimator.step_times_s(space.job.workload, Layouts.of(layouts), "simulated")


@pytest.mark.parametrize(("layers", "pp", "share"), [(26, 4, 0.7), (40, 8, 0.6), (40, 8, 1.5)])
def test_it_comes_within_a_lists_penalty_of_the_best_of_likely_splits(layers, pp, share):
    flags = f"{SIZES} --num-layers {layers} --pipeline-model-parallel-layout Et*{layers}L"
    _, estimator, space = tight(flags, share, pp=(pp,))
    leaders = shortlist(estimator, space, 3)
    near = range(layers // pp - 2, layers // pp + 2)
    sizes = np.array([each for each in itertools.product(near, repeat=pp) if sum(each) == layers])
    plain = Layouts.of([leaders[0].replace(first_stage_layers=None, last_stage_layers=None)])
    every = (
        plain.take(0 * sizes[:, 0])
        .with_(language_layers=sizes, recompute_num_layers=0)
        .times(recompute=(0, 2))
    )
    best_s = estimator.step_times_s(
        space.job.workload, cheapest_fits(estimator, space, every), "simulated"
    ).min()
    found_s = seconds(estimator, space, with_listed_stages(estimator, space, leaders))
    assert found_s.min() <= best_s * 1.0051


@pytest.mark.parametrize(
    ("flags", "share", "pp", "vpp", "listed"),
    [
        (f"{SIZES} --num-layers 40 --pipeline-model-parallel-layout Et*40L", 0.8, 8, 1, "language_layers"),
        (f"{SIZES} {LLM} --num-layers 64", 0.7, 4, 1, "recomputed_layers"),
        (f"{SIZES} {LLM} --num-layers 24", 0.9, 4, 3, "recomputed_layers"),
    ],
)
def test_a_list_that_wins_fits_and_is_launched_as_it_was_scored(flags, share, pp, vpp, listed):
    request, estimator, space = tight(flags, share, pp=(pp,), vpp=(vpp,))
    job, (winner, *_) = space.job, sort_candidates(estimator, space, 3).standings
    assert winner.layout.setting(listed) and winner.predicted.fits
    assert winner.step_time_s * 1.005 < seconds(estimator, space, shortlist(estimator, space, 1))[0]
    written = Arguments(args_for(request.launch, job.framework, job.workload, winner.layout))
    assert why_refused(written, job.workload, 16) is None
    assert as_searched(written, job.workload, 16) == winner.layout
    assert written.number("num-layers") <= job.workload.model.num_layers * 9 / 8


def test_no_list_is_offered_where_the_release_may_lack_its_flag_or_the_ends_are_fixed():
    for flags, fix in ((SIZES, {}), (f"{SIZES} {LAYOUT_STRING}", {"first_stage_layers": (5,)})):
        _, estimator, space = tight(flags, 0.7, **fix)
        leaders = shortlist(estimator, space, 3)
        assert len(leaders) and with_listed_stages(estimator, space, leaders) == list(leaders)


def test_no_op_layers_that_only_shift_the_recompute_still_warn_of_the_checkpoint():
    flags = f"{SIZES} {LLM} --num-layers 64 {PP4} --num-layer-list 15,17,17,15 --load saved"
    request, estimator, space = tight(flags, 0.7)
    own = as_searched(Arguments(request.launch.args), space.job.workload, 16)
    result = ranked(estimator, space, 1)
    layout = own.replace(recompute="full", recompute_num_layers=5, recomputed_layers=(5, 4, 4, 4))
    result = result.replace(candidates=(result.candidates[0].replace(layout=layout),))
    assert "changes its no-op layers" in handed_back(result, request.launch)[0].script.checkpoint_warning
