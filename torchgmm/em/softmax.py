"""From log joint densities to responsibilities, for every fit of a batch at once."""

import math

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.layout import Layout
from torchgmm.core.memory import buffer

# Denormal numbers are very slow, so responsibilities stop at a floor too low to change any statistic.
_FLOOR = {torch.float32: -64.0, torch.float64: -200.0}
_KEPT = 16  # softmaxes in a workspace


def _shapes(layout: Layout, m: int, slabs: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [(*slabs, len(layout.owner), m), (2, *slabs, len(layout), m), (*slabs, len(layout), m)]


def _rank_largest(joint: Tensor, top: Tensor | None = None, rank: Tensor | None = None) -> Tensor:
    """K less the place of the first largest in `joint` (..., K, m), which is overwritten; or 0 where there is NaN.

    `max` with indices is several times slower on a CPU.
    """
    ranks = torch.arange(joint.shape[-2], 0, -1, dtype=joint.dtype, device=joint.device)[:, None]
    joint.eq_(torch.amax(joint, -2, keepdim=True, out=top)).mul_(ranks)
    return torch.amax(joint, -2, keepdim=True, out=rank)


def first_largest(joint: Tensor, top: Tensor | None = None) -> Tensor:
    """(..., m) the argmax over K of `joint` (..., K, m), which is overwritten. `top` gets the maximum."""
    return _rank_largest(joint, top).squeeze(-2).clamp_(min=1).neg_().add_(joint.shape[-2]).long()


class Softmax:
    """Buffers for tiles of `m` rows, which are kept because making their views costs as much as using them.

    A density fills `joint` (C, m), and one of the methods turns it into responsibilities in place. `soften` and
    `harden` leave two base-2 logs per fit and row in `logs` (2, F, m): the joint density of the row's own component,
    and what the other components add to it. With `slabs`, that axis stands before C and F.
    """

    def __init__(
        self, layout: Layout, m: int, dtype: torch.dtype, slabs: tuple[int, ...] = (), memory: Tensor | None = None
    ) -> None:
        shapes = _shapes(layout, m, slabs)
        sizes = [math.prod(shape) for shape in shapes]
        memory = torch.empty(sum(sizes), dtype=dtype, device=layout.device) if memory is None else memory.view(dtype)
        self.joint, self.logs, self.share = map(Tensor.view, memory[: sum(sizes)].split(sizes), shapes)
        self.top, self.total = self.logs
        self.counts = [fits for _, fits in layout.groups]
        # A GPU is quickest with a few operations on all fits, and a CPU with views of those that have one K.
        self.at_once = layout.device.type != "cpu" and len(layout.groups) > 2
        if self.at_once:  # not the layout itself, whose cache would then live as long as the workspace
            self.offsets, self.owner = layout.offsets.expand(*slabs, -1), layout.index
        parts = self.joint.split([k * fits for k, fits in layout.groups], -2)
        joints = [part.view(*slabs, fits, k, m) for part, (k, fits) in zip(parts, layout.groups, strict=True)]
        self.groups = list(zip(joints, *map(self._by_group, (self.top, self.total, self.share)), strict=True))
        # A row's total lies between 1 and K, so this many can be multiplied before one slow logarithm.
        most = min(120 // max(k for k, _ in layout.groups).bit_length(), 20, max(m // 16, 1))
        self.terms, self.factors = self.logs.unflatten(-1, (next(n for n in range(most, 0, -1) if m % n == 0), -1))
        self.few = self.total.numel() < hardware.FEW_LOGS or layout.device.type != "cpu"
        self.axes = [1, 3] if slabs else [2]  # of rows, in `logs`

    def _by_group(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.unsqueeze(-2).split_with_sizes(self.counts, -3)

    def _over_components(self, reduction: str) -> Tensor:
        """(F, m) each fit's "max" or "sum" of `joint`."""
        return torch.segment_reduce(self.joint, reduction, offsets=self.offsets, axis=self.joint.ndim - 2, unsafe=True)

    def _subtract_largest(self) -> None:
        if self.at_once:
            self.joint.sub_(self.top.copy_(self._over_components("max")).index_select(-2, self.owner))
            return
        for joint, top, _, _ in self.groups:
            joint.sub_(torch.amax(joint, -2, keepdim=True, out=top))

    def _add_up(self) -> None:
        if self.at_once:
            self.total.copy_(self._over_components("sum"))
            return
        for joint, _, total, _ in self.groups:
            torch.sum(joint, -2, keepdim=True, out=total)

    def _exponentiate(self, weight: Tensor | None, normalise: bool) -> None:
        self._subtract_largest()
        self.joint.clamp_min_(_FLOOR[self.joint.dtype]).exp2_()
        self._add_up()
        if not normalise:
            return
        if weight is None:
            torch.reciprocal(self.total, out=self.share)
        else:
            torch.div(weight, self.total, out=self.share)
        self._scale()

    def _scale(self) -> None:
        if self.at_once:
            self.joint.mul_(self.share.index_select(-2, self.owner))
            return
        for joint, _, _, share in self.groups:
            joint.mul_(share)

    def scale(self, share: Tensor) -> None:
        """Multiply the responsibilities by `share`, which broadcasts to (F, m)."""
        self.share.copy_(share)
        self._scale()

    def soften(self, weight: Tensor | None, normalise: bool) -> None:
        """EM's responsibilities, times `weight`, which broadcasts to (F, m)."""
        self._exponentiate(weight, normalise)
        self.total.log2_()

    def harden(self, weight: Tensor | None, labels: Tensor | None) -> None:
        """All of each row to its component in `labels` (F, m), or else to its likeliest."""
        if labels is None:
            for joint, top, total, _ in self.groups:
                joint.eq_(_rank_largest(joint, top, total))
        else:
            for (joint, top, _, _), own in zip(self.groups, self._by_group(labels), strict=True):
                torch.gather(joint, -2, own, out=top)
                joint.zero_().scatter_(-2, own, 1.0)
        if weight is not None:
            self.scale(weight)
        self.total.zero_()

    def assign(self, weight: Tensor | None, hard: bool, labels: Tensor | None, normalise: bool) -> Tensor:
        """Soften or harden, and return the weighted sums (2, F) of the logs."""
        if hard or labels is not None:
            self.harden(weight, labels)
        elif weight is not None or self.few:
            self.soften(weight, normalise)
        else:
            self._exponentiate(weight, normalise)
            return torch.stack([self.terms.sum(-2), self.factors.prod(-2).log2_()]).sum(self.axes, dtype=torch.float64)
        return self._summed(weight)

    def likeliest(self, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """As a hard `assign`, but with labels (F, m) in place of responsibilities."""
        labels = torch.cat([first_largest(joint, top) for joint, top, _, _ in self.groups], -2)
        self.total.zero_()
        return self._summed(weight), labels

    def _summed(self, weight: Tensor | None) -> Tensor:
        return (self.logs if weight is None else self.logs.mul_(weight)).sum(self.axes, dtype=torch.float64)


class Workspace:
    """One block of memory for all the softmaxes of a source, which are used one at a time.

    Fresh memory would cost a page fault for every thousand densities.
    """

    def __init__(self, device: torch.device, kind: type[Softmax] = Softmax) -> None:
        self.kind = kind
        self.memory = torch.empty(0, dtype=torch.float64, device=device)
        self.softmaxes: dict[tuple[object, ...], Softmax] = {}

    def softmax(self, layout: Layout, x: Tensor) -> Softmax:
        """For the rows `x` of a tile."""
        key = tuple(layout.groups), x.shape, x.dtype
        if key not in self.softmaxes:
            m, slabs = x.shape[-2], tuple(x.shape[:-2])
            size = sum(map(math.prod, _shapes(layout, m, slabs))) * x.itemsize // 8 + 1
            if size > len(self.memory) or len(self.softmaxes) == _KEPT:
                self.softmaxes.clear()
            if size > len(self.memory):
                self.memory = buffer((size + size // 4,), torch.float64, self.memory.device)
            self.softmaxes[key] = self.kind(layout, m, x.dtype, slabs, self.memory)
        return self.softmaxes[key]
