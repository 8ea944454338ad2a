"""gradtight with its default options, so each update also takes the gradient's norm and checks that it is finite."""

from functools import partial
from typing import Any

import gradtight as gt
from benchmarks.ways import Batches
from benchmarks.workloads import Gan
from gradtight.recipes.hifigan.engine import build_engine


def updaters(gan: Gan, batches: Batches) -> None:
    d, g = gt.Updater(gan.opt_d), gt.Updater(gan.opt_g)
    for batch in batches:
        fake = gan.generate(batch)
        d.minimize(gan.d_loss(batch, fake))
        g.minimize(gan.g_loss(batch, fake))


def engine(gan: Gan, batches: Batches) -> None:
    step = engine_of(gan).step
    for batch in batches:
        step(batch)


def captured(gan: Gan, batches: Batches) -> None:
    engine = engine_of(gan, capture=True)
    for batch in batches:
        engine.step(batch)
    gan.replays = engine.replays


def fit(gan: Gan, batches: Batches) -> None:
    engine_of(gan).fit(batches, steps=len(batches), progress=False)


def recipe(gan: Gan, batches: Batches, **options: Any) -> None:
    """The Engine of `gradtight train hifigan`, with its own losses and optimizers."""
    assert gan.preset is not None
    engine = build_engine(gan.preset, gan.G, gan.D, **options)
    engine.fit(batches, steps=len(batches), progress=False)
    gan.replays = engine.replays


captured_recipe = partial(recipe, capture=True)
captured_bf16_recipe = partial(recipe, capture=True, precision="bf16")


def engine_of(gan: Gan, microbatches: int = 1, capture: bool = False) -> gt.Engine:
    phases = [gt.Phase("d", gt.Updater(gan.opt_d), gan.d_loss), gt.Phase("g", gt.Updater(gan.opt_g), gan.g_loss)]
    modules = {"G": gan.G, "D": gan.D}
    return gt.Engine(phases, forward=gan.generate, modules=modules, microbatches=microbatches, capture=capture)
