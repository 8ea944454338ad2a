"""A GAN that runs without complaint and trains wrongly. Try: gradtight audit examples/leaking_gan.py"""

import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
disc = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
opt_g = torch.optim.Adam(gen.parameters(), lr=1e-3)
opt_d = torch.optim.Adam(disc.parameters(), lr=1e-3)

for real in torch.randn(12, 64, 2) + 3:
    fake = gen(torch.randn(64, 4))

    loss_d = softplus(-disc(real)).mean() + softplus(disc(fake.detach())).mean()
    loss_d.backward()
    opt_d.step()
    opt_d.zero_grad()

    loss_g = softplus(-disc(fake)).mean()
    loss_g.backward()
    opt_g.step()
    opt_g.zero_grad()
