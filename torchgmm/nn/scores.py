"""The sizes and scores that every fitted module has, with or without discrete columns."""

import math
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from torchgmm.core.models import ModelSpec
from torchgmm.data.arrays import as_tensor
from torchgmm.nn.covariates import Given, RegressionState


class Scores(RegressionState):
    """The base of `GaussianMixture` and `MixedTypeMixture`.

    Each supplies `_measures`, the class with its formulas, and `_evaluate`, which reads the user's rows and applies one
    formula; `trains` says whether the result may carry gradients to the parameters. With covariates, `Given` replaces
    the overall weights in those scores by each row's own.
    """

    _measures: ClassVar[Any]
    fit_spec: ModelSpec
    equal_weights: bool

    if TYPE_CHECKING:

        @property
        def transform(self) -> Any: ...

        def _evaluate(self, measure: Any, x: Any, trains: bool | None) -> Any: ...

    @property
    def model(self) -> str:
        """The name of the covariance model, such as "VVV"; without continuous columns, "LCA" or "trait"."""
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
    def n_parameters(self) -> int:
        """The number of free parameters, as BIC counts them."""
        return self.fit_spec.n_parameters(self.transform.d, self.equal_weights) + self._n_slopes

    def forward(self, x: Any, covariates: Any = None) -> Any:
        """The logits, for a loss such as cross-entropy.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: As in `predict_proba`.

        Returns:
            (n, K) log π_k + log f_k(x). Without discrete columns, it is differentiable in x and in the parameters.
        """
        if covariates is not None:
            return Given(self, x, covariates, train=True).logits()
        return self._evaluate(self._measures.logits, x, trains=True)

    def log_prob(self, x: Any, covariates: Any = None) -> Any:
        """The log density of the mixture, in which a discrete cell counts by its probability.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: As in `predict_proba`.

        Returns:
            (n,) in the data's units, and as differentiable as `forward`; -inf for a row that has nothing observed.
        """
        if covariates is not None:
            return Given(self, x, covariates, train=True).log_prob()
        return self._evaluate(self._measures.log_prob, x, trains=True)

    def predict(self, x: Any, covariates: Any = None) -> Any:
        """Each row's most probable component.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: As in `predict_proba`.

        Returns:
            (n,) whole numbers from 0 to K - 1. After a fit with labels, index `classes` with them to get those.
        """
        if covariates is not None:
            return Given(self, x, covariates).labels()
        return self._evaluate(self._measures.labels, x, trains=None)

    def predict_proba(self, x: Any, covariates: Any = None) -> Any:
        """The posterior probabilities of the components.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: After a fit with `covariates=`, those of these rows. Without them, or where a row lacks one, the
                clusters have their overall `weights`, which are the average over the fitted rows' covariates.

        Returns:
            (n, K), with rows that sum to 1.
        """
        if covariates is not None:
            return Given(self, x, covariates).posterior()
        return self._evaluate(self._measures.posterior, x, trains=False)

    def uncertainty(self, x: Any, covariates: Any = None) -> Any:
        """One minus the largest posterior probability.

        Args:
            x: Rows (..., n_features): a tensor, array, data frame or stream of batches. NaN is a missing cell.
            covariates: As in `predict_proba`.

        Returns:
            (n,) from 0 to 1 - 1/K.
        """
        if covariates is not None:
            return Given(self, x, covariates).uncertainty()
        return self._evaluate(self._measures.uncertainty, x, trains=False)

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
        scores = as_tensor(self._evaluate(self._measures.complete_log_prob, held_out, trains=None)).flatten()
        # A conformal quantile: among the n scores, that of a fresh row is equally likely to take each of n + 1 ranks.
        rank = min(math.floor(false_alarm * (len(scores) + 1) + 1e-9), len(scores))
        if rank < 1:
            raise ValueError(
                f"{len(scores)} held-out rows are too few for false_alarm={false_alarm}. "
                f"Give at least {math.ceil(1 / false_alarm) - 1} rows, or a higher rate."
            )
        return float(scores.kthvalue(rank).values)
