"""A name in the user's code may also be one of an Updater's own."""

import torch

import gradtight as gt
from tests.training.engine.capture.twins import DEVICE, WARM_UP


class Windowed(torch.nn.Linear):
    window = 2

    def forward(self, rows):
        return super().forward(rows) * self.window


def test_a_window_of_the_users_is_not_the_updaters():
    net = Windowed(2, 1).to(DEVICE)
    updater = gt.Updater(torch.optim.SGD(net.parameters(), 0.01))

    def penalty(rows):
        rows = rows.detach().requires_grad_()
        return updater.grad(net(rows).sum(), [rows], create_graph=True)[0].square().mean()

    engine = gt.Engine([gt.Phase("p", updater, penalty)], callbacks=[gt.EMA(net)], capture=True)
    for _ in range(WARM_UP + 3):
        engine.step(torch.ones(3, 2, device=DEVICE))
    assert engine.replays == 3
