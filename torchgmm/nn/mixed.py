"""`MixedTypeMixture`: the fitted mixture of a table with nominal or ordinal columns."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.counts import whole_number
from torchgmm.core.models import ModelSpec
from torchgmm.data.arrays import as_table, as_tensor, column_label, like_input, listed
from torchgmm.data.devices import block_rows, returned, workable
from torchgmm.data.frames import as_pandas, is_pandas
from torchgmm.data.items import CONTINUOUS, PILE, UNSEEN
from torchgmm.data.loaders import in_dataset_order
from torchgmm.data.streams import batch_items, is_stream
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, plain_fields
from torchgmm.families.discrete.censoring import with_piles
from torchgmm.families.discrete.dependence import class_tables
from torchgmm.families.discrete.family import LatentClasses, Profiles
from torchgmm.families.discrete.models import TRAIT
from torchgmm.families.discrete.trait import NODES
from torchgmm.families.gaussian.sampling import uniform_source
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors
from torchgmm.io.format_1 import items as saved_items
from torchgmm.io.format_1 import preprocessing as saved_preprocessing
from torchgmm.io.format_1.covariates import read_regression, with_regression
from torchgmm.io.format_1.mixture import classes_header, read_classes, spec_header
from torchgmm.nn import mixed_tables, moments
from torchgmm.nn.evaluation import flattened
from torchgmm.nn.mixed_measures import MixedMeasures
from torchgmm.nn.mixed_posterior import MixedPosterior
from torchgmm.nn.mixture import GaussianMixture
from torchgmm.nn.preprocessing import Preprocessing
from torchgmm.nn.scores import Scores

if TYPE_CHECKING:
    import pandas as pd

KIND = "mixed"  # of its files
_OF_CONTINUOUS = ("volume", "shape", "orientation", "locations", "dof", "log_columns", "dims")


class MixedTypeMixture(Scores):
    """Clusters within which each discrete column is independent of all others. `fit_select` and `load` give one.

    It scores, samples and imputes as a `GaussianMixture` does, but has no gradients. Rows come in any form that
    `fit_select` takes; if a column holds text, as a data frame. A missing cell is left out of its row's scores. A level
    that the fit never saw says nothing about the cluster, and counts as a probability of 1e-12.

    Attributes:
        continuous: The `GaussianMixture` of the continuous columns alone, off their piles; None if there are none.
            Its `volume`, `shape`, `orientation`, `locations`, `dof`, `log_columns` and `dims` are also this module's.
        classes: (K,) each cluster's label after a fit with `labels=`; otherwise None.
        posterior: After `method="vi"`, the posterior of the parameters; otherwise None.

    Example:
        >>> import pandas as pd
        >>> import torchgmm
        >>> answers = pd.DataFrame([["no"] * 3] * 30 + [["yes"] * 3] * 10, columns=["tea", "milk", "sugar"])
        >>> classes = torchgmm.fit_select(answers, 2).best
        >>> classes.model, classes.probabilities["tea"].round(2).to_dict("list")
        ('LCA', {'no': [1.0, 0.0], 'yes': [0.0, 1.0]})
    """

    weight: Tensor
    log_probability: Tensor  # (K, L), or for a trait (1, nodes, L)
    description: Tensor  # the header as bytes, so that a `state_dict` with other levels is refused
    posterior: MixedPosterior | None
    _measures = MixedMeasures

    def __init__(
        self,
        spec: ModelSpec,
        transform: TypedTransform,
        weight: Tensor,
        log_probability: Tensor,
        continuous: GaussianMixture | None,
        equal_weights: bool,
        classes: np.ndarray | None = None,
        guide: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.fit_spec, self.equal_weights, self._items = spec, equal_weights, transform.items
        self.classes = classes
        self._home = weight.device  # of what it reports; on MPS its buffers stay on the CPU
        self.continuous = continuous and continuous.requires_grad_(False)
        with torch.inference_mode(False):
            self.preprocessing = Preprocessing(Transform(**plain_fields(transform)))
            self.keep("weight", weight)
            self.keep("log_probability", log_probability)
            self.keep("description", archive.as_bytes(self._header()).to(weight.device))
        self.posterior = MixedPosterior(self, guide) if guide else None
        self.eval()

    def __getattr__(self, name: str) -> Any:
        if name in _OF_CONTINUOUS and self.continuous is not None:
            return getattr(self.continuous, name)
        if not name.startswith("_") and hasattr(GaussianMixture, name) and not hasattr(type(self), name):
            raise AttributeError(
                f"A mixture with discrete columns has no {name}, which is for continuous ones alone. Use that of its "
                '.continuous, which ignores the other columns, or fit with column_types="continuous".'
            )
        return super().__getattr__(name)

    @property
    def transform(self) -> TypedTransform:
        """The map from input rows to scaled continuous columns and the codes of the discrete ones."""
        self._items = self._items.to(self.weight.device)
        return TypedTransform.of(self.preprocessing.forward(), self._items)

    @property
    def column_types(self) -> dict[Any, str]:
        """For each column that is used: "continuous", "nominal" or "ordinal"."""
        transform = self.transform
        return {transform.key(column): kind for column, kind in transform.types.items()}

    @property
    def columns(self) -> list[Any]:
        """The input columns that are used: their names if they had any, else their positions."""
        return list(self.column_types)

    @property
    def continuous_columns(self) -> list[Any]:
        """Those that `means` and `covariances` are about."""
        return [key for key, kind in self.column_types.items() if kind == CONTINUOUS]

    @property
    def weights(self) -> Tensor:
        """(K,) the mixing proportions, which sum to 1."""
        return self._for_user(self.weight.clone())

    @property
    def means(self) -> Tensor:
        """(K, d) over `continuous_columns`, in the data's units and with any piles; under `reduce`, in PCA space."""
        return self._moments()[0] if self.continuous is None or self._items.piles else self.continuous.means

    @property
    def covariances(self) -> Tensor:
        """(K, d, d) in the space of `means`."""
        return self._moments()[1] if self.continuous is None or self._items.piles else self.continuous.covariances

    @property
    def probabilities(self) -> dict[Any, "pd.DataFrame"]:
        """For each discrete column, its levels' probabilities (across) in each cluster (down).

        A continuous column with a pile has the levels "other" and the pile's value, unless it is censored.
        """
        import pandas as pd

        transform, clusters = self.transform, pd.RangeIndex(self.n_components, name="cluster")
        parts = np.split(self._probability().cpu().numpy(), self._items.bounds[1:-1], 1)
        return {
            transform.key(item.column): pd.DataFrame(part, clusters, ["other"] * (item.type == PILE) + [*item.levels])
            for item, part in zip(self._items.listed, parts, strict=True)
            if not item.side
        }

    def trait_scores(self, x: Any) -> Any:
        """Where each row lies on the scale of a "trait" model, which is standard normal over all rows.

        Args:
            x: Rows (n, n_features).

        Returns:
            (n,) the posterior means.
        """
        if self.model != TRAIT:
            raise ValueError(f'{self.model} has clusters, and no trait. Use result["trait"], or models="trait".')
        return self._evaluate(lambda own, rows: own.class_joint(rows).softmax(1) @ rows.new_tensor(NODES), x)

    def impute(self, x: Any) -> Any:
        """Fill each missing cell given the rest of its row: with its mean, or if discrete with its likeliest level.

        Args:
            x: Rows (n, n_features).

        Returns:
            A copy of x; a data frame comes back as one. Observed cells and unused columns are unchanged.
        """
        return mixed_tables.filled_like(self._evaluate(MixedMeasures.imputed, x), x, self.transform)

    def sample(self, n: int, seed: int | None = None) -> tuple[Any, Tensor]:
        """Draw rows from the mixture.

        Args:
            n: The number of rows.
            seed: The same seed gives the same rows on the same device. Without one, each call differs.

        Returns:
            The rows over `columns`, as a DataFrame if any holds text and otherwise as a tensor; and the cluster (n,)
            that each came from.
        """
        n, seed = whole_number("n", n, 0), None if seed is None else whole_number("seed", seed, 0)
        transform, seeds = self.transform, np.random.default_rng(seed).integers(2**31, size=2).tolist()
        items, rows = transform.items, self.weight.new_zeros(n, transform.width)
        profiles = Profiles(*class_tables(self.weight, self.log_probability))
        if self.continuous is None:
            draws = uniform_source(rows.device, seeds[0])(n)
            classes = torch.searchsorted(profiles.weight.cumsum(0)[:-1], draws, right=True)
        else:
            measured, classes = (part.to(rows.device) for part in self.continuous.sample(n, seeds[0]))
            rows[:, transform.columns] = measured.double()
        values = items.values(LatentClasses(items).sample(profiles, classes, seeds[1]).long())
        for item, drawn in zip(items.listed, values.T, strict=True):
            cells = rows[:, item.column]
            if item.side:
                cells.masked_fill_(item.side * (cells - float(item.levels[0])) > 0, float(item.levels[0]))
            else:
                cells.copy_(drawn.where(~drawn.isnan(), cells))
        table = mixed_tables.as_sample(rows, transform)
        table = self._for_user(table) if isinstance(table, Tensor) else table
        return table, self._for_user(classes * (self.model != TRAIT))

    @torch.no_grad()
    def sorted_by(self, column: str | int) -> Self:
        """A copy whose clusters are numbered by their rising mean on one column.

        Args:
            column: One of `columns`, or its position in the input. A discrete one's levels count as 0, 1, 2, ...

        Returns:
            The same mixture, with its `classes`, `coefficients` and any posterior in the new order.
        """
        transform, own = self.transform, self.continuous
        key = transform.key(column) if column not in self.columns and column in transform.types else column  # type: ignore[arg-type]
        if key not in self.columns:
            raise ValueError(f"The mixture has no column {column!r}. Give one of {listed([*map(repr, self.columns)])}.")
        if own is None or key not in self.continuous_columns:
            levels = self.probabilities[key].to_numpy()
            means = self.weight.new_tensor(levels @ np.arange(levels.shape[1]))
        elif self._items.piles:
            means = workable(self.means)[:, self.continuous_columns.index(key)]
        else:
            means = moments.column_means(own.working_parameters(), own.transform, key)
        order, guide = means.argsort(stable=True), self.posterior and self.posterior._guide
        own, classes = own and own._reordered(order), None if self.classes is None else self.classes[order.tolist()]
        spec = self.fit_spec._replace(dims=own.dims if own else ())
        parts = self.weight[order], self.log_probability[order], own, self.equal_weights, classes
        twin = type(self)(spec, transform, *parts, guide | {"order": guide["order"][order]} if guide else None)
        twin._regress(self._regression and self._regression.reordered(order))
        return twin.to(self._home)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mixture to one safetensors file, which `torchgmm.load` opens.

        Args:
            path: The file to write. One that exists is replaced.
        """
        archive.write(path, KIND, *self.pack())

    def pack(self) -> tuple[Tensors, Header]:
        """The mixture as the contents of a file, for `save`.

        Returns:
            The tensors and the header that docs/format.md describes.
        """
        tensors = {"weight": self.weight, "log_probability": self.log_probability}
        tensors |= saved_preprocessing.transform_tensors(self.transform)
        tensors |= archive.nest("posterior", {} if self.posterior is None else self.posterior._guide)
        measured, header = ({}, None) if self.continuous is None else self.continuous.pack()
        header = self._header() | {"continuous": header} | ({"posterior": True} if self.posterior else {})
        return with_regression(tensors | archive.nest("continuous", measured), header, self._regression)

    @classmethod
    def unpack(cls, tensors: Mapping[str, Tensor], header: Header) -> Self:
        """The inverse of `pack`, for `torchgmm.load`.

        Args:
            tensors: A file's tensors.
            header: Its header.

        Returns:
            The module.
        """
        transform = saved_preprocessing.read_transform(tensors, header["preprocessing"])
        if not isinstance(transform, TypedTransform):
            raise ValueError("it has no discrete columns")
        spec, weight, continuous = saved_items.read_item_spec(header, transform), tensors["weight"], None
        saved_preprocessing.check_transform(transform)
        saved_items.check_log_probability(tensors["log_probability"], spec)
        archive.check_values({"weight": weight.view(spec.k)}, positive=["weight"])
        if len(transform.columns):
            continuous = GaussianMixture.unpack(archive.unnest("continuous", tensors), header["continuous"])
        parts = weight, tensors["log_probability"], continuous, header["equal_weights"]
        module = cls(spec, transform, *parts, read_classes(header.get("classes")), archive.unnest("posterior", tensors))
        module._regress(read_regression(tensors, header, spec.k))
        return module

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}, n_features={self.n_features}, model={self.model!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._home = fn(torch.empty(0, dtype=torch.float32, device=self._home)).device
        return super()._apply(fn, recurse)

    def _for_user(self, values: Tensor) -> Tensor:
        return returned(values, self._home)

    def _header(self) -> Header:
        preprocessing = saved_preprocessing.transform_header(self.transform)
        header = spec_header(self.fit_spec) | {"equal_weights": self.equal_weights, "preprocessing": preprocessing}
        return header | ({} if self.classes is None else {"classes": classes_header(self.classes)})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if not torch.equal(state_dict.get(f"{prefix}description", self.description).cpu(), self.description.cpu()):
            raise RuntimeError("The state is of another model, or has other columns or levels. Use save and load.")
        if f"{prefix}description" in state_dict:
            guide = archive.unnest(f"{prefix}posterior", state_dict)
            self.posterior = MixedPosterior(self, guide) if guide else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def blocks(self, x: Any) -> Iterator[Tensor]:
        """The rows as numbers, a block at a time, for `class_joint`.

        Args:
            x: Rows (n, n_features).

        Returns:
            Blocks (m, n_features) in float64, on the module's device. A table without rows gives one empty block.
        """
        transform, device = self.transform, self.weight.device
        size = block_rows(max(transform.width, *self.log_probability.shape[-2:]), device)
        text = [place for place, item in enumerate(transform.items.listed) if item.is_text]
        for batch in (rows for rows, _ in batch_items(in_dataset_order(x))) if is_stream(x) else [as_pandas(x)]:
            table = as_table(transform.encoded(batch), transform.names, transform.width)
            for start in range(0, max(len(table), 1), size):
                rows = as_tensor(table[start : start + size]).detach().to(device).double()
                if text and not is_pandas(batch, "DataFrame") and (transform.codes(rows)[:, text] == UNSEEN).any():
                    name = column_label(transform.names, transform.items.listed[text[0]].column)
                    raise ValueError(f"The mixture was fitted to text, as in {name}. Pass the rows as a data frame.")
                yield rows

    def class_joint(self, rows: Tensor) -> Tensor:
        """The log joint probabilities of the clusters or of a trait's nodes, over the continuous cells' density.

        Args:
            rows: One of `blocks`.

        Returns:
            (m, K), or (m, nodes).
        """
        return self._current().class_joint(rows)

    def _current(self) -> MixedMeasures:
        return MixedMeasures(self.transform, self.weight, self.log_probability, self.continuous)

    @torch.no_grad()
    def _evaluate(self, measure: Callable[[MixedMeasures, Tensor], Tensor], x: Any, trains: bool | None = None) -> Any:
        rows, leading = flattened(x)
        if not (parts := list(map(partial(measure, self._current()), self.blocks(rows)))):
            raise ValueError("x gave no batches. Check that it has rows, and that it was not used up.")
        values = torch.cat(parts).unflatten(0, leading) if leading else torch.cat(parts)
        if isinstance(x, Tensor) and x.is_floating_point() and values.is_floating_point():
            values = values.to(
                x.dtype if measure is MixedMeasures.imputed else torch.promote_types(x.dtype, torch.float32)
            )
        return like_input(values, x)

    def _probability(self) -> Tensor:
        """(K, L), for a trait over all its nodes."""
        weight, log_probability = class_tables(self.weight, self.log_probability)
        return (weight @ log_probability.exp())[None] if self.model == TRAIT else log_probability.exp()

    def _moments(self) -> list[Tensor]:
        """The means and covariances where there are piles, or no continuous column."""
        found = self.weight.new_zeros(self.n_components, 0), self.weight.new_zeros(self.n_components, 0, 0)
        if (own := self.continuous) is not None:
            off_piles = workable(own.means).double(), workable(own.covariances).double()
            found = with_piles(self.transform, own.working_parameters(), self.log_probability, *off_piles)
        return list(map(self._for_user, found))
