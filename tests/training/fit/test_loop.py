import itertools
import math
import sys

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import gradtight as gt
from tests.training import runs
from tests.training.runs import assert_same, batches, everything, fit, gan, hook, line, rows


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_fit_is_the_plain_loop_whatever_it_validates_and_saves(tmp_path, options):
    plain, loader = gan(), runs.noisy_loader(**options)
    for count in (5, 5, 4):
        for batch in itertools.islice(loader, count + (count == 5)):
            plain.step(batch)
        if count == 5:
            plain.updaters["g"].scheduler.step()
    expected = everything(plain)

    engine = gan()
    fit(engine, tmp_path, loader=runs.noisy_loader(**options), checkpoint_every=3)
    assert_same(everything(engine), expected)


def test_rows_hold_the_means_since_the_row_before(tmp_path):
    seen = []
    engine = gan(callbacks=[hook("batch_end", lambda engine, batch, updates: seen.append(updates))])
    last = fit(engine, tmp_path, steps=7, log_every=3, validate_every=6)

    first, third, sixth, seventh = rows(tmp_path)
    assert list(first) == ["step", "val/size"]
    assert sixth == pytest.approx(
        {
            "step": 6,
            "d/real": sum(u["d"].terms["real"].item() for u in seen[3:6]) / 3,
            "d/fake": sum(u["d"].terms["fake"].item() for u in seen[3:6]) / 3,
            "d/loss": sum(u["d"].loss.item() for u in seen[3:6]) / 3,
            "d/grad_norm": seen[5]["d"].grad_norm.item(),
            "g/spread": sum(u["g"].metrics["spread"].item() for u in seen[3:6]) / 3,
            "g/adversarial": sum(u["g"].loss.item() for u in seen[3:6]) / 3,
            "g/loss": sum(u["g"].loss.item() for u in seen[3:6]) / 3,
            "g/grad_norm": sum(u["g"].grad_norm.item() for u in seen[3:6]) / 3,
            "d/lr": 0.01 / 3,
            "g/lr": 0.008,
            "val/size": sixth["val/size"],
        }
    )
    assert "val/size" not in third
    assert "val/size" in seventh and "d/grad_norm" not in seventh
    assert last == seventh


def test_a_value_that_is_not_finite_is_null(tmp_path):
    last = line().fit(batches(), steps=1, out=tmp_path, validate=lambda: {"bad": math.inf})
    assert last["val/bad"] == math.inf
    assert rows(tmp_path)[-1]["val/bad"] is None


def test_every_callback_fires_in_order(tmp_path):
    calls = []
    names = [name for name in vars(gt.Callback) if not name.startswith("_")]
    hooks = [hook(name, lambda engine, *rest, name=name: calls.append((name, rest))) for name in names]
    engine = line(callbacks=hooks)
    engine.fit(batches(2), steps=4, out=tmp_path, validate=lambda: {"x": 1}, validate_every=2, checkpoint_every=2)

    step = ["batch_start", "after_backward", "before_step", "after_step", "before_clear", "batch_end"]
    epoch = [*step, *step, "after_validation", "after_log", "epoch_end", "after_checkpoint"]
    assert [name for name, _ in calls] == ["fit_start", "after_validation", "after_log", *epoch, *epoch, "fit_end"]
    assert {name for name, _ in calls} == set(names)
    assert [rest for name, rest in calls if name == "epoch_end"] == [(0,), (1,)]
    assert dict(calls)["after_validation"] == ({"x": 1.0},)
    assert dict(calls)["after_checkpoint"] == (tmp_path / "checkpoints" / "step-00000004",)


def test_validation_is_in_eval_mode_and_leaves_each_mode_as_it_was():
    engine = gan()
    G = engine.modules["G"]
    G[2].eval()

    def validate():
        return {"training": sum(m.training for m in G.modules()), "grad": torch.is_grad_enabled()}

    last = fit(engine, None, steps=1, validate=validate)
    assert last["val/training"] == last["val/grad"] == 0
    assert [layer.training for layer in G] == [True, True, False, True]


@pytest.mark.parametrize("sized", [True, False])
def test_a_scheduler_by_epoch(sized):
    class Unsized:
        def __iter__(self):
            return iter(batches(3))

    engine = line(schedule=lambda opt: StepLR(opt, 1, 0.5), scheduler_interval="epoch")
    assert engine.fit(batches(3) if sized else Unsized(), steps=7)["u/lr"] == 0.05 / 4


