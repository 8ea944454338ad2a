"""Ranks are in generalisation/cases/replicas.py."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from tests.audit.generalisation import examiner
from tests.audit.generalisation.kit import adam, mlp, mse, noise

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def _step(net, optimizer, x):
    optimizer.zero_grad()
    mse(net(x), x).backward()
    optimizer.step()


def _train(loader, epochs=3, before_epoch=lambda epoch: None):
    net = mlp()
    optimizer = adam(net)
    for epoch in range(epochs):
        before_epoch(epoch)
        for batch in loader:
            _step(net, optimizer, batch if torch.is_tensor(batch) else sum(batch))
    return net


class _Noisy(Dataset):
    def __init__(self, draw=lambda: torch.randn(4), apart=False):
        self.data, self.draw, self.apart = torch.randn(32, 4), draw, apart

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return (self.data[index], self.draw()) if self.apart else self.data[index] + self.draw()


class _Stream(IterableDataset):
    def __init__(self, split):
        self.data, self.split = torch.randn(32, 4), split

    def __iter__(self):
        return iter(self.data[get_worker_info().id :: 2] if self.split else self.data)


def augmented_samples_come_in_one_order(fault):
    sampler = DistributedSampler(data := _Noisy(), 2, 0)  # expect: same-data
    return _train(DataLoader(data, 4, sampler=sampler), 2, lambda epoch: sampler.set_epoch(0 if fault else epoch))


def sampler_is_made_anew_for_each_epoch(fault):
    net, data = mlp(), torch.randn(32, 4)
    optimizer = adam(net)
    for epoch in range(3):
        sampler = DistributedSampler(data, 2, 0, seed=0 if fault else epoch)  # expect: same-data
        for x in DataLoader(data, 4, sampler=sampler):
            _step(net, optimizer, x)
    return net


def each_epoch_sets_the_seed(fault):
    loader = DataLoader(torch.randn(32, 4), 8, shuffle=True)
    return _train(loader, 3, lambda epoch: torch.manual_seed(0 if fault else epoch))  # expect: same-data


def loaders_generator_is_seeded_again(fault):
    generator = torch.Generator()
    loader = DataLoader(torch.randn(32, 4), 8, shuffle=True, generator=generator)  # expect: same-data
    return _train(loader, 3, lambda epoch: generator.manual_seed(0 if fault else epoch))


def previews_set_the_seed(fault):
    net = mlp()
    optimizer = adam(net)
    for step in range(16):
        _step(net, optimizer, noise())
        if step % 4 == 3:
            with torch.no_grad(), torch.random.fork_rng(enabled=not fault):
                torch.manual_seed(7)  # expect: same-data
                net(noise())
    return net


def each_step_sets_the_seed(fault):
    net = mlp()
    optimizer = adam(net)
    for step, x in enumerate(torch.randn(8, 8, 4)):
        torch.manual_seed(0 if fault else step)  # expect: same-data
        _step(net, optimizer, x + noise())
    return net


def workers_each_walk_the_whole_stream(fault):
    return _train(DataLoader(_Stream(split=not fault), 4, num_workers=2), 1)  # expect: same-data


def workers_copy_the_datasets_generator(fault):
    generator = torch.Generator() if fault else None
    data = _Noisy(lambda: torch.randn(4, generator=generator), apart=True)
    return _train(DataLoader(data, 4, shuffle=True, num_workers=2), 1)  # expect: same-data


def order_is_fixed_on_purpose():
    data = torch.randn(32, 4)
    return _train(DataLoader(data, 4)), _train(DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0, False)))


def sweep_gives_each_model_the_same_order():
    loader = DataLoader(torch.randn(32, 4), 8, shuffle=True)
    return [_train(loader, 1, lambda _: torch.manual_seed(0)) for _ in range(4)]


def validation_has_a_sampler_without_epochs():
    data = torch.randn(32, 4)
    held_out = DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0))
    return _train(DataLoader(data, 8, shuffle=True), 4, lambda _: list(held_out))


def only_previews_are_random():
    net = mlp()
    optimizer = adam(net)
    for x in torch.randn(8, 8, 4):
        _step(net, optimizer, x)
        with torch.no_grad():
            torch.manual_seed(7)
            net(noise())
    return net


def seed_is_set_where_nothing_is_random():
    return _train(DataLoader(torch.randn(8, 4), 8), 6, lambda _: torch.manual_seed(0))


CASES = [
    case for name, case in list(globals().items()) if getattr(case, "__module__", "") == __name__ and name[0] != "_"
]


@pytest.mark.parametrize("case", CASES)
def test_fresh_data_and_deliberate_repeats_are_left_in_peace(case):
    examiner.check_correct(case)


@pytest.mark.parametrize("case", list(filter(examiner.is_pair, CASES)))
def test_a_repeat_is_one_finding_at_its_line(case):
    assert len(examiner.check_faulty(case).problems) == 1
