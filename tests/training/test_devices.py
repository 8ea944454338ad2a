"""What a CPU can show of several devices. tests/gpu has the rest."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from gradtight.training import devices, rng
from gradtight.training.engine.precision import rounding

CPU, META, FIRST, SECOND = map(torch.device, ("cpu", "meta", "cuda:0", "cuda:1"))


def placed(*places, shape=(2,)):
    with FakeTensorMode():
        return [torch.empty(shape, device=place) for place in places]


def test_every_accelerator_in_use_has_its_generator_saved():
    found = devices.devices_of(placed(CPU, SECOND, META, FIRST, SECOND), [nn.Linear(1, 1)])
    assert found == [SECOND, FIRST]
    assert rng.generators_of({}, found).items() >= {("cuda", SECOND), ("cuda-2", FIRST)}
    assert devices.devices_of(placed(CPU), []) == [CPU]


def test_batches_go_to_the_first_network_and_not_to_a_lone_number():
    assert devices.device_for_batches(placed(CPU, shape=(1,)) + placed(FIRST, SECOND)) == FIRST
    assert devices.device_for_batches(placed(CPU, FIRST)) == CPU


def test_whatever_can_move_itself_does():
    class InPlace:
        def to(self, device):
            self.device = device

    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    batch = devices.moved({"all": [packed, InPlace(), torch.ones(1), "name"]}, META)["all"]
    assert [batch[0].data.device, batch[0].batch_sizes.device, batch[1].device, batch[2].device] == [
        META,
        CPU,
        META,
        META,
    ]
    assert batch[3] == "name"


@pytest.mark.parametrize(
    ("place", "precision", "bits"), [(CPU, "32", 23), (CPU, "bf16", 23), (FIRST, "32", 10), (FIRST, "bf16", 7)]
)
def test_only_an_accelerator_is_allowed_coarser_roundings(place, precision, bits):
    assert rounding(precision, *placed(place)) == 2**-bits


def test_an_engine_fits_with_torch_and_numpy_alone():
    program = """
import sys
sys.modules.update(dict.fromkeys(["safetensors", "tqdm", "psutil"]))
import torch, gradtight as gt
net = torch.nn.Linear(1, 1)
phase = gt.Phase("p", gt.Updater(torch.optim.SGD(net.parameters())), lambda x: net(x).sum())
print(gt.Engine([phase]).fit([torch.ones(1)], steps=2, progress=False)["step"])
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True).stdout == "2\n"
