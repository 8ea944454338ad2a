import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gradtight as gt
from gradtight.training.updater import buffer_guard
from tests.training.oracle import assert_near, assert_same, engine_loop, engine_of, plain_step, updater_loop, updaters
from tests.training.zoo import WIDTH, Gan, Heads, mlp


def scalar_updater(**options):
    """With SGD at rate 1, the weight is minus the sum of the gradients that were stepped on."""
    weight = nn.Parameter(torch.zeros(()))
    return weight, gt.Updater(torch.optim.SGD([weight], lr=1), name="w", **options)


def test_an_update_reports_detached_figures():
    weight, updater = scalar_updater(clip_norm=1)
    update = updater.minimize(
        gt.Loss({"a": 3 * weight + 1, "b": weight + 2, "off": 0.0}, metrics={"m": 9 * weight + 5})
    )
    assert (update.stepped, update.skipped) == (True, False)
    assert (update.loss, update.grad_norm, update.metrics) == (3, 4, {"m": 5})
    assert update.terms == {"a": 1, "b": 2, "off": 0}
    assert not any(each.requires_grad for each in (update.loss, *update.terms.values(), *update.metrics.values()))
    assert weight.item() == pytest.approx(-1)


def test_a_window_steps_on_its_weighted_mean_and_can_be_flushed():
    weight, updater = scalar_updater(accumulate=4)
    first = updater.minimize(2 * weight, weight=3)
    assert (first.stepped, first.skipped, first.grad_norm) == (False, False, None)
    updater.minimize(10 * weight, weight=torch.tensor(1))
    updater.minimize(torch.nan * weight, weight=0)
    assert weight == 0
    assert updater.flush().stepped
    assert weight == -4
    assert not updater.flush().stepped
    assert weight == -4


def test_the_weight_of_a_lone_call_changes_nothing():
    weight, updater = scalar_updater()
    updater.minimize(2 * weight, weight=7)
    assert weight == -2


def test_none_skips_the_call_and_leaves_the_window_open():
    weight, updater = scalar_updater(accumulate=2)
    updater.minimize(2 * weight)
    assert updater.minimize(None).skipped
    assert updater.minimize(4 * weight).stepped
    assert weight == -3


def test_clipping_by_value_follows_clipping_by_norm():
    weight = nn.Parameter(torch.zeros(2))
    gt.Updater(torch.optim.SGD([weight], lr=1), clip_norm=5, clip_value=3.5).minimize(weight @ torch.tensor([6.0, 8.0]))
    assert_near(weight.data, torch.tensor([-3, -3.5]))


@pytest.mark.parametrize(("options", "expected"), [({"clip_norm": 1.0}, 0.5**0.5), ({"clip_value": 1.5}, 1.5)])
def test_sparse_gradients_are_clipped_as_their_dense_sum(options, expected):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    update = gt.Updater(torch.optim.SGD(table.parameters(), lr=1), **options).minimize(
        table(torch.tensor([1, 1])).sum()
    )
    assert update.grad_norm.item() == pytest.approx(8**0.5)
    assert_near(table.weight.data, torch.tensor([[0, 0], [-expected, -expected], [0, 0]]))


def test_huge_but_finite_gradients_are_clipped_not_skipped():
    weight = nn.Parameter(torch.zeros(4))
    update = gt.Updater(torch.optim.SGD([weight], lr=1), clip_norm=2).minimize(1e25 * weight.sum())
    assert update.grad_norm.item() == pytest.approx(2e25)
    assert_near(weight.data, -torch.ones(4))


def test_a_raw_optimizer_keeps_its_gradient_on_a_shared_parameter():
    weight, updater = scalar_updater()
    (5 * weight).backward()
    updater.minimize(2 * weight)
    assert (weight, weight.grad) == (-2, 5)


