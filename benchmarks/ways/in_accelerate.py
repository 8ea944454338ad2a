"""Accelerate, with the tuned step. The loader is left unwrapped, as its batches are on the device already."""

from dataclasses import replace

from accelerate import Accelerator

from benchmarks.ways import Batches
from benchmarks.ways.by_hand import TunedStep
from benchmarks.workloads import Gan


def train(gan: Gan, batches: Batches) -> None:
    accelerator = Accelerator(cpu=gan.device.type == "cpu", device_placement=False)
    G, D, opt_g, opt_d = accelerator.prepare(gan.G, gan.D, gan.opt_g, gan.opt_d)
    step = TunedStep(replace(gan, G=G, D=D, opt_g=opt_g, opt_d=opt_d), accelerator.backward)
    for batch in batches:
        step(batch)
