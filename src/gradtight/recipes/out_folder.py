"""What `--out` holds already: a run to resume, the start of one, or files that a run must not replace."""

import json
import os
from pathlib import Path
from typing import Any

from gradtight import GradtightError
from gradtight.recipes import weights
from gradtight.recipes.files import SAMPLE_NAME
from gradtight.recipes.settings import Settings

_NETWORKS = ("generator", "discriminator")
_FIRST_ROWS = ({"step", "val/mel_l1"}, {"step", "val/spread"})
_LONGEST_FIRST_ROW = 1000


def check(settings: Settings) -> None:
    out = settings.out
    if out.exists() and not out.is_dir():
        raise GradtightError(f"--out {out} is a file, and a folder is needed.")
    stored = [path for name in _NETWORKS if os.path.lexists(path := weights.path_of(out, name))]
    if foreign := [path for path in stored if not weights.is_ours(path)]:
        raise _in_the_way(foreign[0])
    if has_checkpoint(out):
        if not settings.resume:
            raise GradtightError(f"{out} already holds a run: add --resume, or choose another --out.")
    elif stored:
        raise GradtightError(
            f"{out} holds a trained {stored[0].stem} and no checkpoint to resume: "
            f"choose another --out, with --init-from {out} to go on from its weights."
        )
    elif _has_begun(out):
        if not settings.resume:
            raise GradtightError(
                f"{out} already holds the start of a run: add --resume to redo it, or choose another --out."
            )
    else:
        samples = [path for path in settings.samples.glob("*") if SAMPLE_NAME.fullmatch(path.name.lower())]
        if foreign := [*out.glob("metrics.jsonl"), *samples]:
            raise _in_the_way(foreign[0])
    if os.path.lexists(settings.samples) and not settings.samples.is_dir():
        raise _in_the_way(settings.samples)


def has_checkpoint(out: Path) -> bool:
    return bool(_manifests(out))


def result_step(out: Path) -> int:
    """The step that the weights files are of, or 0 if there is no checkpoint to tell."""
    manifest = _newest_manifest(out)
    if manifest.get("best") and manifest["config"].get("keep_best"):
        manifest = next(iter(manifest["best"].values()))
    return int(manifest.get("step", 0))


def saved_config(out: Path) -> dict[str, Any] | None:
    return _newest_manifest(out).get("config")


def _newest_manifest(out: Path) -> dict[str, Any]:
    """Of those that are readable. `fit` reports the others."""
    for path in _manifests(out):
        try:
            manifest = dict(json.loads(path.read_bytes()))
            return manifest | {"config": dict(manifest["config"])}
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue
    return {}


def _manifests(out: Path) -> list[Path]:
    """Newest first. Other trainers call a folder `checkpoints` too."""
    return sorted(out.glob("checkpoints/step-*[0-9]/checkpoint.json"), reverse=True)


def _has_begun(out: Path) -> bool:
    """Whether a recipe started here. `fit` makes the log before the first validation, which gives its first row."""
    metrics = out / "metrics.jsonl"
    if not metrics.is_file():
        return False
    with metrics.open("rb") as file:
        first = file.readline(_LONGEST_FIRST_ROW)
    if not first:
        return (out / "checkpoints").is_dir()
    try:
        return set(json.loads(first)) in _FIRST_ROWS
    except (ValueError, TypeError, RecursionError):
        return False


def _in_the_way(path: Path) -> GradtightError:
    return GradtightError(
        f"{path} is not from `gradtight train`, or is damaged, and would be replaced: "
        "move it away, or choose another --out."
    )
