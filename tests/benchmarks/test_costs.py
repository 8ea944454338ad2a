import pytest
import torch
from torch import nn

from benchmarks import costs


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d])
def test_each_gradient_of_a_convolution_costs_its_forward(kind, groups):
    layer = kind(8, 16, 3, stride=2, groups=groups)
    signal = torch.randn(2, 8, *[9] * len(layer.kernel_size))
    forward = costs.flops(lambda: layer(signal))
    assert forward > 0
    assert costs.flops(lambda: layer(signal).sum().backward()) == 2 * forward
    assert costs.flops(lambda: layer(signal.requires_grad_()).sum().backward()) == 3 * forward


def test_the_peak_counts_what_is_made_and_alive_at_once():
    earlier = torch.empty(10_000, dtype=torch.uint8)

    def work():
        kept = earlier.new_empty(1000)
        kept.new_empty(3000)
        kept.new_empty(2000)

    assert [costs.peak_bytes(work, "cpu") for _ in range(2)] == [4000, 4000]
