"""What is declared of a search dimension, in one place. `space.dimensions` lists them all."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raysearch.job.arguments import Arguments, Flags
from raysearch.job.job import Framework, Job, Workload
from raysearch.job.layout import Layout
from raysearch.job.layouts import Layouts, Mask
from raysearch.job.limit import Limit


@dataclass(frozen=True)
class Rule:
    """One thing that a legal layout may not do. It is checked as soon as all that it reads is chosen."""

    broken: Callable[[Workload, Layouts], Any]
    """Which rows break it, as a mask."""
    why: Callable[[Workload, Layout], str]
    harmless: bool = False
    """Whether the frameworks take such a layout, and ignore this dimension in it."""
    waived: Callable[[Framework, Arguments], bool] = lambda framework, args: False
    """Whether a script with these flags may break it. The search keeps to it even so."""


def keeps_to(rules: Iterable[Rule], workload: Workload, x: Layouts) -> Mask:
    legal = np.ones(len(x), bool)
    for rule in rules:
        legal &= np.logical_not(rule.broken(workload, x))
    return legal


def beside(*flags: str) -> Callable[[Framework, Arguments], bool]:
    """For a rule that these flags waive."""
    return lambda framework, args: args.has(*flags)


def in_both(flag: str) -> Mapping[Framework, str]:
    """The spelling of a flag that Megatron-LM and MindSpeed share."""
    return {"megatron": flag, "mindspeed": flag}


class Dimension:
    """The first paragraph of a subclass's docstring is its line in the manual and in the report."""

    name: ClassVar[str]
    """Its key in a layout, in `--fix` and in run tables."""
    short_name: ClassVar[str | None] = None
    spelling: ClassVar[Mapping[Framework, str]] = {}
    """Its flag in each framework that has it, without the dashes."""
    companions: ClassVar[tuple[str, ...]] = ()
    """Other flags that belong to its value. They leave a script when that changes."""
    follows: ClassVar[tuple[str, ...]] = ()
    """Dimensions whose change also has its flags written anew."""
    recommended: ClassVar[tuple[str, ...]] = ()
    """Companions that `write` adds to every layout but the script's own, even where this dimension stays."""
    rules: ClassVar[tuple[Rule, ...]] = ()
    is_switch: ClassVar[bool] = True
    """Whether its flag takes no value."""
    in_parallel_config: ClassVar[bool] = False
    """Whether it says how ranks share the work. Such dimensions are chosen first."""
    changes_memory: ClassVar[bool] = True
    needs_fused_kernels: ClassVar[bool] = False
    """Whether the built-in trainer and Megatron's local layers lack it."""

    @property
    def summary(self) -> str:
        return " ".join((self.__doc__ or "").partition("\n\n")[0].split())

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.spelling.values(), *self.companions)))

    def values(self, job: Job) -> Sequence[int]:
        """Those to try, coded as in `Layouts`, unless the user fixes others."""
        available = job.workload.stack.fused_kernels or not self.needs_fused_kernels
        return (0, 1) if available and job.framework in self.spelling else (0,)

    def limits(self, job: Job, args: Arguments) -> Iterable[Limit]:
        """What the hardware, and the other flags of the user's script if there is one, demand of it."""
        return ()

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        """Each layout with each value, and with whatever follows from that."""
        return x.times(**{self.name: values})

    def is_among(self, x: Layouts, values: Sequence[int]) -> Mask:
        """Which layouts `--fix` allows with these values."""
        return np.isin(x.column(self.name), values)

    def read(self, args: Arguments, layout: Layout) -> Any:
        """Its value in a script. `layout` has the stages, and the dimensions before this one."""
        if not (flags := self.spelling.values()):
            return layout.setting(self.name)
        return args.has(*flags) if self.is_switch else args.size(*flags)

    def note(self, args: Arguments) -> str | None:
        """For a script whose flags do not do what they seem to."""
        return None

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        """The flags that select this layout's value. `given` are the script's, if there is one."""
        flag, value = self.spelling.get(framework), layout.setting(self.name)
        return {flag: bool(value) if self.is_switch else value} if flag else {}

    def kept(self, own: Layout, layout: Layout) -> tuple[str, ...]:
        """Of its flags, those that stay as the script has them even where the others are written anew."""
        return ()

    def completed(self, workload: Workload, layout: Layout) -> Any:
        """Its value in a layout that a user typed, who need not spell out the usual."""
        return layout.setting(self.name)

    def as_built_in_trainer_runs_it(self, value: Any) -> Any:
        """The nearest value that it has."""
        return False if self.needs_fused_kernels else value
