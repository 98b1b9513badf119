"""The measures on +t, +log and +noise models, and on factor models."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.assess.test_stability import resamples
from torchgmm import compare, fit_select, merge_components, metrics

GROUPS = np.arange(240) % 3


@cache
def fitted(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 2)) / (np.sqrt(rng.chisquare(4, (240, 1)) / 4) if "+t" in model else 1)
    x += np.array([[0, 0], [8, 0], [0, 8]])[GROUPS]
    if "+noise" in model:
        x[:15] = rng.uniform(-20, 30, (15, 2))
    x = np.exp(x / 2) if "+log" in model else x
    return fit_select(x, models=model, init=GROUPS), x


@pytest.mark.parametrize("model", ["VVV+t", "EEI+log", "EEE+noise", "VVI+log+t"])
def test_indices_agree_with_the_table_and_nothing_is_merged(model):
    result, x = fitted(model)
    found = metrics.fit_indices(result, x)
    for name in ("log_likelihood", "n_parameters", "bic", "icl"):
        assert getattr(found, name) == pytest.approx(result.rows[0][name])
    assert merge_components(result, x).suggested == 3
    assert metrics.silhouette(result, x).mean > 0.6


def test_the_silhouette_leaves_noise_out():
    result, x = fitted("EEE+noise")
    assert set(metrics.silhouette(result, x).rows) == set(np.flatnonzero(result.best.noise_probability(x) <= 0.5))


@pytest.mark.parametrize("model", ["VVV+t", "EEI+log", "VVI+log+t"])
def test_a_refit_is_the_fit_to_its_resample(model):
    result, x = fitted(model)
    refits = metrics.stability(result, x, 2)
    alone = fit_select(x, models=model, init=result.labels, sample_weight=resamples(len(x), 2)[0]).best
    order = alone.predict(x[:3])[result.labels[:3].argsort()]
    for name in ("weights", "locations", "means"):
        assert_allclose(refits.draws(name)[0], getattr(alone, name)[order], rtol=0.01, atol=0.01)
    if "+t" in model:
        assert refits.draws("dof")[0] == pytest.approx(float(alone.dof), rel=0.03)


def test_the_noises_share_has_the_binomial_standard_error():
    result, x = fitted("EEE+noise")
    refits, share = metrics.stability(result, x, 100), float(result.best.noise_weight)
    [row] = refits.summary().query("parameter == 'noise_weight'").itertuples()
    assert (row.estimate, row.se) == (pytest.approx(share), pytest.approx((share * (1 - share) / 240) ** 0.5, rel=0.3))
    assert_allclose(refits.draws("weights").sum(1), 1)
    assert refits.jaccard.min() > 0.98
    with pytest.raises(ValueError, match="noise_weight"):
        refits.draws("dof")


def test_compare_says_why_a_held_out_figure_is_infinite():
    _, x = fitted("EEI+log")
    found = compare(x, "em", held_out=x[:9] - 5, n_components=3, models="EEI+log", init="kmeans++")
    assert found.table.held_out[0] == -np.inf
    assert "at or below zero" in found.notes[-1]


def test_a_factor_models_refits_keep_its_structure():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1)) + rng.normal(size=(80, 5))
    variances = np.linalg.eigvalsh(metrics.stability(fit_select(x, 1, "PC1"), x, 3).draws("covariances"))
    assert_allclose(variances[..., :4], variances[..., [0] * 4])
