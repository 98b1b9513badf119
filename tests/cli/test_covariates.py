"""--covariates, for fit and predict."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.covariates.cases import answers, simulated
from torchgmm import fit_select


@pytest.fixture
def survey(tmp_path):
    _, z, truth = simulated(200, k=2)
    frame = pd.DataFrame(answers(truth), columns=list("uvwxyz")).join(z.round(1))
    frame["school"], frame.loc[3, "age"] = 1 + frame.index % 3, None
    frame.to_csv(tmp_path / "survey.csv", index=False)
    return frame


def test_fit_and_predict_agree_with_the_library(command, survey):
    line = "fit survey.csv --covariates age,Region,school --column-types school=nominal --components 2 --refits 3"
    found = command(f"{line} --fit-table --out run --json").json
    x, z = survey.iloc[:, :6], survey.iloc[:, 6:].astype({"school": "category"})
    expected = fit_select(x, 2, covariates=z).best
    for table in pd.DataFrame(found["coefficients"]), pd.read_csv("run/coefficients.csv"):
        pd.testing.assert_frame_equal(table, expected.coefficients)
    assert_allclose(pd.read_csv("run/assignments.csv")["log_density"], expected.log_prob(x, z))

    survey[:4].to_csv("same.csv", index=False)
    survey[:4].rename(columns={"age": "years"}).to_csv("new.csv", index=False)
    assert command("predict run new.csv").refused("--covariates ''")
    for name, flags, given in [
        ("same", [], z[:4]),
        ("new", ["--covariates=years,region,school"], z[:4]),
        ("new", ["--covariates="], None),
    ]:
        assert command(f"predict run {name}.csv --out new_clusters.csv", *flags).status == 0
        assert_allclose(pd.read_csv("new_clusters.csv")["probability_0"], expected.predict_proba(x[:4], given)[:, 0])


@pytest.mark.parametrize("flags", ["--method cem", "--equal-weights", "--predictors school", "--merge"])
def test_what_cannot_go_with_them_is_refused_by_its_flag(command, survey, flags):
    assert command(f"fit survey.csv --covariates age {flags}").refused(flags.split()[0])
