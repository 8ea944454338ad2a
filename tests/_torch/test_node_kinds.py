import pytest
import torch
from torch import nn
from torch.nn import functional

from gradtight._torch.node_kinds import is_layer, is_named_as_layer
from gradtight._torch.nodes import walk

LAYERS = [
    lambda x: x @ x.mT,
    nn.Linear(4, 4),
    nn.Conv1d(4, 4, 1),
    nn.BatchNorm1d(4),
    nn.LayerNorm(4),
    nn.GroupNorm(2, 4),
    lambda x: nn.LSTM(4, 4)(x)[0],
    lambda x: functional.embedding(torch.tensor([0]), x[0]),
]
# Their nodes' names hold "mm", "Linear", "Native" or "Norm".
OTHERS = [
    torch.lgamma,
    lambda x: x.cummax(0)[0],
    lambda x: functional.interpolate(x, scale_factor=2, mode="linear"),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    torch.linalg.vector_norm,
]


@pytest.mark.parametrize("operation", LAYERS + OTHERS)
def test_training_and_the_audit_agree_on_what_a_layer_is(operation):
    nodes = list(walk([operation(torch.rand(2, 4, 4, requires_grad=True)).grad_fn]))
    assert any(map(is_layer, nodes)) == any(map(is_named_as_layer, nodes)) == (operation in LAYERS)
