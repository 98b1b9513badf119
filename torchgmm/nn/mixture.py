"""`GaussianMixture`: a mixture as a torch module that scores, samples and trains."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchgmm.bayes import checks
from torchgmm.bayes.prior import Prior, checked_prior
from torchgmm.core.background import Background
from torchgmm.core.counts import whole_number
from torchgmm.core.models import MODELS, ModelSpec, check_combination, for_width, get_model, subspace_dims
from torchgmm.data.arrays import as_tensor
from torchgmm.data.labels import label_codes
from torchgmm.data.prepare import make_source
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.dims import DEFAULT_DIMS
from torchgmm.families.gaussian.floors import checked_reg_covar
from torchgmm.families.gaussian.labelled import fit_labelled, labelled_fit
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io.archive import unnest
from torchgmm.nn import moments, sampling, units
from torchgmm.nn.distribution import as_distribution
from torchgmm.nn.evaluation import ScoringState
from torchgmm.nn.imputed import shaped_like
from torchgmm.nn.measures import Measures
from torchgmm.nn.posterior import Posterior
from torchgmm.nn.starting import from_arrays, untrained, untrained_background, untrained_transform


class GaussianMixture(ScoringState):
    """A mixture of Gaussians with covariances λ D A D', made of volume, shape and orientation modules.

    The constructor gives an untrained module for an optimiser. `fit_select`, `from_labels`, `from_parameters` and
    `torchgmm.load` give fitted ones. Either kind can be trained through `forward` and `log_prob`, and any optimiser
    step keeps the model's constraints.

    Gradients. `weights`, `means`, `covariances`, `volume`, `shape` and `orientation` are derived from the
    parameters, so writing to them changes nothing. In eval mode, which fitted modules start in, they are detached
    and ready for `.numpy()`; after `.train()` they carry gradients, for use in a loss. `forward` and `log_prob`
    are differentiable in both modes. Eval mode scores quickly and leaves the graph to the backward pass, which then
    costs more, so call `.train()` before training.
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
    narrower and no graph is built; gradients are always computed in float64. Fitted modules are float64 until
    `.float()`. A tensor gives a tensor, in float32 unless it is float64 or whole numbers. An array, DataFrame, memmap
    or stream gives a NumPy array.

    Devices. Scores are on the device of their input. MPS has no float64, so there the module is float32 and computes
    on the CPU.

    Args:
        n_components: K, the number of components.
        n_features: The number of columns.
        model: The name of a covariance model, such as "VVI" or "AkjBkQkD".
        dims: For a subspace model, its size: an int, or one per component. The default is 5.
        equal_weights: Hold every mixing proportion at 1/K.
        seed: Places the starting means. No global random state is used.

    Example:
        >>> gmm = GaussianMixture(3, 4, "VVI")
        >>> gmm(torch.zeros(10, 4)).shape
        torch.Size([10, 3])
    """

    posterior: Posterior | None  # after method="vi"

    def __init__(
        self,
        n_components: int,
        n_features: int,
        model: str = "VVV",
        dims: int | Sequence[int] | None = None,
        *,
        equal_weights: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        k, d = whole_number("n_components", n_components, 1), whole_number("n_features", n_features, 1)
        dims, structure = _checked_dims(model, dims), for_width(get_model(model), d)
        fit = ModelSpec(structure, k, subspace_dims(structure, k, d, dims))
        check_combination(structure, k, d, reduced=False)
        parameters, background = untrained(fit, d, whole_number("seed", seed, 0)), untrained_background(structure, d)
        self._build(fit, parameters, untrained_transform(structure, d), equal_weights, None, background)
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
            model: The name of a covariance model.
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
        transform, background = source.transform, None
        if prior is None:
            parameters = fit_labelled(source, codes, fit, equal_weights, ridge)
        else:
            from torchgmm.bayes.labelled import fit_labelled_mode

            mode = fit_labelled_mode(source, codes, fit, prior, equal_weights, ridge)
            assert mode.parameters is not None
            parameters, transform, background = mode.parameters, mode.transform or transform, mode.background
        return cls.from_fit(fit, parameters, transform, equal_weights, classes, background).to(source.home(x))

    @classmethod
    def from_parameters(cls, weights: Any, means: Any, covariances: Any) -> Self:
        """A mixture with given parameters.

        Args:
            weights: (K,) positive, with sum 1.
            means: (K, d), or (K,) for one column.
            covariances: (K, d, d) symmetric and positive definite, or (K,) variances for one column.

        Returns:
            A VVV module (V for one column) in eval mode, with the components in the order given.
        """
        parameters, transform = from_arrays(weights, means, covariances)
        module = cls.from_fit(
            ModelSpec(for_width(MODELS["VVV"], transform.d), len(parameters.weight)), parameters, transform
        )
        return module.to(means.device) if isinstance(means, Tensor) else module

    @property
    def model(self) -> str:
        """The name of the covariance model, such as "VVV"."""
        return self.fit_spec.model.name

    @property
    def n_components(self) -> int:
        """K, the number of components."""
        return self.fit_spec.k

    @property
    def n_features(self) -> int:
        """The width of the rows that the module takes."""
        return self.transform.width

    @property
    def dims(self) -> tuple[int, ...]:
        """Each component's subspace size; empty for the other models."""
        return self.fit_spec.dims

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, as BIC counts them."""
        return self.fit_spec.n_parameters(self.transform.d, self.equal_weights)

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

        Under +log+t the logged columns have no mean, and show inf. See `locations`.
        """
        return self._reported(moments.means)

    @property
    def locations(self) -> Tensor:
        """(K, d) the components' centres, on the log scale in `log_columns`. In other columns they are `means`."""
        return self._reported(units.means)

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
        return self._reported(units.shape)

    @property
    def orientation(self) -> Tensor:
        """(K, d, d) D, with the axes as columns.

        No gradient flows through the axes outside a subspace, nor through any axes under `standardize`.
        """
        return self._reported(units.orientation)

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

    def forward(self, x: Any) -> Any:
        """The logits, for a loss such as cross-entropy.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n, K) log π_k + log f_k(x), differentiable in x and in the parameters.
        """
        return self._evaluate(Measures.logits, x, trains=True)

    def log_prob(self, x: Any) -> Any:
        """The log density of the mixture.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n,) in the data's units, differentiable in x and in the parameters.
        """
        return self._evaluate(Measures.log_prob, x, trains=True)

    def predict(self, x: Any) -> Any:
        """Each row's most probable component.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n,) whole numbers from 0 to K - 1. After `from_labels`, index `classes` with them to get the labels.
        """
        return self._evaluate(Measures.labels, x, trains=None)

    def predict_proba(self, x: Any) -> Any:
        """The posterior probabilities of the components.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n, K), with rows that sum to 1.
        """
        return self._evaluate(Measures.posterior, x, trains=False)

    def noise_probability(self, x: Any) -> Any:
        """Each row's posterior probability of being noise. `predict_proba` shares out the rest.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n,) from 0 to 1; all 0 unless the model has +noise.
        """
        return self._evaluate(Measures.noise_probability, x, trains=False)

    def uncertainty(self, x: Any) -> Any:
        """One minus the largest posterior probability.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n,) from 0 to 1 - 1/K.
        """
        return self._evaluate(Measures.uncertainty, x, trains=False)

    def mahalanobis(self, x: Any) -> Any:
        """The Mahalanobis distance to each component.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            (n, K) distances, not squared. Under `reduce`, within PCA space; under +t and +log, by the scale matrix.
        """
        return self._evaluate(Measures.distances, x, trains=False)

    def impute(self, x: Any) -> Any:
        """Fill each missing cell with its conditional mean, given the rest of its row.

        Args:
            x: Rows (n, n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.

        Returns:
            A copy of x; a data frame or Series comes back as one. Observed cells are unchanged, and so are columns
            outside `columns`, missing cells included. Under +log+t a logged cell gets its geometric mean.
        """
        return shaped_like(self._evaluate(Measures.imputed, x, trains=False), x, self.transform)

    @torch.no_grad()
    def threshold(self, held_out: Any, false_alarm: float = 0.05) -> float:
        """The `log_prob` below which a row is out of distribution.

        Args:
            held_out: Ordinary rows (n, n_features) that the mixture was not fitted on. Rows with missing cells are
                refused: densities over different columns are not comparable.
            false_alarm: The largest chance that a fresh row from the same source falls below. It holds for any number
                of rows, however well the mixture fits.

        Returns:
            A limit to compare with `log_prob`, as in `gmm.log_prob(new) < gmm.threshold(held_out)`.
        """
        if not isinstance(false_alarm, Real) or not 0 < false_alarm < 1:
            raise ValueError(f"false_alarm={false_alarm!r} is not a rate. Give a number between 0 and 1, such as 0.05.")
        scores = as_tensor(self._evaluate(Measures.complete_log_prob, held_out, trains=None))
        # A fresh row is as likely to take one of the n + 1 ranks as another.
        rank = min(math.floor(false_alarm * (len(scores) + 1) + 1e-9), len(scores))
        if rank < 1:
            raise ValueError(
                f"{len(scores)} held-out rows are too few for false_alarm={false_alarm}. "
                f"Give at least {math.ceil(1 / false_alarm) - 1} rows, or a higher rate."
            )
        return float(scores.kthvalue(rank).values)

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

    def extra_repr(self) -> str:
        dims = f", dims={self.dims}" if self.dims else ""
        return f"n_components={self.n_components}, n_features={self.n_features}, model={self.model!r}{dims}"

    def _build(self, *arguments: Any) -> None:
        super()._build(*arguments)
        self.posterior = None

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        super()._make_room(tensors)
        self.posterior = Posterior(self, guide) if (guide := unnest("posterior", tensors)) else None

    def _reported(self, quantity: Callable[[Parameters, Transform], Tensor]) -> Tensor:
        values = quantity(self._reported_state()[0], self.transform)
        return self._for_user(values).clone(memory_format=torch.contiguous_format)

    def _reported_state(self) -> tuple[Parameters, Background | None]:
        if torch.compiler.is_compiling():
            with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
                return self.working_parameters(), self.working_background()
        if self.training and self._learning():
            return self.working_parameters(), self.working_background()
        snapshot = self._current()
        return snapshot.parameters, snapshot.background

    def _for_user(self, values: Tensor) -> Tensor:
        """With the module's device and precision; but half would hold neither a large offset nor a small variance."""
        step = self.mean_part.step
        dtype = torch.promote_types(step.dtype, torch.float32) if values.is_floating_point() else values.dtype
        return values.to(dtype).to(step.device)


def _checked_dims(model: str, dims: Any) -> Any:
    if dims is None:
        return DEFAULT_DIMS
    if get_model(model).kind != "subspace":
        raise ValueError(
            f"dims is the size of a subspace, and {model} has none. Leave it out, or use a subspace model."
        )
    return dims
