"""`compare`."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score

import torchgmm
from tests.oracles import clusters

pytest.importorskip("pyro")

X, LABELS = clusters(120, 2, 2, spread=4)


def test_a_row_per_method():
    options = {"n_components": [1, 2], "models": "VVV", "init": "kmeans++"}
    found = torchgmm.compare(
        X[:80], labels=LABELS[:80], held_out=X[80:], prior=torchgmm.Prior(), criterion="elbo", **options
    )
    table, results = found.table.set_index("method"), found.results
    assert list(table.index) == list(results) == ["em", "map", "vi"]
    assert results["em"].rows == torchgmm.fit_select(X[:80], **options).rows
    assert table["elbo"].isna().tolist() == [True, True, False]
    assert table["held_out"]["map"] == pytest.approx(results["map"].best.log_prob(X[80:]).mean())
    assert table["held_out"]["vi"] == pytest.approx(results["vi"].best.posterior.log_predictive(X[80:]).mean())
    assert table["agreement"]["vi"] == pytest.approx(adjusted_rand_score(results["em"].labels, results["vi"].labels))
    assert table["ari"]["map"] == pytest.approx(adjusted_rand_score(LABELS[:80], results["map"].labels))
    assert (table["seconds"] > 0).all() and "held_out" in str(found)


def test_cross_validation_scores_only_unseen_rows():
    x, weight = np.array([0.0, 1, 3, 7, 8]), np.array([1, 2, 1, 3, 1])  # five folds leave one out
    rest = [np.delete(x, i).repeat(np.delete(weight, i)) for i in range(5)]
    want = np.average([norm.logpdf(x[i], rest[i].mean(), rest[i].std()) for i in range(5)], weights=weight)
    table = torchgmm.compare(x, "em", n_components=1, sample_weight=weight).table
    assert table["held_out"][0] == pytest.approx(want)


def test_empty_held_out_rows_do_not_count():
    x = X[:, 0]
    table = torchgmm.compare(x[:80], "em", n_components=1, held_out=np.r_[x[80:], np.nan, np.nan]).table
    assert table["held_out"][0] == pytest.approx(norm.logpdf(x[80:], x[:80].mean(), x[:80].std()).mean())


@pytest.mark.parametrize("held_out", [np.ones((4, 3)), np.full((4, 2), np.nan)])
def test_bad_held_out_rows_are_refused_before_the_fits(held_out, monkeypatch):
    monkeypatch.delattr("torchgmm.comparison._fit_each")
    with pytest.raises(ValueError, match="held_out"):
        torchgmm.compare(X, held_out=held_out)


def test_a_method_with_no_fit_gets_a_note():
    found = torchgmm.compare(X[:5], ["em", "map"], n_components=3, models="VVV", held_out=X[5:], reg_covar=0)
    assert list(found.results) == ["map"] and found.table["bic"].isna().tolist() == [True, False]
    assert "em: No model could be fitted" in str(found)


def test_a_stream_cannot_be_split():
    found = torchgmm.compare([X[:60], X[60:]], ["em", "cem"], n_components=1, models="EII")
    assert found.table["held_out"].isna().all() and "pass held_out=" in str(found)


@pytest.mark.parametrize(
    "options",
    [
        {"methods": []},
        {"methods": ["em", "EM"]},
        {"method": "vi"},
        {"methods": "em", "prior": torchgmm.Prior()},
        {"labels": [0]},
    ],
)
def test_refusals(options):
    with pytest.raises(ValueError, match=r"method|label"):
        torchgmm.compare(X, **options)
