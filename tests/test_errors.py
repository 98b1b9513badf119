"""Each mistake gets a message that names its cause and its remedy."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.oracles import clusters
from torchgmm import fit_select

X, LABELS = clusters(60, 3, 2)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.empty((0, 3)), {}, r"(?i)no rows|empty"),
        (np.where(np.eye(60, 3) > 0, np.inf, X), {}, r"(?i)infinit"),
        (pd.DataFrame({"a": X[:, 0], "town": "Oslo"}), {"column_types": "continuous"}, r"town"),
        (X[:1], {}, r"(?i)one row|1 row"),
        (X, {"n_components": 61}, r"only 60 rows\. Ask for fewer"),
        (X, {"n_components": 0}, r"whole number from 1"),
        (X, {"n_components": 2.5}, r"whole number from 1"),
        (X, {"models": "VVX"}, r"Unknown model 'VVX'\. Use one of EII"),
        (X, {"models": "V"}, r"for one column.*VVV"),
        (X, {"method": "gibbs"}, r"Unknown method='gibbs'\. Use one of"),
        (X, {"criterion": "elbo"}, r'Use method="vi"'),
        (X, {"init": "best"}, r"Unknown init='best'\. Use one of"),
        (X, {"init": LABELS[:5]}, r"one label for each row"),
        (X, {"init": LABELS, "n_components": 3}, r"init has 2 components.*Leave n_components out"),
        (X, {"init": None}, r"init cannot be a NoneType\. Give one of"),
        (X, {"equal_weights": "no"}, r"True or False"),
        (X, {"models": "AkjBkQkD", "dims": []}, r"Give one size"),
        (X, {"tol": 0}, r"Give max_iter too"),
        (X, {"max_iter": torch.tensor(2.5)}, r"whole number"),
        (X, {"tol": -1}, r"number of nats"),
        (X, {"dims": 2}, r"dims is for subspace models"),
        (X, {"models": "AkjBkQkD", "dims": [1, 2]}, r"ends in Dk"),
        (X, {"dims": 5}, r"dims is for subspace models"),
        (X, {"sample_weight": np.full(60, 1 / 60), "weight_type": "frequency"}, r'sums to 1.*weight_type="sampling"'),
        (X, {"weight_type": "survey"}, r"Unknown weight_type='survey'\. Use"),
        (X, {"missing": "NA"}, r"not a no-data code\. Give a number"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        fit_select(x, **options)


def test_the_wrong_width_at_predict():
    with pytest.raises(ValueError, match=r"2 columns where 3 are expected\. Pass"):
        fit_select(X, 2, "EII").best.predict(X[:, :2])


def test_a_job_too_large_for_memory_is_refused_with_its_estimate():
    x = np.random.default_rng(0).standard_normal((10, 100_000))
    with pytest.raises(ValueError, match=r"need about [\d,]+ GB.*reduce="):
        fit_select(x, 1, "VVV")


def test_a_cell_that_was_not_fitted():
    with pytest.raises(KeyError, match=r"was not fitted\. See result.table"):
        fit_select(X, 2, "eii")["VVV"]
