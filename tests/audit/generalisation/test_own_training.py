"""The audit has nothing to say against gradtight's own Updater, Engine, examples and recipes."""

import importlib
from pathlib import Path

import pytest
import torch

import gradtight as gt
from tests.audit.generalisation.examiner import check_silent
from tests.audit.generalisation.kit import adam, batches, mlp, mse, scaler
from tests.recipes.folders import gradtight, pictures, recordings
from tests.training.distributed.gans import train_lazily
from tests.training.oracle import assert_same, engine_loop, engine_of, updater_loop, updaters
from tests.training.updater.test_adapters import lightning_fit, new_gan, new_scaler
from tests.training.zoo import OPTIMIZERS, ZOO, Gan

EXAMPLES = sorted({path.stem for path in Path(__file__).parents[3].glob("examples/*.py")} - {"leaking_gan"})


def silently(function, *arguments, **options):
    with gt.audit() as report:
        result = function(*arguments, **options)
    check_silent(report)
    return result


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize("kind", ZOO)
def test_the_zoo(kind, loop):
    assert_same(silently(lambda: loop(Gan(kind, batches=5))), loop(Gan(kind, batches=5)))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("loop", "options"),
    [
        (updater_loop, {"accumulate": 3, "clip_norm": 0.1, "clip_value": 0.05}),
        (engine_loop, {"accumulate": 2}),
        (engine_loop, {"microbatches": 3, "clip_norm": 0.1}),
    ],
)
def test_accumulation_and_microbatches(optimizer, loop, options):
    silently(lambda: loop(Gan("spectral norm", optimizer, batches=12), **options))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_fp16_that_overflows_and_grows(optimizer, accumulate):
    def train():
        gan = Gan(optimizer=optimizer, batches=16)
        d, g = (
            gt.Updater(each, accumulate=accumulate, clip_norm=0.5, scaler=scaler(init_scale=2.0**19, growth_interval=2))
            for each in (gan.opt_d, gan.opt_g)
        )
        engine = engine_of(gan, d, g, precision="fp16", microbatches=2)
        return [engine.step(batch)["d"].skipped for batch in gan.batches]

    assert any(silently(train))


@pytest.mark.parametrize(
    ("way", "precision", "microbatches"), [("updater", "32", 1), ("engine", "bf16", 2), ("engine", "fp16", 1)]
)
def test_a_lazy_penalty(way, precision, microbatches):
    silently(lambda: train_lazily(Gan(batches=16), way, precision, microbatches))


def test_simultaneous_play():
    def train():
        gan = Gan(optimizer="fused Adam", batches=8)
        d, g = updaters(gan, clip_norm=0.1)
        for batch in gan.batches:
            fake = gan.generate(batch)
            gt.minimize({d: gan.d_loss(batch, fake), g: gan.g_loss(batch, fake)})

    silently(train)


@pytest.mark.parametrize("together", [False, True])
def test_a_trunk_that_two_updaters_share(together):
    def train():
        trunk, a, b = mlp(), mlp(), mlp()
        first, second = gt.Updater(adam(trunk, a), accumulate=2), gt.Updater(adam(trunk, b), accumulate=3)
        for x in batches():
            if together:
                h = trunk(x)
                gt.minimize({first: mse(a(h), x), second: mse(b(h), -x)})
            else:
                first.minimize(mse(a(trunk(x)), x))
                second.minimize(mse(b(trunk(x)), -x))

    silently(train)


@pytest.mark.filterwarnings("ignore::gradtight.errors.GradtightWarning")
def test_skipped_batches_under_a_scheduler_and_one_autocast():
    def train():
        net = mlp()
        optimizer = adam(net)
        updater = gt.Updater(optimizer, clip_norm=1, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))
        with torch.autocast("cpu", torch.bfloat16):
            for i, x in enumerate(batches()):
                updater.minimize(mse(net(x), x / (i % 3)))

    silently(train)


def test_fit_with_a_late_phase_and_a_resume(tmp_path):
    def train():
        for steps in (6, 14):
            gan = Gan()
            d, g = updaters(gan)
            phases = [gt.Phase("g", g, gan.g_loss), gt.Phase("d", d, gan.d_loss, start=10, forward="fresh")]
            engine = gt.Engine(phases, forward=gan.generate, modules={"G": gan.G, "D": gan.D})
            engine.fit(gan.batches, steps=steps, out=tmp_path, resume=True, progress=False)

    silently(train)


@pytest.mark.parametrize("precision", ["32", "bf16", "fp16"])
def test_inside_lightning(precision):
    def train():
        gan = new_gan()
        lightning_fit(gan, precision, new_scaler(precision), gan.batches)

    silently(train)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples(name):
    silently(importlib.import_module(f"examples.{name}").main, steps=10)


def test_the_hifigan_recipe(tmp_path):
    options = "--gradient-penalty", 1, "--microbatches", 2
    data = "--data", recordings(tmp_path / "data"), "--preset", "tiny", "--batch-size", 2
    assert silently(gradtight, "train", "hifigan", *data, "--out", tmp_path / "run", "--steps", 4, *options) == 0


@pytest.mark.parametrize("options", [(), ("--precision", "fp16", "--microbatches", 2)])
def test_the_dcgan_recipe(tmp_path, options):
    data = "--data", pictures(tmp_path / "data"), "--width", 2, "--image-size", 16, "--batch-size", 4
    assert silently(gradtight, "train", "dcgan", *data, "--out", tmp_path / "run", "--steps", 10, *options) == 0
