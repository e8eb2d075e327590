"""How long the data's sequences are. No script says, so the user may state it."""

from typing import NamedTuple

import numpy as np

from raysearch.job.job import Workload
from raysearch.job.layout import feature_settings, feature_words
from raysearch.job.layouts import Num

# Unless it is stated, a mean document is taken to be this part of the longest sequence.
USUAL_SHARE = 1 / 4
_PADDING = 8


class Lengths(NamedTuple):
    """In tokens. The documents' lengths are taken to be distributed exponentially."""

    longest: int
    """Of the sequences that the model is given. It sets the memory."""
    document: float
    """The mean, which sets the time."""
    vary: bool = False
    """Whether a micro-batch is padded only to its own longest sample."""

    @classmethod
    def of(cls, workload: Workload) -> "Lengths":
        kept, longest = feature_settings(workload.stack.features), workload.seq_length
        # A sample's images take the same room however short its text is.
        vary = "variable_lengths" in kept and "packed" not in kept and not workload.model.vision
        if vary:
            longest = min(kept.get("longest_sequence", longest), longest)
        return cls(longest, kept.get("document_length", longest * USUAL_SHARE), vary)

    def padded(self, samples: Num) -> Num:
        """The mean length of a micro-batch of this many samples, which is that of its longest."""
        harmonic = np.cumsum(1 / np.arange(1, np.max(samples, initial=1) + 1))[samples - 1]
        return np.minimum(np.ceil(self.document * harmonic / _PADDING).astype(int) * _PADDING, self.longest)

    @property
    def attended_share(self) -> float:
        """Of the pairs of tokens in a packed sequence, those that lie in one document."""
        documents = self.longest / self.document
        return float(2 / documents * (1 + np.expm1(-documents) / documents))


def tokens_per_step(workload: Workload) -> float:
    """Without the padding of samples whose lengths vary."""
    lengths = Lengths.of(workload)
    return workload.tokens * (
        min(lengths.document, lengths.longest) / workload.seq_length if lengths.vary else 1
    )


def at_extreme_lengths(workload: Workload) -> list[Workload]:
    """With very short documents and with very long ones, if their length counts and is not stated."""
    kept, lengths = feature_settings(workload.stack.features), Lengths.of(workload)
    if "document_length" in kept or not (lengths.vary or "packed" in kept):
        return []
    sizes = (-(-lengths.longest // 16), 16 * lengths.longest)
    words = [feature_words(kept | {"document_length": size}) for size in sizes]
    return [workload.replace(stack=workload.stack.replace(features=each)) for each in words]
