"""The files of one checkpoint."""

import hashlib
import json
import shutil
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gradtight.atomic import flush
from gradtight.errors import GradtightError
from gradtight.training.distributed.world import on_all_ranks, on_rank_zero, rank, world, world_size
from gradtight.training.fit.checkpoints.decoding import Saved
from gradtight.training.fit.checkpoints.tensors import bytes_of, stored

FORMAT = 1
MANIFEST = "checkpoint.json"
SUMS = "SHA256SUMS"
# Tensors are not in the JSON files, so these have megabytes at most. Parsing takes ten times a file's size in memory.
LARGEST_TEXT = 2**29


class Checkpoint:
    """One checkpoint's folder, for reading. It needs no other rank."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest: dict[str, Any] = _read_json(path / MANIFEST)
        if type(version := self.manifest["format"]) is int and version != FORMAT:
            raise GradtightError(
                f"{path} has checkpoint format {version}, and this gradtight reads format {FORMAT}. "
                "Resume it with the version that wrote it."
            )
        self.step, self.ranks = int(self.manifest["step"]), int(self.manifest["ranks"])
        self.sources: list[dict[str, str]] = self.manifest.get("sources", [])
        self.best: dict[str, Any] = self.manifest.get("best", {})

    def rank_state(self, index: int, device: torch.device) -> Saved:
        """Its tensors are mapped from the files. Those that were on an accelerator are decoded to `device`."""
        from safetensors.torch import load_file

        tensors = ChainMap(*(load_file(self.path / f"rank-{i}.safetensors") for i in dict.fromkeys((index, 0))))
        return Saved(_read_json(self.path / f"rank-{index}.json"), tensors, device)


def write(path: Path, manifest: dict[str, Any], tree: Any, tensors: Mapping[str, Tensor]) -> None:
    """All ranks write their state into an empty folder, and flush it to the disk."""
    own = _not_on_first_rank(tensors)
    sums = on_all_ranks(lambda: _write_rank(path, tree, own))
    on_rank_zero(lambda: _seal(path, {"format": FORMAT, "ranks": world_size(), **manifest}, "".join(sums)))


def damage(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading."""
    return next(filter(None, on_all_ranks(lambda: damage_of_share(path, rank(), world_size()))), None)


def digest(path: Path) -> str:
    """Stands for a checkpoint's contents, wherever it is moved."""
    return _sum_line(path / SUMS).split()[0]


def _read_json(path: Path) -> Any:
    _check_size(path)
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise GradtightError(f"{path} is nested too deeply to be a checkpoint's. Restore or remove it.") from None


def _check_size(path: Path) -> None:
    if path.stat().st_size > LARGEST_TEXT:
        raise GradtightError(
            f"{path} is over the {LARGEST_TEXT >> 20} MB that a checkpoint's text may have. If it is damaged, remove "
            "that checkpoint; if Engine(state=...) has that many numbers, keep them in tensors or arrays."
        )


def _not_on_first_rank(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of all tensors on rank 0; elsewhere, of those that differ from rank 0's."""
    if world_size() == 1:
        return {key: stored(tensor) for key, tensor in tensors.items()}
    first = rank() == 0
    own = {key: stored(t) for key, t in tensors.items() if not isinstance(t, DTensor)} if first else {}
    marks = world().all_gather({key: _mark(tensor) for key, tensor in own.items()})[0]
    for key in sorted(tensors.keys() - own.keys()):
        copy = stored(tensors[key])
        if first or not (isinstance(tensors[key], DTensor) or _mark(copy) == marks.get(key)):
            own[key] = copy
    return own


def _mark(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {hashlib.sha256(bytes_of(tensor)).hexdigest()}"


def _write_rank(path: Path, tree: Any, tensors: dict[str, Tensor]) -> str:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    text, data = path / f"rank-{rank()}.json", path / f"rank-{rank()}.safetensors"
    text.write_text(json.dumps(tree, allow_nan=False, separators=(",", ":")))
    _check_size(text)
    try:
        save_file(tensors, data)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(text, data)  # safetensors ignores the umask, and lets only the owner read.
    flush(text)
    flush(data)
    return _sum_line(text) + _sum_line(data)


def _seal(path: Path, manifest: dict[str, Any], sums: str) -> None:
    (path / MANIFEST).write_text(json.dumps(manifest, indent=1))
    (path / SUMS).write_text(_sum_line(path / MANIFEST) + sums)
    for written in (path / MANIFEST, path / SUMS, path):
        flush(written)


def _sum_line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n"


def damage_of_share(path: Path, reader: int, readers: int) -> str | None:
    """What one of so many readers finds wrong. It needs no other rank."""
    try:
        ranks = Checkpoint(path).ranks
        _check_size(path / SUMS)
        sums = (path / SUMS).read_text(errors="replace")
        if _sum_line(path / MANIFEST) not in sums:
            return f"{MANIFEST} does not match {SUMS}"
        for index in range(reader, ranks, readers):
            _check_size(path / f"rank-{index}.json")
            for name in (f"rank-{index}.json", f"rank-{index}.safetensors"):
                if _sum_line(path / name) not in sums:
                    return f"{name} does not match {SUMS}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} is unreadable"
    return None
