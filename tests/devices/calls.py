"""Every public call, in small programs. Each takes `put`, which makes a tensor of an array, and a folder."""

import copy
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchgmm
from tests.oracles import clusters
from torchgmm import GaussianMixture, fit_select, metrics, plot
from torchgmm.sklearn import MixtureClassifier, ModelBasedClustering

X, LABELS = clusters(120, 4, 2, spread=12)
X = X.astype(np.float32)
HOLES = np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.float32(np.nan), X)
HOLES[7] = np.nan
COUNTS = 1 + np.arange(len(X)) % 3
WIDE, WIDE_LABELS = clusters(90, 52, 2, spread=20)
WIDE = WIDE.astype(np.float32)


def need_pyro():
    if find_spec("pyro") is None:
        pytest.skip("needs Pyro")


def outcome(result):
    return result.table.bic.to_numpy(), result.labels, result.sizes, result.best.means


def search(put, folder):
    result = fit_select(put(X), [1, 2], ["EII", "VVI", "EEE", "VVE", "VEV"])
    result.save(folder / "result")
    loaded = torchgmm.load(folder / "result")
    tables = result.bic_table().to_numpy(), result.history, len(result.trusted_rows), result.winner.n_iter
    words = bool(result.summary()), result.loss(result.rows[0]), loaded.best.predict(X)
    return outcome(result), result["EII", 2].weights, tables, words


def starts(put, folder):
    fit = partial(fit_select, put(X), 2, max_iter=3)
    named = [fit(["VEI", "EVV"], init=init) for init in ("hierarchical", "kmeans++", "random")]
    given = [fit("VVV", "cem", init=put(LABELS)), fit("EVE", init=named[0].best), fit("ABQkD", init=named[0].best)]
    return [outcome(result) for result in named + given]


def discrete_columns(put, folder):
    items = np.c_[np.digitize(X[:, 1:], np.quantile(X, [0.3, 0.6])), LABELS].astype(np.float32)
    table = np.c_[HOLES[:, 0], items]
    types = {1: "ordinal", 2: "nominal", 3: "ordinal", 4: "nominal"}
    results = [fit_select(put(table), [1, 2], ["V", "E+t"], column_types=types, max_iter=3)]
    results += [fit_select(put(items), 2, "LCA", max_iter=3), fit_select(put(items), models="trait", max_iter=3)]
    found = []
    for result, x in zip(results, map(put, (table, items, items)), strict=True):
        result.save(folder / "result")
        gmm = result.best
        found += [result.table.bic.to_numpy(), gmm.weights, gmm.means, gmm.covariances, gmm.probabilities[3].to_numpy()]
        found += [gmm(x), gmm.log_prob(x), gmm.predict(x), gmm.uncertainty(x), gmm.impute(x), gmm.sample(3)[0].shape]
        found += [gmm.sorted_by(column).weights for column in (gmm.columns[0], 3)]
    few = {"column_types": types, "max_iter": 3}
    labelled = fit_select(put(table), 3, "V", labels=np.where(COUNTS > 1, LABELS, -1), **few).best
    found += [labelled.means, fit_select(put(table), models="E", init=labelled, **few).best.weights]
    posterior = fit_select(put(table), 2, "V", "vi", init="kmeans++", **few).best.posterior
    found += [
        *posterior.sample(2, 0).values(),
        posterior.log_predictive(put(table), 4),
        posterior.predict_proba(put(table), 4),
    ]
    clipped = put(np.r_[np.zeros(30), np.linspace(0.01, 3, 90) ** 1.5].astype(np.float32))
    for rows in clipped, put(np.c_[X[:, 0], X[:, 1] * (COUNTS > 1)]):
        piled = fit_select(rows, 1, init="kmeans++", max_iter=3).best
        found += [
            piled.means,
            piled.covariances,
            piled.log_prob(rows),
            piled.sample(3)[0].shape,
            piled.continuous.means,
        ]
    residuals = metrics.bivariate_residuals(gmm, x).residual.to_numpy()
    drawn = plot.item_profiles(gmm, ax=Figure().add_subplot()).has_data()
    return found, gmm.trait_scores(x), metrics.goodness_of_fit(gmm, x).g2, residuals, drawn


