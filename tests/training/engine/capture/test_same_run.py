"""Ordinary programs are really captured, and give the eager run bit for bit."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, RMSprop, lr_scheduler

import gradtight as gt
from tests.training.engine.capture.twins import DEVICE, WARM_UP, Program, assert_equal, fused, replays, run, twins
from tests.training.zoo import WIDTH, ZOO, mlp

DENSE = [kind for kind in ZOO if kind != "sparse"]
OPTIMIZERS = {
    "fused AdamW": fused,
    "fused SGD": partial(SGD, lr=0.05, momentum=0.9, fused=True),
    "SGD": partial(SGD, lr=0.05, momentum=0.9),
    "Adam": partial(Adam, lr=0.02),
    "capturable Adam": partial(Adam, lr=0.02, capturable=True, foreach=True),
    "RMSprop": partial(RMSprop, lr=0.01, momentum=0.5),
}
SCHEDULERS = {
    "none": lambda optimizer: None,
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.9),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=40),  # it moves the momentum too
}


@pytest.fixture(autouse=True)
def capturable_anywhere(monkeypatch):
    monkeypatch.setitem(Adam.__init__.__globals__, "_get_capturable_supported_devices", lambda **_: [DEVICE])


def with_ema(program):
    program.ema = gt.EMA(program.G, 0.9)
    program.engine_options["callbacks"] = [program.ema]


def with_penalty(program, **options):
    program.more_phases = lambda: [gt.Phase("r1", program.d, program.penalty, **options)]


def poison(program, step):
    program.batches[step]["real"][0, 0] = torch.nan


@pytest.mark.parametrize("network", DENSE)
def test_each_network_is_captured(network):
    def change(program):
        program.d_options["clip_norm"], program.g_options["clip_value"] = 0.1, 0.05

    assert replays(change, network=network, batches=6) == 6 - WARM_UP


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_norms_that_keep_their_weight_in_an_attribute_are_captured(wrap):
    assert replays(network=lambda: mlp(wrap=wrap), batches=6) == 6 - WARM_UP


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_and_schedulers_with_ema_and_a_bad_batch(optimizer, scheduler):
    def change(program):
        with_ema(program)
        poison(program, 5)
        program.d_options["scheduler"] = SCHEDULERS[scheduler](program.opt_d)
        program.g_options |= {"scheduler": SCHEDULERS[scheduler](program.opt_g), "scheduler_interval": "batch"}

    assert replays(change, network="batch norm", optimizer=OPTIMIZERS[optimizer], batches=8) == 8 - WARM_UP - 1


def test_a_fused_step_under_a_scheduler_runs_no_python(monkeypatch):
    program = Program()
    with_ema(program)
    program.g_options["scheduler"] = SCHEDULERS["exponential"](program.opt_g)
    run(program, capture=True)
    monkeypatch.setitem(Adam.__init__.__globals__, "adam", None)
    monkeypatch.setattr(gt.EMA, "_average", None)
    assert program.engine.step(program.batches[0])["g"].stepped


@pytest.mark.parametrize("network", ["batch norm", "spectral norm", "checkpoint"])
@pytest.mark.parametrize(("accumulate", "microbatches"), [(2, 1), (1, 2)])
def test_windows_and_microbatches_with_a_bad_batch(network, accumulate, microbatches):
    def change(program):
        program.d_options["accumulate"] = program.g_options["accumulate"] = accumulate
        program.engine_options["microbatches"] = microbatches
        poison(program, 4 * accumulate + 1)

    assert replays(change, network=network, batches=6 * accumulate + 1) >= 2


def test_a_window_can_be_flushed_saved_and_loaded_between_replays():
    def change(program):
        program.g_options["accumulate"], program.flushed = 3, []

        def act(step):
            if step == 14:
                program.flushed.append(program.g.flush())
            if step == 18:
                program.g.load_state_dict(copy.deepcopy(program.g.state_dict()))

        program.before_batch = act

    assert replays(change, batches=29) >= 8


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("schedule", [{"every": 2}, {"when": lambda step: step % 2 == 0}])
def test_a_lazy_penalty_on_the_same_updater(schedule, scheduler):
    def change(program):
        with_penalty(program, **schedule)
        program.d_options["scheduler"] = SCHEDULERS[scheduler](program.opt_d)
        poison(program, 8)

    assert replays(change, batches=12) == 12 - 2 * WARM_UP - 1


def test_a_short_last_batch_gets_a_graph_of_its_own():
    def change(program):
        for batch in program.batches[2::3]:
            batch["real"] = batch["real"][:5]

    assert replays(change, batches=15) == 15 - 2 * WARM_UP


def test_a_balancer_that_keeps_its_running_norm_in_a_tensor():
    def change(program):
        running = torch.ones((), device=DEVICE)

        def g_loss(batch, fake):
            (slope,) = program.g.grad(program.D(fake).square().mean(), [fake])
            running.lerp_(slope.norm(), 0.1)
            return gt.Loss({}, gradients=[(fake, slope / running)])

        program.g_loss = g_loss

    assert replays(change, batches=5) == 5 - WARM_UP


def test_bf16():
    assert replays(lambda program: program.engine_options.update(precision="bf16")) == 10 - WARM_UP


def test_graphs_give_way_where_an_eager_step_needs_their_memory(monkeypatch):
    monkeypatch.setattr("gradtight.training.engine.engine.CudaDevice.has_room_for_an_eager_step", lambda _: False)
    assert replays(lambda program: poison(program, 5), batches=8) == 8 - WARM_UP - 1


def test_fp16_through_overflows_and_growth():
    def change(program):
        program.engine_options["precision"] = "fp16"
        for options in (program.d_options, program.g_options):
            options["scaler"] = torch.amp.GradScaler(DEVICE, init_scale=2.0**22, growth_interval=1)

    captured = twins(change, batches=20)
    assert not captured.warnings and captured.replays >= 3
    assert any(update.skipped for updates in captured.result[0][-4:] for update in updates.values())


def test_a_nonfinite_gradient_raises_with_the_weights_as_they_were():
    program = Program()
    program.d_options["nonfinite"] = "raise"
    assert run(program, capture=True).replays
    before = copy.deepcopy(program.D.state_dict())
    poison(program, 0)
    with pytest.raises(gt.GradtightError, match="non-finite"):
        program.engine.step(program.batches[0])
    assert_equal(program.D.state_dict(), before)


def test_ignoring_nonfinite_gradients_takes_nothing_back():
    def change(program):
        program.d_options["nonfinite"] = program.g_options["nonfinite"] = "ignore"
        poison(program, 8)

    assert replays(change) == 10 - WARM_UP


def test_a_buffer_that_overflows_alone_is_mended():
    class Peak(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x):
            self.peak.add_(x.detach().max().exp())
            return x

    def change(program):
        program.batches[6]["real"][0, 0] = 200

    assert replays(change, network=lambda: nn.Sequential(Peak(), mlp())) == 10 - WARM_UP - 1


def test_validation_on_the_averaged_weights_keeps_the_graph():
    def change(program):
        with_ema(program)

        def validate(step):
            with program.ema.applied(), torch.no_grad():
                program.G.eval()(torch.ones(2, WIDTH, device=DEVICE))
            program.G.train()

        program.before_batch = validate

    assert replays(change, network="batch norm") == 10 - WARM_UP


@pytest.mark.parametrize("captures", [(True, True), (True, False), (False, True)])
def test_a_resumed_fit_is_the_unbroken_eager_one(captures, tmp_path):
    pytest.importorskip("safetensors")

    def fit(capture, steps, out):
        program = Program("batch norm", batches=4)
        with_ema(program)
        program.g_options |= {"scheduler": SCHEDULERS["exponential"](program.opt_g), "scheduler_interval": "epoch"}
        row = program.build(capture).fit(program.batches, steps=steps, out=tmp_path / out, log_every=3, progress=False)
        assert bool(program.engine.replays) == capture
        return program.state(), {name: value for name, value in row.items() if name.startswith(("d/", "g/"))}

    fit(captures[0], 9, "broken")
    assert_equal(fit(captures[1], 18, "broken"), fit(False, 18, "whole"))


def test_a_replay_makes_an_older_autograd_graph_stale():
    program = run(Program(), capture=True).program
    old = program.g_loss(None, program.generate(program.batches[0]))
    program.engine.step(program.batches[0])
    with pytest.raises(gt.GradtightError, match="stale"):
        program.g.minimize(old)


def test_a_copy_of_a_capturing_engine_trains_its_own_networks():
    program = run(Program(), capture=True).program
    twin, before = copy.deepcopy(program.engine), copy.deepcopy(program.G.state_dict())
    for batch in program.batches:
        twin.step(batch)
    assert twin.replays > program.engine.replays
    assert_equal(program.G.state_dict(), before)


def test_without_a_gpu_it_is_the_eager_run_and_says_nothing(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("tests.training.engine.capture.twins.DEVICE", "cpu")
    assert replays() == 0
