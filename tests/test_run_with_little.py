"""`run` with next to no budget, and with an entry point that refuses the fastest layouts."""

import pytest

from raysearch import api
from raysearch.cluster.metrics import Metrics
from raysearch.cluster.pool import find_pool
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job.presets import PRESETS
from raysearch.job.settings import RankSettings
from raysearch.journal.messages import Ready
from raysearch.journal.records import Measurement, OperatorProbe, OperatorTiming
from raysearch.journal.store import open_journal
from raysearch.profiling import profiler
from raysearch.profiling.recorder import Recorder
from raysearch.progress import Progress
from raysearch.search.agenda import Agenda
from raysearch.search.guide import fit_predictors
from raysearch.search.tuning import acceptance_on
from raysearch.space.legal import Space
from tests.models import SETUP
from tests.users import JOB

pytestmark = pytest.mark.slow

SCRIPT = """cd {folder}
torchrun --nproc_per_node 2 train.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 \\
    --seq-length 32 --max-position-embeddings 32 --vocab-size 512 --transformer-impl local \\
    --micro-batch-size 1 --global-batch-size 8
"""
ENTRY_POINT = """import sys
assert int(sys.argv[sys.argv.index("--micro-batch-size") + 1]) < 4, "our kernels take two sequences"
import torch
torch.distributed.init_process_group("nccl")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(ENTRY_POINT)
    (path := tmp_path / "train.sh").write_text(SCRIPT.format(folder=tmp_path))
    return path


def test_a_tiny_budget_gives_the_presets_answer_and_names_what_it_did_not_use(two_nodes, script, tmp_path):
    probe = OperatorProbe(op="linear", shape=(8, 8, 8), dtype="fp32")
    with open_journal(out := tmp_path / "out") as journal:
        for time_s in (1e-3, 2e-3):
            timing = OperatorTiming(forward_s=time_s, backward_s=time_s)
            journal.append(Measurement(setup=SETUP, probe=probe, outcome=timing))
    result = api.run(script, budget="0.0001dh", work_dir=out)
    assert result.has_winner and (out / "best.sh").exists() and result.basis.operators == "preset"
    assert not result.validation_skipped.by_fault and "torch" in result.setup.software
    assert any("so the answer rests on the preset" in note for note in result.notes)
    (unused,) = result.set_aside
    assert unused.name == "journal.jsonl, 2 record(s)" and str(SETUP) in unused.reason


def test_a_budget_that_ends_before_the_ranks_start_still_gives_an_answer(two_nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "_FIRST_START_S", 2)
    result = api.run(JOB, budget="1s", setup="sleep 600", devices=2, work_dir=tmp_path)
    assert result.has_winner and not result.validation_skipped.by_fault
    assert any("the devices were not seen" in note for note in result.notes)


def test_a_run_that_fails_leaves_no_earlier_best_sh(two_nodes, script, tmp_path):
    api.plan(script, hardware="cpu", work_dir=(out := tmp_path / "out"))
    assert (out / "best.sh").exists()
    with pytest.raises(api.ClusterError):
        api.run(script, hardware="ascend-910b", work_dir=out)
    assert not (out / "best.sh").exists() and not (out / "on-cpu").exists()


def test_no_real_run_is_spent_on_a_layout_that_a_node_refuses(two_nodes, script):
    request, _ = read_request(str(script), {}, ["tp=1", "pp=1", "recompute=none", "zero=0"])
    space, pool = Space(job_to_plan(request, PRESETS["cpu"], 2)), find_pool(None, 120).trimmed(2, None)
    guide, recorder = fit_predictors(space, [], "program", None), Recorder(None, Progress(), Metrics("test"))
    acceptance = acceptance_on(pool, request.part(RankSettings), space, 3, recorder)
    device = Ready(setup=SETUP, memory_gib=8)
    agenda = Agenda(guide, 1, pool, device, recorder, lambda *_: None, acceptance)
    assert guide.propose().micro_batch_size == 4
    assert agenda.upcoming().entries[0].proposal.layout.micro_batch_size == 2
    assert "our kernels take two sequences" in str(acceptance.refused)
