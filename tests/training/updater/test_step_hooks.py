import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import gradtight as gt


def updater_and_weight():
    weight = torch.nn.Parameter(torch.ones(1))
    return gt.Updater(torch.optim.SGD([weight], lr=0.25)), weight


@pytest.mark.parametrize(
    ("register", "weight_seen"),
    [
        (lambda optimizer, hook: optimizer.register_step_pre_hook(hook), 0.75),
        (lambda optimizer, hook: optimizer.register_step_post_hook(hook), 0.5),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 0.75),
        (lambda _, hook: register_optimizer_step_post_hook(hook), 0.5),
    ],
)
def test_a_step_hook_is_called_even_if_it_comes_late(register, weight_seen):
    (updater, weight), seen = updater_and_weight(), []
    updater.minimize(weight.sum())
    with register(updater.optimizer, lambda *_: seen.append(weight.item())):
        updater.minimize(weight.sum())
    assert seen == [weight_seen]


def test_a_profiler_sees_the_optimizers_own_label():
    updater, weight = updater_and_weight()
    with torch.profiler.profile() as profile:
        updater.minimize(weight.sum())
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
