"""The bootstrap of a large table on a few of its rows, against sandwich formulas for clusters that lie apart."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from torchgmm import fit_select, metrics
from torchgmm.assess.bootstrap import Bootstrap

N = 12_000
RNG = np.random.default_rng(0)
TRUTH = RNG.choice(3, N, p=[0.7, 0.29, 0.01])
X = 12.0 * TRUTH[:, None] + RNG.normal(size=(N, 2))


@pytest.mark.parametrize("case", ["plain", "frequency", "sampling", "covariates"])
def test_standard_errors_are_those_of_all_rows(case):
    rng, options = np.random.default_rng(1), {}
    weight = {"frequency": rng.integers(0, 4, N), "sampling": rng.lognormal(0, 0.5, N)}.get(case, np.ones(N))
    if case != "plain":
        options = {"covariates": TRUTH + rng.normal(size=N)} if case == "covariates" else {"sample_weight": weight}
    result = fit_select(X, models="VVI", init=TRUTH, **options)
    assert Bootstrap(result, X, options.get("sample_weight"), None, None, options.get("covariates"), 1000).sampled
    refits = metrics.stability(result, X, 300, rows_per_cluster=1000, **options)
    members, draws = np.eye(3)[TRUTH], weight**2 if case == "sampling" else weight
    sizes = weight @ members
    offsets = X - ((weight * members.T) @ X / sizes[:, None])[TRUTH]
    squares = offsets**2 - ((weight * members.T) @ offsets**2 / sizes[:, None])[TRUTH]
    want = {"weights": np.sqrt(draws @ (members - sizes / sizes.sum()) ** 2) / sizes.sum()}
    for name, influence in ("means", offsets), ("variances", squares):
        want[name] = np.sqrt((draws * members.T) @ influence**2) / sizes[:, None]
    for name, errors in want.items():
        assert_allclose(refits.standard_error(name), errors, rtol=0.15)
    table = refits.summary()
    assert_allclose(((table.lower + table.upper) / 2 - table.estimate) / table.se, 0, atol=0.5)


def test_the_few_outliers_that_make_most_of_an_error_are_kept():
    x = np.r_[np.random.default_rng(2).normal(size=N), -30, 25, 40]
    refits = metrics.stability(fit_select(x, 1, "V"), x, 300, rows_per_cluster=500)
    want = np.square(x - x.mean()).std() / len(x) ** 0.5
    assert refits.standard_error("variances").item() == pytest.approx(want, rel=0.15)


def test_repeated_rows_are_counted():
    x = (RNG.random((N, 3)) < [0.5, 0.2, 0.01]).astype(float)
    result = fit_select(x, 1, "LCA")
    few = Bootstrap(result, x, None, None, rows_per_cluster=1000)
    assert few.source.n_rows <= 8 and not few.sampled
    errors = metrics.stability(result, x, 300, rows_per_cluster=1000).standard_error("probabilities")
    assert_allclose(errors[0], np.sqrt(x.var(0) / N).repeat(2), rtol=0.15)
