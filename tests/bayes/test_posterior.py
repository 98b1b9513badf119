"""What a posterior gives, against the closed forms that hold for well separated clusters."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import logsumexp, softmax

import torchgmm
from tests.oracles import clusters, log_joint

pyro = pytest.importorskip("pyro")

ROWS, LABELS = clusters(600, 2, 3, spread=12, seed=2)
X = pd.DataFrame(ROWS * [1, 100] + 50, columns=["a", "b"]).assign(constant=1.0)[["a", "constant", "b"]]


@pytest.fixture(scope="module")
def result():
    return torchgmm.fit_select(X, models=["VVV", "VVI", "VVE"], method="vi", init=LABELS, standardize=True)


def test_draws_are_in_the_mixtures_units_and_order(result):
    best = result["VVV"]
    draws, sizes = best.posterior.sample(4000, seed=0), best.weights * len(X)
    variances = best.covariances.diagonal(dim1=1, dim2=2)
    errors = {
        "weights": (best.weights * (1 - best.weights) / len(X)).sqrt(),
        "means": (variances / sizes[:, None]).sqrt(),
        "covariances": (
            (best.covariances**2 + variances[:, None] * variances[:, :, None]) / sizes[:, None, None]
        ).sqrt(),
    }
    for name, error in errors.items():
        assert ((draws[name].mean(0) - getattr(best, name)) / error).abs().max() < 0.25
        np.testing.assert_allclose(draws[name].std(0) / error, 1, atol=0.08)
    assert not torch.equal(best.posterior.sample(1)["means"], best.posterior.sample(1)["means"])


def test_draws_keep_the_models_constraints():
    best = torchgmm.fit_select(ROWS, models="EVE", method="vi", init=LABELS, equal_weights=True, max_iter=5).best
    draws = best.posterior.sample(5, seed=0)
    first, second, _ = draws["covariances"].unbind(1)
    torch.testing.assert_close(first @ second, second @ first)
    torch.testing.assert_close(first.det(), second.det())
    np.testing.assert_allclose(draws["weights"], 1 / 3)


@pytest.mark.parametrize(("model", "entries"), [("VVV", 3), ("VVI", 2)])
def test_the_summary_is_tidy(result, model, entries):
    table, draws = result[model].posterior.summary(level=0.8), result[model].posterior.sample(8000, seed=1)
    assert table["parameter"].value_counts().to_dict() == {"weight": 3, "mean": 6, "covariance": 3 * entries}
    for query, values in {
        "parameter == 'weight' and component == 2": draws["weights"][:, 2],
        "parameter == 'mean' and component == 1 and column == 'b'": draws["means"][:, 1, 1],
        "component == 2 and column == 'b' and other_column == 'b'": draws["covariances"][:, 2, 1, 1],
    }.items():
        want = [values.mean(), values.std(), *np.quantile(values, [0.1, 0.9])]
        found = table.query(query)[["mean", "sd", "lower", "upper"]].to_numpy()
        np.testing.assert_allclose(found, [want], atol=0.1 * float(values.std()))
    with pytest.raises(ValueError, match="level="):
        result.best.posterior.summary(90)


def test_predictions_average_over_draws():
    x, labels = clusters(30, 2, 2, spread=4)
    best = torchgmm.fit_select(x, models="VVV", method="vi", init=labels, max_iter=10).best
    new = x[:20] + 0.5
    joint = np.array(
        [log_joint(*draw, new) for draw in zip(*best.posterior.sample(1500, seed=1).values(), strict=True)]
    )
    predictive = logsumexp(joint, (0, 2)) - np.log(len(joint))
    np.testing.assert_allclose(best.posterior.log_predictive(new, draws=4000), predictive, atol=0.05)
    np.testing.assert_allclose(best.posterior.predict_proba(new, draws=4000), softmax(joint, 2).mean(0), atol=0.03)
    assert abs(best.log_prob(new) - predictive).max() > 0.1
    assert best.posterior.log_predictive(torch.tensor([[torch.nan, 0.0]])).isfinite().all()


def test_a_posterior_travels_with_its_mixture(result, tmp_path):
    result.save(tmp_path / "result")
    loaded = torchgmm.load(tmp_path / "result")
    assert (loaded.rows, loaded.summary()) == (result.rows, result.summary())
    for model in ("VVV", "VVI", "VVE"):
        old, blank = result[model], torchgmm.GaussianMixture(3, 3, model).double()
        old.save(tmp_path / "mixture")
        assert blank.posterior is None
        blank.load_state_dict(old.state_dict())
        copies = copy.deepcopy(old), pickle.loads(pickle.dumps(old))
        for new in (loaded[model], torchgmm.load(tmp_path / "mixture"), blank, *copies):
            assert np.array_equal(new.log_prob(X), old.log_prob(X))
            assert np.array_equal(new.posterior.log_predictive(X, 8), old.posterior.log_predictive(X, 8))
            assert torch.equal(*(m.posterior.sample(3, seed=0)["covariances"] for m in (new, old)))
    blank.load_state_dict(torchgmm.GaussianMixture.from_labels(X, LABELS, "VVE").state_dict())
    assert blank.posterior is None


def test_a_file_holds_the_priors_settings_in_the_documented_order(tmp_path):
    prior = torchgmm.Prior(concentration=3, mean_sd=4, rate=0.5, shape_dof=6)
    torchgmm.fit_select(ROWS, 1, "EII", "vi", prior=prior, max_iter=1).best.save(tmp_path / "mixture")
    assert load_file(tmp_path / "mixture")["posterior.prior"].tolist() == [3, 4, 0.5, 6]


def test_pyro_users_get_the_same_model_and_guide(result):
    model, guide = result["VVV"].posterior.to_pyro(X)
    elbo = pyro.infer.Trace_ELBO(num_particles=400, vectorize_particles=True, max_plate_nesting=0)
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        assert -elbo.loss(model, guide) == pytest.approx(result.table.set_index("model")["elbo"]["VVV"], abs=0.15)
        nuts = pyro.infer.MCMC(pyro.infer.NUTS(model, adapt_mass_matrix=False), 20, 10, disable_progbar=True)
        nuts.run()
        means = pyro.infer.Predictive(model, nuts.get_samples(), return_sites=["means"])()["means"]
    error = result["VVV"].posterior.sample(500, seed=0)["means"].std(0)
    assert ((means.reshape(20, 3, 2).mean(0) - result["VVV"].means) / error).abs().max() < 1.5


def test_guides_share_pyros_store_and_may_come_from_inference_mode():
    with torch.inference_mode():
        fits = [torchgmm.fit_select(ROWS[:n], 2, "VVE", "vi", max_iter=5) for n in (30, 60)]
        programs = [fit.best.posterior.to_pyro(torch.tensor(ROWS[:n])) for fit, n in zip(fits, (30, 60), strict=True)]
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        for fit, (model, guide) in zip(fits, programs, strict=True):
            normal = pyro.poutine.trace(guide).get_trace().nodes["u"]["fn"]
            torch.testing.assert_close(normal.mean, fit.best.posterior.loc)
            assert np.isfinite(pyro.infer.Trace_ELBO().loss_and_grads(model, guide))
