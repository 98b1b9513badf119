"""The variational posterior of a mixture with discrete columns.

Predictions average over draws of the parameters. The classes of all draws are scored as one mixture, with each weight
divided by the number of draws, since that mixture's density is the mean of the draws' densities.
"""

from typing import Any

from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, plain_fields
from torchgmm.families.discrete.censoring import with_piles
from torchgmm.families.discrete.product import AnyParameters, parts_of
from torchgmm.nn.mixed_measures import MixedMeasures
from torchgmm.nn.posterior import Posterior


class MixedPosterior(Posterior):
    """A `Posterior` that also covers the probabilities of the levels.

    A pile is a value that many rows of a continuous column share, such as 0 or a sensor's limit. It has a probability
    of its own, and counts in the means and covariances.
    """

    def log_predictive(self, x: Any, draws: int = 256, seed: int = 0) -> Any:
        return self._pooled_classes(draws, seed).log_prob(x)

    def predict_proba(self, x: Any, draws: int = 256, seed: int = 0) -> Any:
        def memberships(pooled: MixedMeasures, rows: Tensor) -> Tensor:  # Bayes' rule within each draw, then the mean
            return pooled.class_joint(rows).unflatten(1, (-1, self.spec.k)).softmax(2).mean(1)

        return self._pooled_classes(draws, seed)._evaluate(memberships, x)

    @property
    def _table(self) -> TypedTransform:
        """From the user's rows to the coordinates of the draws, with the discrete columns as codes."""
        mixture = self._mixture[0]
        return TypedTransform.of((mixture.continuous or mixture).transform, mixture.transform.items)

    @property
    def _transform(self) -> Transform:
        """The same for the continuous columns alone."""
        return Transform(**plain_fields(self._table))

    def _level_names(self) -> list[str]:
        return [f"{key} = {level}" for key, levels in self._mixture[0].probabilities.items() for level in levels]

    def _quantities(self, whole: AnyParameters, dense: bool) -> dict[str, Tensor]:
        """Drawn parameters as a user reads them: in the data's units, with full covariances if `dense`."""
        (p, log_probability), table = parts_of(whole), self._table
        assert log_probability is not None
        values = super()._quantities(p, dense) if p.mean.shape[1] else {"weights": p.weight}
        if table.items.piles:
            off_piles = values["means"], values["covariances"]
            values["means"], values["covariances"] = with_piles(table, p, log_probability, *off_piles)
        shown = table.items.tensor(table.items.free)  # all levels but those of censoring, which the Gaussian implies
        return values | {"probabilities": log_probability[:, shown].exp()}

    def _pooled_classes(self, draws: int, seed: int) -> Any:
        """The classes of all draws as one mixture."""
        mixture, (layout, whole) = self._mixture[0], self._paired_draws(draws, seed)
        p, log_probability = parts_of(whole)
        continuous = mixture.continuous and self._pooled(layout, p)
        spec = self.spec._replace(k=len(p.weight))
        return type(mixture)(spec, mixture.transform, p.weight / len(layout), log_probability, continuous, False)
