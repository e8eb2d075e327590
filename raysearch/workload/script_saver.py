"""Savers that the search offers, or offers more widely, on the strength of the user's script."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.limit import Limit
from raysearch.workload.feature import Saver


def uses_cuda_graphs(args: Arguments) -> bool:
    named = args.get("cuda-graph-impl", "none") != "none"
    return named or args.has("enable-cuda-graph", "external-cuda-graph")


class ScriptSaver(Saver):
    """A script that runs with it shows that the release, its libraries and the environment allow it."""

    tried: ClassVar[tuple[int, ...]] = (0, 1)

    def is_offered(self, job: Job) -> bool:
        """Whatever the script has."""
        return False

    def is_vouched_for(self, job: Job, args: Arguments) -> bool:
        return bool(self.read(args, Layout()))

    def on(self) -> Limit:
        """As a condition of another limit."""
        return Limit(quantity=self.name, least=1, because=self.name)

    def never(self, because: str, *where: Limit) -> Limit:
        return Limit(quantity=self.name, most=0, where=where, because=because)

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        if self.is_vouched_for(job, args):
            # This is how `values`, which sees no script, hears of it.
            yield Limit(quantity=self.name, most=self.tried[-1], because=f"{self.name} goes no higher")

    def values(self, job: Job) -> Sequence[int]:
        bounds = {limit.most for limit in job.limits if limit.quantity == self.name and not limit.where}
        is_allowed = 0 not in bounds and not job.workload.model.vision
        return self.tried if is_allowed and (self.tried[-1] in bounds or self.is_offered(job)) else (0,)
