"""EnCodec's balancer: each loss makes a fixed share of the gradient at the output, whatever its own scale."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradtight as gt

SHARES = {"wave": 0.3, "spectrum": 0.4, "adversarial": 0.3}
DECAY = 0.99


class Balancer(nn.Module):
    """Its running norms are buffers, so a checkpoint holds them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("norms", torch.zeros(len(SHARES)))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, slopes):
        """From each loss's gradient at the output, in the order of SHARES, to their balanced sum."""
        # The losses are means, so this sum is a sample's usual norm, and the result is a mean's gradient too.
        norms = torch.stack([slope.flatten(1).norm(dim=1).sum() for slope in slopes])
        is_finite = norms.isfinite().all()  # an overflow in fp16 skips the step, and must not stay in the average
        self.norms.copy_(torch.where(is_finite, DECAY * self.norms + norms, self.norms))
        self.count.copy_(torch.where(is_finite, DECAY * self.count + 1, self.count))
        usual = self.norms / self.count + 1e-12
        return sum(share * slope / norm for share, slope, norm in zip(SHARES.values(), slopes, usual, strict=True))


def networks():
    return {
        "encoder": nn.Sequential(nn.Conv1d(1, 8, 4, stride=4), nn.ELU(), nn.Conv1d(8, 4, 1)),
        "decoder": nn.Sequential(nn.Conv1d(4, 8, 1), nn.ELU(), nn.ConvTranspose1d(8, 1, 4, stride=4)),
        "D": nn.Sequential(nn.Conv1d(1, 8, 5), nn.LeakyReLU(0.2), nn.Conv1d(8, 1, 5)),
        "balancer": Balancer(),
    }


def data():
    pitch, phase = torch.rand(2, 256, 1, 1)
    return DataLoader(torch.sin(pitch * torch.arange(32) + 6 * phase), batch_size=16, shuffle=True)


def quantise(latents):
    """Rounded to eighths, with the gradient passed straight through; and the distance that this moves them."""
    codes = (8 * latents).round().detach() / 8
    return latents + (codes - latents).detach(), F.mse_loss(latents, codes)


def distances(real, fake, D):
    spectra = [torch.fft.rfft(each.float()).abs() for each in (fake, real)]
    return {"wave": F.l1_loss(fake, real), "spectrum": F.l1_loss(*spectra), "adversarial": F.relu(1 - D(fake)).mean()}


def engine(encoder, decoder, D, balancer):
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    g = gt.Updater(optimizer, name="g", clip_norm={encoder: 0.2, decoder: 0.5})
    d = gt.Updater(torch.optim.Adam(D.parameters(), 3e-3), name="d")

    def forward(real):
        codes, commitment = quantise(encoder(real))
        return decoder(codes), commitment

    def d_loss(real, made):
        return F.relu(1 - D(real)).mean() + F.relu(1 + D(made[0])).mean()

    def g_loss(real, made):
        fake, commitment = made
        losses = distances(real, fake, D)
        balanced = balancer([g.grad(losses[name], [fake])[0] for name in SHARES])
        # The commitment does not pass through the output, so it stays an ordinary term.
        return gt.Loss({"commitment": commitment}, gradients=[(fake, balanced)], metrics=losses)

    return gt.Engine(
        [gt.Phase("d", d, d_loss), gt.Phase("g", g, g_loss)],
        forward=forward,
        modules={"encoder": encoder, "decoder": decoder, "D": D, "balancer": balancer},
    )


def main(steps=1000):
    last = engine(**networks()).fit(data(), steps=steps)
    print(f"Tones are rebuilt with a mean error of {last['g/wave']:.3f}.")


if __name__ == "__main__":
    main()