def test_parameters_added_or_unfrozen_later_are_trained():
    weight, updater = scalar_updater()
    late = nn.Parameter(torch.zeros(()), requires_grad=False)
    updater.minimize(weight + late)
    updater.optimizer.add_param_group({"params": [late]})
    updater.minimize(weight + late)
    updater.minimize(weight + late.requires_grad_())
    assert (weight, late) == (-3, -1)


def test_a_non_finite_gradient_skips_the_step_and_the_scheduler_then_raises():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    updater = gt.Updater(optimizer, name="w", scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    with pytest.warns(gt.GradtightWarning, match="'w' skipped a step"):
        assert updater.minimize(torch.inf * weight).skipped
    updater.minimize(weight + 0)
    updater.minimize(weight + 0)
    assert weight == -1.5
    with pytest.warns(gt.GradtightWarning), pytest.raises(gt.GradtightError, match="50 steps in a row"):
        for _ in range(50):
            updater.minimize(torch.nan * weight)


def test_raise_leaves_the_weights_and_the_next_step_clean():
    weight, updater = scalar_updater(nonfinite="raise")
    with pytest.raises(gt.GradtightError, match="'w' has a non-finite gradient"):
        updater.minimize(torch.nan * weight)
    updater.minimize(weight + 0)
    assert weight == -1


@pytest.mark.parametrize(("nonfinite", "expected"), [("skip", 1), ("raise", 1), ("ignore", 0)])
def test_host_synchronisations_per_update(nonfinite, expected, monkeypatch):
    # Buffers are read after every call, and those of other tests' networks may still be guarded.
    monkeypatch.setattr(buffer_guard, "unseen_modules", list)
    buffer_guard.begin()

    class CountReads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    class CountLists(TorchFunctionMode):
        """Where there are buffers to check, they are read with the norm in one list."""

        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.Tensor.tolist
            return function(*args, **(kwargs or {}))

    with CountReads() as reads, CountLists() as lists:
        updater_loop(Gan(batches=4), nonfinite=nonfinite, clip_norm=1.0, accumulate=2)
    assert reads.count + lists.count == expected * 4


@pytest.mark.parametrize(("interval", "rate"), [("update", 1 / 4), ("batch", 1 / 16), ("epoch", 1)])
def test_scheduler_intervals(interval, rate):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    updater = gt.Updater(optimizer, accumulate=2, scheduler=scheduler, scheduler_interval=interval)
    with warnings.catch_warnings(action="error"):
        for _ in range(4):
            updater.minimize(weight + 0)
    assert scheduler.get_last_lr() == [rate]


def test_parameters_that_are_never_reached_keep_none_and_get_one_warning():
    heads = Heads()
    before = copy.deepcopy(heads.unused.state_dict())
    updater = gt.Updater(torch.optim.AdamW(heads.parameters(), weight_decay=0.5))
    with pytest.warns(gt.GradtightWarning, match=r"Heads\.unused\.weight, Heads\.unused\.bias, so") as caught:
        for _ in range(50):
            updater.minimize(heads(torch.randn(2, WIDTH))["used"].sum())
    assert len(caught) == 1
    assert_same(heads.unused.state_dict(), before)


def test_a_gradient_penalty_equals_the_plain_one():
    def penalised(gan, grad):
        real = gan.batches[0]["real"].requires_grad_()
        (slope,) = grad(gan.D(real).sum(), real, create_graph=True)
        return slope.square().sum()

    plain, gan = Gan("weight norm", "AdamW"), Gan("weight norm", "AdamW")
    d, _ = updaters(gan)
    for _ in range(3):
        plain_step(plain.opt_d, penalised(plain, torch.autograd.grad))
        d.minimize(penalised(gan, d.grad))
    assert_same(gan.state(), plain.state())


def test_data_parallel_on_one_device_is_only_a_call():
    assert_same(updater_loop(Gan("unused outputs", wrap=nn.DataParallel)), updater_loop(Gan("unused outputs")))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda weight: weight.detach(), "'w': this loss reaches none of its parameters"),
        (lambda _: torch.ones((), requires_grad=True) * 2, "reaches none"),
        (lambda weight: weight.expand(3), r"has shape \(3,\)"),
        (lambda weight: [weight], "a dict of named terms"),
        (lambda _: {}, "a dict of named terms"),
        (lambda weight: {"a": weight, "b": None}, "'b' is a NoneType"),
        (lambda weight: gt.Loss({"a": weight}, counts={"b": 1}), "count for 'b'"),
    ],
)
def test_a_wrong_loss_is_refused_and_leaves_the_window_as_it_was(loss, message):
    weight, updater = scalar_updater(accumulate=2)
    updater.minimize(2 * weight)
    with pytest.raises(gt.GradtightError, match=message):
        updater.minimize(loss(weight))
    updater.minimize(4 * weight)
    assert weight == -3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate is 0"),
        ({"clip_norm": 0}, "clip_norm is 0"),
        ({"nonfinite": "fix"}, "Choose from 'skip', 'raise', 'ignore'"),
        ({"scheduler_interval": "step"}, "scheduler_interval is 'step'"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1)}, "another optimizer"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(gt.GradtightError, match=message):
        scalar_updater(**options)


