"""One check of a framework's validation, and the conditions on a layout that checks are made of."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raysearch.frameworks.versions import RELEASES, Version
from raysearch.job import Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import coded
from raysearch.job.limit import Limit


@dataclass(frozen=True)
class Training:
    """All that a framework validates."""

    args: Arguments
    workload: Workload
    version: Version
    layout: Layout
    """The one that the arguments select."""
    batch_sizes: tuple[int, ...] = ()
    """Every global batch, if it grows."""

    def count(self, flag: str) -> int:
        """A flag's whole number. 0 if it is absent, or if only running the script would give it."""
        text = self.args.get(flag) or ""
        return int(text) if text.isdecimal() and len(text) < 10 else 0


@dataclass(frozen=True)
class Check:
    limit: Limit
    releases: range = RELEASES
    """Those of megatron-core that make it."""
    flags: tuple[str, ...] = ()
    """Without these it passes. They go from a layout that fails it, such as a proxy run's."""
    optional: bool = False
    """Whether those only speed some layouts up, so that the search may offer the others without them."""
    refuses: bool = True
    """False where the framework starts, and the flags then do no good."""


def condition(words: str, quantity: str, **bounds: Any) -> Limit:
    """`words` complete "--flag needs"."""
    return Limit(quantity=quantity, because=words, **bounds)


def pinned(layout: Layout, because: str, *names: str) -> Iterator[Limit]:
    """These dimensions stay as the layout has them."""
    for name in names:
        value = coded(name, layout.setting(name))
        yield Limit(quantity=name, least=value, most=value, because=f"{because} keeps {name} as it is")


def needs(subject: str, *conditions: Limit, releases: range = RELEASES, **kind: Any) -> Iterator[Check]:
    """`kind` holds the other fields of a `Check`."""
    if releases == RELEASES:
        when = ""
    elif releases.start == RELEASES.start:
        when = f"before megatron-core 0.{releases.stop}, "
    elif releases.stop == RELEASES.stop:
        when = f"since megatron-core 0.{releases.start}, "
    else:
        when = f"in megatron-core 0.{releases.start} to 0.{releases[-1]}, "
    for each in conditions:
        yield Check(each.replace(because=f"{when}{subject} needs {each.because}"), releases, **kind)


def of_table(args: Arguments, table: Mapping[str, tuple[Limit, ...]], **kind: Any) -> Iterator[Check]:
    """A key is a flag, and after it those that cannot stay without it."""
    for key, conditions in table.items():
        if args.has((flags := tuple(key.split()))[0]):
            yield from needs(f"--{flags[0]}", *conditions, flags=flags, **kind)


def before(release: int) -> range:
    return range(RELEASES.start, release)


def since(release: int) -> range:
    return range(release, RELEASES.stop)


NO_TP = condition("tp=1", "tp", most=1)
TP = condition("tp above 1", "tp", least=2)
NO_PIPELINE = condition("pp=1", "pp", most=1)
PIPELINE = condition("pp above 1", "pp", least=2)
NOT_INTERLEAVED = condition("a pipeline that is not interleaved", "vpp", most=1)
INTERLEAVED = condition("interleaving", "vpp", least=2)
NO_DUALPIPEV = condition("a schedule other than dualpipev", "dualpipev", most=0)
"""It has two chunks on a stage too, so it goes with INTERLEAVED where a check is only for interleaving."""
NO_PLAIN_PIPELINE = condition("pp=1 or interleaving", "vpp", least=2, where=(PIPELINE,))
NO_CP = condition("cp=1", "cp", most=1)
RING, ULYSSES = condition("a ring", "ring", least=1), condition("Ulysses", "ulysses", least=1)
NO_EP = condition("ep=1", "ep", most=1)
EP = condition("ep above 1", "ep", least=2)
NO_ETP = condition("etp=1", "expert_tp", most=1)
NO_SP = condition("sequence parallelism off", "sequence_parallel", most=0)
SP = condition("sequence parallelism, and so tp above 1", "sequence_parallel", least=1)
UNSHARDED = condition("ZeRO-1 off", "zero_stage", most=0)
SHARDED = condition("ZeRO-1", "zero_stage", least=1)
NO_RECOMPUTE = condition("recompute off", "recompute", most=0)
NOT_FULL_RECOMPUTE = condition("less than full recompute", "full", most=0)
FULL_RECOMPUTE = condition("full recompute", "full", least=1)
NO_FUSED_PERMUTE = condition("fused permute off", "fused_permute", most=0)
