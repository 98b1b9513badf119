"""The bootstrap and the three-step estimates on tables with discrete columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.assess.test_stability import resamples
from tests.items.cases import TYPES, customers, likert, one_scale
from torchgmm import fit_select, metrics, plot


@pytest.mark.parametrize("case", ["ordinal", "nominal", "VVI", "EEE+log", "VVV+t"])
def test_a_refit_is_the_fit_to_its_resample(case):
    if case in ("ordinal", "nominal"):
        (x, labels), options = likert(), {"models": "LCA", "column_types": case}
    else:
        (x, labels), options = customers(holes=0.05), {"models": case, "column_types": TYPES}
    result = fit_select(x, init=labels, **options)
    refits = metrics.stability(result, x, 2)
    alone = fit_select(x, init=result.labels, sample_weight=resamples(len(x), 2)[0], **options).best
    order = pd.crosstab(result.labels, alone.predict(x)).idxmax(axis=1).tolist()
    want = np.concatenate(list(alone.probabilities.values()), 1)[order]
    assert_allclose(refits.draws("probabilities")[0], want, atol=0.01)
    if alone.continuous is not None:
        assert_allclose(refits.draws("means")[0], alone.means[order], rtol=0.01)


def test_clear_classes_have_binomial_standard_errors():
    rng = np.random.default_rng(0)
    sure = np.where(np.arange(300) < 200, "yes", "no")
    x = pd.DataFrame({"a": sure, "b": sure, "c": sure, "tea": np.where(rng.random(300) < 0.3, "yes", "no")})
    refits = metrics.stability(fit_select(x, 2, "LCA"), x, 400, restarts=1)
    found, share = refits.summary().query("column == 'tea = yes'"), (x.tea == "yes").groupby(sure).mean()[::-1]
    assert_allclose(found.estimate, share)
    assert_allclose(found.se, np.sqrt(share * (1 - share) / [200, 100]), rtol=0.15)


def test_the_report_has_their_standard_errors():
    x, labels = customers()
    result = fit_select(x, models="VVI", init=labels, column_types=TYPES)
    page, found = plot.report(result, x, n_refits=10), metrics.stability(result, x, 10).summary().set_index("column")
    for column, digits in ("plan = pro", 3), ("age", 2):
        row = found.loc[column].iloc[0]
        assert f"<td>{row.estimate:.{digits}f} ({row.se:.{digits}f})</td>" in page


def test_class_means_are_unbiased_for_latent_classes():
    rng = np.random.default_rng(0)
    classes = (rng.random(20_000) < 0.35).astype(int)
    x, y = rng.random((20_000, 5)) < 0.25 + 0.5 * classes[:, None], classes + rng.normal(size=20_000)
    result = fit_select(x, models="LCA", init=classes)
    assert_allclose(metrics.class_means(result, x, y, n_refits=3)["mean"], [0, 1], atol=0.04)
    assert np.ptp(pd.Series(y).groupby(result.labels).mean()) < 0.85


def test_a_trait_is_refused():
    x = one_scale(100, 3)[0]
    with pytest.raises(ValueError, match="no clusters to resample"):
        metrics.stability(fit_select(x, 1, "trait"), x)
