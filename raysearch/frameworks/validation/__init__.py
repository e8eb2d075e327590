"""The frameworks' checks of a layout against the other flags, each stated once.

They judge the user's own layout, limit the search, and say which flags another layout must go without.
"""

from dataclasses import replace

from raysearch.frameworks.validation import layer_kinds, megatron, megatron_savers, mindspeed
from raysearch.frameworks.validation.check import Check, Training
from raysearch.space.limits import broken_limits


def checks(t: Training) -> list[Check]:
    """Those that some likely release makes."""
    found = [*megatron.checks(t), *megatron_savers.checks(t), *layer_kinds.checks(t)]
    if t.version.framework == "mindspeed":
        found += mindspeed.checks(t)
    return [check for check in found if any(release in check.releases for release in t.version.releases)]


def failed(t: Training) -> list[Check]:
    found = checks(t)
    broken = broken_limits((check.limit for check in found), t.workload, t.layout)
    return [check for check in found if check.limit in broken]


def accepting(t: Training) -> tuple[int, ...]:
    """The likely releases that would start it."""
    refusals = [check.releases for check in failed(t) if check.refuses]
    return tuple(n for n in t.version.releases if not any(n in releases for releases in refusals))


def proven(t: Training) -> Training:
    """The user runs their own layout, so they have none of the releases that would refuse it."""
    return replace(t, version=replace(t.version, releases=accepting(t) or t.version.releases))


def refusal(t: Training) -> str | None:
    """Why no likely release would start it."""
    if accepting(t):
        return None
    widest = max((check for check in failed(t) if check.refuses), key=lambda check: len(check.releases))
    return widest.limit.because
