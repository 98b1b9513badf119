"""A start for online EM, from the first rows that an untrained mixture sees.

Random means lie anywhere but among the rows, and EM from them often ends with two components in one cluster.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.core.tensors import take
from torchgmm.data.prepare import make_source
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.mixing.base import Mixing
from torchgmm.nn.evaluation import with_graph
from torchgmm.nn.measures import Measures
from torchgmm.nn.online import Mixture
from torchgmm.search.grid import fit_grid
from torchgmm.search.options import Options
from torchgmm.search.variants import fit_variants

_ROWS = 8, 64, 256  # for each component, at which the rows so far are fitted


def _one_cluster(x: Tensor) -> Mixture:
    """A round Gaussian, which any mixture that has been trained on such rows beats."""
    mean = x.nanmean(0, keepdim=True)
    return Mixture(Parameters(x.new_ones(1), mean, (x - mean).square().nanmean().expand_as(mean)), None)


@dataclass(eq=False)
class WarmUp:
    spec: ModelSpec
    equal_weights: bool
    rows: list[Tensor] = field(default_factory=list)  # in working coordinates, on the CPU
    weights: list[Tensor] = field(default_factory=list)
    count: int = 0
    first: Mixture | None = None  # as it was before any update, until a fit to these rows replaces it

    @property
    def done(self) -> bool:
        return self.count >= _ROWS[-1] * self.spec.k

    def better(self, source: Source, earlier: Mixture, mixture: Mixture) -> Mixture | None:
        """Keep these rows. When there are enough, give the fit to all so far, unless `mixture` suits them as well.

        `earlier` is the mixture before it learnt from these rows.
        """
        from scipy.optimize import linear_sum_assignment

        before, k = self.count, self.spec.k
        self.first = self.first if before else earlier
        if self.first is not None and self.first.parameters.mean.device != source.device:
            self.first = earlier  # the module has been moved
        x, weight, _ = source.sample(8 * _ROWS[-1] * k).rows()
        weight = torch.ones_like(x[:, 0]) if weight is None else weight
        self.rows.append(x[weight > 0].cpu())
        self.weights.append(weight[weight > 0].cpu())
        self.count += len(self.rows[-1])
        if not any(before < rows * k <= self.count for rows in _ROWS):
            return None
        x, weight = torch.cat(self.rows).to(source.device), torch.cat(self.weights).to(source.device)
        if (rival := self._fitted(x, weight)) is None:
            return None
        identity = Transform.identity(source.d).to(source.device)

        def likelihood(own: Mixture) -> Tensor:
            return weight @ with_graph(Measures.log_prob, *own, identity, x)

        # As AIC says, a fit flatters itself by a nat for each parameter. That must not displace a trained mixture.
        trained = self.first is not None and likelihood(self.first) > likelihood(_one_cluster(x))
        if likelihood(rival) - likelihood(mixture) <= trained * self.spec.n_parameters(source.d, self.equal_weights):
            return None
        self.first = None
        if len(set(self.spec.dims)) > 1:  # each component's size goes with its place
            return rival
        # Each cluster keeps the number that most of its rows have had so far.
        old, new = (with_graph(Measures.posterior, *own, identity, x) for own in (mixture, rival))
        order = linear_sum_assignment((old.T @ new).cpu().numpy(), maximize=True)[1]
        return rival._replace(parameters=take(rival.parameters, torch.from_numpy(order).to(source.device)))

    def _fitted(self, x: Tensor, weight: Tensor) -> Mixture | None:
        if (x.isnan().all(0)).any() or not (x - x.nanmean(0)).nan_to_num().any():
            return None  # nothing to fit a variance to
        source = make_source(x, sample_weight=weight / weight.mean(), missing=(), keep_columns=True)
        if source.d != x.shape[1]:
            return None
        spec = self.spec._replace(model=get_model(self.spec.model.name.replace("+log", "")))  # the rows are logs
        options = Options(Gaussian(), mixing=Mixing(self.equal_weights), compared=False)
        [fit] = fit_variants(source, [spec], options, lambda rows, specs, own: fit_grid(rows, specs, "search", own))
        if (p := fit.parameters) is None:
            return None
        centre, unit, noise = source.transform.centre, source.transform.scale[0], fit.background
        p = p._replace(mean=centre + unit * p.mean, variance=p.variance * unit**2)
        p = p if p.noise is None else p._replace(noise=p.noise * unit**2)
        return Mixture(p, noise and Background(noise.share, centre + unit * noise.low, centre + unit * noise.high))
