import pytest
import torch
from torch import nn

from benchmarks import costs


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d])
def test_each_gradient_of_a_convolution_costs_its_forward(kind, groups):
    layer = kind(8, 16, 3, stride=2, groups=groups)
    signal = torch.randn(2, 8, *[9] * len(layer.kernel_size))
    with costs.flops() as forward:
        layer(signal)
    with costs.flops() as for_weight:
        layer(signal).sum().backward()
    with costs.flops() as for_both:
        layer(signal.requires_grad_()).sum().backward()
    assert forward.value > 0
    assert (for_weight.value, for_both.value) == (2 * forward.value, 3 * forward.value)


def test_the_peak_counts_what_is_made_and_alive_at_once():
    kept = [torch.empty(10_000, dtype=torch.uint8)]
    for _ in range(2):
        with costs.peak_bytes("cpu") as peak:
            kept.clear()  # older memory, which makes no room
            kept.append(torch.empty(1000, dtype=torch.uint8))
            kept[0].new_empty(3000)
            kept[0].new_empty(2000)
        assert peak.value == 4000
