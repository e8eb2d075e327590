"""The checks of Megatron-LM's savers that depend on the release."""

from collections.abc import Iterator

from raysearch.frameworks.validation.check import Check, Training, before, condition, needs


def checks(t: Training) -> Iterator[Check]:
    experts = t.workload.model.experts
    if experts and experts.shared_ffn_hidden_size:
        unlisted = condition("to go without shared_experts", "recompute_shared_experts", most=0)
        yield from needs("--recompute-modules", unlisted, releases=before(14))
