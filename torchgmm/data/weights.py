"""Row weights: frequencies, whose sum is n, or sampling weights, of which only the ratios count."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

WEIGHT_TYPES = ("auto", "frequency", "sampling")


def check_weight_type(weight_type: Any) -> None:
    if not isinstance(weight_type, str) or weight_type not in WEIGHT_TYPES:
        raise ValueError(
            f'Unknown weight_type={weight_type!r}. Use "frequency" if 2 means the row twice, "sampling" if only '
            'the ratios count, or "auto", which takes whole numbers for frequencies.'
        )


def check_weights(weight: Tensor, start: int = 0) -> None:
    bad = ~((weight >= 0) & (weight < torch.inf))
    if bad.any():
        row = int(bad.nonzero()[0])
        raise ValueError(
            f"sample_weight is {float(weight[row])} at row {start + row}. "
            "Weights say how much each row counts: make them finite and not negative."
        )


@dataclass(frozen=True)
class WeightSums:
    """What decides the type and the scale of weights. Those of blocks and of ranks add up."""

    total: float = 0.0
    norm: float = 0.0  # √Σw², which unlike Σw² stays in range whatever the weights' unit
    whole: bool = True  # whether all are whole numbers
    given: bool = False  # False if the user gave no weights

    @classmethod
    def of(cls, weight: Tensor, given: bool = True) -> "WeightSums":
        """Of float64 weights (m,)."""
        if not len(weight) or not (largest := float(weight.max())):
            return cls(given=given)
        whole = ((weight - weight.round()).abs() <= 1e-12 * weight).all()
        return cls(float(weight.sum()), largest * float((weight / largest).norm()), bool(whole), given)

    @classmethod
    def of_ones(cls, rows: int) -> "WeightSums":
        return cls(float(rows), math.sqrt(rows))

    def __add__(self, other: "WeightSums") -> "WeightSums":
        norm = math.hypot(self.norm, other.norm)
        return WeightSums(self.total + other.total, norm, self.whole and other.whole, self.given or other.given)

    def type(self, weight_type: str) -> str | None:
        """What `weight_type` comes to: "frequency" or "sampling", or None if there are no weights."""
        check_weight_type(weight_type)
        if not self.given:
            return None
        return weight_type if weight_type != "auto" else "frequency" if self.whole else "sampling"

    def scale(self, weight_type: str) -> float:
        """The factor that makes the weights sum to n. For sampling weights that is Kish's (Σw)² / Σw²."""
        return self.total / self.norm / self.norm if self.type(weight_type) == "sampling" and self.norm else 1.0

    def notes(self, weight_type: str, rows: int) -> list[str]:
        """What a summary should say about how the weights were read."""
        n, meaning = self.total * self.scale(weight_type), self.type(weight_type)
        if meaning == "frequency":
            return [
                f"The weights of the {rows:,} rows are frequencies, so n is their sum, {n:,.10g}. "
                'For survey weights, pass weight_type="sampling".'
            ]
        if meaning == "sampling":
            return [
                f"The weights of the {rows:,} rows are sampling weights, whose total does not matter, so n is "
                f"Kish's effective sample size, {n:,.1f}, and the cluster sizes are shares of it. "
                'For counts, pass weight_type="frequency".'
            ]
        return []
