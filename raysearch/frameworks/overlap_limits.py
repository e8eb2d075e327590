"""Where Megatron's all-to-all overlap and its delayed weight gradients may be added to a job without them.

Flags do not show the user's release, libraries or entry point. A checkout may, and `--fix` vouches for them.
"""

from collections.abc import Iterator
from os.path import isfile
from pathlib import Path

from raysearch.frameworks.validation.check import Training
from raysearch.job import Job, Layout
from raysearch.job.launch import Launch
from raysearch.job.limit import Limit

_OVERLAP, _DELAY = "a2a_overlap", "delay_wgrad_compute"
_FIRST_WITH_THE_OVERLAP = 14
# It is made for Transformer Engine 2.9. The release before it also takes 2.6.
_FIRST_WITH_A_RECENT_ENGINE = 15


def _returns_a_schedule_plan(launch: Launch) -> bool:
    """Whether its forward step can. A pretrain_gpt.py that is not here is taken to be Megatron's own."""
    path = launch.directory / launch.entry_point
    if isfile(path):
        try:
            return b"return_schedule_plan" in path.read_bytes()
        except OSError:
            return False
    return Path(launch.entry_point).name == "pretrain_gpt.py"


def overlap_limits(job: Job, t: Training, launch: Launch | None) -> Iterator[Limit]:
    if job.framework != "megatron" or not job.workload.model.experts:
        return
    oldest, newest = t.version.releases[0], t.version.releases[-1]
    delay_is_asked = any(job.fix.get(_DELAY, ())) or t.args.has("delay-wgrad-compute")
    is_asked = delay_is_asked or any(job.fix.get(_OVERLAP, ()))
    if not t.args.has("overlap-moe-expert-parallel-comm"):
        if (newest if is_asked else oldest) < _FIRST_WITH_THE_OVERLAP:
            because = f"{_OVERLAP} needs megatron-core 0.{_FIRST_WITH_THE_OVERLAP}"
            yield from (Limit(quantity=name, most=0, because=because) for name in (_OVERLAP, _DELAY))
        elif launch and not is_asked and not _returns_a_schedule_plan(launch):
            because = f"{_OVERLAP} needs an entry point whose forward step can return a schedule plan"
            yield from (Limit(quantity=name, most=0, because=because) for name in (_OVERLAP, _DELAY))
    options = job.workload.stack
    needs_recent_engine = options.overlap_grad_reduce or "gradient accumulation" in options.unfused
    if needs_recent_engine and not delay_is_asked and oldest < _FIRST_WITH_A_RECENT_ENGINE:
        because = f"with these flags {_DELAY} needs a Transformer Engine newer than 2.6"
        yield Limit(quantity=_DELAY, most=0, because=because)


def overlap_notes(job: Job, own: Layout, layout: Layout) -> Iterator[str]:
    """What the layout needs that the user's own did not, and how to go without it."""
    for name, needs in (
        (_OVERLAP, "torch 2.6, and CUDA_DEVICE_MAX_CONNECTIONS=32"),
        (_DELAY, "a Transformer Engine as recent as your megatron-core asks for"),
    ):
        if layout.setting(name) and not own.setting(name) and name not in job.fix:
            yield f"the new layout adds {name}, which needs {needs}. To go without it, pass --fix {name}=0"
