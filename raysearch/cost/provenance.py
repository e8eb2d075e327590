"""Which of a prediction's terms rest on probes of the user's cluster, and what the rest assume."""

from collections.abc import Iterator

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.terms import TERMS
from raysearch.job import Job
from raysearch.job.layouts import Mask
from raysearch.job.presets import PRESETS

_OF_OPERATORS = ("matmul", "attention", "memory", "kernel", "loss", "optimizer")


def network_is_probed(estimator: Estimator, job: Job) -> bool:
    """Whether each tier that the job spans was. A probe names the tier that it left, or 0 for a node."""
    tiers = job.hardware.network()[1:-1]
    left = {f"beyond {tier.devices}" for tier in tiers if tier.devices < job.devices}
    return {"network", *left, *(["beyond 0"] if left else [])} <= estimator.probed


def probed_terms(estimator: Estimator, job: Job) -> Mask:
    """For each of `TERMS`. No probe times a cast, the host, a swap, or what an overlap costs."""
    in_node, between = "node" in estimator.probed, network_is_probed(estimator, job)
    spans_nodes = job.devices > job.hardware.devices_per_node
    found = dict.fromkeys(_OF_OPERATORS, "operators" in estimator.probed)
    found["narrow matmul"] = "narrow products" in estimator.probed
    latency = between if spans_nodes else in_node
    links = {"node": in_node, "rack": between, "network": between, "latency": latency}
    return np.array([found.get(name) or links.get(name.split()[-1], False) for name in TERMS])


def assumptions(estimator: Estimator, job: Job) -> Iterator[str]:
    """Notes on the precision and the network."""
    hardware, precision, probed = job.hardware, job.workload.precision, estimator.probed
    if job.workload.is_narrow:
        tflops = estimator.timing.peak_flops(precision) / 1e12
        peak = f"the {precision} peak, {tflops:,.0f} TFLOP/s"
        yield f"MFU is of {peak}, though attention and the logits are wider"
        if "operators" in probed and "narrow products" not in probed:
            yield f"no product was probed in {precision}, so its gain over 16 bits is the preset's"
    are_the_presets = hardware.tiers and any(hardware.tiers == each.tiers for each in PRESETS.values())
    if are_the_presets and job.devices > hardware.devices_per_node and "network" not in probed:
        tier, group = hardware.tiers[0], "superpod" if hardware.device == "npu" else "rack"
        roce = "--hardware ascend-910c-roce, or " if hardware.name == "ascend-910c" else ""
        yield (
            f"nodes are taken to share a {group} of {tier.devices} devices, at {tier.gb_per_s:g} GB/s each. "
            f"The network's {hardware.inter_node_gb_per_s:g} GB/s apply only beyond it. If yours share "
            f"none, pass {roce}a hardware file with `tiers: []`"
        )
