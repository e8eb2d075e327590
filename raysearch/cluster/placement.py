"""Placement groups on a pool's devices, and how long to wait for them."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raysearch.cluster.pool import Pool
from raysearch.errors import NoDevicesError


def check_wait(pool: Pool, waited_s: float, least_s: float = 0) -> None:
    """Raises NoDevicesError, with what is missing, once there is no point in waiting longer for the pool."""
    if (reach := pool.within_reach()) < pool.nodes:
        raise NoDevicesError(f"{pool} are needed, and the cluster has or can add only {reach} such node(s)")
    if time.time() > pool.ends_at:
        raise NoDevicesError(f"the budget ran out after {waited_s:.0f} s of waiting for {pool}")
    if waited_s <= max(least_s, pool.node_timeout_s if pool.autoscaler.grows else pool.stall_timeout_s):
        return
    if (up := pool.up()) < pool.nodes:
        raise NoDevicesError(
            f"waited {waited_s:.0f} s for {pool}, and the autoscaler has brought up {up}. "
            "`ray status` may say why; node_timeout_s sets the wait.",
            up,
        )
    free = ray.available_resources().get(pool.resource, 0)
    raise NoDevicesError(
        f"waited {waited_s:.0f} s for {pool}, and only {free:g} are free. Is another job using the cluster?"
    )


def request(pool: Pool, purpose: str) -> PlacementGroup:
    """Ask for the pool's devices, one bundle on each node. While the request waits, the cluster grows."""
    elsewhere = [{"ray.io/node-id": f"!in({','.join(pool.avoided)})"}] * pool.nodes
    group: PlacementGroup = placement_group(
        pool.bundles,
        "STRICT_SPREAD",
        name=f"raysearch {purpose} on {pool} ({secrets.token_hex(3)})",
        bundle_label_selector=elsewhere if pool.avoided else None,
    )
    return group


@contextmanager
def requested(pool: Pool, purpose: str) -> Iterator[PlacementGroup]:
    group = request(pool, purpose)
    try:
        yield group
    finally:
        remove_placement_group(group)


@contextmanager
def reserve(pool: Pool, purpose: str) -> Iterator[PlacementGroup]:
    """Hold the pool's devices."""
    start = time.monotonic()
    # Before the request, since one that can never be met may upset the autoscaler.
    check_wait(pool, 0)
    with requested(pool, purpose) as group:
        while not is_placed(group):
            check_wait(pool, time.monotonic() - start)
        yield group


def is_placed(group: PlacementGroup) -> bool:
    """Waits a moment."""
    return bool(group.wait(1))
