"""Soft actor-critic steering a point to zero: three optimizers, and the actor's loss runs through the critics."""

import copy
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

import gradtight as gt

DISCOUNT, TARGET_ENTROPY = 0.9, -1.0


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(1, 2)

    def forward(self, state):
        mean, log_std = self.net(state).chunk(2, dim=-1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = normal.rsample()
        return raw.tanh(), normal.log_prob(raw) - torch.log(1 - raw.tanh().square() + 1e-6)


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([mlp(2, 1), mlp(2, 1)])

    def forward(self, state, action):
        return [twin(torch.cat([state, action], dim=-1)) for twin in self.twins]


def networks():
    return {"actor": Actor(), "critics": Critics(), "log_alpha": nn.Parameter(torch.tensor(-1.0))}


def experience(actor):
    """Act once, then sample what has been seen, for ever."""
    replay = deque(maxlen=10_000)
    while True:
        state = 2 * torch.rand(1) - 1
        for _ in range(10):
            with torch.no_grad():
                action, _ = actor(state)
            after = (state + 0.5 * action).clamp(-1, 1)
            replay.append((state, action, -after.abs(), after))
            state = after
            yield torch.utils.data.default_collate(random.choices(replay, k=64))


def engine(actor, critics, log_alpha):
    targets = copy.deepcopy(critics).requires_grad_(False)

    def critic_loss(batch, _):
        state, action, reward, after = batch
        with torch.no_grad():
            next_action, log_prob = actor(after)
            goal = reward + DISCOUNT * (torch.min(*targets(after, next_action)) - log_alpha.exp() * log_prob)
        return sum(F.mse_loss(value, goal) for value in critics(state, action))

    def actor_loss(batch, choice):  # Trains neither the critics nor alpha, with nothing frozen or detached.
        action, log_prob = choice
        return (log_alpha.exp() * log_prob - torch.min(*critics(batch[0], action))).mean()

    def alpha_loss(batch, choice):
        _, log_prob = choice
        return -(log_alpha * (log_prob + TARGET_ENTROPY)).mean()

    class FollowCritics(gt.Callback):
        def batch_end(self, engine, batch, updates):
            for target, parameter in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(parameter.detach(), 0.02)

    def phase(name, parameters, loss):
        return gt.Phase(name, gt.Updater(torch.optim.Adam(parameters, 3e-3), name=name), loss)

    return gt.Engine(
        [
            phase("critics", critics.parameters(), critic_loss),
            phase("actor", actor.parameters(), actor_loss),
            phase("alpha", [log_alpha], alpha_loss),
        ],
        forward=lambda batch: actor(batch[0]),
        modules={"actor": actor, "critics": critics, "targets": targets},
        callbacks=[FollowCritics()],
    )


def main(steps=1500):
    nets = networks()
    engine(**nets).fit(experience(nets["actor"]), steps=steps)
    actions, _ = nets["actor"](torch.full((1000, 1), 0.25))
    print(f"From 0.25 the best action is -0.50; the actor's is {actions.mean():.2f}.")


if __name__ == "__main__":
    main()