def known_labels(put, folder):
    x, some = put(X), put(np.where(np.arange(len(X)) % 4, -1, LABELS))
    fit = partial(fit_select, x, models="VVI", max_iter=3)
    results = fit(labels=put(LABELS)), fit(labels=some), fit(labels=some, init=np.arange(len(X)) % 2 + 2 * LABELS)
    streamed = fit_select(list(x.split(50)), 2, "EEE+noise", labels=some, max_iter=3)
    directions = metrics.discriminant_directions(results[0], put(HOLES))
    return [outcome(result) for result in results], streamed.labels, directions.scores


def preprocessing(put, folder):
    x = put(np.c_[X, np.ones(len(X), np.float32), X[:, 0] + X[:, 1]])
    fit = partial(fit_select, x, 2, "VEE", init="kmeans++", max_iter=3)
    weighted = fit(sample_weight=put(COUNTS), standardize=True, equal_weights=True)
    mixed = fit(sample_weight=COUNTS / 7), fit_select(put(X.round().astype(int)), 1, "VVV")
    return [outcome(result) for result in (weighted, fit(reduce=2), *mixed)]


def missing_cells(put, folder):
    coded = put(np.nan_to_num(HOLES, nan=-9999))
    result = fit_select(coded, 2, ["VVI", "VVV", "AkjBkQkD"], init=put(LABELS), dims=1, max_iter=3, missing=-9999)
    return outcome(result), [result[name].impute(coded) for name in ("VVI", "VVV", "AkjBkQkD")]


def a_typo(put, folder):
    x = HOLES.copy()
    x[0, 0] = 3e7
    return outcome(fit_select(put(x), 3, ["EEI", "EEE"], init=np.r_[2, LABELS[1:]], max_iter=3))


def wide_rows(put, folder):
    x = put(WIDE)
    given = fit_select(x, 2, ["EEE", "VII", "VVE"], init=WIDE_LABELS, max_iter=2)
    sized = fit_select(x, 2, "AkjBkQkDk", init="kmeans++", dims="scree", max_iter=3)
    # Pairs of near twins in mixed units, so that K grows on z-scores and the silhouette has its say.
    twins = np.r_[WIDE, WIDE + WIDE[::-1] / 20] * 10 ** (np.arange(52) % 4)
    grown = fit_select(put(twins.astype(np.float32)), max_iter=2)
    return outcome(fit_select(x, [1, 2], max_iter=3)), outcome(given), outcome(sized), outcome(grown)


def streams(put, folder):
    rows, counts = put(X), put(COUNTS)
    loader = DataLoader(TensorDataset(rows, counts), 60)
    result = fit_select(loader, 2, "VVV", init="kmeans++", sample_weight=1, max_iter=3)
    return result.table.bic.to_numpy(), result.labels, result.best.log_prob(list(rows.split(50)))


def bayes_with_suffixes(put, folder):
    need_pyro()
    x, model = put(np.exp(X[:, :2] / 10)), "VVI+log+t+noise"
    labelled = GaussianMixture.from_labels(x, LABELS, "EEE+noise", prior=torchgmm.Prior())
    result = fit_select(x, 2, model, "vi", init=LABELS, max_iter=2)
    posterior = result.best.posterior
    draws, table = posterior.sample(2, seed=0), posterior.summary(draws=10)
    figures = draws["dof"], draws["noise_weight"], draws["locations"], table["lower"].to_numpy()
    return labelled.means, result.labels, posterior.log_predictive(x, 4), figures, _pyro_density(*posterior.to_pyro(x))


