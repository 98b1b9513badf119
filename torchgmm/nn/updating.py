"""A mixture module that learns from one batch at a time."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from torchgmm.data.arrays import as_numbers, as_rows, as_tensor
from torchgmm.data.prepare import source_for
from torchgmm.data.source import Source
from torchgmm.data.streams import is_stream
from torchgmm.data.transform import Transform
from torchgmm.nn.evaluation import ScoringState, flattened
from torchgmm.nn.online import Mixture, OnlineEM
from torchgmm.nn.state import part_values
from torchgmm.nn.warm_up import WarmUp


class UpdatingState(ScoringState):
    _online: OnlineEM | None = None
    _warm_up: WarmUp | None = None  # only while a constructed module has seen few rows

    def update(self, batch: Any, step: float | None = None, *, sample_weight: Any = None) -> Self:
        """Take one step of online EM, in place. It needs no optimiser, and may alternate with one.

        A component that has long had no rows takes half of the widest one. Unless `step` is 1, a module from the
        constructor also fits its first rows as `fit_select` would, and goes on from there if that is better.

        Args:
            batch: Any number of rows (..., n_features), even one. NaN is a missing cell.
            step: The batch's weight against all that went before, above 0 and up to 1, which is a step of ordinary
                EM. The default is small while the rows agree with the mixture, and larger when they drift.
            sample_weight: How many rows each one stands for.

        Returns:
            The module itself.
        """
        if step is not None and (isinstance(step, bool) or not isinstance(step, Real) or not 0 < step <= 1):
            raise ValueError(f"step={step!r} is not a share. Give a number above 0 and up to 1, or leave it out.")
        if self.covariates:
            raise ValueError(
                "update cannot learn the coefficients of covariates, which would go stale. Refit with "
                "fit_select(x, covariates=..., init=mixture)."
            )
        if is_stream(batch):
            raise ValueError("update takes the rows of one batch, and was given several. Call it on each in turn.")
        snapshot = self._current()
        mixture = Mixture(snapshot.parameters, snapshot.background)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(snapshot.device.type, enabled=False):
            if (source := self._source(batch, sample_weight)) is None:
                return self
            online = self._online = self._online or OnlineEM.start(self.fit_spec, self.equal_weights, mixture[0])
            if not _same(online.outcome, list(self.parameters())) or online.lag.device != snapshot.device:
                online.forget_averages(mixture.parameters)
            found = online.step(source, mixture, step)
            if (warm_up := self._warm_up) is not None:
                if step != 1 and (better := warm_up.better(source, mixture, found)) is not None:
                    found, online = better, OnlineEM.start(self.fit_spec, self.equal_weights, better.parameters)
                    online.memory = min(online.memory, warm_up.count)
                self._online, self._warm_up = online, None if step == 1 or warm_up.done else warm_up
            values = part_values(self.fit_spec, *found)
            if values.axes is not None and (old := mixture.parameters.axes) is not None:
                # An axis has no sign of its own, and one that flipped would spoil an average of the parameters.
                values = values._replace(axes=values.axes.where((values.axes * old).sum(1, True) >= 0, -values.axes))
            self._assign(values)
            online.outcome = [parameter.detach().clone() for parameter in self.parameters()]
        return self

    def _source(self, batch: Any, sample_weight: Any) -> Source | None:
        """The batch's working rows, or None if it has nothing to learn from."""
        snapshot = self._current()
        transform = snapshot.transform
        x = as_rows(flattened(batch)[0], transform.names, transform.width).detach().to(snapshot.device)
        rows = snapshot.fast(torch.float64)[0].working_rows(x)[0]
        counted = ~rows.isnan().all(1)
        if transform.log_floor is not None:  # a row that has no log has no likelihood either
            counted &= transform.log_offset(x) > -torch.inf
        weight = None
        if sample_weight is not None:
            weight = as_tensor(as_numbers(sample_weight, "sample_weight")).detach().to(rows).reshape(-1, 1)
            if weight.shape != (len(x), 1) or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"sample_weight must be {len(x)} numbers, one for each row, and none negative.")
            counted &= weight[:, 0] > 0
            weight = weight[counted]
        if not counted.any():
            return None
        return source_for(rows[counted], Transform.identity(transform.d), weight, snapshot.device, "frequency")

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        super()._make_room(tensors)
        self._online = self._warm_up = None


def _same(kept: list[Tensor], now: list[Any]) -> bool:
    return len(kept) == len(now) and all(a.device == b.device and a.equal(b) for a, b in zip(kept, now, strict=True))