def test_lbfgs_outside_an_engine_is_refused():
    weight = nn.Parameter(torch.zeros(()))
    with pytest.raises(gt.GradtightError, match=r"gt\.Engine"):
        gt.Updater(torch.optim.LBFGS([weight])).minimize(weight + 0)


def test_state_that_does_not_fit_is_refused():
    weight, updater = scalar_updater(accumulate=2)
    updater.minimize(weight + 0)
    state = updater.state_dict()
    for other, changed, message in [
        (scalar_updater(accumulate=3)[1], {}, "in the middle of a window of 2"),
        (scalar_updater(accumulate=2, scaler=torch.amp.GradScaler("cpu"))[1], {}, "has a scaler"),
        (updater, {"format": 3}, "newer gradtight"),
    ]:
        with pytest.raises(gt.GradtightError, match=message):
            other.load_state_dict(state | changed)


def test_figures_keep_the_values_that_a_parameter_had():
    weight = torch.nn.Parameter(torch.ones(1))
    updater = gt.Updater(torch.optim.SGD([weight], lr=0.25))
    updates = [updater.minimize(gt.Loss(weight, metrics={"weight": weight})) for _ in range(2)]
    assert [(each.loss.item(), each.metrics["weight"].item()) for each in updates] == [(1, 1), (0.75, 0.75)]


def through_pickle(things):
    return pickle.loads(pickle.dumps(things))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_made_in_the_middle_of_a_window_goes_on_as_the_original(duplicate):
    gan = Gan(optimizer="AdamW", batches=6)
    engine = engine_of(gan, *updaters(gan, accumulate=2))
    for batch in gan.batches[:3]:
        engine.step(batch)
    twin, twin_engine = duplicate((gan, engine))
    for batch in gan.batches[3:]:
        engine.step(batch)
        twin_engine.step(batch)
    assert_same(twin.state(), gan.state())
    assert_same(twin.state(), engine_loop(Gan(optimizer="AdamW", batches=6), accumulate=2))


def test_a_copy_refuses_a_stale_graph():
    gan = Gan()
    gan, d, g = copy.deepcopy((gan, *updaters(gan)))
    fake = gan.generate(batch := gan.batches[0])
    g_loss = gan.g_loss(batch, fake)
    d.minimize(gan.d_loss(batch, fake))
    with pytest.raises(gt.GradtightError, match="stale, because Updater 'd' stepped"):
        g.minimize(g_loss)


def test_an_optimizer_with_no_hash_still_steps_beside_an_updater():
    class Unhashable(torch.optim.SGD):
        __hash__ = None

    gan, expected = Gan(), Gan()
    gt.Updater(gan.opt_g)
    for each, optimizer in ((gan, Unhashable), (expected, torch.optim.SGD)):
        plain_step(optimizer(each.D.parameters()), each.D(each.batches[0]["real"]).sum())
    assert_same(gan.state(), expected.state())