def on_plateau():
    return line(schedule=lambda opt: ReduceLROnPlateau(opt, factor=0.5, patience=0), scheduler_interval="plateau")


def test_a_plateau_scheduler_sees_only_the_regular_validations(tmp_path):
    options = {"out": tmp_path, "validate": lambda: {"x": 1}, "validate_every": 2, "monitor": "val/x"}
    on_plateau().fit(batches(), steps=3, **options)
    engine = on_plateau()
    engine.fit(batches(), steps=7, **options)
    assert engine.updaters["u"].scheduler.last_epoch == 3
    assert engine.updaters["u"].optimizer.param_groups[0]["lr"] == 0.05 / 4


def test_a_plateau_scheduler_can_watch_a_training_loss():
    engine = on_plateau()
    last = engine.fit(batches(1), steps=6, log_every=2, monitor={"u": "p/loss"})
    assert engine.updaters["u"].scheduler.best == last["p/loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "monitor=None"),
        ({"monitor": "val/x", "validate": dict}, "validate_every"),
        ({"monitor": "val/y", "validate": lambda: {"x": 1}, "validate_every": 9}, "There are: val/x"),
        ({"monitor": "p/los", "log_every": 1}, "There are: .*p/loss"),
    ],
)
def test_a_plateau_scheduler_that_would_never_step_is_refused(options, message):
    with pytest.raises(gt.GradtightError, match=message):
        on_plateau().fit(batches(), steps=2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps is .* whole number"),
        ({"steps": 1e3}, "steps is .* whole number"),
        ({"log_every": 0}, "log_every is .* whole number"),
        ({"keep": 0}, "keep is .* whole number"),
        ({"checkpoint_minutes": "5"}, "checkpoint_minutes must be"),
        ({"checkpoint_every": 5}, "without out"),
        ({"validate_every": 5}, "without validate"),
        ({"validate": batches()}, "must be a function"),
        ({"validate": lambda: 0.5}, "dict of single numbers"),
        ({"validate": lambda: {"x": torch.ones(2)}}, "dict of single numbers"),
        ({"loader": []}, "no batch"),
        ({"loader": DataLoader(torch.ones(2, 3), 4, drop_last=True)}, "drop_last"),
        ({"loader": iter(batches(2))}, "only once"),
        ({"loader": 3}, "DataLoader or a list"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(gt.GradtightError, match=message):
        line().fit(**{"loader": batches(), "steps": 3} | options)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_a_second_fit_without_a_folder_goes_on_where_the_first_ended(options):
    once = gan()
    fit(once, None, loader=runs.noisy_loader(**options))
    expected = everything(once)
    engine, loader = gan(), runs.noisy_loader(**options)
    with runs.no_warnings():
        for steps in (3, 5, 7, 14):
            fit(engine, None, steps, loader)
    assert_same(everything(engine), expected)


def test_networks_that_were_not_named_and_bare_parameters_are_saved(tmp_path):
    def train(steps, out, start):
        torch.manual_seed(start)
        net, gain = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), nn.Parameter(torch.randn(()))
        updater = gt.Updater(torch.optim.Adam([gain, *net.parameters()]))
        phase = gt.Phase("p", updater, lambda batch, *_: (gain * net(batch)).exp().mean())
        gt.Engine([phase]).fit(batches(), steps=steps, out=out)
        return gain, net.state_dict()

    train(3, tmp_path, 0)
    assert_same(train(6, tmp_path, 1), train(6, None, 0))


def test_the_progress_bar_shows_steps_and_losses(capsys):
    line().fit(batches(), steps=3)
    shown = capsys.readouterr().err
    assert "3/3" in shown and "p/loss=" in shown
    line().fit(batches(), steps=3, progress=False)
    assert capsys.readouterr().err == ""


def test_tensorboard_has_the_rows(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in (2, 4):
        line().fit(batches(), steps=steps, out=tmp_path, log_every=1, tensorboard=True)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("p/loss")
    assert [(e.step, e.value) for e in events] == [(row["step"], row["p/loss"]) for row in rows(tmp_path)]


def test_tensorboard_when_missing_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(gt.GradtightError, match=r"gradtight\[tensorboard\]"):
        line().fit(batches(), steps=1, out=tmp_path, tensorboard=True)
