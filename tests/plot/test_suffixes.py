"""Plots of +t, +log and +noise models, against SciPy's distributions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.assess.test_suffixes import fitted
from tests.plot.test_plots import axes
from tests.plot.test_report import Page
from torchgmm import fit_select, plot

pytestmark = pytest.mark.filterwarnings("error")


def scale_matrices(gmm):
    axes, variances = gmm.orientation.numpy(), (gmm.volume[:, None] * gmm.shape).numpy()
    return axes * variances[:, None] @ axes.transpose(0, 2, 1)


@pytest.mark.parametrize("model", ["VVV+t", "EEI+log", "VVI+log+t"])
def test_outlines_hold_95_percent(model):
    result, x = fitted(model)
    gmm, ax = result.best, plot.clusters(result, x, ax=axes())
    want = 2 * stats.f.ppf(0.95, 2, float(gmm.dof)) if "+t" in model else stats.chi2.ppf(0.95, 2)
    for outline, location, matrix in zip(ax.lines, gmm.locations.numpy(), scale_matrices(gmm), strict=True):
        offset = (np.log if gmm.log_columns else np.asarray)(outline.get_xydata()) - location
        assert_allclose((offset @ np.linalg.inv(matrix) * offset).sum(1), want)
    assert_allclose(ax.collections[0].get_offsets(), x[result.labels == 0])


@pytest.mark.parametrize("model", ["VVV+t", "EEE+noise", "VVI+log+t"])
def test_the_density_curve_is_the_marginal(model):
    result, x = fitted(model)
    gmm, ax = result.best, plot.density(result, x, 0, ax=axes())
    places, heights = ax.lines[-1].get_data()
    assert ax.get_xscale() == ("log" if gmm.log_columns else "linear")
    places, sd = np.log(places) if gmm.log_columns else places, scale_matrices(gmm)[:, 0, 0] ** 0.5
    want = stats.t.pdf(places[:, None], float(gmm.dof), gmm.locations[:, 0], sd) @ gmm.weights.numpy()
    if share := float(gmm.noise_weight):
        places, heights, want = places[1:-1], heights[1:-1], want[1:-1]  # the ends lie on the box's faces
        want = (1 - share) * want + share * stats.uniform.pdf(places, x[:, 0].min(), np.ptp(x[:, 0]))
    assert_allclose(heights, want, rtol=1e-6)


def test_on_a_linear_axis_a_logged_column_is_log_normal():
    x = np.random.default_rng(0).lognormal(1, 0.4, 300)
    places, heights = plot.density(fit_select(x, 1, "E+log"), x, ax=axes()).lines[-1].get_data()
    assert_allclose(heights, stats.lognorm.pdf(places, np.log(x).std(), scale=np.exp(np.log(x).mean())))


def test_density_regions_hold_their_share_under_heavy_tails():
    result, x = fitted("VVV+t")
    levels = plot.density(result, x, ax=axes()).collections[0].levels[:-1]
    heights = np.exp(result.best.log_prob(result.best.sample(40_000, seed=0)[0].numpy()))
    assert_allclose((heights[:, None] > levels).mean(0), [0.99, 0.95, 0.75, 0.5, 0.25], atol=0.015)


def test_noise_is_drawn_apart():
    result, x = fitted("EEE+noise")
    ax = plot.clusters(result, x, ax=axes())
    assert_allclose(ax.collections[-1].get_offsets(), x[result.best.noise_probability(x) > 0.5])
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == len(x)
    assert ax.get_legend().texts[-1].get_text() == "noise"


def test_many_rivals_share_a_line():
    result = fit_select(fitted("VVV+t")[1], [2, 3], ["all", "t"], init="kmeans++", max_iter=5)
    lines = {line.get_label(): line.get_ydata() for line in plot.criterion(result, ax=axes()).lines[:-1]}
    assert len(lines) == 15
    assert_allclose(lines["best +t"], result.bic_table().filter(like="+t").min(axis=1))


def test_the_report_gives_medians_where_there_are_no_means():
    result, x = fitted("VVI+log+t")
    page = Page(plot.report(result, x, n_refits=5))
    assert {"column 0 (median)", "column 1 (median)"} <= set(page.texts)
    assert f"degrees of freedom: {float(result.best.dof):.2f} (" in page.text
    assert not [text for text in page.texts if text.startswith(("inf", "nan"))]
