"""Batches that depend on nothing but the seed, the epoch and the place in it."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from gradtight import GradtightError
from gradtight.recipes import replicas
from gradtight.recipes.reading import THREADS, BrokenFileError, are_few

Example = dict[str, NDArray[np.float32]]
Batch = dict[str, Tensor]

# A small folder is gone through several times an epoch, or a decay by epoch would soon stop all learning.
SHORTEST_EPOCH = 100


class Source(Protocol):
    def __len__(self) -> int: ...

    def draw(self, index: int, random: np.random.Generator) -> Example:
        """One example, with all its chance taken from `random`."""


class Loader:
    """This rank's share of each batch of `batch_size`, loaded one batch ahead.

    The ranks' shares together are the batch that one process would see. It is no DataLoader because that
    can resume only by loading the epoch again, and its worker processes outlive a killed run. The decoders
    release the GIL, so threads are enough. A `pinned` batch goes to a GPU without a wait.
    """

    def __init__(self, source: Source, batch_size: int, seed: int, *, pinned: bool = False) -> None:
        if batch_size % replicas.count():
            raise GradtightError(
                f"--batch-size {batch_size} is the total, and must be a multiple of the {replicas.count()} processes."
            )
        self.source, self.batch_size, self.seed = source, batch_size, seed
        self.share = batch_size // replicas.count()
        self.pinned = pinned
        self.epoch = 0
        self.position = 0
        self._lost: set[int] = set()

    def __len__(self) -> int:
        return max(len(self.source) // self.batch_size, SHORTEST_EPOCH)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]

    def __iter__(self) -> Iterator[Batch]:
        order = self._order()
        with ThreadPoolExecutor(THREADS) as pool:

            def request(position: int) -> list[Future[Example]]:
                first = position * self.batch_size + replicas.rank() * self.share
                places = range(first, min(first + self.share, len(order)))
                return [pool.submit(self._example, int(order[place]), place) for place in places]

            ahead = request(self.position)
            while ahead:
                batch = default_collate([example.result() for example in ahead])
                self.position += 1
                ahead = request(self.position)
                if self.pinned:  # on this thread, which has the rank's device and cannot meet a capture halfway
                    batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
                yield batch
        self.position = 0

    def _order(self) -> NDArray[np.int64]:
        random, needed = self._random(), len(self) * self.batch_size
        passes = math.ceil(needed / len(self.source))
        return np.concatenate([random.permutation(len(self.source)) for _ in range(passes)])[:needed]

    def _example(self, index: int, place: int) -> Example:
        """Every file was whole at the start. Should a few be lost later, other examples take their places."""
        random = self._random(place)
        while True:
            try:
                return self.source.draw(index, random)
            except BrokenFileError as error:
                self._lost.add(index)
                if not are_few(len(self._lost), len(self.source)):
                    raise GradtightError(
                        f"{error}. Too much of --data has been lost since the start to train without it: "
                        "restore it, and go on with --resume."
                    ) from None
                error.report()  # Python shows a warning once, however often the file is met
                index = int(random.integers(len(self.source)))

    def _random(self, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.epoch, *place)))
