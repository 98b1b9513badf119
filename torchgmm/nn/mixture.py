"""`GaussianMixture`: a mixture as a torch module that scores, samples and trains."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchgmm.bayes import checks
from torchgmm.bayes.prior import Prior, checked_prior
from torchgmm.core.background import Background
from torchgmm.core.counts import whole_number
from torchgmm.core.models import ModelSpec, check_combination, for_width, get_model, subspace_dims
from torchgmm.data.labels import label_codes
from torchgmm.data.prepare import make_source
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.dims import DEFAULT_DIMS
from torchgmm.families.gaussian.floors import checked_reg_covar
from torchgmm.families.gaussian.labelled import labelled_fit
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io.archive import unnest
from torchgmm.io.format_1.mixture import Structure
from torchgmm.nn import given, moments, sampling, units
from torchgmm.nn.covariates import Given
from torchgmm.nn.distribution import as_distribution
from torchgmm.nn.evaluation import is_traced
from torchgmm.nn.imputed import shaped_like
from torchgmm.nn.labelled import fit_known_groups
from torchgmm.nn.measures import Measures
from torchgmm.nn.posterior import Posterior
from torchgmm.nn.read_only import read_only
from torchgmm.nn.scores import Scores
from torchgmm.nn.starting import untrained_transform
from torchgmm.nn.state import untrained_values
from torchgmm.nn.updating import UpdatingState
from torchgmm.nn.warm_up import WarmUp


class GaussianMixture(UpdatingState, Scores):
    """A mixture of Gaussians with covariances λ D A D', made of volume, shape and orientation modules.

    The constructor gives an untrained module in training mode: equal weights, unit variances, and random means about
    one unit from the origin. `fit_select`, `from_labels`, `from_parameters` and `torchgmm.load` give fitted ones.
    Either kind learns by `update`, or by an optimiser through `forward` and `log_prob`, and any step keeps the model's
    constraints. Scoring takes any leading dimensions, so (B, T, d) gives (B, T) or (B, T, K).

    Parameters. `parameters()` is the whole mixture, in the data's units: logits, means, log variances and axes. They
    can be copied or averaged between mixtures of one model, as for an EMA teacher. Only the preprocessing (the columns
    used, logs, z-scores and PCA) and the noise's box are buffers.

    Gradients. `weights`, `means`, `covariances`, `volume`, `shape` and `orientation` are derived from the
    parameters, so writing into them raises an error; `gmm.means = values` sets the means. In eval mode, which fitted
    modules start in, they are detached and ready for `.numpy()`; after `.train()` they carry gradients, for use in a
    loss. `forward` and `log_prob` are differentiable in both modes. Eval mode scores quickly and leaves the graph to
    the backward pass, which then costs more, so call `.train()` before training.
    `predict_proba`, `uncertainty` and `mahalanobis` carry gradients when their input does.

    Missing cells. NaN is a missing cell, and every score is that of the row's observed cells. A row with nothing
    observed is no inlier: its `log_prob` is -inf and its distances are inf, while its posterior is the weights. Inside
    `torch.compile` and `torch.func`, which cannot branch on values, a row with NaN scores NaN, and `predict` gives -1.

    Suffixes. Under +t the components are Student's t, with `dof` degrees of freedom. Under +log they describe the
    logs of `log_columns`; a row at or below zero there still gets a cluster and finite logits, but like an empty row
    it is no inlier. Under +noise a share `noise_weight` of the rows is uniform on `noise_box`. Noise is no cluster:
    only `log_prob`, `noise_probability`, `impute` and `sample` include it.

    Units. Everything is reported in the data's units. Under `reduce`, parameters are in PCA space. Under
    `standardize`, the model's constraints hold for the z-scores, not for the reported parameters.

    Precision. Rows are centred in float64, and scored in float32 only if both they and the module are float32 or
    narrower, and enough digits remain. Autocast and TF32 reach neither scores nor gradients. Fitted modules are
    float64 until `.float()`. A tensor gives a tensor, in float32 unless it is float64 or whole numbers. An array,
    DataFrame, memmap or stream gives a NumPy array.

    Devices. Scores are on the device of their input. MPS has no float64, so there the module is float32 and computes
    on the CPU.

    Args:
        n_components: K, the number of components.
        n_features: The number of columns.
        model: The name of a model, such as "VVI", "AkjBkQkD" or "EEE+t". Here +log takes logs of every column, and
            +noise starts with 5% of the rows on the box from -5 to 5.
        dims: For a subspace model, its size: an int, or one per component. The default is 5.
        equal_weights: Hold every mixing proportion at 1/K.
        seed: Places the starting means. Without one they follow `torch.manual_seed`, as any layer's weights do.

    Example:
        >>> gmm = GaussianMixture(3, 4, "VVI")
        >>> gmm(torch.zeros(10, 4)).shape
        torch.Size([10, 3])
    """

    posterior: Posterior | None  # after method="vi"
    _measures = Measures

    def __init__(
        self,
        n_components: int,
        n_features: int,
        model: str = "VVV",
        dims: int | Sequence[int] | None = None,
        *,
        equal_weights: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        k, d = whole_number("n_components", n_components, 1), whole_number("n_features", n_features, 1)
        dims, structure = _checked_dims(model, dims), for_width(get_model(model), d)
        fit = ModelSpec(structure, k, subspace_dims(structure, k, d, dims))
        check_combination(structure, k, d, reduced=False)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else whole_number("seed", seed, 0)
        transform = untrained_transform(structure, d)
        self._build(Structure(fit, transform, bool(equal_weights), None), untrained_values(fit, d, seed))
        self._warm_up = WarmUp(fit, self.equal_weights)
        self.to(torch.get_default_device(), torch.get_default_dtype())

    @classmethod
    def from_labels(
        cls,
        x: Any,
        labels: Any,
        model: str = "VVV",
        dims: int | Sequence[int] | str | None = None,
        reduce: int | float | None = None,
        prior: Prior | None = None,
        *,
        sample_weight: Any = None,
        weight_type: str = "auto",
        missing: float | Iterable[float] | None = None,
        equal_weights: bool = False,
        standardize: bool = False,
        reg_covar: float | str = "auto",
        device: torch.device | str | None = None,
    ) -> Self:
        """The fit when the groups are known: the exact maximum likelihood estimate, wherever it exists.

        Args:
            x: Rows (n, d), in any form that `fit_select` takes.
            labels: (n,) each row's group: numbers, text or any values that can be sorted.
            model: The name of any model. Under +noise, each row is in its group or else is noise.
            dims: For a subspace model, its size: an int, one per group, "scree" or "bic". The default is 5.
            reduce: Fit on principal components: this many, or enough for this fraction of the variance.
            prior: A `torchgmm.Prior`, for the MAP estimate, which exists however few rows a group has.
            sample_weight: (n,) row weights.
            weight_type: "frequency", "sampling" or "auto", as in `fit_select`.
            missing: No-data codes, such as -9999, to read as missing cells, here and in all that the mixture scores.
            equal_weights: Hold every mixing proportion at 1/K.
            standardize: Fit on z-scores. Parameters and densities are still reported in the original units.
            reg_covar: "auto" floors or shrinks a group's covariance only if it is singular. A number is added to
                every variance, and 0 raises an error where there is no MLE.
            device: Where the work runs, as in `fit_select`.

        Returns:
            A module in eval mode. Component k is the label `classes[k]`; the labels are sorted.

        Example:
            >>> gmm = GaussianMixture.from_labels([0.9, 1.2, 4.8, 5.3], ["low", "low", "high", "high"], "E")
            >>> gmm.classes[gmm.predict([1.0, 5.0])].tolist()
            ['low', 'high']
        """
        dims, structure, ridge = _checked_dims(model, dims), get_model(model), checked_reg_covar(reg_covar)
        prior = None if prior is None or checked_prior(prior).is_flat else prior
        if prior is not None:
            checks.require_pyro("prior=")
            checks.check_models([structure])
        source = make_source(
            x,
            sample_weight=sample_weight,
            weight_type=weight_type,
            missing=missing,
            standardize=standardize,
            reduce=reduce,
            keep_columns=structure.kind == "subspace" or (structure.shape == "I" and not structure.suffix),
            device=device,
        )
        codes, classes = label_codes(labels, source.local_rows)
        fit = labelled_fit(source, codes, structure, dims)
        check_combination(fit.model, fit.k, source.d, reduced=reduce is not None)
        if prior is None:
            found = fit_known_groups(source, codes, fit, equal_weights, ridge)
        else:
            from torchgmm.bayes.labelled import fit_labelled_mode

            found = fit_labelled_mode(source, codes, fit, prior, equal_weights, ridge)
        assert found.parameters is not None
        transform = found.transform or source.transform
        return cls.from_fit(fit, found.parameters, transform, equal_weights, classes, found.background).to(
            source.home(x)
        )

    @classmethod
    def from_parameters(
        cls,
        weights: Any,
        means: Any,
        covariances: Any,
        model: str = "VVV",
        *,
        dims: int | Sequence[int] | None = None,
        dof: float | None = None,
        log_columns: Sequence[int] | None = None,
        noise_weight: float | None = None,
        noise_box: Any = None,
    ) -> Self:
        """A mixture with given parameters, which its properties of the same names give back.

        Args:
            weights: (K,) positive, with sum 1.
            means: (K, d), or (K,) for one column. Under +log+t, which has no means, they are `locations`.
            covariances: (K, d, d) symmetric and positive definite, (K, d) diagonals, or (K,) one variance for all
                columns. Under +log+t they are those of the logs.
            model: The name of any model. The covariances must meet its constraints, to three digits.
            dims: For a subspace model, its size: an int, or one per component. By default the covariances show it.
            dof: For +t, the degrees of freedom, above 2.
            log_columns: For +log, the positions of the columns whose logs are modelled. The default is all.
            noise_weight: For +noise, the share of rows that are noise.
            noise_box: For +noise, the corners (2, d) between which it lies, on the scale of `locations`.

        Returns:
            A module in eval mode, with the components in the order given.

        Example:
            >>> gmm = GaussianMixture.from_parameters([0.5, 0.5], [[0, 0], [3, 3]], [1, 4], "VII")
            >>> gmm.predict([[0, 1], [4, 4]]).tolist()
            [0, 1]
        """
        _checked_dims(model, dims)
        suffixes = given.Suffixes(dof, log_columns, noise_weight, noise_box)
        fit, p, transform, background = given.from_arrays(weights, means, covariances, get_model(model), dims, suffixes)
        module = cls.from_fit(fit, p, transform, background=background)
        return module.to(means.device) if isinstance(means, Tensor) else module

    @property
    def dims(self) -> tuple[int, ...]:
        """Each component's subspace size; empty for the other models."""
        return self.fit_spec.dims

    @property
    def columns(self) -> list[str] | list[int]:
        """The input columns that the mixture describes: their names if they had any, else their positions."""
        return units.column_keys(self.transform)

    @property
    def weights(self) -> Tensor:
        """(K,) the mixing proportions, which sum to 1."""
        return self._reported(lambda p, _: p.weight)

    @property
    def means(self) -> Tensor:
        """(K, d) over `columns`, in the data's units; under `reduce`, in PCA space.

        Under +log+t the logged columns have no mean, and show inf. They can be assigned, except under +log. See
        `locations`.
        """
        return self._reported(moments.means)

    @means.setter
    def means(self, values: Any) -> None:
        if self.fit_spec.model.log:
            raise ValueError(f"The means of {self.model} depend on its variances too. Assign locations instead.")
        self.locations = values

    @property
    def locations(self) -> Tensor:
        """(K, d) the components' centres, on the log scale in `log_columns`. In other columns they are `means`."""
        return self._reported(units.means)

    @locations.setter
    def locations(self, values: Any) -> None:
        reported, shape = units.of_reported_rows(self.transform), (self.n_components, self.transform.d)
        values = given.numbers("means", values).to(reported.centre.device)
        if (values := values[:, None] if values.ndim == 1 else values).shape != shape:
            raise ValueError(f"The means have shape {tuple(values.shape)}. Give {shape}: a row for each component.")
        self.mean_part.assign((values - reported.centre) / reported.scale)

    @property
    def covariances(self) -> Tensor:
        """(K, d, d) in the space of `means`, as dense matrices for every model; inf where there is no mean."""
        return self._reported(moments.covariances)

    @property
    def volume(self) -> Tensor:
        """(K,) λ, the d-th root of each covariance's determinant.

        Under +t and +log, `volume`, `shape` and `orientation` make up the scale matrix that goes with `locations`.
        """
        return self._reported(units.volume)

    @property
    def shape(self) -> Tensor:
        """(K, d) A, the variances along the axes divided by λ."""
        return self._reported(units.shape, principal=True)

    @property
    def orientation(self) -> Tensor:
        """(K, d, d) D, with the axes as columns.

        No gradient flows through the axes outside a subspace, nor through any axes under `standardize`. For EEE, VEE,
        EVV and VVV, none turns two axes that have the same variance.
        """
        return self._reported(units.orientation, principal=True)

    @property
    def dof(self) -> Tensor:
        """A scalar: ν of a +t model, which its components share, and otherwise inf."""
        return self._reported(lambda p, _: p.weight.new_tensor(math.inf) if p.dof is None else p.dof[0])

    @property
    def log_columns(self) -> list[str] | list[int]:
        """Those `columns` that a +log model takes logs of; empty for other models."""
        return list(compress(self.columns, self.transform.log_columns.tolist()))  # type: ignore[return-value]

    @property
    def noise_weight(self) -> Tensor:
        """A scalar: the share of rows that a +noise model puts down to noise, and otherwise 0."""
        background = self._reported_state()[1]
        return self._reported(lambda p, _: p.weight.new_zeros(()) if background is None else background.share)

    @property
    def noise_box(self) -> Tensor | None:
        """(2, d) the lowest and highest corners of the noise, on the scale of `locations`; None without +noise."""
        if (background := self._reported_state()[1]) is None:
            return None
        corners = torch.stack([background.low, background.high])
        return self._reported(lambda p, transform: units.means(p._replace(mean=corners), transform))

    def noise_probability(self, x: Any, covariates: Any = None) -> Any:
        """Each row's posterior probability of being noise. `predict_proba` shares out the rest.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: As in `predict_proba`.

        Returns:
            (n,) from 0 to 1; all 0 unless the model has +noise.
        """
        if covariates is not None:
            return Given(self, x, covariates).noise_probability()
        return self._evaluate(Measures.noise_probability, x, trains=False)

    def mahalanobis(self, x: Any, relative: bool = False) -> Any:
        """The Mahalanobis distance to each component.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            relative: Give squared distances, less that under one Gaussian with the whole mixture's mean and covariance.
                A row's least is an outlier score that discounts what all clusters have in common.

        Returns:
            (n, K) distances, not squared unless `relative`.
            Under `reduce`, within PCA space; under +t and +log, by the scale matrix.
        """
        if not relative:
            return self._evaluate(Measures.distances, x, trains=False)
        with_gradient = is_traced() or (isinstance(x, Tensor) and x.requires_grad)
        overall = moments.overall(self._covariance_parameters()) if with_gradient else self._current().overall
        return self._evaluate(partial(Measures.relative_distances, overall=overall), x, trains=False)

    def impute(self, x: Any) -> Any:
        """Fill each missing cell with its conditional mean, given the rest of its row.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            A copy of x; a data frame or Series comes back as one. Observed cells are unchanged, and so are columns
            outside `columns`, missing cells included. Under +log+t a logged cell gets its geometric mean.
        """
        return shaped_like(self._evaluate(Measures.imputed, x, trains=False), x, self.transform)

    def sample(self, n: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
        """Draw rows from the mixture.

        Args:
            n: The number of rows.
            seed: The same seed gives the same rows on the same device. Without one, each call differs.

        Returns:
            The rows, over `columns` even under `reduce`, and the component (n,) that each came from: -1 for noise.
        """
        n, seed = whole_number("n", n, 0), None if seed is None else whole_number("seed", seed, 0)
        snapshot = self._current()
        rows, components = sampling.draw(snapshot.parameters, snapshot.background, snapshot.transform, n, seed)
        return self._for_user(rows), self._for_user(components)

    def distribution(self) -> Distribution:
        """The mixture as a torch distribution. Like `means`, it carries gradients in training mode only.

        Returns:
            A `MixtureSameFamily` over the space of `means`; for a model with a suffix, a `Distribution` with
            `log_prob` and `sample`.
        """
        return as_distribution(*self._reported_state(), self.transform, self._for_user)

    @torch.no_grad()
    def sorted_by(self, column: str | int) -> Self:
        """A copy whose clusters are numbered by their rising mean on one column.

        Args:
            column: One of `columns`, or its position in the input. Where it has no mean, `locations` decide.

        Returns:
            The same mixture, with its `classes`, `dims`, `coefficients` and any posterior in the new order.
        """
        snapshot = self._current()
        return self._reordered(
            moments.column_means(snapshot.parameters, snapshot.transform, column).argsort(stable=True)
        )

    def _reordered(self, order: Tensor) -> Self:
        twin = copy.deepcopy(self)
        fit = self.fit_spec._replace(dims=tuple(self.dims[c] for c in order.tolist()) if self.dims else ())
        classes = None if self.classes is None else self.classes[order.tolist()]
        guide = None if self.posterior is None else dict(self.posterior.named_buffers())
        twin._rebuild(twin._structure._replace(spec=fit, classes=classes), self._values().reordered(order))
        twin._online = twin._warm_up = None
        twin._regress(self._regression and self._regression.reordered(order))
        if guide is not None:
            twin.posterior = Posterior(twin, guide | {"order": guide["order"][order]})
        return twin

    def extra_repr(self) -> str:
        dims = f", dims={self.dims}" if self.dims else ""
        return f"n_components={self.n_components}, n_features={self.n_features}, model={self.model!r}{dims}"

    def _build(self, *arguments: Any) -> None:
        super()._build(*arguments)
        self.posterior = None

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        super()._make_room(tensors)
        self.posterior = Posterior(self, guide) if (guide := unnest("posterior", tensors)) else None

    def _reported(self, quantity: Callable[[Parameters, Transform], Tensor], principal: bool = False) -> Tensor:
        values = quantity(self._reported_state(principal)[0], self.transform)
        values = self._for_user(values).clone(memory_format=torch.contiguous_format)
        return values if is_traced() else read_only(values)

    def _reported_state(self, principal: bool = False) -> tuple[Parameters, Background | None]:
        """Unless the axes must be `principal`, they and the variances may only multiply out to the covariance."""
        derive = self.working_parameters if principal else self._covariance_parameters
        if torch.compiler.is_compiling():
            with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
                return derive(), self.working_background()
        if self.training and self._learning():
            return derive(), self.working_background()
        snapshot = self._current()
        return snapshot.parameters, snapshot.background

    def _for_user(self, values: Tensor) -> Tensor:
        """With the module's device and precision; but half would hold neither a large offset nor a small variance."""
        like = self.mean_part.coordinates
        dtype = torch.promote_types(like.dtype, torch.float32) if values.is_floating_point() else values.dtype
        return values.to(dtype).to(like.device)


def _checked_dims(model: str, dims: Any) -> Any:
    if dims is None:
        return DEFAULT_DIMS
    if get_model(model).kind != "subspace":
        raise ValueError(
            f"dims is the size of a subspace, and {model} has none. Leave it out, or use a subspace model."
        )
    return dims
