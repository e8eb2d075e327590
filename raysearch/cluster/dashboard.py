"""Makes the bar on the dashboard's page of a job show the run's progress.

That bar counts the job's finished tasks among those submitted, and a job cannot set its status message. So a
run submits a task for each thousandth of itself at the start, and lets one finish whenever it has come that
far. Ranks keep their calls out of the count, and Tune's few are lost among the thousand.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysearch.progress import Reading

_TASKS = 1000
_CLOSING_TIMEOUT_S = 5


class Gate:
    """Holds each task until the run has passed it."""

    def __init__(self) -> None:
        self._passed, self._activities_ended = 0, 0
        self._changed = asyncio.Condition()

    def __repr__(self) -> str:
        return "raysearch progress"

    async def open(self, passed: int, activities_ended: int) -> None:
        async with self._changed:
            # Ray may deliver the calls of an async actor in any order.
            self._passed = max(self._passed, passed)
            self._activities_ended = max(self._activities_ended, activities_ended)
            self._changed.notify_all()

    async def thousandth(self, before: int) -> int:
        """Takes the result of the one before it, so that only one shows as running."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._passed > before)
        return before + 1

    async def activity(self, number: int) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._activities_ended > number)


class TaskBar:
    def __init__(self, gate: Any) -> None:
        self._gate, self._passed = gate, 0
        self._activity, self._activities = "", list[Any]()
        self._last: Any = 0
        for _ in range(_TASKS):
            self._last = gate.thousandth.options(name="0.1% of the run").remote(self._last)

    def show(self, reading: Reading) -> None:
        """One more task runs for as long as the activity lasts, and has its name."""
        passed, is_new = int(reading.fraction * _TASKS), reading.activity != self._activity
        if is_new:
            self._activity = reading.activity
            call = self._gate.activity.options(name=reading.activity)
            self._activities.append(call.remote(len(self._activities)))
        if is_new or passed > self._passed:
            self._open(passed, len(self._activities) - 1)

    def finish(self) -> None:
        self._open(_TASKS, len(self._activities))
        with suppress(RayError):
            ray.get([self._last, *self._activities[-1:]], timeout=_CLOSING_TIMEOUT_S)

    def _open(self, passed: int, activities_ended: int) -> None:
        self._passed = passed
        self._gate.open.options(enable_task_events=False).remote(passed, activities_ended)


@contextmanager
def task_bar() -> Iterator[TaskBar]:
    """After a failure, the rest of the bar shows as failed. Ray ends the actor if the driver is killed."""
    # With no resources and on the driver's node, it neither brings up a node nor keeps one.
    beside_the_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    gate: Any = ray.remote(Gate).options(num_cpus=0, scheduling_strategy=beside_the_driver).remote()
    try:
        bar = TaskBar(gate)
        yield bar
        bar.finish()
    finally:
        ray.kill(gate)
