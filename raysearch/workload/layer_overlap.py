"""What MindSpeed's two layers of experts that hide their traffic behind their own work have in common."""

from dataclasses import replace

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls, Collective, Module
from raysearch.workload.builder import Builder


def token_traffic(dispatch: Module, kind: str) -> list[Collective]:
    return [call for call in dispatch.collectives if call.kind == kind and call.payload.name == "tokens"]


def first_product_flops(b: Builder) -> Num:
    (first,) = b.block.named("experts' fc1")
    width = (b.model.experts and b.model.experts.latent_size) or b.model.hidden_size
    return 2.0 * first.inputs[0].elements / width * first.parameters[0].elements


def shared_flops(b: Builder) -> Num:
    """Of the shared experts' forward pass."""
    assert b.model.experts
    width = b.model.experts.shared_ffn_hidden_size / b.tp
    return 2.0 * b.tokens * b.model.hidden_size * width * (3 if b.model.gated else 2)


def return_behind_weight_gradient(b: Builder, dispatch: Module, call: Collective, where: Num) -> None:
    """The tokens' gradient leaves as soon as it is there, before the first product's weight gradient."""
    flops = first_product_flops(b) * b.trained
    payload = replace(call.payload, name="tokens' gradient")
    calls = Calls(input_gradient=np.minimum(call.calls.input_gradient, where))
    dispatch.collectives.append(replace(call, payload=payload, calls=calls, overlap_flops=flops))
    call.calls = call.calls._replace(input_gradient=call.calls.input_gradient - calls.input_gradient)
