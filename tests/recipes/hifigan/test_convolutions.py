import pytest
import torch
from torch import nn

from gradtight.recipes.hifigan.convolutions import JoinedConv1d, TiledConv1d, UnfoldedConv1d, fastest, same_weights


def derivatives(layer, x):
    """The output, its gradients, and the gradient of a penalty on one of those."""
    y = layer(x)
    first = torch.autograd.grad(y.sin().sum(), (x, layer.weight, layer.bias), create_graph=True)
    return y, *first, *torch.autograd.grad(first[0].square().sum(), layer.weight)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("samples", [1, 10, 64, 333])
@pytest.mark.parametrize(
    ("kind", "kernel", "stride", "groups"),
    [
        (UnfoldedConv1d, 5, 3, 1),
        (JoinedConv1d, 5, 3, 1),
        (TiledConv1d, 5, 1, 1),
        (TiledConv1d, 41, 1, 4),
        (TiledConv1d, 41, 2, 2),
        (TiledConv1d, 41, 4, 4),
    ],
)
def test_each_is_torchs_convolution_to_rounding(kind, kernel, stride, groups, samples, dtype, rounding):
    torch.manual_seed(0)
    plain, fast = (one(8, 12, kernel, stride, kernel // 2, groups=groups, dtype=dtype) for one in (nn.Conv1d, kind))
    fast.load_state_dict(plain.state_dict())
    x = torch.randn(3, 8, samples, dtype=dtype, requires_grad=True)
    for got, expected in zip(derivatives(fast, x), derivatives(plain, x), strict=True):
        assert got.shape == expected.shape
        assert (got - expected).norm() <= rounding * expected.norm()


def test_a_batch_too_large_for_the_cache_is_tiled_in_parts():
    layer, x = TiledConv1d(8, 8, 41, 2, 20), torch.randn(3, 8, 70_000)
    torch.testing.assert_close(layer(x), nn.functional.conv1d(x, layer.weight, layer.bias, 2, 20))


@pytest.mark.parametrize("kind", [JoinedConv1d, TiledConv1d, UnfoldedConv1d])
def test_under_autocast_torch_does_the_work(kind):
    layer, x = kind(4, 4, 5, 1, 2), torch.randn(1, 4, 20)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), nn.functional.conv1d(x, layer.weight, layer.bias, 1, 2))


def test_transformed_kernels_are_shared_within_a_block_and_not_after_it():
    layer, x = TiledConv1d(4, 4, 5, 1, 2), torch.randn(2, 1, 4, 20)
    for _ in range(2):
        with same_weights(layer):
            both = torch.cat([layer(x[0]), layer(x[1])])
        expected = nn.functional.conv1d(x[:, 0], layer.weight, layer.bias, 1, 2)
        torch.testing.assert_close(both, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (both, expected)))
        with torch.no_grad():
            layer.weight.neg_()


@pytest.mark.parametrize(("capability", "kind"), [("AVX512", JoinedConv1d), ("AVX2", UnfoldedConv1d)])
def test_the_processors_capability_chooses_the_strided_layer(monkeypatch, capability, kind):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert fastest(512, 5, 3) is kind
