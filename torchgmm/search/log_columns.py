"""Which columns to take logs of, judged with the rows' cluster memberships held fixed.

All positive columns, or none, is the simplest answer. Each column that departs from that costs a parameter.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import penalty
from torchgmm.core.fit_result import FitResult
from torchgmm.data.logs import positive_columns, with_logs
from torchgmm.data.source import Source
from torchgmm.data.typed import ContinuousPart
from torchgmm.families.gaussian.scoring import log_joint
from torchgmm.search.options import Options

_ROWS = 20_000  # skew that so many rows cannot show seldom buys a component
_RIDGE = 1e-9  # on correlations


def best_at_each_k(source: Source, results: Sequence[FitResult], options: Options) -> dict[int, FitResult]:
    fitted = [result for result in results if result.parameters is not None]
    return {result.spec.k: result for result in sorted(fitted, key=lambda own: options.score(source, own))}


def gaussian_joint(source: Source, result: FitResult, raw: Tensor) -> Tensor:
    """(m, K) the log joint densities of input rows, in working coordinates and without any tails or noise."""
    assert result.parameters is not None
    transform = (result.transform or source.transform).to(raw.device).continuous
    joint = log_joint(result.parameters._replace(dof=None), transform.apply(raw, torch.float64))
    if result.log_probability is None:
        return joint
    assert isinstance(transform, ContinuousPart)
    return joint + (result.log_probability @ transform.items.indicators(transform.codes(raw))).T


class _Likelihood:
    """Of clusters with fixed members and their own covariances, as a function of which columns are logged."""

    def __init__(self, both: Tensor, r: Tensor, jacobians: np.ndarray) -> None:
        """`both` (m, 2d) has the columns and then their logs; `jacobians` (2d,) are what each adds."""
        n_k = r.sum(0).clamp_min(1e-9)
        offsets = (both - mean for mean in r.T @ both / n_k[:, None])
        scatter = torch.stack([(z * own[:, None]).T @ z for z, own in zip(offsets, r.T, strict=True)]).cpu().numpy()
        self.d, self.n_k, self.jacobians = both.shape[1] // 2, n_k.cpu().numpy(), jacobians
        # Shrinking towards the pooled covariance keeps small clusters from deciding.
        pooled, pseudo_rows = scatter.sum(0) / self.n_k.sum(), self.d + 2
        self.covariance = (scatter + pseudo_rows * pooled) / (self.n_k + pseudo_rows)[:, None, None]
        self.covariance += _RIDGE * np.eye(2 * self.d)

    def __call__(self, chosen: np.ndarray) -> float:
        used = np.arange(self.d) + self.d * chosen
        volumes = np.linalg.slogdet(self.covariance[:, used[:, None], used])[1]
        return float(self.jacobians[used].sum() - self.n_k @ volumes / 2)

    def gains(self, chosen: np.ndarray) -> np.ndarray:
        """(d,) from changing each column alone, which changes only its variance given the others."""
        used, twins = (np.arange(self.d) + self.d * own for own in (chosen, ~chosen))
        precision = np.linalg.inv(self.covariance[:, used[:, None], used])
        cross = self.covariance[:, used[:, None], twins]
        slopes = precision @ cross
        residual = self.covariance[:, twins, twins] - (cross * slopes).sum(1)
        ratio = residual * precision.diagonal(0, 1, 2) + slopes.diagonal(0, 1, 2) ** 2
        return self.jacobians[twins] - self.jacobians[used] - self.n_k @ np.log(np.maximum(ratio, 1e-300)) / 2

    def best(self, positive: np.ndarray, price: float) -> tuple[float, np.ndarray]:
        """A set of at least one column, reached greedily from none or from all, and its value less its price."""
        found = []
        for start in positive, np.zeros_like(positive):
            chosen = start.copy()
            while True:
                allowed = positive & (chosen == start) & ~(chosen & (chosen.sum() == 1))
                gains = np.where(allowed, self.gains(chosen), -np.inf)
                if chosen.any() and not gains.max() > price:
                    break
                chosen[gains.argmax()] ^= True
            found.append((self(chosen) - price * (chosen != start).sum(), chosen))
        return max(found, key=lambda pair: pair[0])


def likeliest_log_columns(source: Source, results: Sequence[FitResult], options: Options, logged: Tensor) -> Tensor:
    """(d,) the columns under which one of these fits would score best. They were fitted on logs of `logged` (d,)."""
    positive = positive_columns(source)
    if positive.sum() == 1 or not (leaders := best_at_each_k(source, results, options)):
        return positive
    raw, weight = source.pool.draw(_ROWS)
    raw = raw.to(source.device)
    weight = raw.new_ones(len(raw), dtype=torch.float64) if weight is None else weight.to(source.device)
    weight = weight * source.weight_scale
    values, logs = source.transform.select(raw).double(), with_logs(source, positive).transform.logged(raw)
    both = torch.cat([values, logs], 1)
    observed = ~both.isnan() * weight[:, None]
    both = (both - (both.nan_to_num() * observed).sum(0) / observed.sum(0)).nan_to_num()
    sd = both.std(0).clamp_min(1e-300)
    stretch = sd.log() + torch.cat([torch.zeros_like(logs), logs.nan_to_num() * positive], 1)
    jacobians = -(observed * stretch).sum(0).cpu().numpy()

    price, growth, found = penalty("bic", 1, source.n), source.n / float(weight.sum()), []
    for result in leaders.values():
        r = gaussian_joint(source, result, raw).softmax(1) * weight[:, None]
        likelihood = _Likelihood(both / sd, r, jacobians)
        value, chosen = likelihood.best(positive.cpu().numpy(), price)
        found.append((options.score(source, result) + growth * (value - likelihood(logged.cpu().numpy())), chosen))
    return torch.from_numpy(source.ranks.agree(max(found, key=lambda pair: pair[0])[1])).to(source.device)
