"""The fitted mixture of a family that has no module of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchgmm.core.counts import whole_number
from torchgmm.data.arrays import as_rows, like_input
from torchgmm.data.streams import batches, is_stream
from torchgmm.data.transform import Transform
from torchgmm.families.base import Family


class FamilyMixture(nn.Module):
    """What `fit_select(x, models=family)` gives. Each field of the family's parameters is a buffer of that name."""

    def __init__(self, family: Family, parameters: Any, transform: Transform) -> None:
        super().__init__()
        self.family, self.transform, self._parameter_type = family, transform, type(parameters)
        self.model, self.n_components = family.name, len(parameters.weight)
        for name, field in parameters._asdict().items():
            self.register_buffer(name, None if field is None else field.clone())

    def forward(self, x: Any) -> Any:
        """(n, K) log π_k + log f_k(x), for rows x in any form that `fit_select` takes."""
        return like_input(self._log_joint(x), x)

    def log_prob(self, x: Any) -> Any:
        """(n,) the mixture's log density at the rows x."""
        return like_input(self._log_joint(x).logsumexp(1), x)

    def predict_proba(self, x: Any) -> Any:
        """(n, K) the components' posterior probabilities for the rows x."""
        return like_input(self._log_joint(x).softmax(1), x)

    def predict(self, x: Any) -> Any:
        """(n,) the likeliest component for each of the rows x."""
        return like_input(self._log_joint(x).argmax(1), x)

    def sample(self, n: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
        """n rows and the component of each. Without a `seed`, each call differs."""
        p, rng = self._fitted(), np.random.default_rng(seed)
        draws = p.weight.new_tensor(rng.random(whole_number("n", n, 0)))
        components = torch.searchsorted(p.weight.cumsum(0)[:-1], draws, right=True)
        return self.family.sample(p, components, int(rng.integers(2**31))), components

    def _fitted(self) -> Any:
        return self._parameter_type(**self._buffers)

    def _log_joint(self, x: Any) -> Tensor:
        p, transform = self._fitted(), self.transform
        shape = transform.names, transform.width
        parts = (part.to(p.weight) for part in (batches(x, *shape) if is_stream(x) else [as_rows(x, *shape)]))
        joint = torch.cat([self.family.log_prob(p, rows) for rows in parts]) + p.weight.log()
        if joint.isnan().any():
            row = int(joint.isnan().nonzero()[0, 0])
            raise ValueError(f"{self.model} has no density at row {row}. Check its cells.")
        return joint
