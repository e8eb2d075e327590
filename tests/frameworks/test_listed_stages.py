"""Splits that two ends cannot say, and chunks with their own recompute: read, predicted and written."""

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import memory_parts
from raysearch.errors import InputError
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.recorded_layout import real_layer_count, recorded_layout, unread_stage_flags
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.run_notes import words_in
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.stages import layers_by_chunk, splits, with_sizes
from raysearch.schedules import SCHEDULES
from raysearch.search.ranking import sort_candidates
from raysearch.space.fix import fix_pairs, read_fix, read_layout
from raysearch.space.legal import Space
from raysearch.space.rules import completed
from tests.frameworks.test_rewrite import BLOCK, PP4, job_of
from tests.models import LLAMA_8B, workload

LLM = "--use-flash-attn --tokenizer-not-use-fast"
PER_RANK = "--enable-recompute-layers-per-pp-rank"
TWO_CHUNKS = f"{LLM} --num-layers 24 {PP4} --num-layers-per-virtual-pipeline-stage 3"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{TWO_CHUNKS} {BLOCK} 3 {PER_RANK}", "recompute=full:2+2+2+2+1+1+1+1"),
        (f"{TWO_CHUNKS} {BLOCK} 1 {PER_RANK}", "recompute=full:1+1+1+1+0+0+0+0"),
        (f"{TWO_CHUNKS} {BLOCK} 4 {PER_RANK}", "recompute=full:2"),
        (f"{TWO_CHUNKS} {BLOCK} 6 {PER_RANK}", "recompute=full"),
        (f"{TWO_CHUNKS} {BLOCK} 2 --noop-layers 0,23", "ends=2,2 recompute=full:1+2+2+2+2+2+2+2"),
        (
            f"{LLM} --num-layers 24 {PP4} {BLOCK} 2 --noop-layers 12,18,19",
            "recompute=full:2+2+1+0 language=6+6+5+4",
        ),
    ],
)
def test_each_chunks_recompute_is_read_exactly_and_can_be_written_again(flags, words):
    request, job = job_of(flags)
    own, notes = own_layout(request, job)
    assert str(own).partition("mbs=1 ")[2] == words and not notes
    assert completed(read_layout(str(own)), job.workload, 16) == own
    assert args_for(request.launch, job.framework, job.workload, own) == list(request.launch.args)
    plain, _ = job_of(f"{LLM} --num-layers {job.workload.model.num_layers}")
    written = Arguments(args_for(plain.launch, job.framework, job.workload, own))
    assert why_refused(written, job.workload, 16) is None and as_searched(written, job.workload, 16) == own


def test_one_count_takes_the_place_of_a_scripts_list():
    request, job = job_of(f"{TWO_CHUNKS} {BLOCK} 3 {PER_RANK}")
    layout = own_layout(request, job)[0].replace(recomputed_layers=())
    written = Arguments(args_for(request.launch, job.framework, job.workload, layout))
    assert written.get("recompute-num-layers") == "2" and not written.has(PER_RANK)


@pytest.mark.parametrize(
    ("pp", "vpp", "micro_batches"), [(2, 2, 2), (4, 3, 12), (4, 3, 10), (3, 1, 2), (4, 1, 9)]
)
def test_the_passes_in_flight_of_each_chunk_are_those_of_the_schedules_order(pp, vpp, micro_batches):
    schedule = SCHEDULES[vpp > 1]
    in_flight, next_chunk = schedule.in_flight_by_chunk(pp, vpp, micro_batches)
    for stage in range(pp):
        held, moments = [0] * vpp, []
        for each in schedule.order(pp, vpp, micro_batches, stage):
            if not each.forward:
                moments.append((held.copy(), each.chunk))
            held[each.chunk] += 1 if each.forward else -1
        assert list(zip(in_flight[stage].tolist(), next_chunk[stage].tolist(), strict=True)) == moments


def test_a_stages_early_chunk_weighs_more_than_its_late_one():
    """Stage 1 of 4 has at most 8 and 1 passes of its two chunks in flight, or 5 and 4."""
    _, job = job_of(TWO_CHUNKS)
    estimator, base = Estimator(job.hardware, "bf16"), Layout(pp=4, vpp=2, dp=4)
    seconds = [(3, 3), (5, 1), (1, 5)]
    x = Layouts.of(with_sizes(base, (3, early, 3, 3, 3, late, 3, 3)) for early, late in seconds)
    even, early, late = memory_parts(estimator.costs(job.workload, x, all_stages=True))[1, 1]
    assert np.array([early, late]) / even == pytest.approx(np.array([8 * 5 + 1, 5 + 4 * 5]) / (9 * 3))


