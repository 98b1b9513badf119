"""Cluster a pretrained encoder's features, and flag images that do not belong.

pip install -e ".[examples]"
python examples/encoder.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader
from transformers import AutoModel

import torchgmm

ENCODER, SIDE = "facebook/dinov2-small", 56  # 4 × 4 patches are plenty for 8 × 8 digits
MEAN, SD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def digit_images() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    return torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)


def features(images: Tensor) -> Tensor:
    encoder = AutoModel.from_pretrained(ENCODER).to("cuda" if torch.cuda.is_available() else "cpu")
    pixels = (interpolate(images, SIDE, mode="bilinear") - MEAN) / SD
    return torchgmm.embed(encoder, DataLoader(pixels, batch_size=64))


def main() -> None:
    images, digits = digit_images()
    rng = torch.Generator().manual_seed(0)
    order = torch.randperm(len(images), generator=rng)
    images, digits = images[order], digits[order]
    scrambled = images[-200:].flatten(1)[:, torch.randperm(64, generator=rng)].view(-1, 1, 8, 8)
    train, held_out, fresh, strange = features(torch.cat([images, scrambled])).split([len(images) - 500, 300, 200, 200])

    result = torchgmm.fit_select(train)
    print(result)
    print(f"\nARI against the digits: {adjusted_rand_score(digits[: len(train)], result.labels):.2f}")

    gmm = result.best
    limit = gmm.threshold(held_out, false_alarm=0.05)
    for name, rows in (("fresh digits", fresh), ("digits with scrambled pixels", strange)):
        print(f"Flagged as outliers: {(gmm.log_prob(rows) < limit).float().mean():.0%} of {name}")


if __name__ == "__main__":
    main()
