"""`gradtight train dcgan`."""

from gradtight.recipes import run, weights
from gradtight.recipes.dcgan.data import Pictures
from gradtight.recipes.dcgan.engine import LEARNING_RATE, build_engine
from gradtight.recipes.dcgan.models import Discriminator, Generator
from gradtight.recipes.dcgan.validation import validate
from gradtight.recipes.loader import Loader
from gradtight.recipes.replicas import replicate
from gradtight.recipes.settings import Settings

BATCH_SIZE = 128
STEPS = 10_000
VALIDATE_EVERY = 250


def train(settings: Settings, *, image_size: int | None = None, width: int = 64) -> None:
    with run.started(settings) as device:
        pictures = Pictures(settings.data, image_size)
        loader = Loader(pictures, settings.batch_size or BATCH_SIZE, settings.seed)
        size, channels = pictures.size, pictures.channels
        generator = Generator(size, channels, width).to(device)
        discriminator = Discriminator(size, channels, width).to(device)
        model = {"recipe": "dcgan", "image_size": size, "channels": channels, "width": width}
        this_run = run.Run(settings, model, generator, discriminator)
        engine = build_engine(
            replicate(generator),
            replicate(discriminator),
            learning_rate=LEARNING_RATE if settings.learning_rate is None else settings.learning_rate,
            precision=settings.precision,
            microbatches=settings.microbatches,
        )

        kind = "colour" if channels == 3 else "grey"
        run.say(f"DCGAN on {device.type}: {len(pictures):,} {kind} images at {size} by {size}.")
        this_run.fit(
            engine,
            loader,
            lambda: validate(generator, settings.sample(engine.step_count, "png")),
            steps=STEPS,
            validate_every=VALIDATE_EVERY,
            config={"data": run.fingerprint(pictures.files.paths, settings.data), "images": len(pictures)},
        )
        run.say(f"The generator is {weights.path_of(settings.out, 'generator')}")
        run.say(f"Look at {settings.sample(engine.step_count, 'png')}")
