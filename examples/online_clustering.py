"""Cluster an encoder's features while it trains, with no pass over the data to refit.

    python examples/online_clustering.py

The encoder learns without labels, by denoising. `update` follows its features from batch to batch, and a slow average
of the encoder and the mixture, as teacher, gives cluster numbers for the student to predict from the noisy image.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from torchgmm import GaussianMixture, fit_select, metrics


def main(epochs: int = 30) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.data, dtype=torch.float32) / 16
    encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
    decoder = nn.Sequential(nn.Linear(10, 128), nn.GELU(), nn.Linear(128, 64))
    gmm = GaussianMixture(10, 10, "VVI").requires_grad_(False)  # it learns by `update` alone
    student = nn.Sequential(encoder, gmm)
    teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)

    for epoch in range(1, epochs + 1):
        for rows in torch.randperm(len(images)).split(64):
            clean = images[rows]
            features = encoder(clean + 0.2 * torch.randn_like(clean))
            with torch.no_grad():
                gmm.update(encoder(clean))
                targets = teacher(clean).softmax(1)
            loss = mse_loss(decoder(features), clean) + 0.002 * (epoch > 5) * cross_entropy(gmm(features), targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            teacher.update_parameters(student)
        if epoch % 5 == 0 or epoch == epochs:
            with torch.no_grad():
                features = encoder(images)
            online, refit = gmm.log_prob(features).mean(), fit_select(features, init=gmm, models="VVI").best
            print(
                f"epoch {epoch:2}: ARI {metrics.ari(gmm.predict(features), digits.target):.2f} "
                f"and log density {online:.2f}, against {refit.log_prob(features.numpy()).mean():.2f} after full EM"
            )


if __name__ == "__main__":
    main()
