"""The map from input rows to the centred, scaled and perhaps projected coordinates in which mixtures are fitted."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchgmm.data.codes import Codes, blanked
from torchgmm.data.frames import Names


@dataclass(frozen=True, eq=False)
class Transform:
    """working = ((x[:, columns] - centre) / scale) @ projection, with float64 tensors.

    With `log_floor`, some of those columns are first replaced by their logs.
    """

    width: int
    names: Names  # of all input columns
    columns: Tensor  # rising indices of the input columns that are used
    centre: Tensor
    scale: Tensor  # one common value unless `standardized`
    standardized: bool = False
    projection: Tensor | None = None  # (kept, d) orthonormal axes
    residual_variance: float | None = None  # pooled variance off the projection; None if nothing is left over
    missing: Codes = ()  # values that stand for missing cells
    # (kept,) 0 where no log is taken. Otherwise half the least fitted value, which stands in for any at or below 0.
    log_floor: Tensor | None = None

    @classmethod
    def identity(cls, d: int) -> "Transform":
        ones = torch.ones(d, dtype=torch.float64, device="cpu")
        return cls(d, None, torch.arange(d, device="cpu"), torch.zeros_like(ones), ones)

    @property
    def d(self) -> int:
        return self.columns.shape[0] if self.projection is None else self.projection.shape[1]

    @property
    def continuous(self) -> "Transform":
        """That of the continuous columns alone, which here are all."""
        return self

    @property
    def log_columns(self) -> Tensor:
        """(kept,) whether logs are taken."""
        return torch.zeros_like(self.columns, dtype=torch.bool) if self.log_floor is None else self.log_floor > 0

    def to(self, device: torch.device | str) -> "Transform":
        if self.centre.device == device:
            return self
        return replace(
            self,
            columns=self.columns.to(device),
            centre=self.centre.to(device),
            scale=self.scale.to(device),
            projection=None if self.projection is None else self.projection.to(device),
            log_floor=None if self.log_floor is None else self.log_floor.to(device),
        )

    def encoded(self, x: Any) -> Any:
        """A table with numbers in place of the text of its discrete columns, of which there are none here."""
        return x

    def select(self, x: Tensor) -> Tensor:
        """The used columns of x (m, width), with NaN in place of no-data codes."""
        x = x if self.columns.shape[0] == self.width else x.index_select(1, self.columns)
        return blanked(x, self.missing) if self.missing else x

    def scaled(self, x: Tensor) -> Tensor:
        """The used columns of x (m, width), centred and scaled in float64, before any projection."""
        return self._centred(x).div_(self.scale)

    def _centred(self, x: Tensor) -> Tensor:
        return self.logged(x).to(torch.float64, memory_format=torch.contiguous_format, copy=True).sub_(self.centre)

    def logged(self, x: Tensor) -> Tensor:
        """The used columns of x (m, width), with logs where they are taken."""
        rows = self.select(x)
        if self.log_floor is None:
            return rows
        rows, chosen = rows.double(), self.log_columns
        logs = torch.where(rows > 0, rows, self.log_floor + ~chosen).log()
        return torch.where(chosen & ~rows.isnan(), logs, rows)

    def apply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(m, width) -> (m, d). Differentiable; NaN stays NaN, and under a projection fills its row."""
        if self.projection is not None:
            return (self._centred(x) @ (self.projection / self.scale[:, None])).to(dtype)
        if x.dtype == dtype == torch.float32 and self.log_floor is None:
            # Subtracting the rounded centre and then its rounding error is as accurate as working in float64.
            head = self.centre.float()
            rows = (self.select(x) - head).contiguous()
            return rows.sub_((self.centre - head).float()).div_(self.scale.float())
        return self.scaled(x).to(dtype)

    def points(self, working: Tensor) -> Tensor:
        """Working rows as points between which distances make sense, with missing cells at their column's mean."""
        return working.nan_to_num()

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Under a projection: working rows (m, d) and their squared distances (m,) from its subspace."""
        assert self.projection is not None
        rows, axes = self.scaled(x), self.projection
        working = rows @ axes
        return working, torch.addmm(rows, working, axes.mT, alpha=-1).square().sum(1)

    def log_offset(self, x: Tensor) -> Tensor:
        """(m,) float64: what turns a log density in working coordinates into one of the input rows.

        It is -inf for a row that has no log where one is taken.
        """
        if self.log_floor is not None:
            rows, chosen = self.select(x), self.log_columns
            stretch = self.scale.log() + torch.where(chosen, self.logged(x), 0.0)
            offset = -torch.where(rows.isnan(), 0.0, stretch).sum(-1)
            return offset.masked_fill(((rows <= 0) & chosen).any(-1), -torch.inf)
        if self.projection is None:
            return -torch.where(self.select(x).isnan(), 0.0, self.scale.log()).sum(-1)
        if self.residual_variance is None:
            return self.projected_offset(x.new_zeros(x.shape[0], dtype=torch.float64))
        return self.projected_offset(self.split(x)[1])

    def projected_offset(self, residual: Tensor) -> Tensor:
        """`log_offset` under a projection, from squared distances to its subspace; affine in them."""
        assert self.projection is not None
        if self.residual_variance is None:
            # The data fill only the subspace, so the density is per unit of its volume.
            stretch = torch.linalg.qr(self.projection * self.scale[:, None])[1].diagonal()
            return -stretch.abs().log().sum().expand_as(residual)
        constant = (self.columns.shape[0] - self.d) * math.log(2 * math.pi * self.residual_variance)
        return -0.5 * (residual / self.residual_variance + constant) - self.scale.log().sum()
