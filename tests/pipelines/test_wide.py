import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from tests.pipelines.cases import X
from torchgmm import fit_select


def test_a_bare_call_finds_the_digits_in_their_pixels():
    x, digits = load_digits(return_X_y=True)
    result = fit_select(x)
    assert 9 <= result.best.n_components <= 20
    assert adjusted_rand_score(digits, result.labels) >= 0.70


def test_an_encoders_dead_output_is_left_out_and_named():
    x = np.c_[X, 1e-33 * np.random.default_rng(1).normal(size=len(X))].astype(np.float32)
    result = fit_select(x, 3, "VVI")
    assert list(result.left_out) == ["column 4"]
    assert result.table.bic[0] == pytest.approx(fit_select(x[:, :4], 3, "VVI").table.bic[0])
    assert fit_select(x, 3, "VVI", standardize=True).best.columns == [0, 1, 2, 3, 4]
