"""Every ordinary loader resumes to the batches of an undisturbed run, or says that it did not."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import gradtight as gt
from tests.training.runs import Noisy, assert_same, batches, hook, line, no_warnings, noise, seed


class OwnGenerator(Noisy):
    def __init__(self):
        self.rng = np.random.default_rng()  # Not even seeded.

    def __getitem__(self, index):
        return super().__getitem__(index) + self.rng.normal()


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Noisy()[index] for index in range(0, 20, worker.num_workers if worker else 1))


class Counting:
    """A sampler whose order depends on how often it was used."""

    uses = 0

    def __iter__(self):
        self.uses += 1
        return iter(np.roll(range(20), self.uses).tolist())


class CountingWithState(Counting):
    def state_dict(self):
        return {"uses": self.uses}

    def load_state_dict(self, state):
        self.uses = state["uses"]


class Positioned:
    """A loader that finds its own way back, and counts what it loads."""

    position = epoch = loaded = 0

    def __len__(self):
        return 5

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            self.loaded += 1
            yield torch.full((2, 3), self.epoch + self.position / 10)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Wrapping(Positioned):
    """Its state after an epoch's last batch is already the next epoch's."""

    def __iter__(self):
        for position in range(self.position, 5):
            self.position = (position + 1) % 5
            yield torch.full((2, 3), self.epoch + position / 10)


class Halving:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (batch / 2 for batch in self.inner)


def accelerated():
    loaders = pytest.importorskip("accelerate.data_loader")
    return loaders.DataLoaderShard(torch.cat(batches(10)), batch_size=4, shuffle=True)


class ReadingAhead(Halving):
    def __iter__(self):
        return (batch for batch, _ in itertools.pairwise(self.inner))


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        held = [Noisy()[index] for index in range(20)]
        while held:
            yield held.pop(random.randrange(len(held)))


class ShuffledInPlace:
    def __init__(self):
        self.order = list(range(20))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def repeated(loader):
    while True:
        yield from loader


def in_fabric():
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
    return fabric.setup_dataloaders(DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy(), 1, 0)))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "list": lambda: batches(5),
    "endless iterator": lambda: (torch.randn(2, 3) for _ in itertools.count()),
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "with replacement": lambda: DataLoader(Noisy(), 8, sampler=RandomSampler(Noisy(), True, 70, torch.Generator())),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler([1.0] * 20, 18)),
    "distributed sampler": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 2, 1)),
    "nested dataset": lambda: DataLoader(Subset(ConcatDataset([OwnGenerator()]), range(10)), 2),
    "sampler with state": lambda: DataLoader(Noisy(), 4, sampler=CountingWithState()),
    "sampler that counts": lambda: DataLoader(Noisy(), 4, sampler=Counting()),
    "order shuffled in place": lambda: DataLoader(Noisy(), 4, sampler=ShuffledInPlace()),
    "shuffle buffer": lambda: DataLoader(ShuffleBuffer(), 2),
    "reading ahead": lambda: ReadingAhead(DataLoader(Noisy(), 3, drop_last=True)),
    "repeated for ever": lambda: repeated(DataLoader(Noisy(), 4, shuffle=True)),
    "fabric": in_fabric,
    "loader with state": Positioned,
    "loader whose state wraps": Wrapping,
    "wrapper": lambda: Halving(LOADERS["own generator"]()),
    "accelerate": accelerated,
    "stream": lambda: DataLoader(Stream(), 4),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "stream in workers": lambda: DataLoader(Stream(), 4, num_workers=2),
    "persistent workers": lambda: DataLoader(OwnGenerator(), 4, shuffle=True, **PERSISTENT),
    "persistent, own generator": lambda: DataLoader(Noisy(), 4, True, generator=torch.Generator(), **PERSISTENT),
    "persistent stream": lambda: DataLoader(Stream(), 4, **PERSISTENT),
}


def seen_by(loader, out, steps, start, **options):
    """The batches of a run, each with what its step drew from the global generators."""
    seen = []
    engine = line(callbacks=[hook("batch_start", lambda engine, batch: seen.append((batch, noise())))])
    seed(start)
    engine.fit(loader, steps=steps, out=out, progress=False, **options)
    return seen


@pytest.mark.parametrize("kind", LOADERS)
def test_resume_within_an_epoch_and_at_its_end(tmp_path, kind):
    expected = seen_by(LOADERS[kind](), tmp_path, 17, 0, checkpoint_every=1, keep=None)
    for step in (13, 10, 3):
        for path in (tmp_path / "checkpoints").glob("step-*"):
            if int(path.name[5:]) > step:
                path.rename(tmp_path / f"{step}-{path.name}")
        with no_warnings():
            assert_same(seen_by(LOADERS[kind](), tmp_path, 17, step, keep=None), expected[step:])


def test_a_run_can_be_resumed_again_and_again(tmp_path):
    def loader():
        return DataLoader(Noisy(), 4, shuffle=True, **PERSISTENT)

    with no_warnings():
        parts = [seen_by(loader(), tmp_path, steps, start) for start, steps in enumerate((2, 5, 6, 8, 12))]
    assert_same(list(itertools.chain(*parts)), seen_by(loader(), None, 12, 0))


def test_set_epoch_reaches_the_sampler():
    sampler = DistributedSampler(range(4), 1, 0)
    epochs = []
    engine = line(callbacks=[hook("batch_start", lambda engine, batch: epochs.append(sampler.epoch))])
    engine.fit(DataLoader(torch.ones(4, 3), 2, sampler=sampler), steps=5)
    assert epochs == [0, 0, 1, 1, 2]


def test_a_loader_with_state_is_not_replayed(tmp_path):
    seen_by(Positioned(), tmp_path, 8, 0)
    loader = Positioned()
    seen_by(loader, tmp_path, 9, 0)
    assert loader.loaded == 2  # The first batch, which tells other data, and the ninth.


def test_an_iterator_goes_on_in_the_same_process(tmp_path):
    seen, iterator = [], iter(batches(6))
    engine = line(callbacks=[hook("batch_start", lambda engine, batch: seen.append(batch))])
    for steps in (2, 6):
        engine.fit(iterator, steps=steps, out=tmp_path)
    assert_same(seen, batches(6))


class Computed(Noisy):
    def __init__(self, value):
        self.value = value

    def __getitem__(self, index):
        return torch.full((3,), float(self.value()))


def fold(left_out):
    return DataLoader(Subset(torch.cat(batches(10)), [i for i in range(20) if i // 4 != left_out]), 4)


def hidden_counter():
    return DataLoader(Computed(itertools.count().__next__), 4)


@pytest.mark.parametrize("steps", [8, 20])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: DataLoader(Noisy(), 4), lambda: DataLoader(Noisy(), 2)),
        (lambda: batches(4), lambda: [*batches(3), torch.ones(2, 3)]),
        (lambda: fold(2), lambda: fold(3)),
        (lambda: DataLoader(Computed(lambda: 1), 4), lambda: DataLoader(Computed(lambda: 2), 4)),
        (hidden_counter, hidden_counter),
    ],
    ids=["batch size", "last batch", "fold", "computed", "hidden state"],
)
def test_other_data_is_refused_until_it_is_asked_for(tmp_path, before, after, steps):
    seen_by(before(), tmp_path, steps, 0)
    with pytest.raises(gt.GradtightError, match="new_settings=True"):
        seen_by(after(), tmp_path, steps, 0)
    assert len(seen_by(after(), tmp_path, steps + 2, 0, new_settings=True)) == 2
    assert len(seen_by(after(), tmp_path, steps + 3, 0, new_settings=before is hidden_counter)) == 1


@pytest.mark.parametrize("steps", [3, 5, 8])
def test_unseeded_augmentation_is_not_other_data(tmp_path, steps):
    def loader():
        return DataLoader(Computed(lambda: np.random.default_rng().random()), 4)

    seen_by(loader(), tmp_path, steps, 0)
    assert len(seen_by(loader(), tmp_path, steps + 2, 0)) == 2


def test_moved_files_and_another_machines_rounding_are_not_other_data(tmp_path):
    for steps, folder, factor in ((3, "/old", 1), (6, "/new/place", 1 + 2e-7)):
        files = [(row * factor, f"{folder}/{index}.png") for index, row in enumerate(torch.cat(batches()))]
        engine = line()
        engine.phases[0].loss = lambda batch, net=engine.modules["net"]: net(batch[0]).mean()
        engine.fit(DataLoader(files, 4, shuffle=True), steps=steps, out=tmp_path, progress=False)
    assert engine.step_count == 6


def test_a_loader_with_state_is_told_by_its_first_batches(tmp_path):
    class Stream:
        def __init__(self, shift):
            self.shift, self.place = shift, 0

        def __iter__(self):
            while True:
                self.place += 1
                yield torch.arange(3.0).add(self.place + self.shift).sin()

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    line().fit(Stream(0), steps=3, out=tmp_path)
    with pytest.raises(gt.GradtightError, match="began with other batches"):
        line().fit(Stream(0.5), steps=5, out=tmp_path)
    line().fit(same := Stream(0), steps=5, out=tmp_path)
    line().fit(other := Stream(0.5), steps=7, out=tmp_path, new_settings=True)
    assert (same.place, other.place) == (5, 2)
