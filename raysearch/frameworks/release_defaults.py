"""Flags that a script may leave out, and whose default differs between releases."""

from raysearch.frameworks.versions import version_of
from raysearch.job import Framework
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.workload.features.fsdp import STRATEGY_FLAG

_FSDP_SHARDS_SINCE = 18


def with_release_defaults(launch: Launch, framework: Framework) -> Arguments:
    """The script's flags, and those defaults of its release that differ from the newest's."""
    args = Arguments(launch.args, launch.unknowns)
    is_left_out = args.has("use-megatron-fsdp") and not args.has(STRATEGY_FLAG)
    if is_left_out and max(version_of(launch, framework).releases) < _FSDP_SHARDS_SINCE:
        return args.with_(STRATEGY_FLAG, "no_shard")
    return args
