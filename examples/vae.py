"""A variational autoencoder with a mixture prior, whose components become clusters of the digits.

    python examples/vae.py

The prior is one more layer of the model, and the same optimiser trains it. It starts from a fit to the codes of a plain
autoencoder: while the codes are still random, there are no clusters for it to find.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import binary_cross_entropy_with_logits

from torchgmm import GaussianMixture, fit_select, metrics

LATENT, CLUSTERS = 8, 10
PIXEL_WEIGHT = 4  # a grey level says more than one coin toss does


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 128), nn.GELU(), nn.Linear(128, 64))
        self.prior = GaussianMixture(CLUSTERS, LATENT, "VVI")

    def encode(self, images: Tensor) -> Normal:
        mean, log_sd = self.encoder(images).chunk(2, 1)
        return Normal(mean, log_sd.exp())

    def loss(self, images: Tensor, beta: float) -> Tensor:
        """The reconstruction error, and `beta` times the divergence of the codes from the prior."""
        posterior = self.encode(images)
        z = posterior.rsample()
        error = binary_cross_entropy_with_logits(self.decoder(z), images, reduction="none").sum(1)
        divergence = -posterior.entropy().sum(1) - self.prior.log_prob(z)
        return (PIXEL_WEIGHT * error + beta * divergence).mean()


def main(epochs: int = 30) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, model = torch.tensor(digits.data, dtype=torch.float32) / 16, VAE()
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)

    def train(beta: float) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).split(128):
                optimiser.zero_grad()
                model.loss(images[rows], beta).backward()
                optimiser.step()

    def report(stage: str) -> None:
        found = model.prior.predict(model.encode(images).mean)
        print(f"{stage}: loss {model.loss(images, 1).item():.1f}, ARI {metrics.ari(found, digits.target):.2f}")

    train(beta=0)
    model.prior.load_state_dict(fit_select(model.encode(images).mean.detach(), CLUSTERS, "VVI").best.state_dict())
    report("autoencoder, then a mixture")
    train(beta=1)
    report("trained together")
    drawn = model.decoder(model.prior.sample(16, seed=0)[0]).sigmoid()
    print(f"New images from the prior: {tuple(drawn.shape)}")


if __name__ == "__main__":
    main()
