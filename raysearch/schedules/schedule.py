"""What a pipeline schedule says of itself: its order of passes, what is in flight, and its bubble."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from raysearch.job.layouts import Floats, Ints, Layouts, Mask, Num

Part = Literal["whole", "inputs", "weights"]


class Pass(NamedTuple):
    forward: bool
    micro_batch: int
    chunk: int
    """Among this stage's own chunks."""
    paired: bool = False
    """Of a backward pass: whether it runs together with the forward pass before it."""
    part: Part = "whole"
    """Which gradients a backward pass computes."""


def group_size(pp: Num, micro_batches: Num) -> Num:
    """The largest group of micro-batches. It is pp, unless a remainder has to be shared among the groups."""
    return np.maximum(-(-micro_batches // np.maximum(micro_batches // pp, 1)), pp)


class Schedule(ABC):
    """The defaults are for a schedule that warms up with forward passes and then alternates."""

    overlaps_sends: ClassVar[bool]
    """Whether a stage computes while it sends."""
    pairs: ClassVar[bool] = False
    """Whether a forward and a backward pass run together once the stage has warmed up."""
    outputs_held: ClassVar[int] = 1
    """How many finished passes' outputs its function still refers to while the stage alternates."""
    holds_the_loss: ClassVar[bool] = False
    """Whether another backward pass comes between the loss's forward and backward pass."""

    @abstractmethod
    def runs(self, x: Layouts) -> Mask:
        """Which layouts have this schedule."""

    @abstractmethod
    def warm_up_passes(self, pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
        """Forward passes that a stage runs before it starts to alternate, if the step has that many."""

    @abstractmethod
    def end_chunks_in_flight(self, x: Layouts) -> tuple[Num, Num]:
        """How many passes in flight are of the first chunk when its stage has the most of the others, and at
        most how many are of the last."""

    @abstractmethod
    def receive_buffers(self, x: Layouts, is_last: Num) -> Num:
        """How many micro-batches' hidden states a stage holds in transit."""

    @abstractmethod
    def least_duration_s(self, forward_s: Floats, backward_s: Floats, pp: int, micro_batches: Num) -> Floats:
        """A lower bound on the pipeline's time. The arrays have shape (chunks, layouts).

        A backward pass comes without all that it could hide in a pair.
        """

    def most_stage_s(self, step_s: Num, model_s: Num, pp: int, micro_batches: Num, stage: Num) -> Num:
        """An upper bound on a stage's time for one micro-batch, in a step of at most `step_s`.

        `model_s` is a lower bound on the sum of all the stages' times.
        """
        return step_s / micro_batches

    def in_flight(self, pp: Num, vpp: Num, micro_batches: Num, stage: Num) -> Num:
        """The most forward passes of single chunks that await their backward pass."""
        return np.minimum(self.warm_up_passes(pp, vpp, micro_batches, stage) + 1, micro_batches * vpp)

    def ends_take_turns(self, pp: Num, micro_batches: Num) -> Num:
        """Whether an end stage also has moments with one more pass of the first chunk in flight, or none of
        the last, in place of another chunk's."""
        return False

    def least_depth(self, pp: int, vpp: int, micro_batches: Num, stage: Num) -> Num:
        """For at least how many micro-batches a stage holds its layers' activations, whatever the split."""
        return self.in_flight(pp, vpp, micro_batches, stage) / vpp

    def delayed_bytes(self, pp: Num, stage: Num, saved_bytes: Num, waiting_bytes: Num) -> Num:
        """What delayed weight gradients add to a stage's activations. The sizes are one chunk's: what it
        saves, and what it holds while they wait."""
        return 0

    def stage_of(self, chunk: Num, pp: Num) -> Num:
        """`chunk` is its place in the model."""
        return chunk % pp

    def chunks_by_stage(self, pp: int, vpp: int) -> Ints:
        """The places in the model of each stage's own chunks, shape (vpp, stages)."""
        return np.argsort(self.stage_of(np.arange(pp * vpp), pp), kind="stable").reshape(pp, vpp).T

    def bubble_share(self, x: Layouts) -> Num:
        """The part of each stage's time for one micro-batch that lies in the fill and the drain."""
        return 1 / x.vpp

    def overlap_window(self, x: Layouts) -> Num:
        """How many of a stage's passes can hide the reduction of gradients, or the gathering of weights."""
        return x.pp * (1 - 1 / x.vpp) + 1 / x.vpp

    def in_flight_by_chunk(self, pp: int, vpp: int, micro_batches: int) -> tuple[Ints, Ints]:
        """Before each backward pass, how many passes of each of a stage's chunks await theirs.

        The shape is (stages, backward passes, vpp). With it comes each stage's chunk in each of them.
        """
        groups = np.array_split(np.arange(micro_batches), max(micro_batches // pp, 1))
        forward = np.concatenate([np.arange(vpp).repeat(len(group)) for group in groups])
        done = np.pad(np.eye(vpp, dtype=np.int64)[forward].cumsum(0), ((1, 0), (0, 0)))
        ahead = self.warm_up_passes(pp, vpp, micro_batches, np.arange(pp))[:, None] + 1
        started = done[np.minimum(ahead + np.arange(len(forward)), len(forward))]
        return started - done[:-1, ::-1], np.tile(vpp - 1 - forward, (pp, 1))

    def order(self, pp: int, vpp: int, micro_batches: int, stage: int) -> list[Pass]:
        """A stage's passes in the order in which it runs them."""
        table = [
            (micro_batch, chunk)
            for group in np.array_split(np.arange(micro_batches), max(micro_batches // pp, 1))
            for chunk in range(vpp)
            for micro_batch in group.tolist()
        ]
        forward = [Pass(True, micro_batch, chunk) for micro_batch, chunk in table]
        backward = [Pass(False, micro_batch, vpp - 1 - chunk) for micro_batch, chunk in table]
        warm_up = min(int(self.warm_up_passes(pp, vpp, micro_batches, stage)) + self.pairs, len(table))
        in_turn = zip(forward[warm_up:], backward, strict=False)
        steady = [each for first, second in in_turn for each in (first, second._replace(paired=self.pairs))]
        return forward[:warm_up] + steady + backward[len(table) - warm_up :]
