"""What `fit_select` returns: every cell's fit, and the choice among them."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchgmm import summary
from torchgmm.core.criteria import penalty
from torchgmm.core.fit_result import REGULARIZED, FitResult, pack_cells, unpack_cells
from torchgmm.core.models import for_width, get_model
from torchgmm.core.tensors import each
from torchgmm.data.devices import CPU, working_device
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors, nest, unnest
from torchgmm.nn import GaussianMixture
from torchgmm.nn.posterior import Posterior
from torchgmm.nn.preprocessing import check_transform, pack_transform, unpack_transform

if TYPE_CHECKING:
    import pandas as pd

_SETTINGS = ("n", "method", "criterion", "equal_weights", "left_out", "notes", "sizes", "n_rows", "weight_type")
_TIE = 1e-11  # relative; closer figures differ by rounding alone


@dataclass(eq=False, repr=False)
class Result:
    """`best` is the chosen mixture, `table` has a row per cell, and `result["VVV", 3]` is any cell's mixture."""

    cells: list[FitResult]
    transform: Transform
    n: float  # the number of rows, the sum of their frequencies, or the effective size under sampling weights
    method: str
    criterion: str
    equal_weights: bool
    left_out: dict[str, str]  # column -> why
    notes: list[str]
    labels: Any = None  # the winner's cluster for each row
    sizes: list[float] = field(default_factory=list)  # the weight in each of those clusters; ints where it is a count
    n_rows: int = 0  # on all ranks
    weight_type: str = "auto"  # as it was given
    _device: torch.device = field(default=CPU, init=False)  # of the mixtures
    _mixtures: dict[int, GaussianMixture] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        cells: list[FitResult],
        x: Any,
        source: Source,
        method: str,
        criterion: str,
        equal_weights: bool,
        notes: list[str],
    ) -> "Result":
        if all(cell.parameters is None for cell in cells):
            raise NoFit(summary.no_fit(Counter(cell.status for cell in cells), source.n, source.d, method))
        result = cls(cells, source.transform, source.n, method, criterion, equal_weights, source.left_out, notes)
        result._device = source.device  # where labelling the rows is quickest
        result.labels, result.sizes = source.labelled(x, result.best.predict, result.best.n_components)
        result.n_rows = source.n_rows
        result._move(source.home(x))
        if source.reordered():
            result.notes.append(
                "The stream changes its order from pass to pass, so result.labels cannot be matched to its rows. "
                "Use result.best.predict(batch)."
            )
        return result

    def _move(self, device: torch.device) -> None:
        if device != self._device:
            place, self._device, self._mixtures = working_device(device), device, {}
            self.cells, self.transform = [cell.to(place) for cell in self.cells], self.transform.to(place)

    def _row(self, cell: FitResult) -> dict[str, Any]:
        size, fit = cell.spec.n_parameters(self.transform.d, self.equal_weights), cell.log_likelihood
        bic = 2 * (penalty("bic", size, self.n) - fit)
        return {
            "model": cell.spec.model.name,
            "n_components": cell.spec.k,
            "log_likelihood": fit,
            "n_parameters": size,
            "bic": bic,
            "icl": bic + 2 * cell.entropy,
            "aic": 2 * (penalty("aic", size, self.n) - fit),
            **({"elbo": cell.elbo, "elbo_se": cell.elbo_se} if self.method == "vi" else {}),
            "n_iter": cell.n_iter,
            "status": REGULARIZED if cell.floor else cell.status,
        }

    def loss(self, row: dict[str, Any]) -> float:
        """A row's criterion on BIC's scale, where lower is better."""
        return row[self.criterion] * (-2 if self.criterion == "elbo" else 1)

    @cached_property
    def _ranking(self) -> dict[int, dict[str, Any]]:
        """Each cell's place in `cells` and its table row, best first; ties go to the simplest.

        BIC, ICL and AIC flatter a fit with too few rows for its parameters. Such cells are not trusted, and any
        that would beat all trusted cells go after the other fits.
        """
        rows = [self._row(cell) for cell in self.cells]
        losses = np.nan_to_num([self.loss(row) for row in rows], nan=np.finfo(float).max)
        order = losses.argsort(kind="stable")
        ranks = np.cumsum(np.diff(losses[order], prepend=-math.inf) > _TIE * (abs(losses[order]) + self.n))
        simplicity = [(self.cells[c].spec.k, self.cells[c].spec.model.code) for c in order]
        places = [c for _, _, c in sorted(zip(ranks.tolist(), simplicity, order.tolist(), strict=True))]
        fitted = [c for c in places if self.cells[c].parameters is not None]
        first = next((rank for rank, c in enumerate(fitted) if self.cells[c].trusted), 0)
        return {c: rows[c] for c in (*fitted[first:], *fitted[:first], *places[len(fitted) :])}

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `table` as plain dicts."""
        return list(self._ranking.values())

    @property
    def trusted_rows(self) -> list[dict[str, Any]]:
        """Those `rows` that have a fit and could be chosen."""
        cells = self.cells
        return [row for c, row in self._ranking.items() if cells[c].parameters is not None and cells[c].trusted]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row per cell, best first. Lower is better for bic, icl and aic, and higher for elbo."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def bic_table(self, sign: str | None = None) -> "pd.DataFrame":
        """BIC with K down and models across. With sign="mclust" it is negated, so that higher is better."""
        if sign not in (None, "mclust"):
            raise ValueError(f'Unknown sign={sign!r}. Use "mclust" for higher is better, or leave it out.')
        models = list(dict.fromkeys(cell.spec.model.name for cell in self.cells))
        table = self.table.pivot(index="n_components", columns="model", values="bic")[models]
        return -table if sign else table

    @property
    def winner(self) -> FitResult:
        return self.cells[next(iter(self._ranking))]

    @property
    def best(self) -> GaussianMixture:
        return self._mixture(next(iter(self._ranking)))

    @property
    def history(self) -> np.ndarray:
        """The winner's log-likelihood after each iteration on all rows.

        Under CEM it is the classification likelihood, and under VI each step's noisy estimate of the ELBO.
        """
        return self.winner.history

    def __getitem__(self, key: str | tuple[str, int]) -> GaussianMixture:
        """A model at its best K, or the cell (model, K)."""
        name, k = key if isinstance(key, tuple) else (key, None)
        model = for_width(get_model(name), self.transform.d)
        for place, row in sorted(self._ranking.items(), key=lambda item: self._doubts(self.cells[item[0]])):
            if row["model"] == model.name and k in (None, row["n_components"]):
                return self._mixture(place)
        raise NoSuchCell(f"{key!r} was not fitted. See result.table, or ask for it in models= and n_components=.")

    @staticmethod
    def _doubts(cell: FitResult) -> tuple[bool, bool]:
        return cell.parameters is None, not cell.trusted

    def _mixture(self, place: int) -> GaussianMixture:
        """Modules are built on first use: most of a table is never looked at."""
        if place not in self._mixtures:
            self._mixtures[place] = self._as_fitted(place)
        return self._mixtures[place]

    def _as_fitted(self, place: int) -> GaussianMixture:
        cell = self.cells[place]
        fit, p = cell.spec, cell.parameters
        if p is None:
            raise NoSuchCell(
                f"{fit.model.name} with K = {fit.k} has no fit: {cell.status}. "
                f"Use a simpler model or fewer components, or {summary.firmer_floor(self.method)}."
            )
        order = p.order()
        if p.axes is not None and fit.model.orientation != "V":
            # Copies of shared axes can differ by rounding, and a saved result keeps the first.
            p = p._replace(axes=p.axes[:1].expand_as(p.axes) if fit.model.orientation == "E" else None)
        fit = fit._replace(dims=tuple(fit.dims[c] for c in order.tolist()) if fit.dims else ())
        p = each(lambda field: field[order].contiguous(), p)
        mixture = GaussianMixture.from_fit(fit, p, self.transform, self.equal_weights)
        if cell.guide:
            mixture.posterior = Posterior(mixture, cell.guide | {"order": order})
        return mixture.to(self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `torchgmm.load` opens. Every mixture in it predicts as it does now.

        Args:
            path: The file to write.
        """
        cells, described = pack_cells(self.cells)
        buffers, settings = pack_transform(self.transform)
        labels = torch.as_tensor(self.labels, device="cpu").to(torch.uint8 if len(self.sizes) <= 256 else torch.int32)
        tensors = nest("cells", cells) | nest("preprocessing", buffers) | {"labels": labels}
        header: Header = {name: getattr(self, name) for name in _SETTINGS}
        header |= {"cells": described, "preprocessing": settings}
        header |= {"equal_weights": bool(self.equal_weights), "tensor_labels": isinstance(self.labels, torch.Tensor)}
        for place, mixture in self._mixtures.items():
            if not archive.same_contents(packed := mixture.pack(), self._as_fitted(place).pack()):
                tensors |= nest(f"trained.{place}", packed[0])
                header.setdefault("trained", {})[place] = packed[1]
        archive.write(path, "result", tensors, header)

    @classmethod
    def unpack(cls, tensors: Tensors, header: Header) -> "Result":
        labels = tensors["labels"].long()
        header = {"n_rows": sum(header["sizes"]), "weight_type": "auto", **header}  # which early files lack
        result = cls(
            unpack_cells(unnest("cells", tensors), header["cells"]),
            unpack_transform(unnest("preprocessing", tensors), header["preprocessing"]),
            labels=labels if header["tensor_labels"] else labels.numpy(),
            **{name: header[name] for name in _SETTINGS},
        )
        result._check()
        for place, own in header.get("trained", {}).items():
            result._mixtures[int(place)] = GaussianMixture.unpack(unnest(f"trained.{place}", tensors), own)
        return result

    def _check(self) -> None:
        """Refuse values that no fit gives, which would choose another winner or mislabel rows without a word."""
        check_transform(self.transform)
        for cell in self.cells:
            cell.check(self.transform.d)
        if not 0 < self.n < math.inf or self.winner.parameters is None:
            raise ValueError(f"it has no fit to a positive number of rows (n is {self.n})")
        k, labels = self.winner.spec.k, torch.as_tensor(self.labels)
        if len(self.sizes) != k or not ((labels >= 0) & (labels < k)).all():
            raise ValueError(f"its labels or sizes are not those of the winner's {k} clusters")

    def summary(self) -> str:
        """The choice in words, the runners-up, the clusters' sizes, and anything else worth knowing."""
        return summary.as_text(self)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summary.as_html(self)


class NoFit(ValueError):
    """No cell of the table has a fit."""


class NoSuchCell(ValueError, KeyError):
    __str__ = ValueError.__str__
