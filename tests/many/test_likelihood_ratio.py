"""The bootstrap test against mclust's, against the full search, and under a true K."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

from tests import oracles
from tests.test_families import Poisson
from torchgmm import fit_select
from torchgmm.many.likelihood_ratio import _Null
from torchgmm.metrics import fit_table, likelihood_ratio_test

X, LABELS = oracles.clusters(120, 3, 2, spread=9)
RNG = np.random.default_rng(0)
ITEMS = RNG.binomial(1, np.array([0.1, 0.9])[LABELS][:, None], (120, 5))
HOLES = np.where(RNG.random(X.shape) < 0.1, np.nan, X)


def test_iris_has_mclusts_statistics():
    test = likelihood_ratio_test(load_iris().data, "VEV", range(1, 4), 39)
    assert test.n_components.tolist() == [2, 3] and test.p_value.tolist() == [0.025, 0.025]
    assert test.statistic.tolist() == pytest.approx([328.377, 59.304], abs=0.02)


@pytest.mark.parametrize(
    ("x", "model", "options"),
    [
        (HOLES, "EEI+t", {}),
        (np.exp(X), "EEI+log", {}),
        (X, "EEI+noise", {}),
        (ITEMS, "LCA", {"sample_weight": 1 + np.arange(120) % 2}),
        (np.c_[X[:, 0], ITEMS], "E", {"column_types": dict.fromkeys(range(1, 6), "nominal")}),
        (RNG.poisson(1 + 6 * LABELS[:, None], (120, 2)), Poisson(), {}),
        (X, "ABQkD", {"dims": 1}),
    ],
)
def test_every_family_finds_two_groups_with_the_full_searchs_statistic(x, model, options):
    [(_, statistic, p)] = likelihood_ratio_test(x, model, 2, 3, **options).to_numpy()
    gain = np.diff(fit_select(x, [1, 2], model, **options).table.sort_values("n_components").log_likelihood)
    assert p == 0.25 and statistic == pytest.approx(2 * gain[0], abs=0.1)


def test_replicates_follow_the_null_model_and_lack_the_same_cells():
    result = fit_select(HOLES, 1, "VVV")
    null = _Null(result, HOLES, "VVV", 1, None, 0)
    rows = (null.replicates(200, np.random.default_rng(0)) * result.transform.scale + result.transform.centre).numpy()
    assert (np.isnan(rows) == np.isnan(HOLES)).all()
    complete = rows[~np.isnan(rows).any(2)]
    np.testing.assert_allclose(np.cov(complete.T), result.best.covariances[0], rtol=0.05, atol=0.05)


def test_replicates_are_clipped_as_the_data_are():
    x = RNG.normal(1, 1, 400).clip(0)
    rows = _Null(fit_select(x, 1), x, "E", 1, None, 0).replicates(50, np.random.default_rng(0))
    assert torch.equal(rows[..., 0].isnan(), rows[..., 1] == 1)
    assert rows[..., 1].mean() == pytest.approx((x == 0).mean(), abs=0.02)


def test_replicates_exceed_a_statistic_as_often_as_tables_with_the_true_k_do():
    """The data's statistic runs to convergence, and a replicate's only until it is clear on which side it falls."""
    x = np.random.default_rng(1).normal(size=(100, 50, 1))
    null = _Null(fit_select(x[0], 1, "E"), x[0], "E", 1, None, 0)
    observed = null.statistics(torch.tensor(x))
    replicates = null.replicates(400, np.random.default_rng(0))
    critical = np.quantile(observed, 0.8)
    assert (null.statistics(replicates, critical) >= critical).mean() == pytest.approx(0.2, abs=0.1)


def test_the_fit_table_has_the_same_p_values():
    table = fit_table(fit_select(X, [1, 2, 3], "EEI"), X, lrt=True, n_replicates=19)
    want = likelihood_ratio_test(X, "EEI", [2, 3], 19).p_value.tolist()
    assert np.isnan(table.lrt_p[0]) and table.lrt_p[1:].tolist() == pytest.approx(want, abs=0.06) and want[0] == 0.05


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("all", 2), {}, "not one model"),
        (("VVV", 1), {}, "no K to test"),
        (("VVV", 2, 0), {}, "n_replicates"),
        (("VVV", 2), {"method": "cem"}, "Drop method="),
        (("VVV", 2), {"max_iter": 5}, "Drop max_iter="),
        (("VVV", 2), {"sample_weight": RNG.random(120)}, "only if they are counts"),
    ],
)
def test_bad_calls_say_what_to_do(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        likelihood_ratio_test(X, *arguments, **options)


def test_the_fit_table_tests_only_the_rows_that_were_fitted():
    with pytest.raises(ValueError, match="with their sample_weight"):
        fit_table(fit_select(X, [1, 2], "EII", sample_weight=np.full(120, 2)), X, lrt=True)
