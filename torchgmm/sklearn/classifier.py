"""Discriminant analysis as a scikit-learn classifier."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from torchgmm import request
from torchgmm.core.models import get_model, named_models
from torchgmm.data.labels import UNKNOWN, label_array, partial_codes
from torchgmm.data.prepare import source_for
from torchgmm.data.reader import TableReader
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.dims import Dims
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import checked_reg_covar
from torchgmm.result import Result
from torchgmm.search.options import Options
from torchgmm.search.subclasses import subclasses
from torchgmm.selection import fit_select
from torchgmm.sklearn.inputs import checked_rows, fitted_rows, select_options


@dataclass(eq=False, repr=False)
class MixtureClassifier(ClassifierMixin, BaseEstimator):
    """Discriminant analysis with one or several Gaussians for each class, and the covariance model chosen by BIC.

    With one component for each class, the model EEE is linear discriminant analysis and VVV is quadratic. Rows whose
    class is None, NaN or -1 are unlabelled, and help to shape the classes. `torchgmm.fit_select` describes the
    parameters in full.

    Args:
        n_components: The components of each class: one number, or several from which each class chooses. The default
            is 1 to 5, as far as the class has 2 (n_features + 1) rows for each.
        models: Names such as "EEE", families such as "diagonal", or "auto". One model holds for all components.
        criterion: "bic", "icl" or "aic".
        weight_type: How `fit` reads `sample_weight`: "frequency", "sampling" or "auto".
        missing: No-data codes, such as -9999, to read as missing cells, as NaN always is.
        dims: The size of subspace models: an int, "scree" or "bic".
        equal_weights: Hold every component's proportion at 1/K.
        standardize: Fit on z-scores.
        reduce: Fit on principal components: this many, or enough for this fraction of the variance.
        reg_covar: A number to add to every variance, or "auto" to floor only the classes that are singular.
        tol: Stop every fit when it has less than this many nats left to gain.
        max_iter: The most iterations for one fit.
        random_state: The seed of the fit. With None it is 0, so fits repeat.
        device: Where the fit runs.

    Attributes:
        classes_: The sorted classes, which are the columns of `predict_proba`.
        n_components_: The number of components in each of them.
        model_: The name of the chosen covariance model.
        mixture_: The `GaussianMixture` of all components. Its `classes` has the class of each.
        result_: The `Result` that it was chosen from.
        n_iter_: The chosen fit's iterations.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from torchgmm.sklearn import MixtureClassifier
        >>> x, y = load_iris(return_X_y=True)
        >>> fitted = MixtureClassifier(1, "all").fit(x, y)
        >>> fitted.model_, fitted.score(x, y)
        ('VEV', 0.98)
    """

    n_components: int | Iterable[int] | None = None
    models: str | Iterable[str] = "auto"
    _: KW_ONLY
    criterion: str = "bic"
    weight_type: str = "auto"
    missing: float | Iterable[float] | None = None
    dims: Dims | None = None
    equal_weights: bool = False
    standardize: bool = False
    reduce: int | float | None = None
    reg_covar: float | str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    random_state: int | np.random.RandomState | None = None
    device: torch.device | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose each class's components, and the model for all of them.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.
            y: (n,) each row's class, or None, NaN or -1 if it is not known.
            sample_weight: (n,) row weights, which are read as `weight_type` says.

        Returns:
            The estimator itself.
        """
        rows, options = checked_rows(self, X, reset=True, ensure_min_samples=2), select_options(self)
        asked = request.checked_components(options.pop("n_components"))
        weight = TableReader(rows, sample_weight).weights
        labels = _checked_labels(y, len(rows), weight)
        codes, self.classes_ = partial_codes(labels, len(rows))
        fit = partial(fit_select, rows, labels=labels, sample_weight=weight, **options)
        single, finer = fit(n_components=len(self.classes_)), []
        for transform, models in [] if asked == [1] else self._scales(single):
            groups = self._subclasses(TableReader(rows, weight), codes, single, transform, asked, options["seed"])
            if len(np.unique(groups)) > len(self.classes_):
                finer.append(fit(init=groups, models=models))
        results = [single, *finer] if not finer or asked is None or 1 in asked else finer
        self.result_ = min(results, key=lambda result: result.loss(result.rows[0]) + 2 * result.winner.handicap)
        self.mixture_, self.n_iter_ = self.result_.best, self.result_.winner.n_iter
        self.model_, self.n_components_ = self.mixture_.model, self._members().sum(0)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable class.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n,) values of `classes_`.
        """
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior probabilities of the classes.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n, classes), with rows that sum to 1.
        """
        rows = fitted_rows(self, X)
        return self.mixture_.predict_proba(rows) @ self._members()

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density over all classes, which is low for a row that belongs to none.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n,) in X's units, over the columns that the fit kept.
        """
        rows = fitted_rows(self, X)
        return self.mixture_.log_prob(rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.reduce is None
        return tags

    def _members(self) -> np.ndarray:
        """(components, classes) which is whose."""
        return np.asarray(self.mixture_.classes)[:, None] == self.classes_

    def _scales(self, single: Result) -> list[tuple[Transform, str | Iterable[str]]]:
        """The coordinates in which to look for clusters within the classes, and the models to fit from those.

        Skewed clusters show only on the log scale, so it is searched too if it wins with one component for each class.
        """
        plain = [] if all(cell.spec.model.log for cell in single.cells) else [(single.transform, self.models)]
        if (logs := single.winner.transform) is None or not single.winner.spec.model.log:
            return plain
        return [*plain, (logs, "log" if named_models(self.models) is None else self.models)]

    def _subclasses(
        self,
        table: TableReader,
        codes: np.ndarray,
        single: Result,
        transform: Transform,
        asked: list[int] | None,
        seed: int,
    ) -> np.ndarray:
        """A number for each row's cluster within its class, which for an unlabelled row is that under `single`."""
        models = list(dict.fromkeys(get_model(cell.spec.model.covariance) for cell in single.cells))
        ridge = checked_reg_covar(self.reg_covar)
        options = Options(Gaussian(ridge), single.criterion, seed=seed, floor_share=float(ridge != 0))
        whole = source_for(table.table, transform, table.weights, self.device, self.weight_type)
        groups = np.zeros(len(codes), int)
        for c in range(len(self.classes_)):
            rows, weight = table.take(np.flatnonzero(codes == c))
            source = source_for(rows, transform, weight, whole.device, whole.weight_type or "auto")
            # A column that is constant in this class still needs a scale for its floor.
            source.variance = source.variance.where(source.variance > 0, whole.variance)
            members = np.flatnonzero(single.labels == c)
            x = transform.apply(table.take(members)[0], torch.float64)
            groups[members] = c + len(self.classes_) * subclasses(source, models, asked, options, x)
        return groups


def _checked_labels(y: Any, n_rows: int, weight: Tensor | None) -> np.ndarray:
    """y as scikit-learn checks it, but some may be unknown; and so are the labels of rows without weight."""
    if y is None:
        raise ValueError("MixtureClassifier requires y to be passed, but the target y is None. Give each row's class.")
    values = label_array(y)
    codes, classes = partial_codes(values if values.ndim == 1 else column_or_1d(values, warn=True), n_rows)
    known = codes != UNKNOWN
    if classes.dtype.kind == "f":
        check_classification_targets(classes[codes[known]])
    if weight is not None and weight.any():
        known &= (weight != 0).numpy(force=True)
    return classes[codes] if known.all() else np.where(known, classes.astype(object)[codes], np.array(None))
