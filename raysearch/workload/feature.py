"""What is declared of a feature, in its one file under `features`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import Dimension
from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder


class Feature(Dimension):
    """A dimension that edits the description of the work."""

    searched: ClassVar[bool] = False
    """If not, it stays as the user set it, in `FrameworkOptions.features`, and every layout has it."""
    changes_training: ClassVar[bool] = False
    """Whether it changes more than rounding. Such a feature is never searched."""
    is_off_in_trials: ClassVar[bool] = False
    """Whether trials and proxy runs go without its flag, so that their memory lacks what it adds."""
    comes_before_savers: ClassVar[bool] = False
    """Whether it changes the tensors that savers drop or move."""
    not_modelled_with: ClassVar[tuple[str, ...]] = ()
    """Flags that make it do something other than `transform` says. Beside one, it counts as not modelled."""
    also_reads: ClassVar[tuple[str, ...]] = ()
    """Other flags whose effect it describes, so that they count as modelled."""
    acts_on: ClassVar[tuple[str, ...]] = ()
    """Kinds of module."""

    def __init_subclass__(cls) -> None:
        if cls.searched and cls.changes_training:
            raise TypeError(f"{cls.__name__} changes the training, so it may not be searched")
        if cls.rules and not cls.searched:
            raise TypeError(f"{cls.__name__} is not searched, so it needs `limits` or `suits`, not `rules`")

    def read(self, args: Arguments, layout: Layout) -> Any:
        """One that is not searched may give a word, and is read with no layout."""
        return super().read(args, layout) if args.has(*self.spelling.values()) else 0

    def refusal(self, framework: Framework, workload: Workload, flags: Arguments) -> str | None:
        """Why the framework would not start with it, in a job without a script. `flags` are of --features."""
        return None

    def suits(self, layout: Layout) -> bool:
        """Of one that is not searched. Where not, its flags are left out of the layout's command line."""
        return True

    def transform(self, b: Builder, setting: Num) -> None:
        """Edit `b.module`, which is of a kind that it acts on. `setting` is coded, and 0 where it is off."""

    def finish(self, b: Builder, setting: Num) -> None:
        """Edit `b.block` as a whole, once every feature has had its modules. It may add a module."""


class Saver(Feature):
    """It trades time for memory. Each layout gets those that make it fit at the least cost.

    The search relies on two things. A higher value never makes a legal layout's step shorter. And it never
    leaves more saved on the device, even beside savers that it is not legal with.
    """

    searched = needs_fused_kernels = True

    def values(self, job: Job) -> Sequence[int]:
        return (0,) if job.workload.model.vision else super().values(job)


class LayerCount(Feature):
    """On how many of each chunk's layers a saver acts; 0 is all. Those that are recomputed whole come first,
    are not counted, and never have the saver."""

    searched, is_switch = True, False
    of: ClassVar[str]
    """The saver's name."""
    otherwise: ClassVar[int] = 0
    """The most that the saver's value is on the other layers."""
    is_tried: ClassVar[bool] = True
    """Whether the search cuts it. It does so for only one count of each saver."""

    def values(self, job: Job) -> Sequence[int]:
        return (0,)
