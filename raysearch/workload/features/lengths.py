"""Packed documents and sequences of variable length. `job.lengths` says what is assumed of the data."""

import numpy as np

from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Num
from raysearch.job.lengths import Lengths
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature

_PACKING = ("reset-attention-mask", "dataloader-inter-document-masking", "sft")
_SAMPLES_DIFFER = ("finetune", "stage", "is-instruction-dataset", "is-pairwise-dataset", "mm-data")


def _shorten_attention(b: Builder, share: Num, pieces: Num = 1) -> None:
    """Each of the kernel's sequences becomes this many pieces, of this share of its length."""
    for operator in b.module.operators:
        if operator.kind == "attention":
            batch, heads, kv_heads, queries, keys, width = operator.shape
            lengths = np.ceil(queries * share), np.ceil(keys * share)
            operator.shape = (batch * pieces, heads, kv_heads, *lengths, width)
        elif not b.options.flash_attention:
            operator.calls = operator.calls.times(share**2)
    for collective in b.module.collectives:
        collective.overlap_flops = collective.overlap_flops * share**2 * pieces


class Packed(Feature):
    """Documents share a sequence, and attention stays within each."""

    name = "packed"
    changes_training = True
    also_reads = (*_PACKING, "pack", "neat-pack")
    acts_on = ("core attention",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(*_PACKING)

    def transform(self, b: Builder, setting: Num) -> None:
        # Without flash attention all the scores are computed, and then masked.
        if b.options.flash_attention:
            share = Lengths.of(b.workload).attended_share
            pieces = np.ceil(1 / share)
            _shorten_attention(b, np.sqrt(share / pieces), pieces)


class VariableLengths(Feature):
    """A micro-batch is padded only to its longest sample."""

    name = "variable_lengths"
    changes_training = True
    also_reads = (
        *("no-pad-to-seq-lengths", "variable-seq-lengths"),
        *("pad-to-multiple-of", "cut-max-seqlen"),
    )
    acts_on = ("core attention",)

    def read(self, args: Arguments, layout: Layout) -> bool:
        # The second flag only lets the stages exchange their shapes. Pretraining still cuts equal sequences.
        may_vary = args.has("variable-seq-lengths") and args.has(*_SAMPLES_DIFFER)
        return (args.has("no-pad-to-seq-lengths") or may_vary) and not args.has(*_PACKING)

    def transform(self, b: Builder, setting: Num) -> None:
        if Lengths.of(b.workload).vary:
            _shorten_attention(b, b.tokens * b.x.cp / b.x.micro_batch_size / b.workload.seq_length)


class DocumentLength(Feature):
    """The mean tokens of a packed document or of a sample of variable length. It sets the time."""

    name = "document_length"
    is_switch = False


class LongestSequence(Feature):
    """The tokens of the longest sample of variable length, with its padding. It sets the memory."""

    name = "longest_sequence"
    is_switch = False
