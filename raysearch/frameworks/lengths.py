"""How far the lengths that nobody stated may move a prediction."""

import math
from collections.abc import Iterator

from raysearch.errors import InputError
from raysearch.job import Workload
from raysearch.job.framework_options import Ignored
from raysearch.job.layout import feature_settings
from raysearch.job.lengths import Lengths, at_extreme_lengths
from raysearch.workload.description import model_flops

LONGEST = "the longest sequence (--features longest-sequence=N)"
MEAN = "the documents' mean length (--features document-length=N)"
SPREAD = "the spread of the sequences' lengths"
# A judgement: ranks and stages wait for whichever of them has the longest sample.
_DOUBT_OF_THE_SPREAD = 0.2
_SHORTEST_SHARE = 0.05


def _check(workload: Workload) -> None:
    kept = feature_settings(workload.stack.features)
    needs = {"document_length": ("packed", "variable_lengths"), "longest_sequence": ("variable_lengths",)}
    for name in filter(kept.__contains__, needs):
        word = name.replace("_", "-")
        if not isinstance(kept[name], int) or not 1 < kept[name] <= 2**30:
            raise InputError(f"{word} takes a number of tokens above 1, as in {word}=1500")
        if not kept.keys() & needs[name]:
            others = " or ".join(needs[name]).replace("_", "-")
            raise InputError(f"{word} needs {others}: here every sequence has {workload.seq_length} tokens")
    if kept.get("document_length", 0) > kept.get("longest_sequence", math.inf):
        raise InputError("document-length is a mean, and cannot be above longest-sequence")


def _doubts(workload: Workload) -> Iterator[Ignored]:
    kept, lengths = feature_settings(workload.stack.features), Lengths.of(workload)
    if extremes := at_extreme_lengths(workload):
        doubt = max(abs(math.log(model_flops(each) / model_flops(workload))) for each in extremes)
        yield Ignored(flags=(MEAN,), doubt=round(doubt, 3))
    if "variable_lengths" not in kept or "packed" in kept:
        return
    if "longest_sequence" not in kept:
        least = min(kept.get("document_length", 0) / lengths.longest, 1) or _SHORTEST_SHARE
        yield Ignored(flags=(LONGEST,), activations=(least, 1), doubt=0)
    yield Ignored(flags=(SPREAD,), doubt=_DOUBT_OF_THE_SPREAD)


def with_length_doubts(workload: Workload) -> Workload:
    """What is not known of the data joins what is not modelled. Call it once the features are final."""
    _check(workload)
    options, doubts = workload.stack, tuple(_doubts(workload))
    ignored = [each for each in options.ignored if str(each) not in (LONGEST, MEAN, SPREAD)]
    names = [each for each in options.unmodelled if each not in (LONGEST, MEAN, SPREAD)]
    options = options.replace(ignored=(*ignored, *doubts), unmodelled=(*names, *map(str, doubts)))
    return workload.replace(stack=options)