def bayes(put, folder):
    need_pyro()
    x, prior = put(X[:, :2]), torchgmm.Prior()
    mode = fit_select(x, 2, "VVV", "map", prior=prior, init=LABELS, max_iter=3)
    labelled = GaussianMixture.from_labels(x, LABELS, "EEI", prior=prior)
    result = fit_select(x, 2, "VEE", "vi", init=LABELS, max_iter=3)
    result.save(folder / "result")
    posterior = result.best.posterior
    scores = posterior.log_predictive(x, 4), posterior.predict_proba(x, 4), posterior.sample(2, seed=0)
    figures = posterior.summary(draws=10)["mean"].to_numpy(), posterior.shortfall
    plot.em_beside_vi(labelled, result, figure=Figure())
    return outcome(mode), labelled.means, outcome(result), scores, figures, _pyro_density(*posterior.to_pyro(x))


def _pyro_density(model, guide):
    import pyro

    with pyro.get_param_store().scope():
        zero = torch.zeros_like(pyro.poutine.trace(guide).get_trace().nodes["u"]["value"])
        return float(pyro.poutine.trace(pyro.condition(model, {"u": zero})).get_trace().log_prob_sum())


def comparison(put, folder):
    options = {"n_components": 2, "models": "EII", "init": "kmeans++", "max_iter": 2}
    folds = torchgmm.compare(put(X), ["em"], labels=put(LABELS), sample_weight=put(COUNTS), **options)
    held_out = torchgmm.compare(put(X), ["cem"], held_out=put(HOLES), **options)
    return folds.table.held_out.to_numpy(), held_out.table.held_out.to_numpy()


def module(put, folder):
    x, holes, far, found = put(X), put(HOLES), put(1e20 * HOLES[:9]), []
    for model in "VVI", "EEE", "AkjBkQkD":
        gmm = GaussianMixture.from_labels(x, put(LABELS), model)
        scores = gmm.forward, gmm.log_prob, gmm.predict, gmm.predict_proba, gmm.uncertainty, gmm.mahalanobis, gmm.impute
        with torch.no_grad():
            found += [score(rows) for score in scores for rows in (x, holes)]
            found += [gmm.predict(far), gmm.predict(put(X.round().astype(int))), gmm.predict(X), gmm.threshold(x)]
        found += [gmm.weights, gmm.means, gmm.covariances, gmm.volume, gmm.shape, gmm.orientation[..., 0].abs()]
        found += [gmm.distribution().log_prob(gmm.means), [draws[:0] for draws in gmm.sample(5, seed=0)]]
        found += [len(gmm.model), gmm.n_components, gmm.n_features, gmm.n_parameters, gmm.dims, gmm.columns]
        gmm.save(folder / "mixture")
        found += [torchgmm.load(folder / "mixture").log_prob(X), copy.deepcopy(gmm).means]
        with torch.no_grad():
            found += [gmm.float()(holes), gmm.mahalanobis(gmm.means), gmm.predict_proba(x)]
    arrays = np.float32([0.5, 0.5]), X[:2], np.float32([np.eye(4)] * 2)
    return found, GaussianMixture.from_parameters(*map(put, arrays)).covariances


def suffixes(put, folder):
    x, holes = put(np.exp(X / 9)), put(np.exp(HOLES / 9))
    result = fit_select(x, 2, ["VVV+log+noise", "EEI+t"], init=LABELS, max_iter=3)
    result.save(folder / "result")
    found = [torchgmm.load(folder / "result").best.log_prob(np.exp(X / 9))]
    for gmm in result["VVV+log+noise"], result["EEI+t"]:
        scores = gmm.forward, gmm.log_prob, gmm.predict, gmm.noise_probability, gmm.mahalanobis, gmm.impute
        with torch.no_grad():
            found += [score(rows) for score in scores for rows in (x, holes)]
        found += [gmm.means, gmm.covariances, gmm.locations, gmm.dof, gmm.noise_weight, gmm.log_columns]
        found += [gmm.distribution().log_prob(gmm.means), [draws[:0] for draws in gmm.sample(5, seed=0)]]
    return found, result["VVV+log+noise"].noise_box


