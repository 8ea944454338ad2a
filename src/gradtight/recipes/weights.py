"""A trained network as a safetensors file that says which model it is."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from gradtight import GradtightError
from gradtight.recipes.files import replacing

FORMAT = 1


def path_of(run: Path, network: str) -> Path:
    return run / f"{network}.safetensors"


def generator_of(run: Path) -> Path:
    """People name a run's folder, or the one file that they were sent."""
    return run if run.is_file() else path_of(run, "generator")


def save(network: nn.Module, path: Path, model: dict[str, Any]) -> None:
    # One entry, because the order of several varies, and equal runs should give equal files.
    metadata = {"gradtight": json.dumps({"format": FORMAT, **model})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(network.state_dict(), metadata))


def describe(path: Path, recipe: str) -> dict[str, Any]:
    """The `model` that a file of this recipe was saved with."""
    if not path.is_file():
        raise GradtightError(f"{path} does not exist: name the --out folder of a run that has saved.")
    try:
        with safe_open(path, "pt") as file:
            model = dict(json.loads((file.metadata() or {})["gradtight"]))
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise GradtightError(f"{path} is damaged, or was not written by `gradtight train`.") from None
    if (version := model.pop("format", None)) != FORMAT:
        raise GradtightError(f"{path} has format {version}, and this gradtight reads {FORMAT}: upgrade it.")
    if model.get("recipe") != recipe:
        raise GradtightError(f"{path} is from a {model.get('recipe')} run, and a {recipe} run is needed.")
    return model


def load(network: nn.Module, path: Path, model: dict[str, Any]) -> None:
    """Fill `network`, which was built as `model` says, from the file."""
    saved = describe(path, model["recipe"])
    try:
        network.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError:
        changes = [f"{key} {saved.get(key)}, not {new}" for key, new in model.items() if saved.get(key) != new]
        difference = "; ".join(changes) or "other tensors"
        raise GradtightError(f"{path} does not fit this model: it has {difference}.") from None
