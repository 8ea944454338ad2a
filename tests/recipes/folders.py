"""Small data folders, and the command line run on them."""

import json
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from gradtight.cli.main import main


def tone(seconds: float, rate: int, hz: float = 220) -> np.ndarray:
    time = np.arange(round(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * hz * time) + 0.1 * np.sin(2 * np.pi * 3 * hz * time)


def write_sound(path: Path, audio: np.ndarray, rate: int = 8000, subtype: str | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, subtype)
    return path


def recordings(folder: Path, count: int = 5) -> Path:
    for index in range(count):
        write_sound(folder / f"{index}.wav", tone(0.5, 8000, 150 + 40 * index))
    return folder


def pictures(folder: Path, count: int = 6) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(random.integers(256, size=(20, 20), dtype=np.uint8)).save(folder / f"{index}.png")
    return folder


def cut_short(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def gradtight(*arguments: object) -> int:
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return exit.code


def rows(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def contents(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
