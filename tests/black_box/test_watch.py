"""The hook's watch over small models whose tensors can be counted by hand."""

import pytest
import torch

from raysearch.worker.hook.layers import LayerWatch
from raysearch.worker.hook.meters import CpuMeter
from raysearch.worker.hook.parameters import layers_of

TOKENS, HIDDEN, VOCABULARY = 32, 16, 64
HIDDEN_BYTES = 4 * TOKENS * HIDDEN


class Stack(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(count))


class Model(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.decoder, self.mtp, self.ending = Stack(2), Stack(1), ending
        self.output_layer = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, hidden):
        for layer in self.decoder.layers:
            hidden = layer(hidden)
        return self.ending(self.output_layer(hidden))


def watched(ending):
    meter = CpuMeter(None)
    meter.start()
    try:
        model = Model(ending)
        watch = LayerWatch([model], meter)
        with watch.sizing():
            model(torch.ones(TOKENS, HIDDEN, requires_grad=True)).sum().backward()
    finally:
        meter.stop_watching()
    return watch.report()


def test_the_head_counts_the_input_that_it_keeps_as_a_layer_does():
    report = watched(lambda logits: logits.logsumexp(1))
    assert [layer["saved_bytes"] for layer in report["layers"]] == [HIDDEN_BYTES] * 2
    assert report["head"]["saved_bytes"] == pytest.approx(HIDDEN_BYTES + 4 * TOKENS * VOCABULARY, rel=0.02)


def test_a_head_whose_loss_is_left_to_the_caller_is_not_measured():
    report = watched(lambda logits: logits)
    assert "saved_bytes" in report["layers"][0] and "saved_bytes" not in report["head"]


def test_a_second_stack_does_not_pass_for_a_part_of_the_head():
    """It would be taken to cost at any depth what it costs in a proxy run."""
    model = Model(None)
    model.alias = model.decoder
    assert len(layers_of(model)) == 2
    model.encoder = Stack(3)
    assert len(layers_of(model)) == 5
