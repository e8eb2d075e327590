"""ALiBi, as MindSpeed-LLM runs it: a bias on the attention scores takes the place of RoPE."""

from raysearch.job.layouts import Num
from raysearch.workload.builder import Builder


def alibi(b: Builder, heads: Num) -> None:
    """Part of core attention. The bias is a row for each head, unless the job asks for a square one."""
    if b.options.flash_attention:
        # Each layer has its own. Counted for each micro-batch in flight, it errs on the safe side.
        b.save(b.tensor("causal mask", b.workload.seq_length**2, "byte"))
    if b.kept.get("alibi") == "square":
        bias = heads * b.tokens * b.workload.seq_length
        # All layers share the bias of a micro-batch, and that of one sample from which it was made.
        b.temporary(bias * (1 + 2 / b.x.micro_batch_size), "buffer")
        if b.options.flash_attention:
            # Each layer scales a copy of its own twice, and the kernel reads and keeps that.
            b.elementwise(5 * bias / 2, bias / 2, count=2)
            b.save(b.tensor("attention bias", bias))
