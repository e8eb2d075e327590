"""What the interpreter that runs a rank has installed."""

import functools
import platform
from contextlib import suppress
from importlib import metadata

import torch

from raysearch.worker.devices import Device

# Raise it when a change to this package alters what a probe measures, so that old results are not reused.
REVISION = 3
_OLDEST_MEGATRON = (0, 12)
_TRAINING_LIBRARIES = ("mindspeed", "transformer-engine")


@functools.cache
def megatron_version() -> str | None:
    """From the package itself, since a checkout on PYTHONPATH has no metadata."""
    with suppress(Exception):
        from megatron.core import package_info

        return str(package_info.__version__)
    return None


@functools.cache
def megatron_problem(device: Device) -> str | None:
    """Loads megatron-core for this device, or says why it cannot be used."""
    try:
        from raysearch.worker.megatron_versions import VERSION

        if VERSION < _OLDEST_MEGATRON:
            return f"megatron-core {megatron_version()} is older than 0.12"
        device.adapt_megatron()
        import raysearch.worker.trainer  # noqa: F401
    except Exception as error:  # noqa: BLE001 - a fork may fail in any way
        return f"megatron-core does not load ({type(error).__name__}: {error})"
    return None


def software(device: Device) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}", *device.software]
    if version := megatron_version():
        versions.append(f"megatron-core {version}")
    for name in _TRAINING_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join([*versions, f"probes {REVISION}"])
