import weakref

import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.oracle import assert_near, assert_same, engine_loop, engine_of, updaters
from tests.training.zoo import WIDTH, Gan


def both_ways(build, parts=3):
    """Asserts that whole and cut batches give the same weights and figures."""
    results = []
    for microbatches in (1, parts):
        gan = Gan()
        engine = engine_of(gan, *updaters(gan), microbatches=microbatches, **(build(gan) or {}))
        updates = [update for batch in gan.batches for update in engine.step(batch).values()]
        results.append((gan.state(), [(each.loss, each.terms, each.metrics, each.grad_norm) for each in updates]))
    assert_near(*results)


def test_figures_are_those_of_the_whole_batch():
    def build(gan):
        terms = gan.g_loss
        gan.g_loss = lambda batch, fake: gt.Loss(terms(batch, fake), metrics={"mean": fake.mean(), "one": 1})

    both_ways(build)


def test_a_masked_mean_with_its_count_is_exact_even_if_a_part_has_nothing():
    def build(gan):
        def g_loss(batch, fake):
            mask = batch["real"] > 0
            terms = {"masked": (fake.square() * mask).sum() / mask.sum(), "fool": gan.D(fake).mean()}
            return gt.Loss(terms, counts={"masked": mask.sum()})

        gan.g_loss = g_loss
        gan.batches[1]["real"][:3] = -1

    both_ways(build)


def test_a_split_of_ones_own_is_weighted_along_the_dimension_that_it_cuts():
    def build(gan):
        gan.batches = [{name: value.view(2, 4, WIDTH) for name, value in batch.items()} for batch in gan.batches]

        def split(batch, count):
            pieces = [value.tensor_split(count, dim=1) for value in batch.values()]
            return [dict(zip(batch, values, strict=True)) for values in zip(*pieces, strict=True)]

        return {"split": split}

    both_ways(build)


def test_a_forward_that_reads_stepped_weights_outside_its_graph_is_replayed_as_it_was():
    def build(gan):
        gan.generate = lambda batch: gan.G(gan.D(batch["noise"]).detach())

    both_ways(build)


def test_lists_of_names_are_cut_and_scalars_are_shared():
    layer, seen = nn.Linear(1, 1), []

    def loss(batch):
        seen.append((batch["names"], batch["rate"].item()))
        return layer(batch["x"]).mean()

    engine = gt.Engine([gt.Phase("p", gt.Updater(torch.optim.SGD(layer.parameters())), loss)], microbatches=2)
    engine.step({"x": torch.ones(3, 1), "names": ["a", "b", "c"], "rate": torch.tensor(8)})
    assert seen == [(["a", "b"], 8), (["c"], 8)]
    with pytest.raises(gt.GradtightError, match=r"lengths \[2, 3\]. Pass split="):
        engine.step({"x": torch.ones(3, 1), "y": torch.ones(2)})


def test_d_steps_on_all_parts_before_g_sees_any_and_each_loss_runs_once_a_part():
    gan, events = Gan(batches=1), []
    d_loss, g_loss = gan.d_loss, gan.g_loss
    gan.d_loss = lambda *args: events.append("d_loss") or d_loss(*args)
    gan.g_loss = lambda *args: events.append("g_loss") or g_loss(*args)
    gan.opt_d.register_step_post_hook(lambda *_: events.append("step"))
    engine_loop(gan, microbatches=2)
    assert events == ["d_loss", "d_loss", "step", "g_loss", "g_loss"]


def test_buffers_move_once():
    whole, cut = Gan("batch norm"), Gan("batch norm")
    engine_loop(whole)
    engine_loop(cut, microbatches=2)
    assert cut.G[1].num_batches_tracked == whole.G[1].num_batches_tracked == 4
    assert cut.D[1].num_batches_tracked == whole.D[1].num_batches_tracked == 12


def test_only_one_parts_activations_are_alive():
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    def peak(microbatches):
        alive, sizes = weakref.WeakSet(), []

        def pack(tensor):
            alive.add(saved := Saved(tensor))
            sizes.append(sum(each.tensor.numel() for each in alive))
            return saved

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
            engine_loop(Gan(size=4000, batches=2), microbatches=microbatches)
        return max(sizes)

    assert peak(4) < 0.26 * peak(1)


def test_none_from_a_later_part_skips_the_whole_phase():
    gan, answers = Gan(batches=1), iter([True, False])
    before, d_loss = [each.clone() for each in gan.D.parameters()], gan.d_loss
    gan.d_loss = lambda *args: d_loss(*args) if next(answers) else None
    d, g = updaters(gan)
    assert list(engine_of(gan, d, g, microbatches=3).step(gan.batches[0])) == ["g"]
    assert not d.flush().stepped
    assert_same(list(gan.D.parameters()), before)


def test_a_forward_may_replace_entries_of_its_batch():
    def build(gan):
        def generate(batch):
            batch["real"] = 2 * batch["real"]
            return gan.G(batch.pop("noise") + batch["real"])

        gan.generate = generate

    both_ways(build)


def test_a_forward_that_cannot_be_replayed_is_refused():
    gan, own = Gan(), torch.Generator()
    gan.generate = lambda batch: gan.G(torch.rand(batch["noise"].shape, generator=own))
    with pytest.raises(gt.GradtightError, match=r"Engine\(state=\.\.\.\)"):
        engine_loop(gan, microbatches=2)


class Awkward(nn.Module):
    """Has a buffer that its graph saves, one that is expanded, and a cache that grows."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("divisor", torch.ones(()))
        self.register_buffer("expanded", torch.ones(()).expand(WIDTH))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.cache = x.shape[1], torch.arange(x.shape[1]) / 10
        self.divisor += 1
        return (x * self.expanded + self.cache) / self.divisor


def test_awkward_buffers():
    both_ways(lambda gan: {"modules": {"G": gan.G.append(Awkward())}})


def test_a_weighted_term_is_read_under_a_dispatch_mode():
    class Passing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return operation(*args, **kwargs or {})

    weight, batch = torch.zeros((), requires_grad=True), torch.arange(6.0)
    phase = gt.Phase("p", gt.Updater(torch.optim.SGD([weight], 1)), lambda rows: 4 * (weight * rows).mean() / 0.5)
    with Passing():
        gt.Engine([phase], microbatches=2).step(batch)
    assert weight.item() == pytest.approx(-20)
