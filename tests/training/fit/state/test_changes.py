"""A changed setting is refused by name, and with `new_settings` gives what a plain torch loop would."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import gradtight as gt
from tests.training.fit.checkpoints import test_format
from tests.training.runs import Crash, assert_same, at_step, batches, crash, line

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def parts(lr=0.1, eps=1e-8, schedule=lambda opt: None):
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    opt = torch.optim.Adam([{"params": [net.weight]}, {"params": [net.bias], "lr": lr, "eps": eps}], 0.05)
    return net, opt, schedule(opt)


def train(out, steps, settings, **options):
    net, opt, scheduler = parts(**settings)
    phase = gt.Phase("p", gt.Updater(opt, scheduler=scheduler), lambda x: net(x).square().mean())
    gt.Engine([phase], modules={"net": net}).fit(batches(1), steps=steps, out=out, progress=False, **options)
    return net.state_dict()


def by_hand(before, after, change, steps):
    net = opt = None
    for settings, first, last in ((before, 0, change), (after, change, steps)):
        old_net, old_opt = net, opt
        net, opt, scheduler = parts(**settings)
        if old_net:
            net.load_state_dict(old_net.state_dict())
            opt.state.update(zip(net.parameters(), old_opt.state.values(), strict=True))
        for step in range(last):
            if step >= first:
                opt.zero_grad()
                net(batches(1)[0]).square().mean().backward()
                opt.step()
            if scheduler:
                scheduler.step()
    return net.state_dict()


def sequence(length):
    return lambda opt: schedules.SequentialLR(
        opt, [schedules.LinearLR(opt), schedules.CosineAnnealingLR(opt, length)], [2]
    )


def chain(gamma):
    return lambda opt: schedules.ChainedScheduler([schedules.ConstantLR(opt), schedules.ExponentialLR(opt, gamma)])


def decay(length):
    return lambda opt: schedules.LambdaLR(opt, lambda step: max(0, 1 - step / length))


CHANGES = {
    "groups.1.lr": ({}, {"lr": 0.01}),
    "groups.1.eps": ({"schedule": chain(0.9)}, {"schedule": chain(0.9), "eps": 0.1}),
    "initial_lr": ({"schedule": decay(9)}, {"schedule": decay(9), "lr": 0.01}),
    "functions": ({"schedule": decay(9)}, {"schedule": decay(20)}),
    "T_max": ({"schedule": sequence(5)}, {"schedule": sequence(9)}),
    "gamma": ({"schedule": chain(0.9)}, {"schedule": chain(0.5)}),
    "milestones": tuple({"schedule": lambda opt, at=at: schedules.MultiStepLR(opt, [at])} for at in (2, 6)),
    "total_steps": tuple({"schedule": lambda opt, n=n: schedules.OneCycleLR(opt, 0.1, n)} for n in (9, 20)),
    "scheduler was None": ({}, {"schedule": decay(9)}),
    "scheduler was LambdaLR": ({"schedule": decay(9)}, {}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_rates_and_schedules(tmp_path, name):
    before, after = CHANGES[name]
    train(tmp_path, 4, before)
    with pytest.raises(gt.GradtightError, match=f"{name}.*new_settings=True"):
        train(tmp_path, 6, after)
    train(tmp_path, 4 + len(name) % 2, after, new_settings=True)
    assert_same(train(tmp_path, 8, after), by_hand(before, after, 4, 8))


def edited(engine, **values):
    for name, value in values.items():
        setattr(engine if hasattr(engine, name) else engine.phases[0], name, value)
    return engine


def with_average():
    engine = line(accumulate=2)
    engine.callbacks.append(gt.EMA(engine.modules["net"]))
    return engine


OTHERS = {
    "accumulate": lambda: line(accumulate=3),
    "clip_norm": lambda: line(accumulate=2, clip_norm=1.0),
    "microbatches": lambda: edited(line(accumulate=2), microbatches=2),
    "every": lambda: edited(line(accumulate=2), every=2),
    "scaler": lambda: line(accumulate=2, scaler=torch.amp.GradScaler("cpu", 4.0)),
    "EMA": with_average,
    "no state named": lambda: line(accumulate=2, state={"new": 1}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_settings(tmp_path, name):
    line(accumulate=2).fit(batches(), steps=3, out=tmp_path)
    with pytest.raises(gt.GradtightError, match=name):
        OTHERS[name]().fit(batches(), steps=5, out=tmp_path)
    OTHERS[name]().fit(batches(), steps=5, out=tmp_path, new_settings=True)
    assert OTHERS[name]().fit(batches(), steps=7, out=tmp_path)["step"] == 7


@pytest.mark.parametrize("new_settings", [False, True])
def test_a_rate_that_the_run_has_moved_is_no_change(tmp_path, new_settings):
    for steps in (3, 5):
        engine = line()
        engine.callbacks.append(at_step(2, lambda e=engine: e.updaters["u"].optimizer.param_groups[0].update(lr=0.5)))
        assert engine.fit(batches(), steps=steps, out=tmp_path, new_settings=new_settings)["u/lr"] == 0.5
    engine.updaters["u"].optimizer.param_groups[0]["lr"] = 0.25
    assert engine.fit(batches(), steps=6, out=tmp_path)["u/lr"] == 0.25


def test_a_new_plateau_scheduler_is_shown_the_runs_validations(tmp_path):
    def run(steps, patience, **options):
        def schedule(opt):
            return schedules.ReduceLROnPlateau(opt, factor=0.5, patience=patience)

        engine = line(schedule=schedule, scheduler_interval="plateau")
        watch = {"validate": lambda: {"x": 1}, "validate_every": 1, "monitor": "val/x"}
        engine.fit(batches(), steps=steps, **watch, **options)
        return engine.updaters["u"].optimizer.param_groups[0]["lr"]

    run(5, 9, out=tmp_path)
    assert run(6, 1, out=tmp_path, new_settings=True) == run(6, 1) == 0.05 / 4


def test_a_plateau_scheduler_without_a_record_keeps_its_reductions(tmp_path):
    def run(steps, lr, **options):
        def schedule(opt):
            return schedules.ReduceLROnPlateau(opt, factor=0.5, patience=0)

        net = nn.Linear(3, 2)
        opt = torch.optim.SGD(net.parameters(), lr)
        updater = gt.Updater(opt, scheduler=schedule(opt), scheduler_interval="plateau")
        engine = gt.Engine([gt.Phase("p", updater, lambda x: net(x).mean())], modules={"net": net})
        watch = {"validate": lambda: {"x": 1}, "validate_every": 1, "monitor": "val/x"}
        engine.fit(batches(), steps=steps, **watch, **options)
        return engine, opt.param_groups[0]["lr"]

    # The values of a fit without a folder are not on record, like those of version 0.1.
    engine, _ = run(3, 0.5)
    engine.fit(batches(), steps=3, out=tmp_path, validate=dict, validate_every=1, monitor="val/x")
    assert run(4, 0.25, out=tmp_path, new_settings=True)[1] == run(4, 0.25)[1] == 0.25 / 8


def test_new_settings_hold_when_the_same_engine_tries_again(tmp_path):
    def engine_of(gamma, *callbacks):
        return line(schedule=lambda opt: schedules.ExponentialLR(opt, gamma), callbacks=callbacks)

    engine_of(0.9).fit(batches(), steps=2, out=tmp_path)
    engine = engine_of(0.5, at_step(4, crash))
    with pytest.raises(Crash):
        engine.fit(batches(), steps=5, out=tmp_path, new_settings=True)
    engine.callbacks.clear()
    assert engine.fit(batches(), steps=5, out=tmp_path, new_settings=True)["u/lr"] == 0.05 / 32


def test_a_checkpoint_of_version_0_1_tells_a_changed_schedule(tmp_path, monkeypatch):
    shutil.copytree(Path(test_format.__file__).parent / "format-1", tmp_path / "old")
    original = schedules.MultiStepLR
    monkeypatch.setattr(schedules, "MultiStepLR", lambda opt, steps: original(opt, steps, gamma=0.5))
    with pytest.raises(gt.GradtightError, match=r"gamma was 0\.1 and is now 0\.5"):
        test_format.train(tmp_path / "old", 10)


@pytest.mark.parametrize("moves_rates", [False, True])
def test_a_groups_own_rate_is_compared_with_version_0_1_despite_callbacks(tmp_path, moves_rates):
    def run(steps, rate, **options):
        engine = line()
        group = engine.updaters["u"].optimizer.param_groups[0]
        group["lr"] = rate
        if moves_rates:
            engine.callbacks.append(at_step(1, lambda: engine.updaters["u"].optimizer.param_groups[0].update(lr=0.5)))
        else:
            engine.callbacks.append(at_step(1, lambda: None))
        return engine.fit(batches(), steps=steps, out=tmp_path, **options)["u/lr"]

    def forget_the_program(path):
        file, sums = path / "checkpoint.json", path / "SHA256SUMS"
        before = hashlib.sha256(file.read_bytes()).hexdigest()
        file.write_text(
            json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "program"})
        )
        sums.write_text(sums.read_text().replace(before, hashlib.sha256(file.read_bytes()).hexdigest()))

    reached = run(2, 0.05)
    forget_the_program(tmp_path / "checkpoints/step-00000002")
    with pytest.raises(gt.GradtightError, match=r"lr was .* and is now 0\.01"):
        run(3, 0.01)
    assert run(3, 0.05) == reached
