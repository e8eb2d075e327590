"""Interleaved stages whose end chunks differ from the others."""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import GIB, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.stages import layers_by_chunk
from tests.ascend_jobs import DENSE, job_of


def peaks_gib(job, layout):
    estimator = Estimator(job.hardware, job.workload.dtype)
    peaks, *_ = estimator.peaks(estimator.costs(job.workload, Layouts.of([layout]), all_stages=True))
    return peaks[:, 0] / GIB


@pytest.mark.parametrize(
    ("layers", "pp", "vpp", "first", "last", "micro_batch_size"),
    [(12, 2, 2, 1, 1, 1), (28, 4, 2, 2, 2, 1), (12, 2, 3, 3, 1, 1), (12, 2, 2, 1, 1, 4)],
)
def test_they_hold_what_the_schedules_own_order_gives(
    tmp_path, layers, pp, vpp, first, last, micro_batch_size
):
    # The loss is small, so that the layers decide.
    job = job_of(tmp_path, f"{DENSE} --num-layers {layers} --vocab-size 127")
    even = Layout(dp=8 // pp, pp=pp, vpp=vpp, micro_batch_size=micro_batch_size)
    ends = even.replace(first_stage_layers=first, last_stage_layers=last)
    listed = even.replace(language_layers=layers_by_chunk(job.workload.model, ends))
    assert peaks_gib(job, ends) == pytest.approx(peaks_gib(job, listed), rel=1e-3)
