"""A fit that is asked for comes back: exact wherever the MLE exists, and floored where it does not."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import norm
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture as SklearnMixture

import torchgmm
from tests.oracles import MODELS, clusters, log_likelihood
from torchgmm import GaussianMixture, Prior, fit_select
from torchgmm.data.ties import local_steps
from torchgmm.sklearn import ModelBasedClustering

AWKWARD = {
    "rounded": lambda x, _: (x / 2).round(),
    "clipped": lambda x, _: x.clip(-1, 2),
    "repeated": lambda x, _: x[np.arange(len(x)) % 12],
    "a constant group": lambda x, labels: np.where((labels == 0)[:, None], x[0], x),
    "a group on a line": lambda x, labels: np.where((labels == 0)[:, None], x[:, :1], x),
    "few rows": lambda x, _: x[:7],
}


def variances(mixture):
    return mixture.covariances.diagonal(dim1=1, dim2=2).numpy()


def dropout(seed, n=700):
    rng = np.random.default_rng(seed)
    expressed = rng.random(n) < 0.35
    return expressed * rng.normal(2, 0.4, n), expressed


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("model", [*MODELS, "AkjBkQkD"])
def test_every_way_in_gives_a_fit_with_its_true_likelihood(kind, model):
    seed = len(kind) + len(model)
    x = AWKWARD[kind](*clusters(90, 3, 3, seed=seed))
    labels, dims = np.arange(len(x)) % 3, 1 if len(model) > 3 else None
    for options in {"init": "kmeans++", "seed": seed}, {"init": labels, "max_iter": 1}:
        result = fit_select(x, 3, model, dims=dims, **options)
        assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-5)
        assert result.best.weights.min() > 0.001
    assert np.isfinite(log_likelihood(GaussianMixture.from_labels(x, x[:, 0] > np.median(x[:, 0]), model, dims), x))


@pytest.mark.parametrize("kind", AWKWARD)
def test_every_cell_of_a_grid_has_a_fit(kind):
    x = AWKWARD[kind](*clusters(60, 3, 3, seed=1))
    assert fit_select(x, [1, 2, 6], "all").bic_table().notna().all(axis=None)


@pytest.mark.parametrize("model", MODELS)
def test_a_floored_fit_keeps_its_models_constraints(model):
    x = np.c_[np.arange(90) % 3, clusters(90, 2, 1)[0] + 20 * np.eye(3, 2)[np.arange(90) % 3]]
    result = fit_select(x, models=model, init=np.arange(90) % 3)
    mixture = result.best
    assert (result.rows[0]["status"] == "regularized") == (model[1] != "I")
    if model[0] == "E":
        assert_allclose(mixture.volume, mixture.volume[0].expand(3))
    if model[1] == "E":
        assert_allclose(mixture.shape, mixture.shape[0].expand(3, 3))


@pytest.mark.parametrize("model", ["VVI", "EVE", "VVV"])
def test_where_the_mle_exists_no_floor_touches_it(model):
    x, labels = load_iris(return_X_y=True)
    auto, never = (fit_select(x, models=model, init=labels, reg_covar=floor) for floor in ("auto", 0))
    assert auto.rows == never.rows and auto.rows[0]["status"] == "ok"


def test_known_groups_have_their_exact_mle_however_narrow():
    x, labels = np.r_[[0.0] * 99, 1, np.arange(100)], np.arange(200) // 100
    assert_allclose(variances(GaussianMixture.from_labels(x, labels, "V"))[:, 0], [x[:100].var(), x[100:].var()])


def test_a_floor_that_only_the_start_needed_is_lifted():
    x, labels = clusters(300, 2, 2, spread=9, seed=1)
    start = np.zeros(300, int)
    start[np.flatnonzero(labels == 1)[:2]] = 1
    result = fit_select(x, models="VVV", init=start)
    assert result.rows[0]["status"] == "ok"
    assert result.rows[0]["bic"] == pytest.approx(fit_select(x, models="VVV", init=labels).rows[0]["bic"], abs=1e-2)


@pytest.mark.filterwarnings("ignore:Best performing")
@pytest.mark.parametrize(("model", "kind"), [("VVV", "full"), ("EEE", "tied"), ("VVI", "diag"), ("VII", "spherical")])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_number_is_added_to_every_variance_as_in_scikit_learn(model, kind, standardize):
    x = clusters(200, 3, 2, spread=3)[0].round()
    x = x * [1, 3, 0.5] if model != "VII" else 7 * x / x.std(0)
    precisions = {"full": [np.eye(3)] * 2, "tied": np.eye(3), "diag": np.ones((2, 3)), "spherical": np.ones(2)}[kind]
    start = {"weights_init": [0.5, 0.5], "means_init": x[:2], "precisions_init": precisions}
    theirs = SklearnMixture(2, covariance_type=kind, reg_covar=0.3, tol=0, max_iter=9, **start).fit(x)
    init = GaussianMixture.from_parameters([0.5, 0.5], x[:2], [np.eye(3)] * 2)
    ours = fit_select(x, models=model, init=init, reg_covar=0.3, tol=0, max_iter=9, standardize=standardize)
    assert_allclose(ours.best.log_prob(x), theirs.score_samples(x), atol=1e-8)
    assert ours.rows[0]["status"] == "regularized" and "reg_covar adds 0.3" in ours.summary()


def test_a_number_is_added_under_a_subspace_model_and_under_a_prior():
    x, labels = clusters(300, 6, 2)
    for options in {"model": "AkjBkQkD", "dims": 2}, {"model": "EEI", "prior": Prior(rate=1e-9, shape_dof=1e-9)}:
        plain, floored = (GaussianMixture.from_labels(x, labels, reg_covar=floor, **options) for floor in (0, 2.0))
        assert_allclose(floored.covariances, plain.covariances + 2 * torch.eye(6), atol=0.01)


@pytest.mark.parametrize("bad", [-1, np.nan, "none", True, None])
def test_a_bad_floor_is_refused(bad):
    with pytest.raises(ValueError, match="is not a floor"):
        fit_select(np.arange(9.0), reg_covar=bad)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["em", "map"])
def test_a_pile_of_zeros_is_a_cluster_and_the_summary_says_why_it_is_floored(seed, method, tmp_path):
    x, expressed = dropout(seed)
    result = fit_select(x, [1, 2, 3], method=method)
    assert adjusted_rand_score(expressed, result.labels) == 1
    if method == "em":
        assert result.rows[0]["status"] == "regularized" and "sits on tied values in column 0" in result.summary()
    result.save(tmp_path / "result")
    assert torchgmm.load(tmp_path / "result").summary() == result.summary()


def test_a_floor_follows_the_unit():
    x, _ = dropout(0)
    plain, scaled = (fit_select(rows, 2, "V").best for rows in (x, 1e-5 * x + 3))
    assert_allclose(variances(scaled), 1e-10 * variances(plain), rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("method", "reg_covar"), [("em", "auto"), ("em", 1e-6), ("em", 0), ("map", "auto")])
def test_ties_buy_no_clusters(seed, method, reg_covar):
    x = np.random.default_rng(seed).normal(size=3000).round()
    assert fit_select(x, range(1, 7), method=method, reg_covar=reg_covar).best.n_components == 1


@pytest.mark.parametrize("method", ["em", "map", "vi"])
def test_no_method_sits_on_the_answers_to_one_item(method):
    rng = np.random.default_rng(0)
    x = (2 + rng.normal(size=(400, 1)) + rng.normal(size=(400, 2))).round().clip(1, 5)
    assert variances(fit_select(x, 4, "VVI", method).best).min() > 0.3**2


@pytest.mark.parametrize("seed", range(3))
def test_rare_positives_over_a_background_of_zeros(seed):
    rng = np.random.default_rng(seed)
    positive = rng.random(5000) < 0.03
    x = np.log1p(np.where(positive, rng.poisson(rng.lognormal(4, 0.6, 5000)), rng.poisson(0.05, 5000)))
    assert adjusted_rand_score(positive, fit_select(x, 2, "E").labels) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_overwhelming_evidence_beats_the_want_of_rows(seed):
    rng, groups = np.random.default_rng(seed), np.arange(10) % 2
    assert adjusted_rand_score(groups, fit_select(9 * groups + rng.normal(0, 0.1, 10)).labels) == 1
    x, labels = clusters(200, 3, 2, spread=12, seed=seed)
    x[0], labels[0] = 1e4, 2
    assert adjusted_rand_score(labels, fit_select(x, range(1, 5), "VVV").labels) == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_cluster_beside_a_saturated_one_keeps_its_own_variance(seed):
    rng, labels = np.random.default_rng(seed), np.arange(900) % 3
    x = (np.array([200, 960, 1100])[labels, None] + rng.normal(0, 8, (900, 2))).clip(0, 1023).round()
    mixture = fit_select(x, models="VVI", init=labels).best
    assert_allclose(variances(mixture)[mixture.predict([[960, 960]])[0]], x[labels == 1].var(0))


@pytest.mark.parametrize("init", ["search", "kmeans++"])
@pytest.mark.parametrize(("rate", "k"), [(0.3, 3), (1, 3), (3, 4)])
def test_counts_get_all_their_clusters(rate, k, init):
    rng = np.random.default_rng(0)
    x = np.log1p(rng.poisson(rate * rng.lognormal(0, 0.7, 1000)))
    assert len(set(fit_select(x, k, "V", init=init).labels)) == k


def test_the_estimator_fits_pixels_that_are_blank_in_some_clusters():
    x, digits = load_digits(return_X_y=True)
    ours = ModelBasedClustering(10, "VVV", init="kmeans++").fit(x)
    assert ours.converged_ and len(set(ours.labels_)) == 10
    assert adjusted_rand_score(digits, ours.labels_) > 0.55


@pytest.mark.parametrize("method", ["em", "cem"])
def test_an_empty_component_is_seeded_again(method):
    x, labels = clusters(300, 2, 3, spread=20, seed=2)
    means = [x[labels < 2].mean(0), x[labels == 2].mean(0), [1e4, 1e4]]
    init = GaussianMixture.from_parameters(np.full(3, 1 / 3), means, [np.eye(2)] * 3)
    assert len(set(fit_select(x, models="VVV", method=method, init=init, max_iter=1).labels)) == 3
    assert adjusted_rand_score(labels, fit_select(x, models="VVV", method=method, init=init).labels) > 0.95


def test_classes_with_fewer_rows_than_columns_are_shrunk():
    rng, labels = np.random.default_rng(0), np.r_[[0] * 20, [1] * 40, [2] * 62]  # the last one's MLE is useless
    means = 8 * np.eye(3, 60)
    mixture = GaussianMixture.from_labels(means[labels] + rng.normal(size=(122, 60)), labels)
    assert (mixture.predict(means[labels] + rng.normal(size=(122, 60))) == labels).mean() > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_the_search_ends_no_lower_than_its_single_starts(seed):
    x = clusters(300, 4, 3, spread=2, seed=seed)[0]
    found = fit_select(x, 4, "EEV", seed=seed).rows[0]["log_likelihood"]
    for init in "kmeans++", "random", "hierarchical":
        assert found > fit_select(x, 4, "EEV", init=init, seed=seed).rows[0]["log_likelihood"] - 0.01


@pytest.mark.parametrize("seed", range(2))
def test_a_weighted_table_and_its_repeated_rows_reach_the_same_optima(seed):
    rng, x = np.random.default_rng(seed), load_iris().data
    counts = rng.integers(0, 5, len(x))
    weighted = fit_select(x, range(1, 7), sample_weight=counts)
    repeated = fit_select(rng.permutation(x.repeat(counts, 0)), range(1, 7))
    assert_allclose(weighted.bic_table(), repeated.bic_table(), atol=1e-3)


def test_a_floored_mixture_can_be_bootstrapped():
    x, _ = dropout(0)
    found = torchgmm.metrics.stability(fit_select(x, 2, "V"), x, 20)
    assert found.n_failed == 0 and found.jaccard.min() > 0.99


def test_the_step_is_a_grids_own_and_is_not_hidden_by_imputed_values():
    grid = np.arange(1, 6) / 2
    assert_allclose(local_steps(grid, np.array([900.0, 40, 30, 20, 10])), 0.5)
    values, counts = np.array([1, 2, 3, 3.01, 4, 5]), np.array([100.0, 100, 100, 1, 100, 100])
    assert_allclose(local_steps(values, counts), [1, 1, 0.98, 0, 0.97, 1], atol=0.011)
    beside_continuous = local_steps(np.linspace(0, 1, 101), np.r_[200.0, np.ones(100)])
    assert_allclose(beside_continuous, np.r_[0.01, np.zeros(100)])


def test_the_mode_of_a_shared_covariance_is_that_of_the_general_route():
    x, labels = clusters(40, 4, 5)
    prior = Prior(mean_sd=0.5, concentration=3)
    direct = GaussianMixture.from_labels(x, labels, "EEE", prior=prior)
    # A row with nothing observed changes no likelihood, but takes the route for missing cells.
    general = GaussianMixture.from_labels(np.r_[x, np.full((1, 4), np.nan)], np.r_[labels, 0], "EEE", prior=prior)
    for name in "weights", "means", "covariances":
        assert_allclose(getattr(direct, name), getattr(general, name), atol=1e-4)


def test_a_given_floor_under_map_is_the_stationary_point_that_it_claims():
    x = np.random.default_rng(0).normal(size=50)
    prior = Prior(mean_sd=1e6)

    def loss(log_variance):
        u = prior.rate * x.var() / (variance := np.exp(log_variance[0]))
        return 50 * 0.4 / variance / 2 - norm.logpdf(x, x.mean(), variance**0.5).sum() - np.log(u) + u

    found = fit_select(x, 1, "E", "map", prior=prior, reg_covar=0.4, tol=1e-10).best
    assert float(found.volume) == pytest.approx(np.exp(minimize(loss, [0]).x[0]), rel=1e-4)
