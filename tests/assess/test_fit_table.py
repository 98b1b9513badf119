import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr
from sklearn.datasets import load_iris

from torchgmm import fit_select
from torchgmm.metrics import fit_table

X = load_iris().data


def test_every_figure_follows_its_definition():
    result = fit_select(X, [2, 3, 4], ["EEI", "VVV"])
    table = fit_table(result, X, "eei")
    assert table.n_components.tolist() == [2, 3, 4]
    assert (table.n_best_starts > 1).all()
    for row in table.itertuples():
        gmm = result["EEI", k := row.n_components]
        deviance, size, posterior = -2 * gmm.log_prob(X).sum(), 5 * k + 3, gmm.predict_proba(X)
        criteria = deviance + size * np.array([2, np.log(150), np.log(152 / 24), np.log(150) + 1])
        assert_allclose([row.aic, row.bic, row.sabic, row.caic], criteria)
        largest = pd.Series(posterior.max(1)).groupby(posterior.argmax(1))
        want = 1 - entr(posterior).sum() / 150 / np.log(k), largest.size().min() / 150, largest.mean().min()
        assert_allclose([row.entropy, row.smallest_class, row.lowest_posterior], want)
    assert fit_table(result, X).bic.min() == result.rows[0]["bic"]


def test_frequencies_are_repeated_rows():
    times = np.arange(150) % 3
    weighted = fit_table(fit_select(X, [1, 2], "EEE", sample_weight=times), X, sample_weight=times)
    repeated = fit_table(fit_select(rows := X.repeat(times, 0), [1, 2], "EEE"), rows)
    assert_allclose(weighted.iloc[:, :-1], repeated.iloc[:, :-1], rtol=1e-5)


def test_a_cell_without_a_fit_and_bad_input():
    result = fit_select(X[:40], [1, 20], "VVV", init="kmeans++", reg_covar=0)
    assert fit_table(result, X[:40]).entropy.isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="was not fitted"):
        fit_table(result, X, "EII")
    with pytest.raises(ValueError, match="fit_select's result"):
        fit_table(result.best, X)
