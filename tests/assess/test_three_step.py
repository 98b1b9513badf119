import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import softmax

from torchgmm import fit_select
from torchgmm.metrics import class_means, class_predictors

SLOPES, MEANS = np.array([0.0, 1.0, -0.7]), np.array([0.0, 1.0, 2.0])


def study(n, gap=2.8, seed=0):
    """Three classes with an entropy near 0.7, a predictor and an outcome; and the fit's cluster for each class."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    classes = (z[:, None] * SLOPES + [0.6, 0, -0.3] + rng.gumbel(size=(n, 3))).argmax(1)
    centres = gap / 2**0.5 * np.eye(3)
    x, y = centres[classes] + rng.normal(size=(n, 3)), MEANS[classes] + rng.normal(size=n)
    gmm = fit_select(x, models="EII", init=classes).best
    return gmm, x, z, y, gmm.predict(centres)


def test_estimates_are_unbiased_where_naive_ones_are_not():
    gmm, x, z, y, order = study(20_000)
    assert_allclose(class_means(gmm, x, y, n_refits=3)["mean"][order], MEANS, atol=0.05)
    assert abs(pd.Series(y).groupby(gmm.predict(x)).mean()[order] - MEANS).max() > 0.15
    odds = class_predictors(gmm, x, z, reference=order[0], n_refits=3).query("covariate != 'intercept'")
    assert_allclose(odds.set_index("cluster").coefficient[order[1:]], SLOPES[1:], atol=0.07)


def test_estimates_follow_the_published_formulas():
    gmm, x, z, y, _ = study(400)
    posterior, labels, design = gmm.predict_proba(x), gmm.predict(x), np.c_[np.ones(400), z]
    errors = posterior.T @ np.eye(3)[labels] / posterior.sum(0)[:, None]
    weights = np.linalg.inv(errors)[labels]
    assert_allclose(class_means(gmm, x, y, n_refits=3)["mean"], y @ weights / weights.sum(0))

    def loss(beta):
        prior = softmax(design @ np.c_[[0, 0], beta.reshape(2, 2).T], 1)
        return -np.log((prior @ errors)[np.arange(400), labels]).sum()

    assert_allclose(class_predictors(gmm, x, z, n_refits=3).coefficient, minimize(loss, np.zeros(4)).x, atol=1e-4)


def test_standard_errors_match_the_spread_over_studies():
    def figures(seed, n_refits):
        gmm, x, z, y, order = study(1000, seed=seed)
        means = class_means(gmm, x, y, n_refits=n_refits).loc[order]
        odds = class_predictors(gmm, x, z, reference=order[0], n_refits=n_refits)[1::2].set_index("cluster")
        return np.r_[means[["mean", "se"]], odds.loc[order[1:], ["coefficient", "se"]]]

    estimates, se = np.stack([figures(seed, 20) for seed in range(40)]).transpose(2, 0, 1)
    z = (estimates - np.r_[MEANS, SLOPES[1:]]) / se
    assert abs(z.mean(0)).max() < 0.5
    assert 0.85 < z.std() < 1.2


def test_clear_clusters_give_the_textbook_figures_for_categories_and_missing_cells():
    gmm, x, z, y, _ = study(600, gap=30)
    labels, sex = gmm.predict(x), pd.Series(np.where(z > 0.3, "m", "f")).mask(np.arange(600) % 9 == 0)
    frame = pd.DataFrame({"y": np.where(np.arange(600) % 7, y, np.nan), "sex": sex, "same": 0.1})
    found, groups = class_means(gmm, x, frame), frame.groupby(labels)
    own = found[found.outcome == "y"]
    assert_allclose(own["mean"], groups.y.mean())
    assert_allclose(own.se, groups.y.sem(), rtol=0.15)
    precision = groups.y.sem() ** -2
    wald = precision @ (groups.y.mean() - np.average(groups.y.mean(), weights=precision)) ** 2
    assert (own.statistic[0], own.df[0]) == (pytest.approx(wald, rel=0.25), 2)
    counts = pd.crosstab(labels, sex)
    assert_allclose(found[found.level == "m"]["mean"], counts.m / counts.sum(axis=1))
    assert found[found.outcome == "same"].p_value.isna().all()

    odds = class_predictors(gmm, x, frame[["sex"]], n_refits=600).query("covariate == 'sex = m'")
    assert_allclose(
        odds.odds_ratio, [stats.contingency.odds_ratio(counts.loc[[0, k]], kind="sample").statistic for k in (1, 2)]
    )
    assert_allclose(odds.se, [(1 / counts.loc[[0, k]]).to_numpy().sum() ** 0.5 for k in (1, 2)], rtol=0.15)
    assert np.isinf(class_predictors(gmm, x, labels == 2, n_refits=3).se[3])


def test_frequencies_are_repeated_rows():
    gmm, x, z, _, _ = study(300)
    times = np.arange(300) % 3
    for relate, name in (class_means, "mean"), (class_predictors, "coefficient"):
        want = relate(gmm, x.repeat(times, 0), z.repeat(times), n_refits=3)[name]
        assert_allclose(relate(gmm, x, z, sample_weight=times, n_refits=3)[name], want, atol=1e-7)


def test_bad_input():
    gmm, x, z, _, _ = study(200)
    for table, message in [
        (z[1:], "a row for each"),
        (np.c_[z, 2 * z], "'column 1' is constant or a combination"),
        (z.astype(str), "too many for categories"),
        (np.where(z > 0, np.inf, z), "infinity"),
        (["a"] * 200, "one value"),
    ]:
        with pytest.raises(ValueError, match=message):
            class_predictors(gmm, x, table)
    with pytest.raises(ValueError, match="is no cluster"):
        class_predictors(gmm, x, z, reference=3)
    with pytest.raises(ValueError, match="one cluster"):
        class_means(fit_select(x, 1, "EII"), x, z)
    with pytest.raises(ValueError, match="no value in some cluster"):
        class_means(gmm, x, np.where(gmm.predict(x), z, np.nan), n_refits=3)


@pytest.mark.parametrize("relate", [class_means, class_predictors])
def test_no_data_codes_and_reordered_rows_are_not_taken_at_face_value(relate):
    gmm, x, z, _, _ = study(200)
    coded = np.where(np.arange(200) % 9, z, -9999)
    want = relate(gmm, x, np.where(coded == -9999, np.nan, z), n_refits=3)
    pd.testing.assert_frame_equal(relate(gmm, x, coded, n_refits=3, missing=-9999), want)
    knowing = fit_select(x, init=gmm, missing=-9999)
    assert_allclose(relate(knowing, x, coded, n_refits=3)["upper"], want["upper"], rtol=0.05)
    with pytest.raises(ValueError, match="pass missing=-9999"):
        relate(gmm, x, coded)
    with pytest.raises(ValueError, match="another order"):
        relate(gmm, pd.DataFrame(x), pd.Series(z)[::-1])