def online(put, folder):
    x, holes, found = put(X), put(HOLES), []
    for model in "VVV+t+noise", "VEV", "AkjBkQkD":
        gmm = GaussianMixture(2, 4, model, seed=0).to(x.device).eval()
        gmm.update(x[:20]).update(holes, 0.5).update(x[:1], sample_weight=put(COUNTS[:1]))
        gmm.means = gmm.means + 1
        with torch.no_grad():
            found += [gmm.sorted_by(1).log_prob(x.view(3, 40, 4)), gmm.mahalanobis(holes, relative=True).amin(1)]
    arrays = np.float32([0.5, 0.5]), np.exp(X[:2] / 9), np.float32([1, 2])
    given = GaussianMixture.from_parameters(*map(put, arrays), "VVI+log")
    return found, given.covariances, GaussianMixture.from_labels(x, put(LABELS), "EEE+t").dof


def training(put, folder):
    x, labels, found = put(X), put(LABELS), []
    for layer in GaussianMixture(2, 4, "VVV", seed=0), GaussianMixture.from_labels(X, LABELS, "AjBQD", 2):
        network = nn.Sequential(nn.LayerNorm(4), layer)
        optimiser = torch.optim.SGD(network.to(x.device).train().parameters(), 1e-3)
        loss = nn.functional.cross_entropy(network(x), labels) + layer.means.square().mean()
        (loss - layer.log_prob(put(HOLES[8:])).mean()).backward()
        optimiser.step()
        restored = GaussianMixture(2, 4, layer.model).to(x.device)
        restored.load_state_dict(layer.state_dict())
        found += [loss, layer.mean_part.coordinates.grad.clone(), network[0].weight.clone(), restored(x)]
        found += [network.cpu()[1].predict(X)]
    return found, torchgmm.embed(nn.Flatten(), x.split(50)).numpy()


def assessment(put, folder):
    x, labels, counts = put(HOLES), put(LABELS), put(COUNTS)
    gmm = GaussianMixture.from_labels(put(X), labels, "VVI")
    hierarchy, found = torchgmm.merge_components(gmm, x, sample_weight=counts), gmm.predict(x)
    stability = metrics.stability(gmm, put(X), 3, restarts=1)
    return (
        (metrics.ari(found, labels, sample_weight=counts), metrics.mismatch(found, labels)),
        (metrics.confusion(found, labels).to_numpy(), metrics.fit_indices(gmm, x), metrics.silhouette(gmm, x).values),
        (stability.jaccard, stability.summary().se.to_numpy()),
        (hierarchy.entropy, hierarchy.predict(x), hierarchy.predict_proba(x, 1)),
    )


def other_variables(put, folder):
    x, other = put(X), put(HOLES[:, :2] + X[::-1, :2])
    result = fit_select(x, [1, 2], "EEI+t+noise", init="kmeans++", max_iter=3)
    means, odds = (relate(result, x, other, n_refits=3) for relate in (metrics.class_means, metrics.class_predictors))
    refits = metrics.stability(result, x, 3)
    mixed = put(np.c_[X[:, :2], X[:, 2:] > X[:, 2:].mean(0)])
    classes = fit_select(mixed, 2, "EEI", init="kmeans++", max_iter=3, column_types={2: "nominal", 3: "nominal"})
    shares = metrics.stability(classes, mixed, 3).standard_error("probabilities")
    panels = [partial(plot.density, result, x, 0), partial(plot.profiles, result, intervals=refits)]
    drawn = [draw(ax=Figure().add_subplot()).has_data() for draw in panels]
    return (
        means["mean"].to_numpy(),
        odds.coefficient.to_numpy(),
        metrics.fit_table(result, x).entropy.to_numpy(),
        drawn,
        shares,
    )


