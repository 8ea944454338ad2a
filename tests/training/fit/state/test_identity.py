import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.runs import Crash, assert_same, at_step, batches, crash, fit, gan, line, weights


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed(edit):
    engine = gan()
    edit(engine)
    return engine


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (gan, {"config": {"preset": "v2", "betas": (1, 2)}}, "config.preset was v1 and is now v2"),
        (lambda: gan(width=6), {}, r"modules.G.0.weight was float32\[5, 3\] and is now float32\[6, 3\]"),
        (
            lambda: changed(lambda e: e.modules["D"].add_module("1", nn.ReLU())),
            {},
            "was Tanh and is now ReLU",
        ),
        (lambda: changed(lambda e: e.modules.update(E=nn.Linear(1, 1))), {}, "modules.E was absent"),
        (lambda: changed(lambda e: e.callbacks.clear()), {}, "callbacks.EMA was present and is now absent"),
        (lambda: changed(lambda e: e.state.update(new=1)), {}, "no state named 'new'"),
        (gan, {"steps": 2}, "already past steps=2"),
        (gan, {"resume": False}, "already holds a run"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(tmp_path, make, options, message):
    config = {"config": {"preset": "v1", "betas": (1, 2)}}
    fit(gan(), tmp_path, 3, **config)
    engine, files = make(), contents_of(tmp_path)
    before = weights(engine)
    with pytest.raises(gt.GradtightError, match=message):
        fit(engine, tmp_path, **config | options)
    assert contents_of(tmp_path) == files
    assert_same(weights(engine), before)


def test_another_optimizer_is_refused(tmp_path):
    line().fit(batches(), steps=1, out=tmp_path)
    with pytest.raises(gt.GradtightError, match="optimizer was SGD and is now Adam"):
        line(torch.optim.Adam).fit(batches(), steps=2, out=tmp_path)


def test_compiling_is_no_change(tmp_path):
    engine = gan("compile", start=1)
    fit(gan(), tmp_path, 3)
    fit(engine, tmp_path, 3)
    calm = gan()
    fit(calm, None, 3)
    assert_same(weights(engine), weights(calm))


def two_layers(given, callbacks=lambda *_: []):
    torch.manual_seed(0)
    layers = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}
    optimizer = torch.optim.Adam([each for name in given for each in layers[name].parameters()], 0.1)
    phase = gt.Phase("p", gt.Updater(optimizer), lambda x: layers["b"](layers["a"](x)).square().mean())
    return gt.Engine([phase], modules=layers, callbacks=callbacks(optimizer, layers))


def test_parameters_in_another_order_are_refused(tmp_path):
    two_layers("ab").fit([torch.ones(2)], steps=1, out=tmp_path)
    with pytest.raises(gt.GradtightError, match=r"was a\.weight and is now b\.weight"):
        two_layers("ba").fit([torch.ones(2)], steps=2, out=tmp_path)


def test_a_group_that_was_added_on_the_way_comes_back(tmp_path):
    def thawing(optimizer, layers):
        class Thaw(gt.Callback):
            def batch_start(self, engine, batch):
                if engine.step_count == 2:
                    optimizer.add_param_group({"params": layers["a"].parameters(), "lr": 0.01})

        return [Thaw()]

    stopped, resumed, calm = (two_layers("b", thawing) for _ in range(3))
    for engine, steps, out in ((stopped, 4, tmp_path), (resumed, 8, tmp_path), (calm, 8, None)):
        engine.fit([torch.ones(2)], steps=steps, out=out)
    assert_same(weights(resumed), weights(calm))


def test_an_engine_that_is_ahead_of_its_own_checkpoint_goes_on(tmp_path):
    engine, plain = line(), line()
    engine.fit(batches(1), steps=1, out=tmp_path)
    engine.step(batches(2)[1])
    engine.fit(batches(1), steps=3, out=tmp_path)
    for index in (0, 1, 0):
        plain.step(batches(2)[index])
    assert_same(weights(engine), weights(plain))


def test_an_engine_is_not_taken_back_to_another_runs_checkpoint(tmp_path):
    line().fit(batches(), steps=1, out=tmp_path)
    engine = line()
    engine.fit(batches(), steps=2)
    with pytest.raises(gt.GradtightError, match="another run's step 1"):
        engine.fit(batches(), steps=3, out=tmp_path)


def test_an_engine_that_broke_off_within_a_step_goes_back(tmp_path):
    engine, calm = line(callbacks=[at_step(3, crash)]), line()
    with pytest.raises(Crash):
        engine.fit(batches(), steps=5, out=tmp_path, checkpoint_every=2)
    engine.callbacks.clear()
    engine.fit(batches(), steps=5, out=tmp_path)
    calm.fit(batches(), steps=5)
    assert_same(weights(engine), weights(calm))


@pytest.mark.parametrize("place", ["state", "config"])
@pytest.mark.parametrize("depth", [0, 5000])
def test_endless_nesting_gets_a_sentence(tmp_path, place, depth):
    nest = inner = {}
    for _ in range(depth):
        inner = inner.setdefault("a", {})
    inner["b"] = None if depth else nest
    engine, options = (line(state=nest), {}) if place == "state" else (line(), {"config": nest})
    with pytest.raises(gt.GradtightError, match="contains itself, or is nested"):
        engine.fit(batches(), steps=1, out=tmp_path, **options)
