"""A large space takes little memory, and working on it in parts changes nothing."""

import tracemalloc

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.job.dimension import keeps_to
from raysearch.search import pruning, shortlist
from raysearch.space import legal
from raysearch.space.limits import within_limits
from raysearch.space.rules import RULES
from tests.frameworks.test_rewrite import job_of
from tests.schedules.test_searched import RECENT

JOB = job_of(f"{RECENT} --moe-fb-overlap")[1]


def test_a_large_mindspeed_job_with_experts_takes_a_few_bytes_for_each_layout():
    flags = "--num-layers 64 --num-experts 256 --global-batch-size 15360 --hidden-size 8192"
    job = job_of(f"{RECENT} --moe-fb-overlap {flags} --num-attention-heads 128")[1].replace(devices=2048)
    tracemalloc.start()
    try:
        space = legal.Space(job)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert space.count > legal.MAX_ROWS and peak_bytes < 16 * space.count
    x = space.layouts(2000)
    assert keeps_to(set(RULES) - set(space.late_rules), job.workload, x).all() and within_limits(job, x).all()
    assert len(x.distinct(*x.columns)[0]) == len(x)


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(legal, "MAX_ROWS", 100)
    with pytest.raises(InputError, match="over 100 rows at once; narrow it with --fix"):
        legal.Space(JOB)


def test_small_batches_give_the_same_shortlist(monkeypatch):
    job = JOB.replace(hardware=JOB.hardware.replace(memory_gib=5), fix={"tp": (1, 2), "cp": (1,)})

    def best():
        return list(shortlist.shortlist(Estimator(job.hardware, "bf16"), legal.Space(job), 5, fold=True))

    expected = best()
    monkeypatch.setattr(shortlist, "_FITTED_AT_ONCE", 700)
    monkeypatch.setattr(pruning, "_CELLS_AT_ONCE", 50)
    assert len(expected) == 5 and best() == expected
