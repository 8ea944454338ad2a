"""`gradtight train hifigan`."""

from dataclasses import replace
from pathlib import Path

from gradtight.recipes import run, weights
from gradtight.recipes.hifigan import data
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.engine import build_engine
from gradtight.recipes.hifigan.presets import PRESETS
from gradtight.recipes.hifigan.validation import validate
from gradtight.recipes.hifigan.vocoder import Vocoder
from gradtight.recipes.loader import Loader
from gradtight.recipes.replicas import replicate
from gradtight.recipes.settings import Settings


def train(
    settings: Settings,
    preset: str = "v1",
    *,
    sample_rate: int | None = None,
    gradient_penalty: float = 0.0,
    val_list: Path | None = None,
) -> None:
    rate = sample_rate or PRESETS[preset].sample_rate
    sizes = replace(PRESETS[preset], sample_rate=rate)
    if settings.learning_rate is not None:
        sizes = replace(sizes, learning_rate=settings.learning_rate)
    with run.started(settings) as device:
        training, validation = data.split(settings.data, rate, val_list)
        loader = Loader(data.Segments(training, sizes.segment), settings.batch_size or sizes.batch_size, settings.seed)
        vocoder, discriminators = Vocoder(sizes).to(device), Discriminators(sizes).to(device)
        model = {"recipe": "hifigan", "preset": preset, "sample_rate": rate}
        this_run = run.Run(settings, model, vocoder.generator, discriminators)
        engine = build_engine(
            sizes,
            replicate(vocoder.generator),
            replicate(discriminators),
            gradient_penalty=gradient_penalty,
            precision=settings.precision,
            microbatches=settings.microbatches,
        )

        run.say(
            f"HiFi-GAN {preset} at {rate} Hz on {device.type}: "
            f"{len(training):,} recordings to train on, {len(validation):,} to validate on."
        )
        this_run.fit(
            engine,
            loader,
            lambda: validate(vocoder, validation, settings, engine.step_count),
            steps=sizes.steps,
            validate_every=sizes.validate_every,
            config={
                "gradient_penalty": gradient_penalty,
                **run.fingerprint([one.path for one in training], [one.checksum for one in training], settings.data),
            },
        )
        run.say(f"The generator is {weights.path_of(settings.out, 'generator')}")
        run.say(f"Listen to {settings.sample(engine.step_count, 'wav')}")
