import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2, norm

from torchgmm import GaussianMixture, fit_select, merge_components, metrics, plot


def axes():
    return FigureCanvasAgg(Figure((6.4, 4.4), layout="constrained")).figure.add_subplot()


def texts(figure):
    """The boxes of all that is written, after layout."""
    figure.draw_without_rendering()
    written = list(figure.legends)
    for ax in figure.axes:
        written += [ax.xaxis.label, ax.yaxis.label, ax._right_title, ax.get_legend()]
        for axis in (ax.xaxis, ax.yaxis):
            written += [axis.offsetText, *(t.label1 for t in axis._update_ticks() if not t.label1.get_rotation())]
    boxes = [(item, item.get_window_extent()) for item in written if item is not None and item.get_visible()]
    return [(item, box) for item, box in boxes if box.width and box.height and getattr(item, "_text", True)]


@pytest.mark.parametrize(("d", "k"), [(1, 1), (1, 20), (2, 20), (5, 1), (5, 20), (384, 20)])
def test_no_text_overlaps_or_is_cut_off(fitted, d, k):
    result, x, _ = fitted(d, k)
    hierarchy = merge_components(result, x)
    panels = [
        *(draw(result, x, ax=axes()) for draw in (plot.uncertainty, plot.density, plot.silhouette)),
        *(draw(result, ax=axes()) for draw in (plot.criterion, plot.profiles)),
        plot.entropy(hierarchy, ax=axes()),
        plot.merged(hierarchy, x, ax=axes()),
    ]
    for figure in [*(ax.figure for ax in panels), plot.pairs(result, x)]:
        boxes = texts(figure)
        assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for _, box in boxes)
        assert not [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)]
    pyplot.close(figure)


@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"models": "VVI"}, {"models": "AkjBkQkD", "dims": 2}])
def test_dots_are_the_rows_and_ellipses_hold_95_percent(fitted, options):
    _, x, groups = fitted(5, 3)
    x = ((x - 50) / x.std() * [1, 2, 3, 4, 5] + 7).assign(constant=1.0).iloc[:, ::-1]
    gmm = fit_select(x, init=groups, **{"models": "VVV"} | options).best
    ax, pair = plot.clusters(gmm, x, ["income", 1], ax=axes()), [gmm.columns.index(name) for name in ("income", "age")]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("income", "age")
    for cluster, (dots, outline) in enumerate(zip(ax.collections, ax.lines, strict=True)):
        assert_allclose(dots.get_offsets(), x[["income", "age"]][gmm.predict(x) == cluster])
        offset = outline.get_xydata() - gmm.means[cluster, pair].numpy()
        precision = np.linalg.inv(gmm.covariances[cluster][pair][:, pair].numpy())
        assert_allclose((offset @ precision * offset).sum(1), chi2.ppf(0.95, 2))


def test_the_density_curve_is_the_marginal(fitted):
    result, x, _ = fitted(5, 3)
    gmm = result.best
    places, heights = plot.density(gmm, x, "income", ax=axes()).lines[-1].get_data()
    want = norm(gmm.means[:, 2], gmm.covariances[:, 2, 2].sqrt()).pdf(places[:, None]) @ gmm.weights.numpy()
    assert_allclose(heights, want, atol=1e-20)


def test_density_regions_hold_their_share():
    gmm = GaussianMixture.from_parameters([1.0], [[0.0, 0.0]], [np.eye(2)])
    bands = plot.density(gmm, gmm.sample(50, seed=0)[0], ax=axes()).collections[0]
    assert_allclose(1 - 2 * np.pi * bands.levels[:-1], [0.99, 0.95, 0.75, 0.5, 0.25], atol=0.01)


def test_the_projection_finds_clusters_behind_loud_noise():
    rng = np.random.default_rng(0)
    groups = np.arange(600) % 2
    x = rng.normal(size=(600, 30)) + 20 * rng.normal(size=(600, 1))
    x[:, 0] += 10 * groups
    x *= np.logspace(-3, 3, 30)
    ax = plot.clusters(GaussianMixture.from_labels(x, groups, "EEE"), x, ax=axes())
    points = [np.asarray(dots.get_offsets()) for dots in ax.collections]
    assert [len(own) for own in points] == [300, 300]
    assert sorted(np.mean(own[:, 0] > 0) for own in points) == [0, 1]
    pooled = np.cov(np.concatenate([own - own.mean(0) for own in points]).T, bias=True)
    for own, line in zip(points, ax.lines, strict=True):
        outline = line.get_xydata()[1:]  # even steps around the ellipse, whose ends coincide
        assert_allclose(outline.mean(0), own.mean(0), atol=1e-8)
        assert_allclose(2 * np.cov(outline.T, bias=True) / chi2.ppf(0.95, 2), pooled, atol=1e-8)


