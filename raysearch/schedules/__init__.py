"""Pipeline schedules, a file each."""

from collections.abc import Callable

import numpy as np

from raysearch.job.layouts import Layouts, Num
from raysearch.schedules.dualpipev import DetachedDualPipeV, DualPipeV, PairedDualPipeV
from raysearch.schedules.interleaved import Interleaved
from raysearch.schedules.one_f_one_b import OneFOneB
from raysearch.schedules.paired import PAIRINGS, PairedAlone, PairedInterleaved
from raysearch.schedules.schedule import Schedule

SCHEDULES: tuple[Schedule, ...] = (
    *(OneFOneB(), Interleaved(), PairedAlone(), PairedInterleaved()),
    *(DualPipeV(), PairedDualPipeV(), DetachedDualPipeV()),
)
"""A layout has the last of these that runs it."""
PIPELINE = ("encoder_pp", "pp", "vpp", *PAIRINGS, "dualpipev", "dualpipev_dw_detach")
"""Layouts that agree in these have the same chunks and the same schedule."""


def schedule_of(x: Layouts) -> Schedule:
    """Of layouts that all have the same one."""
    return next(schedule for schedule in reversed(SCHEDULES) if schedule.runs(x)[0])


def are_usual(x: Layouts) -> bool:
    """Whether they all have 1F1B or plain interleaving."""
    return not any(map(x.may_have, (*PAIRINGS, "dualpipev")))


def by_schedule(x: Layouts, question: Callable[[Schedule], Num]) -> Num:
    """For each layout, the answer of its own schedule."""
    answer = question(SCHEDULES[0])
    for schedule in SCHEDULES[1 : 2 if are_usual(x) else None]:
        if (own := schedule.runs(x)).any():
            answer = np.where(own, question(schedule), answer)
    return answer
