"""The same EM run in each library. These functions run in the workers, and import only the library that they time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workers import OURS_WITH_KERNELS, RELEASE, timed
from benchmarks.workloads import MODELS, Problem, simulate

SHORT, LONG = 1, 3  # iterations; the answers are compared after the long run
_SCORED = 2000  # rows

Score = Callable[[], Any]  # the log densities of the first rows
Run = Callable[[int], Callable[[], Score]]  # given a number of iterations, the call to time


def _torchgmm(p: Problem, model: str, device: str) -> Run:
    import torch

    from torchgmm import fit_select

    x = torch.as_tensor(p.x, device=device)

    def fit(iterations: int) -> Score:
        # The first M-step turns the labels into the parameters that the peers are given.
        best = fit_select(x, models=model, init=p.labels, tol=0, max_iter=iterations + 1).best
        return lambda: best.log_prob(x[:_SCORED])

    return lambda iterations: lambda: fit(iterations)


def _scikit_learn(p: Problem, model: str, device: str) -> Run:
    from sklearn.mixture import GaussianMixture

    kind, precisions = ("diag", 1 / p.covariances) if model == "VVI" else ("full", np.linalg.inv(p.covariances))
    start = {"weights_init": p.weights / p.weights.sum(), "means_init": p.means, "precisions_init": precisions}

    def fit(iterations: int) -> Score:
        gmm = GaussianMixture(len(p.means), covariance_type=kind, tol=0, reg_covar=0, max_iter=iterations, **start)
        gmm.fit(p.x)
        return lambda: gmm.score_samples(p.x[:_SCORED])

    return lambda iterations: lambda: fit(iterations)


def _pomegranate(p: Problem, model: str, device: str) -> Run:
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    x, kind = torch.as_tensor(p.x, device=device), "diag" if model == "VVI" else "full"

    def fit(iterations: int) -> Score:
        parts = [
            Normal(torch.tensor(mean), torch.tensor(covariance), kind, check_data=False)
            for mean, covariance in zip(p.means, p.covariances, strict=True)
        ]
        gmm = GeneralMixtureModel(parts, torch.tensor(p.weights), max_iter=iterations, tol=-np.inf, check_data=False)
        gmm.to(device, x.dtype).fit(x).priors.sum().item()  # waits for the GPU
        return lambda: gmm.log_probability(x[:_SCORED])

    return lambda iterations: lambda: fit(iterations)


def _tgmm(p: Problem, model: str, device: str) -> Run:
    import torch
    from tgmm import GaussianMixture

    x, weights, means, covariances = (torch.as_tensor(a, device=device) for a in (p.x, *p[2:]))
    start = {"init_weights": weights, "init_means": means, "init_covariances": covariances if model == "VVV" else "eye"}

    def fit(iterations: int) -> Score:
        gmm = GaussianMixture(len(means), x.shape[1], model, iterations, reg_covar=0.0, device=device, **start)
        gmm._check_convergence = lambda *_: False  # it refuses tol=0, and must not stop early
        gmm.fit(x)
        return lambda: gmm.score_samples(x[:_SCORED])

    return lambda iterations: lambda: fit(iterations)


def _gmmx(p: Problem, model: str, device: str) -> Run:
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    x, weights, means, covariances = jax.device_put((p.x, *p[2:]), jax.devices(device.partition(":")[0])[0])
    start = GaussianMixtureModelJax.from_squeezed(means, covariances, weights)

    def compiled(iterations: int) -> Callable[[], Score]:
        fitter = EMFitter(max_iter=iterations, tol=-1.0, reg_covar=0.0)
        program = jax.jit(lambda x, start: fitter.fit(x, start).gmm).lower(x, start).compile()

        def fit() -> Score:
            gmm = jax.block_until_ready(program(x, start))
            return lambda: gmm.score_samples(x[:_SCORED])

        return fit

    return compiled


_LIBRARIES = {
    "torchgmm": _torchgmm,
    "scikit-learn": _scikit_learn,
    "pomegranate": _pomegranate,
    "tgmm": _tgmm,
    "gmmx": _gmmx,
}
_LIBRARIES |= dict.fromkeys((OURS_WITH_KERNELS, RELEASE), _torchgmm)
_warmed: set[str] = set()


class Timing(NamedTuple):
    seconds: float  # per iteration
    score: float  # mean log density after LONG iterations


def _difference(run: Run, warm_up: bool, budget: float = 0.6) -> tuple[float, Any]:
    """Seconds per iteration, from two runs of different lengths; and the answer of the run of LONG."""
    if warm_up:
        run(SHORT)()
    short, _ = timed(run(SHORT), budget)
    long, answer = timed(run(LONG), budget)
    step = (long - short) / (LONG - SHORT)
    if long - short < max(budget / 2, short / 2):  # too small a difference to trust
        extra = int(np.clip(max(budget, short) / max(step, 1e-9), 4, 40 if short > budget else 100))
        step = (timed(run(SHORT + extra), 2 * budget)[0] - short) / extra
    return step, answer


def warm(name: str, device: str) -> None:
    """Import the library and pay its first-call costs."""
    if name not in _warmed:
        _LIBRARIES[name](Problem.of(*simulate(500, 4, 2, dtype="float32")), "VVV", device)(2)()()
        _warmed.add(name)


def one_fit(name: str, path: Path, model: str, device: str) -> Timing:
    run = _LIBRARIES[name](Problem.load(path), model, device)
    seconds, score = _difference(run, warm_up=device != "cpu" or name.startswith("torchgmm"))
    return Timing(seconds, float(score().mean()))


def whole_grid(name: str, path: Path, device: str) -> Timing:
    """All 126 fits. tgmm runs the 14 models at the mean K of 5, which is a ninth of the work. The score is of VVV."""
    import torch

    p = Problem.load(path)
    if name == "tgmm":
        timings = [_difference(_tgmm(p, model, device), device != "cpu", budget=0.05) for model in MODELS]
        return Timing(9 * sum(seconds for seconds, _ in timings), float(timings[-1][1]().mean()))
    from torchgmm import fit_select

    x = torch.as_tensor(p.x, device=device)
    seconds, _ = _difference(lambda steps: lambda: fit_select(x, init="kmeans++", tol=0, max_iter=steps + 1), True)
    return Timing(seconds, float(_torchgmm(p, "VVV", device)(LONG)()().mean()))
