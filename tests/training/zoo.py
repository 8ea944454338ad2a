"""Awkward networks. Each maps (n, WIDTH) to (n, WIDTH), so any can play the generator or the discriminator."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


def mlp(*middle, wrap=lambda layer: layer):
    return nn.Sequential(wrap(linear()), *middle, nn.Tanh(), wrap(linear()))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Heads(nn.Module):
    """Returns a dict, of which `Picks` uses one entry."""

    def __init__(self):
        super().__init__()
        self.trunk, self.used, self.unused = linear(), linear(), linear()

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return {"unused": (self.unused(hidden), hidden), "used": self.used(hidden)}


class Picks(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads = heads

    def forward(self, x):
        return self.heads(x)["used"]


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(2 * WIDTH, WIDTH, sparse=True), mlp()

    def forward(self, x):
        return self.body(x + self.table(x.argmax(1)))


class Checkpointed(nn.Module):
    def __init__(self, reentrant, through_closure=False):
        super().__init__()
        self.first, self.body = linear(), mlp(nn.Dropout(0.2))
        self.reentrant, self.through_closure = reentrant, through_closure

    def forward(self, x):
        function = (lambda hidden: self.body(hidden)) if self.through_closure else self.body
        return checkpoint(function, self.first(x), use_reentrant=self.reentrant)


class Codebook(nn.Module):
    """Learns in its buffers, by running sums of the inputs nearest to each code."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, WIDTH))
        self.register_buffer("sums", self.codes.clone())
        self.register_buffer("usage", torch.ones(4))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        nearest = torch.cdist(x.detach().float(), self.codes).argmin(1)
        chosen, hits = self.codes[nearest], nn.functional.one_hot(nearest, 4).float()
        self.usage.data.lerp_(hits.sum(0), 0.1)
        self.sums.data.lerp_((hits.T @ x.detach().float()).float(), 0.1)
        self.codes = self.sums / self.usage[:, None]
        self.seen += len(x)
        return x + (chosen - x).detach()


ZOO = {
    "plain": mlp,
    "weight norm": lambda: mlp(wrap=weight_norm),
    "spectral norm": lambda: mlp(wrap=spectral_norm),
    "batch norm": lambda: mlp(nn.BatchNorm1d(WIDTH)),
    "dropout": lambda: mlp(nn.Dropout(0.3)),
    "tied": Tied,
    "unused outputs": lambda: Picks(Heads()),
    "sparse": Sparse,
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant checkpoint": lambda: Checkpointed(reentrant=True),
    "reentrant closure": lambda: Checkpointed(reentrant=True, through_closure=True),
    "compiled": lambda: torch.compile(mlp(), backend="aot_eager"),
}


class Lookahead:
    """A wrapper that is no Optimizer, and passes on what it does not know."""

    def __init__(self, inner):
        self.inner, self.steps = inner, 0
        self.slow = {p: p.detach().clone() for group in inner.param_groups for p in group["params"]}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % 2 == 0:
            for fast, slow in self.slow.items():
                fast.copy_(slow.lerp_(fast, 0.5))


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1),
    "fused Adam": lambda parameters: torch.optim.Adam(parameters, lr=0.02, fused=True),
    "wrapper": lambda parameters: Lookahead(torch.optim.Adam(parameters, lr=0.02, fused=True)),
}


class Gan:
    """Two networks of one kind with their optimizers and data, the same each time it is made."""

    def __init__(self, kind="plain", optimizer="SGD", *, batches=4, size=8, wrap=lambda network: network):
        torch.manual_seed(0)
        self.G, self.D = wrap(ZOO[kind]()), wrap(ZOO[kind]())
        self.opt_g, self.opt_d = (OPTIMIZERS[optimizer](network.parameters()) for network in (self.G, self.D))
        self.batches = [{"noise": torch.randn(size, WIDTH), "real": torch.randn(size, WIDTH)} for _ in range(batches)]

    def generate(self, batch):
        return self.G(batch["noise"])

    def d_loss(self, batch, fake):
        return {
            "real": (self.D(batch["real"]).float() - 1).square().mean(),
            "fake": self.D(fake).float().square().mean(),
        }

    def g_loss(self, batch, fake):
        return {"fool": (self.D(fake).float() - 1).square().mean(), "near": (fake - batch["real"]).square().mean()}

    def state(self):
        return [tensor for network in (self.G, self.D) for tensor in network.state_dict().values()]
