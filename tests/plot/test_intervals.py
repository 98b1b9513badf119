import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from torchgmm import GaussianMixture, fit_select, plot


def test_components_are_paired_and_intervals_have_the_textbook_width(fitted):
    pytest.importorskip("pyro")
    _, x, groups = fitted(2, 3)
    vi = fit_select(x, models="EEI", method="vi", init=groups)
    em = GaussianMixture.from_labels(x, (vi.labels + 1) % 3, "EEI")
    weights, means = plot.em_beside_vi(em, vi, x.columns[1], 0.95, figure=Figure()).axes
    column = x.iloc[:, 1].groupby(vi.labels)
    assert_allclose([line.get_xdata()[0] for line in weights.lines[::2]], column.size() / len(x))
    assert_allclose([line.get_xdata()[0] for line in means.lines[::2]], column.mean())
    assert_allclose([np.ptp(line.get_xdata()) for line in means.lines[1::2]], 2 * 1.96 * column.sem(), rtol=0.25)

    with pytest.raises(ValueError, match="no posterior"):
        plot.em_beside_vi(vi, em)
    with pytest.raises(ValueError, match="same K"):
        plot.em_beside_vi(GaussianMixture.from_labels(x, groups > 0), vi)
