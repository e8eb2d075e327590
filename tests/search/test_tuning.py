"""Real Tune on two nodes: trials side by side, heats, and a loser that is stopped early."""

import pytest

from raysearch.cluster.metrics import Metrics
from raysearch.cluster.pool import find_pool
from raysearch.cost.estimator import Estimator
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import given_layouts
from raysearch.inputs.request import read_request
from raysearch.job.presets import PRESETS
from raysearch.job.settings import RankSettings
from raysearch.journal.messages import Ready
from raysearch.journal.store import open_journal
from raysearch.profiling.recorder import Recorder
from raysearch.profiling.script_trainer import trainer_for
from raysearch.progress import Progress
from raysearch.search import scheduler
from raysearch.search.guide import Guide
from raysearch.search.tuning import tune_layouts
from raysearch.space.legal import Space
from tests.models import SETUP
from tests.users import JOB

pytestmark = pytest.mark.slow

SCRIPT = """cd {folder}
torchrun --nproc_per_node 1 train.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 \\
    --seq-length 32 --max-position-embeddings 32 --vocab-size 512 --transformer-impl local \\
    --micro-batch-size 1 --global-batch-size 4
"""
ENTRY_POINT = """import sys, time, torch
size = int(sys.argv[sys.argv.index("--micro-batch-size") + 1])

def train_step(forward_step_func):
    print(file=open(f"steps-{size}", "a"), flush=True)
    time.sleep(0.02 if size == 1 else 2)

torch.distributed.init_process_group("nccl")
while True:
    train_step(None)
"""


class Watched(Progress):
    most_at_once = 0

    def running(self, layouts):
        self.most_at_once = max(self.most_at_once, len(layouts))


def searched(source, fix, folder, validate, run_noise=0.03):
    request, _ = read_request(str(source), {"devices": 1}, fix)
    job = job_to_plan(request, PRESETS["cpu"].replace(run_noise=run_noise), 1)
    trainer = trainer_for(request.part(RankSettings), job)
    pool = find_pool(None, 120).trimmed(1, None).with_copies(validate)
    with open_journal(folder / "out") as journal:
        evidence, baseline = journal.on(SETUP), given_layouts(request, job).baseline
        guide = Guide(
            Estimator(job.hardware, "fp32", evidence), Space(job), evidence, baseline, trainer.program
        )
        guide.stop_below = 0
        recorder = Recorder(journal, Watched(), Metrics("test"))
        tune_layouts(guide, validate, pool, Ready(setup=SETUP, memory_gib=8), trainer, recorder)
        return journal.on(SETUP), recorder.progress.most_at_once


def test_trials_run_one_to_a_node_and_close_rivals_run_again(two_nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_HEATS", 2)
    runs, most_at_once = searched(JOB, ["recompute=none"], tmp_path, validate=3, run_noise=3)
    assert most_at_once == 2 and all(run.outcome.kind == "training" for run in runs)
    first = [run.probe for run in runs if not run.heat]
    assert len(first) == len(set(first)) == 3
    heats = [[run.probe for run in runs if run.heat == heat] for heat in (1, 2)]
    assert heats == [first[::-1], first] and len(runs) == 9
    assert searched(JOB, ["recompute=none"], tmp_path, validate=3, run_noise=3) == (runs, 0)


def test_a_clear_loser_is_stopped_in_mid_run_and_its_steps_are_kept(two_nodes, tmp_path):
    (tmp_path / "train.py").write_text(ENTRY_POINT)
    (script := tmp_path / "train.sh").write_text(SCRIPT.format(folder=tmp_path))
    (own, loser), _ = searched(script, ["recompute=none"], tmp_path, validate=2)
    assert own.probe.layout.micro_batch_size == 1 and len(own.outcome.step_times_s) == 30
    assert 2 <= len(loser.outcome.step_times_s) < 15 and loser.outcome.step_time_s > 2
    assert len((tmp_path / f"steps-{loser.probe.layout.micro_batch_size}").read_text()) < 25
