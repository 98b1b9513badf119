"""What `fit_select` returns: the ranked fits, with their mixtures as modules."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from torchgmm import summary
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import for_width, get_model
from torchgmm.core.tensors import each, take
from torchgmm.data.devices import CPU, working_device
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, plain_fields
from torchgmm.families.base import OwnModel
from torchgmm.families.discrete.models import LCA, TRAIT, ItemModel, plain_spec
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors
from torchgmm.io.format_1.result import pack_result, read_result
from torchgmm.nn import GaussianMixture
from torchgmm.nn.family_mixture import FamilyMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.nn.posterior import Posterior
from torchgmm.ranking import RankedFits


@dataclass(eq=False, repr=False)
class Result(RankedFits):
    """Every fit that `fit_select` made, and the choice among them. `fit_select` and `torchgmm.load` give one.

    A cell is one model with one number of components. `best` is the chosen mixture, `table` has a row for each cell,
    and `result["VVV", 3]` is any cell's mixture. Printing a result gives its `summary`.

    Attributes:
        labels: (n,) each row's cluster under `best`: a tensor if the rows were one, and otherwise an array. A row
            that was given a label stays in that class.
        sizes: The number of rows in each of those clusters, or their weight.
        n: The sample size in the criteria: the number of rows, the sum of frequency weights, or the effective size
            under sampling weights.
        n_rows: The number of rows, on all ranks of a process group.
        method: "em", "cem", "map" or "vi".
        criterion: The column of `table` that made the choice.
        equal_weights: Whether every mixing proportion was held at 1/K.
        weight_type: As given to `fit_select`.
        left_out: For each column that was not fitted, the reason.
        notes: Remarks on the data and the fit, which `summary` includes.
        cells: The record of each fit, in the order of fitting.
        transform: The map from input rows to the coordinates in which `cells` hold their parameters.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> result = torchgmm.fit_select(load_iris().data, n_components=[1, 2], models=["EEE", "VVV"])
        >>> result.best.model, result.best.n_components, result.sizes
        ('VVV', 2, [100, 50])
        >>> result.table["bic"].round().tolist()
        [574.0, 688.0, 830.0, 830.0]
        >>> result["EEE", 2].means.shape
        torch.Size([2, 4])
    """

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
        labeller: Callable[[GaussianMixture], Callable[[Any], Any]],
    ) -> "Result":
        """The last step of `fit_select`: choose among the fits, and label the rows.

        Args:
            cells: The fits, including those that failed.
            x: The rows as the user gave them, which settle the type and device of the labels.
            source: The same rows, as they were fitted.
            method: As in `fit_select`.
            criterion: As in `fit_select`.
            equal_weights: As in `fit_select`.
            notes: Remarks for the summary.
            labeller: From the best mixture, the function that labels the rows.

        Returns:
            The result. `NoFit` is raised if every fit failed.
        """
        if all(cell.parameters is None for cell in cells):
            raise NoFit(summary.no_fit(Counter(cell.status for cell in cells), source.n, source.d, method))
        result = cls(cells, source.transform, source.n, method, criterion, equal_weights, source.left_out, notes)
        result._device = source.device  # where labelling the rows is quickest
        result.labels, result.sizes = source.labelled(x, labeller(result.best), result.best.n_components)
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

    @property
    def best(self) -> GaussianMixture:
        """The mixture with the best criterion. Its components follow its `classes`, or else fall in weight."""
        return self._mixture(next(iter(self._ranking)))

    def __getitem__(self, key: str | tuple[str, int]) -> GaussianMixture:
        """The mixture of any cell.

        Args:
            key: A model's name, for that model at its best K, or a name and K, as in `result["VVV", 3]`.

        Returns:
            The same module on every call. A cell that was not asked for, or has no fit, is a `KeyError`.
        """
        name, k = key if isinstance(key, tuple) else (key, None)
        cells = self.cells
        name = {LCA.lower(): LCA, TRAIT: TRAIT}.get(str(name).lower(), name)
        if name not in (LCA, TRAIT) and all(cell.spec.model.name != name for cell in cells):
            name = for_width(get_model(name), self.transform.continuous.d).name
        matching = [c for c, row in self._ranking.items() if row["model"] == name and k in (None, row["n_components"])]
        if matching:
            return self._mixture(min(matching, key=lambda c: (cells[c].parameters is None, not cells[c].trusted)))
        raise NoSuchCell(f"{key!r} was not fitted. See result.table, or ask for it in models= and n_components=.")

    def _mixture(self, index: int) -> GaussianMixture:
        """Modules are built on first use: most of a table is never looked at."""
        if index not in self._mixtures:
            self._mixtures[index] = self._as_fitted(index)
        return self._mixtures[index]

    def _as_fitted(self, index: int) -> GaussianMixture:
        cell = self.cells[index]
        fit, p = cell.spec, cell.parameters
        if p is None:
            raise NoSuchCell(
                f"{fit.model.name} with K = {fit.k} has no fit: {cell.status}. "
                f"Use a simpler model or fewer components, or {summary.firmer_floor(self.method)}."
            )
        if isinstance(fit.model, OwnModel):
            p = take(p, p.weight.argsort(descending=True, stable=True))
            return cast(GaussianMixture, FamilyMixture(fit.model.family, p, self.transform).to(self._device))
        mixture = self._built_in(cell, order := cell.order())
        mixture._regress(cell.regression and cell.regression.reordered(order))
        return mixture if p.weight.device == self._device else mixture.to(self._device)

    def _built_in(self, cell: FitResult, order: torch.Tensor) -> GaussianMixture:
        fit, p = cell.spec, cell.parameters
        assert p is not None
        if not isinstance(fit.model, ItemModel):
            return self._gaussian(cell, cell.transform or self.transform, order)
        assert isinstance(self.transform, TypedTransform) and cell.log_probability is not None
        continuous = None
        if fit.model.continuous is not None:
            transform = Transform(**plain_fields(cell.transform or self.transform))
            continuous = self._gaussian(replace(cell, spec=plain_spec(fit), classes=None, guide={}), transform, order)
        parts = p.weight[order], cell.log_probability[order], continuous, self.equal_weights, cell.classes
        guide = cell.guide and cell.guide | {"order": order}
        return cast(GaussianMixture, MixedTypeMixture(fit, self.transform, *parts, guide))

    def _gaussian(self, cell: FitResult, transform: Transform, order: torch.Tensor) -> GaussianMixture:
        fit, p = cell.spec, cell.parameters
        assert p is not None
        if p.axes is not None and fit.model.orientation != "V":
            # Copies of shared axes can differ by rounding, and a saved result keeps the first.
            p = p._replace(axes=p.axes[:1].expand_as(p.axes) if fit.model.orientation == "E" else None)
        fit = fit._replace(dims=tuple(fit.dims[c] for c in order.tolist()) if fit.dims else ())
        p = each(lambda field: field[order].contiguous(), p)
        mixture = GaussianMixture.from_fit(fit, p, transform, self.equal_weights, cell.classes, cell.background)
        if cell.guide:
            mixture.posterior = Posterior(mixture, cell.guide | {"order": order})
        return mixture

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `torchgmm.load` opens. Every mixture in it predicts as it does now.

        Args:
            path: The file to write. One that exists is replaced.
        """
        if isinstance(model := self.winner.spec.model, OwnModel):
            raise ValueError(f"A file cannot hold your own family, {model.name}. Save result.best.state_dict().")
        trained = {}
        for index, mixture in self._mixtures.items():
            if not archive.same_contents(packed := mixture.pack(), self._as_fitted(index).pack()):
                trained[index] = packed
        archive.write(path, "result", *pack_result(self, trained))

    @classmethod
    def unpack(cls, tensors: Tensors, header: Header) -> "Result":
        """A result from the contents of a file, for `torchgmm.load`.

        Args:
            tensors: The file's tensors.
            header: Its header.

        Returns:
            The result, on the CPU.
        """
        result, trained = read_result(cls, tensors, header)
        module: Any = MixedTypeMixture if isinstance(result.transform, TypedTransform) else GaussianMixture
        result._mixtures = {index: module.unpack(*packed) for index, packed in trained.items()}
        return result

    def summary(self) -> str:
        """The choice in words, the runners-up, the clusters' sizes, and anything else worth knowing.

        Returns:
            A few lines of text.
        """
        return summary.as_text(self)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summary.as_html(self)


class NoFit(ValueError):
    """No cell of the table has a fit."""


class NoSuchCell(ValueError, KeyError):
    """The cell was not asked for, or has no fit."""

    __str__ = ValueError.__str__  # KeyError would put the message in quotes
