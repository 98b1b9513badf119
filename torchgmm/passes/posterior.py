"""From log joint densities to responsibilities, for every fit of a batch at once."""

import torch
from torch import Tensor

from torchgmm.core.layout import Layout

# Denormal numbers are very slow, so responsibilities stop at a floor that no statistic can feel.
_FLOOR = {torch.float32: -64.0, torch.float64: -200.0}


class Posterior:
    """Buffers for tiles of `m` rows, kept with the layout because making their views costs as much as using them.

    A density fills `joint` (C, m), and one of the methods turns it into responsibilities in place. They leave two
    base-2 logs per fit and row in `logs` (2, F, m): the joint density of the row's own component, and what the other
    components add to it.
    """

    def __init__(self, layout: Layout, m: int, dtype: torch.dtype) -> None:
        self.joint = torch.empty(len(layout.owner), m, dtype=dtype, device=layout.device)
        self.logs = self.joint.new_zeros(2, len(layout), m)
        self.top, self.mass = self.logs
        self.counts = [fits for _, fits in layout.groups]
        joints = self.joint.split([k * fits for k, fits in layout.groups])
        tops, masses = (part[:, None].split(self.counts) for part in self.logs)
        self.groups = [
            (joint.view(len(top), -1, m), top, mass) for joint, top, mass in zip(joints, tops, masses, strict=True)
        ]

    def soften(self, weight: Tensor | None, normalise: bool) -> None:
        """EM's responsibilities, times `weight`, which is (m,) or (F, m)."""
        for joint, top, _ in self.groups:
            joint.sub_(torch.amax(joint, 1, keepdim=True, out=top))
        self.joint.clamp_(min=_FLOOR[self.joint.dtype]).exp2_()
        for joint, _, mass in self.groups:
            torch.sum(joint, 1, keepdim=True, out=mass)
        if normalise:
            share = self.mass.reciprocal() if weight is None else weight / self.mass
            for (joint, _, _), part in zip(self.groups, share[:, None].split(self.counts), strict=True):
                joint.mul_(part)
        self.mass.log2_()

    def harden(self, weight: Tensor | None, labels: Tensor | None) -> None:
        """All of each row to its component in `labels` (F, m), or else to its likeliest."""
        if labels is None:
            chosen = [joint.max(1, keepdim=True)[1] for joint, _, _ in self.groups]
        else:
            chosen = list(labels[:, None].split(self.counts))
        self.mass.copy_(1.0 if weight is None else weight)  # type: ignore[arg-type]
        for (joint, top, mass), own in zip(self.groups, chosen, strict=True):
            torch.gather(joint, 1, own, out=top)
            joint.zero_().scatter_(1, own, mass)
        self.mass.zero_()
