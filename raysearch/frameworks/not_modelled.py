"""Which features that are not modelled a script, a log or a run table's notes switch on."""

import re
from collections.abc import Iterator

from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job import Framework
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import Ignored
from raysearch.workload.features import FEATURES

# Results and reports are shared, so they show no value that could be a path, an address or a credential.
_NUMBER_OR_WORD = re.compile(r"-?\d[\d.,]{0,15}|[A-Za-z][\w+]{0,23}")
_MOST_VALUES = 4
# The least that any of the modelled savers leaves, if it runs on every layer.
_PARTLY_SAVED = (0.7, 1)


def _shown(args: Arguments, flag: str) -> str:
    values = args.values(flag)[:_MOST_VALUES]
    if flag == "spec":
        values = (values[0].rpartition(".")[2],)
    is_plain = all(map(_NUMBER_OR_WORD.fullmatch, values))
    return " ".join([f"--{flag}", *(values if is_plain else ())])


def _ignored(args: Arguments, framework: Framework | None) -> Iterator[Ignored]:
    """`framework` is None where the flags are not a whole script's. What a `Feature` declares is modelled."""
    modelled = {flag for each in FEATURES if not each.in_parallel_config for flag in each.spelling.values()}
    modelled |= {flag for each in FEATURES for flag in each.also_reads}
    if framework and not args.has("mm-model"):
        # A spec that is not described makes the script a black box, which is measured.
        modelled.add("spec")
    for each in UNMODELLED:
        flags = [_shown(args, flag) for flag in switched_on(args, each.switches) if flag not in modelled]
        if framework == each.framework:
            flags += [f"no --{flag}" for flag in each.missing.split() if not args.has(flag)]
        if flags and each.when(args):
            state, activations = (b(args) if callable(b) else b for b in (each.state, each.activations))
            yield Ignored(
                flags=flags, state=state, activations=activations, shrinks=each.shrinks, doubt=each.doubt
            )
    for feature in FEATURES:
        own = list(args.only(*feature.spelling.values()))
        if own and (others := switched_on(args, " ".join(feature.not_modelled_with))):
            yield Ignored(flags=[f"--{flag}" for flag in own + others], activations=_PARTLY_SAVED, doubt=0.05)


def ignored_flags(args: Arguments) -> tuple[Ignored, ...]:
    """Of the flags that are there, those that make a measured run unlike its description."""
    return tuple(each for each in _ignored(args, None) if not each.is_slight)


def ignored_in_script(args: Arguments, framework: Framework) -> tuple[Ignored, ...]:
    """For a whole script, in which a missing flag counts too."""
    return tuple(_ignored(args, framework))
