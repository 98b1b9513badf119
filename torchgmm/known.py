"""`fit_select(labels=)`: which cells to fit, from which start, and whose each component is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.core.tensors import take
from torchgmm.data.arrays import as_tensor, like_input, listed
from torchgmm.data.labels import UNKNOWN, Labelled, with_new_classes
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.discrete.models import beside_items
from torchgmm.families.gaussian.dims import Dims
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.given import GivenStart
from torchgmm.search import config
from torchgmm.search.grid import Refine, Start, Strategy, fit_grid
from torchgmm.search.items import fit_table_variants, rival_suffixes
from torchgmm.search.labelled import MANY_CLASSES, all_new, labelled_search, with_labels
from torchgmm.search.options import Options
from torchgmm.search.starts import from_partitions

_NEW_CLASSES = 3  # that are looked for by default, or more where that leaves K within the usual range
_HELD_LABELS = 2**24  # fits × rows whose labels are in memory at once
_ROUNDS = 10  # of the M-step: with fixed members they are much cheaper than the E-steps that they save
_RIVAL_MODELS = 3


def _rivals(source: Source, cells: list[FitResult], options: Options) -> list[ModelSpec]:
    """The leading models on logs and with heavy tails, with no more new classes than the winner has."""
    suffixes = rival_suffixes(source, options)
    ranked = sorted(cells, key=partial(options.score, source), reverse=True)
    names = list(dict.fromkeys(cell.spec.model.name for cell in ranked if cell.spec.model.kind != "subspace"))
    ks = sorted({cell.spec.k for cell in cells if cell.spec.k <= ranked[0].spec.k})
    names, ks = source.ranks.agree((names[:_RIVAL_MODELS], ks[-config.RIVAL_KS :]))
    specs = (ModelSpec(get_model(name + suffix), k) for suffix in suffixes for k in ks for name in names)
    return [beside_items(source.transform, spec) for spec in specs]


class KnownLabels:
    """Fits cells to rows of which some or all have a class."""

    def __init__(self, labels: Any, x: Any, source: Source, init: str | GivenStart) -> None:
        self.rows, self.init = Labelled.of(labels, x, source), init
        self.owners = np.arange(len(self.rows.classes))  # the class of each of a fit's first components
        self.order: np.ndarray | None = None  # the components of a given start, as they are to be fitted
        self.names: np.ndarray | None = None  # those of a given classifier's components
        self.screened = False  # whether new classes were looked for without being asked for
        if isinstance(init, GivenStart):
            self._follow(init)

    def _follow(self, init: GivenStart) -> None:
        """Give each component of the start a class."""
        rows, c = self.rows, len(self.rows.classes)
        if init.classes is not None:
            places = {name: place for place, name in enumerate(rows.classes.tolist())}
            if absent := [repr(name) for name in places if name not in init.classes.tolist()]:
                raise ValueError(
                    f"The classifier given as init lacks the classes {listed(absent)}. Drop init, or those labels."
                )
            self.names = init.classes
            self.owners = np.array([places.get(name, c) for name in init.classes.tolist()])
            return
        if init.k < c:
            raise ValueError(f"init has {init.k} components for {c} classes. Give it at least one for each.")
        known = rows.counted & (rows.codes != UNKNOWN)
        pairs = rows.codes[known] * init.k + init.partition(rows.source).cpu()[known]
        counts = rows.source.total(pairs.bincount(minlength=c * init.k)).view(c, -1).numpy()
        owners = np.where(counts.any(0), counts.argmax(0), c)
        owners[linear_sum_assignment(counts, maximize=True)[1]] = np.arange(c)  # so that no class goes without
        self.order = owners.argsort(kind="stable")
        self.owners = owners[self.order][: (owners < c).sum()]

    def components(self, asked: list[int] | None, dims: Dims | None) -> list[int]:
        """Those of the K asked for that the labels allow."""
        if isinstance(self.init, GivenStart):
            return self.init.components(asked)
        c, unlabelled = len(self.owners), int(self.rows.counts[-1])
        if asked is None and np.asarray(dims).ndim:  # a size for each component
            asked = [np.asarray(dims).size]
        self.screened = asked is None
        wanted = range(c, max(c + _NEW_CLASSES, config.FULL_RANGE) + 1) if asked is None else asked
        if allowed := [k for k in wanted if c <= k <= c + unlabelled]:
            return allowed
        raise ValueError(
            f"n_components asks for {asked}. Each of the {c} classes has one component, and any others are new classes "
            f"among the {unlabelled} rows without a label. Leave n_components out, or for several components in a "
            "class use torchgmm.sklearn.MixtureClassifier."
        )

    def cells(
        self, specs: Sequence[ModelSpec], options: Options, refine: Refine | None, rivals: bool
    ) -> list[FitResult]:
        """The table, without the cells that nobody asked for and that found no new class."""
        source, cells = self.rows.source, self._in_turn(specs, options, refine)
        if rivals:
            others = self._in_turn(_rivals(source, cells, options), options, None)
            cells += [cell for cell in others if cell.parameters is not None]
        return cells

    def _in_turn(self, specs: Sequence[ModelSpec], options: Options, refine: Refine | None) -> list[FitResult]:
        """Cells converge less the further they trail, so those that may yet be dropped come afterwards."""
        source, c = self.rows.source, len(self.owners)
        logs = self.init.log_columns(source) if isinstance(self.init, GivenStart) else None
        fit = partial(
            fit_table_variants, source, options=options, fit=partial(self._fit, refine=refine), log_columns=logs
        )
        if not self.screened:
            return fit(specs)
        cells, further = fit([spec for spec in specs if spec.k == c]), [spec for spec in specs if spec.k > c]
        if c > MANY_CLASSES and cells:  # a few more components will not change which model is best
            best = source.ranks.agree(max(cells, key=partial(options.score, source)).spec.model.name)
            further = [spec for spec in further if spec.model.name == best]
        return cells + [cell for cell in fit(further) if cell.parameters is not None]

    def _fit(
        self, source: Source, specs: Sequence[ModelSpec], options: Options, refine: Refine | None
    ) -> list[FitResult]:
        """As `fit_grid`. `source` has the same rows, perhaps in other coordinates."""
        rows, size = self.rows._replace(source=source), len(specs)
        if self._fixed(options):
            size = max(_HELD_LABELS // source.n_rows, 1)
            if isinstance(options.family, Gaussian):
                options = replace(options, family=replace(options.family, rounds=_ROUNDS))
        start: Start = self._start
        if isinstance(self.init, str) and not rows.complete:
            start = Strategy(partial(labelled_search, rows, self.init, self.screened), distinct=False)
        own, parts = with_labels(options, rows, self.owners.tolist()), range(0, len(specs), size)
        results = [cell for at in parts for cell in fit_grid(source, specs[at : at + size], start, own, refine)]
        if self.screened and specs[0].k > len(self.owners):
            new = all_new(rows.sample(config.FIRST_SAMPLE), options.family, [cell.parameters for cell in results])
            results = [
                cell if kept else replace(cell, parameters=None)
                for cell, kept in zip(results, source.ranks.agree(new), strict=True)
            ]
        return [self._named(cell) for cell in results]

    def _fixed(self, options: Options) -> bool:
        """Whether the labels settle every row's component."""
        return self.rows.complete and isinstance(self.init, str) and not options.mixing.leaves_rows

    def _start(self, source: Source, specs: Sequence[ModelSpec], options: Options) -> FitBatch:
        rows = self.rows._replace(source=source)
        if isinstance(self.init, GivenStart):
            starts = self.init(source, specs, options)
            if self.order is None:
                return starts
            places = starts.layout.tensor((starts.layout.bounds[:-1, None] + self.order).flatten())
            parameters = starts.parameters and take(starts.parameters, places)
            return replace(starts, statistics=take(starts.statistics, places), parameters=parameters)
        codes = rows.codes.clamp_min(0).to(source.device)  # a row that has no label here has no weight
        starts = from_partitions(source, options.family, specs, codes[None], [len(rows.classes)])
        return replace(starts, labels=codes.expand(len(starts), -1)) if self._fixed(options) else starts

    def _named(self, result: FitResult) -> FitResult:
        """With each component's class, and the new classes in order of falling weight."""
        spec, p, known = result.spec, result.parameters, len(self.owners)
        if p is None or self.names is not None:
            return replace(result, classes=self.names)
        order = np.r_[:known, known + (-p.weight[known:]).argsort(stable=True).cpu().numpy()]
        return replace(
            result,
            spec=spec._replace(dims=tuple(spec.dims[c] for c in order) if spec.dims else ()),
            parameters=take(p, torch.from_numpy(order).to(p.weight.device)),
            classes=with_new_classes(self.rows.classes[self.owners], spec.k - known),
        )

    def notes(self, most: int) -> list[str]:
        """For the summary. `most` is the largest K that was tried."""
        classes, counts = self.rows.classes.tolist(), self.rows.counts
        note = f"{counts[:-1].sum():,} of {counts.sum():,} rows have a label, in {len(classes):,} "
        note += "class." if len(classes) == 1 else "classes."
        if most > len(self.owners):
            note += f" New classes were looked for, up to K = {most}."
        return [note + " -1 was read as a class: to mark unknown rows here, use NaN." * (classes == [-1, 1])]

    def labeller(self, mixture: Any) -> Any:
        """`mixture.predict` for one pass over the rows, but a labelled row stays in its class."""
        owners = torch.from_numpy(np.r_[self.owners, np.full(mixture.n_components - len(self.owners), -2)])
        several, start = len(set(self.owners.tolist())) < len(self.owners), 0
        first = torch.from_numpy(np.unique(self.owners, return_index=True)[1])

        @torch.no_grad()
        def predict(x: Any) -> Any:
            nonlocal start
            found = as_tensor(mixture.predict(x))
            codes, start = self.rows.codes[start : start + len(found)], start + len(found)
            own = first[codes]
            if several:
                own = as_tensor(mixture(x)).cpu().masked_fill(owners != codes[:, None], -torch.inf).argmax(1)
            return like_input(found.cpu().where(codes == UNKNOWN, own).to(found.device), x)

        return predict
