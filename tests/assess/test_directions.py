import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

from tests.oracles import clusters
from torchgmm import fit_select
from torchgmm.metrics import discriminant_directions

X, Y = clusters(300, 5, 3)
X = (X + 30) * [1, 10, 0.1, 3, 1]


@pytest.mark.parametrize("standardize", [False, True])
def test_they_solve_fishers_eigenproblem(standardize):
    found = discriminant_directions(fit_select(X, models="VVV", labels=Y, standardize=standardize), X)
    class_means = np.array([X[c == Y].mean(0) for c in range(3)])[Y]
    ratios, axes = eigh(np.cov(class_means.T, ddof=0), np.cov(X.T, ddof=0))
    assert_allclose(found.separation, ratios[:-3:-1], rtol=1e-5)
    assert_allclose(abs(found.scores), abs((X - X.mean(0)) @ axes[:, :-3:-1]), atol=1e-3)


@pytest.mark.parametrize("options", [{"models": "EEE"}, {"models": "VVI", "reduce": 3}, {"models": "VVV+log"}])
def test_loadings_give_the_scores(options):
    x = np.c_[X, np.ones(len(X))]
    best = fit_select(x, labels=Y, **options).best
    found, rows = discriminant_directions(best, np.array_split(x, 3), 3), x.copy()
    rows[:, best.log_columns] = np.log(rows[:, best.log_columns])
    assert_allclose((rows[:, found.loadings.index] - found.centre) @ found.loadings, found.scores, atol=1e-9)
    with pytest.raises(ValueError, match="Ask for fewer"):
        discriminant_directions(best, x, 7)
