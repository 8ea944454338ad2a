"""gradtight with its default options, so each update also takes the gradient's norm and checks that it is finite."""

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


def fit(gan: Gan, batches: Batches) -> None:
    engine_of(gan).fit(batches, steps=len(batches), progress=False)


def recipe(gan: Gan, batches: Batches) -> None:
    """The Engine of `gradtight train hifigan`, with its own losses and optimizers."""
    assert gan.preset is not None
    build_engine(gan.preset, gan.G, gan.D).fit(batches, steps=len(batches), progress=False)


def engine_of(gan: Gan, microbatches: int = 1) -> gt.Engine:
    phases = [gt.Phase("d", gt.Updater(gan.opt_d), gan.d_loss), gt.Phase("g", gt.Updater(gan.opt_g), gan.g_loss)]
    return gt.Engine(phases, forward=gan.generate, modules={"G": gan.G, "D": gan.D}, microbatches=microbatches)