@pytest.mark.parametrize("vpp", [1, 2])
def test_a_split_is_listed_only_if_the_search_has_no_name_for_it(vpp):
    model = LLAMA_8B.replace(num_layers=20)
    for first, last in splits(20, 4, vpp).tolist():
        layout = Layout(pp=4, vpp=vpp, first_stage_layers=first or None, last_stage_layers=last or None)
        assert with_sizes(Layout(pp=4, vpp=vpp), layers_by_chunk(model, layout)) == layout


def fixed(flags, text):
    _, job = job_of(flags)
    job = job.replace(fix=read_fix(fix_pairs(text)))
    return job, [
        each.layout for each in sort_candidates(Estimator(job.hardware, "bf16"), Space(job), 3).standings
    ]


@pytest.mark.parametrize("sizes", [(4, 7, 6, 5), (5, 6, 6, 5)])
def test_a_fixed_list_of_layers_leaves_the_rest_to_the_search(sizes):
    job, layouts = fixed(f"{LLM} --num-layers 22", f"language={'+'.join(map(str, sizes))}")
    assert len(layouts) > 2 and {tuple(layers_by_chunk(job.workload.model, x)) for x in layouts} == {sizes}
    assert all(x == with_sizes(x, sizes) for x in layouts)


@pytest.mark.parametrize(
    ("text", "why"), [("4+7+6+4", "21 layers. The model has 22"), ("7+8+7", "has 3 chunks")]
)
def test_a_fixed_list_that_cannot_be_says_why(text, why):
    with pytest.raises(InputError, match=why):
        fixed(f"{LLM} --num-layers 22", f"language={text}")


def recorded(layers, cells, flags="", ends=(None, None), batch=32):
    args = Arguments(flags.split())
    work = workload(LLAMA_8B.replace(num_layers=real_layer_count(args, layers)), 1024, batch, "bf16")
    return str(recorded_layout(work, read_layout(f"dp=1 {cells}"), args, ends)).partition("mbs=1")[2].strip()


@pytest.mark.parametrize(
    ("layers", "cells", "flags", "ends", "words"),
    [
        (2, "pp=2", "", (2, 0), "language=2+0"),
        (6, "pp=4 vpp=2", "", (0, 0), "language=0+1+1+1+1+1+1+0"),
        (10, "pp=2 vpp=2", "", (3, 3), "language=3+2+2+3"),
        (10, "pp=4", "", (1, None), "ends=1,3"),
        (2, "pp=4", "", (None, None), "language=0+1+1+0"),
        (80, "pp=4", "--num-layer-list 17,20,22,21", (17, 21), "language=17+20+22+21"),
        (81, "pp=4", "--uneven-middle-stages", (17, 21), "language=17+22+21+21"),
        (8, "pp=2 vpp=2", "--noop-layers 0,7", (None, None), "ends=1,1"),
        (7, "pp=4", "--account-for-loss-in-pipeline-split", (None, None), "ends=2,1"),
        (5, "pp=2", "--pipeline-model-parallel-layout Et|(tt|)*2L", (None, None), "language=1+2+2+0"),
        (8, "pp=2 vpp=2 recompute=full:1", PER_RANK, (None, None), "recompute=full:1+1+0+0"),
    ],
)
def test_a_run_tables_split_is_read_from_its_cells_and_its_flags(layers, cells, flags, ends, words):
    assert recorded(layers, cells, flags, ends) == words


def test_a_run_table_is_refused_only_what_no_framework_starts():
    assert recorded(12, "pp=4 vpp=3", batch=5) == ""
    with pytest.raises(InputError, match="needs pp=4 to divide the 3 micro-batches"):
        recorded(12, "pp=4 vpp=3", batch=3)
    with pytest.raises(InputError, match="do not split into 4 chunks with 17 first and 21 last"):
        recorded(81, "pp=4", ends=(17, 21))
    with pytest.raises(InputError, match="to divide the 32 attention heads"):
        recorded(4, "tp=8 cp=8 ulysses")
    assert unread_stage_flags(Arguments(["--num-layer-list", "--noop-layers", "3"])) == ["num-layer-list"]


def test_a_stage_with_no_layers_still_passes_the_hidden_states_on():
    _, job = job_of(f"{LLM} --num-layers 2")
    layout = Layout(pp=4, dp=4, language_layers=(0, 0, 1, 1))
    assert Estimator(job.hardware, "bf16").estimate(job.workload, layout).step_time_s > 0


def test_a_layout_string_in_a_rows_notes_keeps_its_capitals():
    words = words_in("MoE; pipeline-model-parallel-layout=Et|(tt|)*2mL")
    assert "pipeline-model-parallel-layout=Et|(tt|)*2mL" in words
