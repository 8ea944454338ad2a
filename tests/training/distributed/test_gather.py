import torch
import torch.distributed as dist
from torch import nn

import gradtight as gt
from tests.ranks import on_ranks


def gathering():
    rank = dist.get_rank() if dist.is_initialized() else 0
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank
    return gt.gather({"rows": [torch.full((rank + 1, 2), rank)], "loss": torch.tensor(rank / 2), "k": "v"}), gt.gather(
        norm
    )


def test_gather_joins_nested_outputs_and_stacks_buffers():
    for outputs, buffers in on_ranks(2, gathering):
        assert outputs["rows"][0].tolist() == [[0, 0], [1, 1], [1, 1]]
        assert (outputs["loss"].tolist(), outputs["k"]) == ([0, 0.5], "v")
        assert buffers["running_mean"].tolist() == [[0, 0], [1, 1]]
    outputs, buffers = gathering()
    assert (outputs["loss"].shape, buffers["running_mean"].shape) == ((1,), (1, 2))
