"""Fine-tune an encoder through the mixture layer without collapsing it.

    python examples/fine_tune.py

Raising `log_prob` alone is won by mapping every input to one point. So the encoder learns only from the layer's
logits, whose softmax gains nothing from shrinking the features, and the mixture is refitted exactly between epochs.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from torchgmm import GaussianMixture


def report(name: str, encoder: nn.Module, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> None:
    with torch.no_grad():
        features = encoder(test[0])
        layer = GaussianMixture.from_labels(encoder(train[0]), train[1], "VVI")
    accuracy = (layer.predict(features) == test[1]).float().mean()
    spread = torch.linalg.svdvals(features - features.mean(0)) / len(features) ** 0.5
    print(f"{name:6}  test accuracy {accuracy:.1%}; features' principal sds from {spread[-1]:.2f} to {spread[0]:.2f}")


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    train, test = ((images[rows], labels[rows]) for rows in torch.randperm(len(images)).split(1400))
    encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8))  # or any pretrained encoder
    optimiser = torch.optim.Adam(encoder.parameters(), lr=3e-3)

    report("before", encoder, train, test)
    for _ in range(20):
        with torch.no_grad():
            layer = GaussianMixture.from_labels(encoder(train[0]), train[1], "VVI").requires_grad_(False)
        for rows in torch.randperm(len(train[0])).split(128):
            loss = cross_entropy(layer(encoder(train[0][rows])), train[1][rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    report("after", encoder, train, test)


if __name__ == "__main__":
    main()