def covariates(put, folder):
    x, z = put(X), put(HOLES[:, :1] + 9 * np.random.default_rng(0).normal(size=(len(X), 1)).astype(np.float32))
    result = fit_select(x, [1, 2], ["EII", "EII+noise"], covariates=z, sample_weight=put(COUNTS), max_iter=3)
    result.save(folder / "result")
    gmm, noisy = result.best.sorted_by(0), result["EII+noise", 2]
    scores = [own(x, z) for own in (gmm, gmm.predict_proba, gmm.uncertainty, noisy.log_prob, noisy.noise_probability)]
    tables = gmm.coefficients.coefficient.to_numpy(), metrics.fit_table(result, x, covariates=z).entropy.to_numpy()
    return outcome(result), scores, tables, len(gmm.covariates), metrics.stability(result, x, 2, covariates=z).jaccard


def plots(put, folder):
    x = put(X)
    result = fit_select(x, 2, "VVV", init=put(LABELS), max_iter=2)
    hierarchy = torchgmm.merge_components(result, x)
    panels = [partial(draw, result, x) for draw in (plot.clusters, plot.density, plot.uncertainty, plot.silhouette)]
    panels += [partial(plot.criterion, result), partial(plot.profiles, result), partial(plot.entropy, hierarchy)]
    panels += [partial(plot.merged, hierarchy, x, columns=[0, 1])]
    drawn = [draw(ax=Figure().add_subplot()).has_data() for draw in panels]
    one_column = put(X[:, 0]), put(LABELS)
    page = plot.report(fit_select(one_column[0], 2, "V", init=LABELS, max_iter=2), *one_column)
    return drawn, len(plot.pairs(result, x, [0, 1], figure=Figure()).axes), page.count("<figure")


def estimator(put, folder):
    x = put(X)
    fitted = ModelBasedClustering(2, "EEE", init="kmeans++", max_iter=3).fit(x, sample_weight=put(COUNTS))
    rows = fitted.predict(x), fitted.predict_proba(x), fitted.score_samples(x), fitted.sample(3)[0].shape
    figures = fitted.score(x, sample_weight=put(COUNTS)), fitted.bic(x), fitted.aic(x)
    return rows, figures, fitted.partial_fit(x).weights_, fitted.means_, fitted.covariances_


def other_estimators(put, folder):
    x, many = put(X), np.tile(X, (120, 1))
    classifier = MixtureClassifier(2, "EEI", max_iter=3).fit(x, put(LABELS), sample_weight=put(COUNTS))
    stand_in = torchgmm.sklearn.GaussianMixture(2, random_state=0).fit(many)
    return (
        classifier.predict(x),
        classifier.score_samples(x),
        stand_in.partial_fit(X).covariances_,
        stand_in.predict_proba(many),
    )


def many_data_sets(put, folder):
    found, items = [], np.c_[X[:, 0], X[:, 1:] > X[:, 1:].mean(0)].astype(np.float32)
    tables = np.exp(X.T.reshape(2, -1) / 4), HOLES[:, :2].reshape(2, 60, 2), items.reshape(2, 60, -1)
    options = {"n_components": 1}, {"models": "VEV+t+noise"}, {"models": "V", "column_types": {1: "nominal"}}
    for x, own in zip(map(put, tables), options, strict=True):
        many = torchgmm.fit_many(x, **{"n_components": 2, "max_iter": 2} | own)
        found += [many.table.bic.to_numpy(), many.labels[1], many.log_prob(x), many[0].labels]
    test = metrics.likelihood_ratio_test(put(X), "EEI", 2, n_replicates=5)
    return found, test.to_numpy()


PROGRAMS = [search, starts, known_labels, preprocessing, missing_cells, wide_rows, streams, bayes, comparison]
PROGRAMS += [bayes_with_suffixes, a_typo]
PROGRAMS += [module, suffixes, online, training, assessment, other_variables, plots, estimator, other_estimators]
PROGRAMS += [covariates, discrete_columns]
PROGRAMS += [many_data_sets]
