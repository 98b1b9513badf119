import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import entr
from scipy.stats import zscore
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.metrics import silhouette_samples

from torchgmm import GaussianMixture, fit_select
from torchgmm.metrics import fit_indices, silhouette

X, Y = load_iris(return_X_y=True)


def test_indices_match_scikit_learn():
    peer = mixture.GaussianMixture(3, random_state=0).fit(X)
    found = fit_indices(GaussianMixture.from_parameters(peer.weights_, peer.means_, peer.covariances_), X)
    posterior, fit = peer.predict_proba(X), 150 * peer.score(X)
    icl, entropy = peer.bic(X) - 2 * np.log(posterior.max(1)).sum(), 1 - entr(posterior).sum() / (150 * np.log(3))
    assert_allclose(found, [150, 44, fit, -2 * fit, peer.aic(X), peer.bic(X), icl, entropy])


@pytest.mark.parametrize(
    "options",
    [{"standardize": True}, {"reduce": 2}, {"equal_weights": True}, {"sample_weight": np.arange(150) % 3}],
    ids=lambda options: next(iter(options)),
)
def test_indices_agree_with_the_table(options):
    result = fit_select(X, 3, "VEV", init=Y, **options)
    found = fit_indices(result, X, sample_weight=options.get("sample_weight"))
    for name in ("log_likelihood", "n_parameters", "aic", "bic", "icl"):
        assert getattr(found, name) == pytest.approx(result.rows[0][name])


@pytest.mark.parametrize("standardize", [False, True])
def test_silhouette_follows_its_definition(standardize):
    result = fit_select(X, 3, "EEE", init=Y)
    z, member = zscore(X) if standardize else X, np.eye(3)[result.labels]
    distance = cdist(z, z) @ member / (member.sum(0) - member)
    own, other = distance[member == 1], np.where(member, np.inf, distance).min(1)
    want, found = (other - own) / np.maximum(own, other), silhouette(result, X, standardize=standardize)
    assert_allclose(found.values, want, atol=1e-7)
    assert_allclose([found.mean, *found.by_cluster], [want.mean(), *(want @ member / member.sum(0))], atol=1e-7)


@pytest.mark.parametrize("model", ["EEI", "VVV"])
def test_silhouette_ignores_units(model):
    found = [silhouette(GaussianMixture.from_labels(x, Y, model), x) for x in (X, X * [1, 1e4, 1e-3, 1] + 7)]
    assert_allclose(found[0].values, found[1].values, atol=1e-7)


@pytest.mark.parametrize("model", ["EII", "AkjBkQkD"])
def test_silhouette_leaves_embeddings_unscaled(model):
    x = np.c_[X, 0.01 * np.random.default_rng(0).normal(size=(150, 60))]
    found = silhouette(GaussianMixture.from_labels(x, Y, model), x)
    assert_allclose(found.values, silhouette_samples(x, found.labels), atol=1e-7)


def test_silhouette_samples_tables_and_streams_alike():
    gmm = GaussianMixture.from_labels(X, Y)
    table, stream = (silhouette(gmm, x, max_rows=40) for x in (X, np.array_split(X, 7)))
    assert len(table.values) == 40
    assert_allclose(table.values, stream.values)
    assert_allclose(table.labels, gmm.predict(X)[table.rows])


def test_one_cluster():
    result = fit_select(X, 1, "VVV")
    assert fit_indices(result, X).entropy == 1
    assert np.isnan(silhouette(result, X).mean)
