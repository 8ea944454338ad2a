"""Findings under real frameworks, where one line of the user's runs the whole loop."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gradtight as gt


def test_coquis_own_lines_are_shown_and_its_losses_told_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_TELEMETRY", "0")
    coqui = pytest.importorskip("trainer")

    class Gan(coqui.TrainerModel):
        def __init__(self):
            super().__init__()
            self.maker, self.judge = nn.Linear(3, 3), nn.Linear(3, 1)

        def forward(self, x):
            return self.judge(x)

        def train_step(self, batch, criterion, optimizer_idx):
            fake = self.maker(batch["x"])
            if optimizer_idx == 0:
                return {}, {"loss": self(fake).square().mean()}
            return {}, {"loss": (self(fake.detach()) - self(batch["x"]) - 1).square().mean()}

        def get_criterion(self):
            return [nn.Identity(), nn.Identity()]

        def get_optimizer(self):
            return [torch.optim.SGD(net.parameters(), lr=0.01) for net in (self.maker, self.judge)]

        def get_data_loader(self, *args, **kwargs):
            return torch.utils.data.DataLoader([{"x": x} for x in torch.randn(24, 3)], batch_size=4)

    config = coqui.TrainerConfig(epochs=1, run_eval=False, grad_clip=[0.0, 0.0], save_checkpoints=False)
    with gt.audit() as report:
        trainer = coqui.Trainer(coqui.TrainerArgs(), config, tmp_path, model=Gan(), parse_command_line_args=False)
        trainer.fit()
    (leak,) = report.problems
    assert "self(fake).square()" in leak.locations[0].source
    assert [(Path(place.file).name, place.role) for place in leak.locations[1:]] == [
        ("test_places.py", "caller"),
        *(("trainer.py", role) for role in ("backward", "step", "clear")),
    ]
    first = leak.locations[0].line
    assert [loss.name for loss in report.losses] == [f"the loss at line {line}" for line in (first, first + 1)]


def test_an_optimizer_that_only_its_own_method_holds_is_not_called_self():
    class Stepper(torch.optim.SGD):
        def train(self, net):
            for x in torch.randn(4, 8, 2):
                net(x).square().mean().backward()
                self.step()

    with gt.audit() as report:
        net = nn.Linear(2, 1)
        Stepper(net.parameters()).train(net)
    assert [finding.optimizer for finding in report.findings] == ["Stepper"]


def test_terms_that_the_engine_adds_up_go_by_the_users_line():
    def terms(x):
        return {"square": net(x).square().mean(), "size": net(x).abs().mean()}

    with gt.audit() as report:
        net = nn.Linear(2, 1)
        engine = gt.Engine([gt.Phase("net", gt.Updater(torch.optim.SGD(net.parameters())), terms)])
        for x in torch.randn(4, 8, 2):
            engine.step(x)
    assert [loss.name for loss in report.losses] == [f"the loss at line {terms.__code__.co_firstlineno + 1}"]