def test_profiles_and_criterion_draw_the_figures(fitted):
    result, x, groups = fitted(5, 3)
    z = ((x - x.mean()) / x.std(ddof=0)).groupby(groups).mean()
    lines = plot.profiles(GaussianMixture.from_labels(x, groups), ax=axes()).lines[1:]
    assert_allclose([line.get_ydata() for line in lines], z, atol=1e-9)
    drawn = {line.get_label(): line.get_ydata()[0] for line in plot.criterion(result, "icl", ax=axes()).lines[:-1]}
    assert drawn == {row["model"]: row["icl"] for row in result.rows}


def test_profiles_on_the_columns_own_scales_with_intervals_and_shares(fitted):
    _, x, groups = fitted(2, 3)
    gmm = GaussianMixture.from_labels(x, groups)
    refits = metrics.stability(gmm, x, 10)
    ax = plot.profiles(gmm, standardize=False, intervals=refits, level=0.8, ax=axes())
    assert_allclose([line.get_ydata() for line in ax.lines], x.groupby(groups).mean())
    bars = np.array([bar.get_segments() for bar in ax.collections])[..., 1]
    assert_allclose(bars.transpose(2, 0, 1), refits.interval("means", 0.8))
    assert [text.get_text() for text in ax.get_legend().texts] == ["0 (33%)", "1 (33%)", "2 (33%)"]
    with pytest.raises(ValueError, match="stability returns"):
        plot.profiles(gmm, intervals=True, ax=axes())


def test_a_cluster_keeps_its_colour_and_no_two_look_alike(fitted):
    result, x, _ = fitted(2, 3)
    colours = [
        [dots.get_facecolor()[0] for dots in plot.clusters(result, x, ax=axes()).collections],
        [dots.get_facecolor()[0] for dots in plot.uncertainty(result, x, ax=axes()).collections],
        [line.get_color() for line in plot.profiles(result, ax=axes()).lines[1:]],
        [band.get_facecolor() for band in plot.silhouette(result, x, ax=axes()).patches],
    ]
    assert len({tuple(map(to_hex, row)) for row in colours}) == 1
    lines = plot.profiles(GaussianMixture(60, 2), ax=axes()).lines[1:]
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 60


def test_large_data_is_thinned_alike_from_a_tensor_and_a_stream(fitted):
    gmm = fitted(2, 3)[0].best
    x = gmm.sample(20_000, seed=0)[0]
    table, stream = (plot.clusters(gmm, rows, ax=axes()) for rows in (x.requires_grad_(), list(torch.split(x, 999))))
    assert sum(len(dots.get_offsets()) for dots in table.collections) == 3000
    assert table.get_title("right") == "3,000 of 20,000 rows"
    assert_array_equal(table.collections[0].get_offsets(), stream.collections[0].get_offsets())


def test_bad_input(fitted):
    result, x, _ = fitted(5, 3)
    for columns, message in [
        ("height", "Choose among"),
        ([0, 1, 2], "at most 2"),
        ([0, 0], "repeats"),
        (9, "column 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.clusters(result, x, columns)
    with pytest.raises(ValueError, match="ELBO"):
        plot.criterion(result, "elbo")


def test_global_state_is_left_alone():
    code = """
import sys, matplotlib, numpy as np, torch, torchgmm
x = np.random.default_rng(0).normal(size=(60, 3)) + 9 * (np.arange(60) % 2)[:, None]
result = torchgmm.fit_select(x, 2, "EII")
matplotlib.use("agg")
state = lambda: (dict(matplotlib.rcParams), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
before = state()
torchgmm.plot.report(result, x)
assert "matplotlib.pyplot" not in sys.modules
assert torchgmm.plot.clusters(result, x).figure.number == 1
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
