"""The contract of the Gaussian E-step: cases at awkward sizes, and their answers from the plain torch reference."""

import math
from typing import NamedTuple

import torch
from torch.testing import assert_close

from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.core.tensors import each, join, take
from torchgmm.data.prepare import make_source
from torchgmm.em.accumulator import EStepInput
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.accumulators import CompleteRows, tiles_for
from torchgmm.families.gaussian.routes.choice import Route


class Case(NamedTuple):
    route: Route
    model: str
    d: int
    n: int = 257
    ks: tuple[int, ...] = (1, 3, 3, 2, 17)
    spread: float = 2.0  # how far the means lie from the origin; clusters overlap at 2
    copies: int = 1  # of the rows, for a large pass with a small reference

    def __str__(self):
        return f"{self.route.name}-{self.model}-{self.n}x{self.d}-{self.spread:g}"


SUBSPACE = "AkjBkQkD"
SHORTCUTS = (Route.LINEAR, "EEI"), (Route.LINEAR, "EEE"), (Route.SPHERICAL, "VII")
CASES = [
    *(Case(Route.FEATURES, "VVI", d) for d in (1, 3, 100)),
    *(Case(Route.FEATURES, "VVV", d) for d in (1, 2, 3, 4, 17)),
    Case(Route.FEATURES, "VVI", 100, 1023, (65,), spread=20),
    Case(Route.FEATURES, "VVI", 33, 1023, (65,)),
    Case(Route.FEATURES, "VVV", 17, 1025),
    Case(Route.FEATURES, "VVV", 64, ks=(2, 3)),
    *(Case(Route.ROTATED, "VVE", d) for d in (3, 17, 100)),
    *(Case(Route.WHITENED, "VVV", d) for d in (1, 3, 17, 100)),
    *(Case(Route.WHITENED, "VVI", d) for d in (1, 3, 17)),
    *(Case(Route.WHITENED, model, 17, spread=20) for model in ("VVI", "VVV")),
    Case(Route.WHITENED, "VVV", 100, 1601, (3, 5), spread=20),
    Case(Route.WHITENED, "VVV", 97, 1553, (4,)),
    *(Case(Route.SUBSPACE, SUBSPACE, d) for d in (3, 17, 100)),
    Case(Route.SUBSPACE, SUBSPACE, 100, 1023, spread=20),
    *(Case(Route.CENTRED, model, 17, 63) for model in ("VVI", "VVV", SUBSPACE)),
    *(Case(route, model, d) for route, model in SHORTCUTS for d in (3, 100)),
    *(Case(route, model, 5, ks=(17, 17, 20)) for route, model in SHORTCUTS),
    *(Case(route, model, 33, 1023, (65,), spread=20) for route, model in SHORTCUTS),
]
VARIANTS = ["plain", "weights", "fit weights", "hard", "labels", "no statistics", "NaN neighbour"]
# The linear route is never given fits with row weights of their own.
VARIED = [
    (case, variant) for case in CASES for variant in VARIANTS if (case.route, variant) != (Route.LINEAR, "fit weights")
]


def mixtures(case, generator):
    """A layout and its parameters. The j-th components of all fits lie close together."""
    model, d = MODELS[case.model], case.d

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    centres, parts = normal(max(case.ks), d) * case.spread / d**0.5, []
    for k in case.ks:
        p = Parameters(normal(k).softmax(0), centres[:k] + normal(k, d) / (4 * d**0.5), (normal(k, d) / d**0.5).exp())
        if not model.varies:
            p = p._replace(variance=p.variance[:1].expand(k, d))
        if model.shape == "I":
            p = p._replace(variance=p.variance[:, :1].expand(k, d))
        if model.kind != "diagonal":
            p = p._replace(axes=torch.linalg.qr(normal(k if model.orientation == "V" else 1, d, d))[0].expand(k, d, d))
        if model.kind == "subspace":
            q = min(5, d - 1)
            p = p._replace(variance=2 + normal(k, q).exp(), axes=p.axes[..., : q + 3], noise=(normal(k) / d).exp())
        parts.append(each(torch.Tensor.contiguous, p))
    x = centres[torch.randint(len(centres), (case.n,), generator=generator)] + normal(case.n, d)
    return [ModelSpec(model, k) for k in case.ks], join(parts), x


def expected(p, x, weight, hard, labels):
    """One fit's log-likelihood, classification log-likelihood, and each component's n_k, mean and scatter."""
    joint = reference.log_joint(p, x)
    own = joint.argmax(1) if labels is None else labels
    classification = weight @ joint.gather(1, own[:, None])[:, 0]
    if hard or labels is not None:
        total, r = classification, torch.nn.functional.one_hot(own, joint.shape[1]) * weight[:, None]
    else:
        total, r = weight @ joint.logsumexp(1), joint.softmax(1) * weight[:, None]
    n_k = r.sum(0)
    mean = r.T @ x / n_k.clamp_min(1e-300)[:, None]
    offset = x - mean[:, None]
    return total, classification, n_k, mean, (offset * r.T[:, :, None]).mT @ offset


def as_seen_on(route, n_k, mean, scatter):
    """A shortcut shares out what its models' M-step pools."""
    if route == Route.LINEAR:
        scatter = scatter.sum(0) * (n_k / n_k.sum())[:, None, None]
    if route == Route.SPHERICAL:
        scatter = torch.diag_embed(scatter.diagonal(dim1=1, dim2=2).mean(1, keepdim=True).expand_as(mean))
    return n_k, mean, scatter


def assert_statistics(found, p, n_k, mean, scatter, tolerance):
    def close(a, b):
        assert_close(a, b, rtol=tolerance, atol=tolerance * float(b.abs().max()))

    close(found.n_k, n_k)
    assert_close(found.mean * found.n_k[:, None], mean * n_k[:, None], rtol=0, atol=tolerance * float(n_k.max()))
    if p.axes is None:
        close(found.scatter, scatter.diagonal(dim1=1, dim2=2))
    elif p.noise is None:
        close(found.scatter, scatter)
    else:
        close(found.scatter @ (found.scatter.mT @ p.axes), scatter @ p.axes)
        close(found.trace, scatter.diagonal(dim1=1, dim2=2).sum(1))


def check(case, variant, dtype, device):
    generator = torch.Generator().manual_seed(case.d)
    fits, p, x = mixtures(case, generator)
    n, weight, options = case.n, None, {}
    if variant in ("weights", "fit weights", "labels"):
        weight = torch.rand(n, generator=generator, dtype=torch.float64).mul(4).sub(0.5).relu().to(device)
    if variant == "fit weights":
        options["weights"] = torch.randint(3, (len(fits), n), generator=generator).double().to(device)
    if variant == "labels":
        options["labels"] = torch.stack([torch.randint(k, (n,), generator=generator) for k in case.ks]).to(device)
    table = x.to(device).repeat(case.copies, 1)
    source = make_source(table, sample_weight=weight, weight_type="frequency", keep_columns=True)
    x, layout, p = source.rows().x[:n], Layout(fits, source.device), each(lambda field: field.to(device), p)
    broken = len(fits) // 2 if variant == "NaN neighbour" else None
    if broken is not None:
        p.variance[layout.bounds[broken + 1] - 1] = torch.nan
    job = EStepInput(layout, p, dtype, variant != "no statistics", variant == "hard", **options)

    accumulator = CompleteRows(source, job, case.route)
    for chunk in tiles_for(source, [accumulator]):
        accumulator.add(chunk)
    logs, statistics = accumulator.finish(source)
    own, whole = logs.cumsum(0) * math.log(2)

    assert (statistics is None) == (variant == "no statistics")
    single = dtype == torch.float32
    for f in range(len(fits)):
        if f == broken:
            assert whole[f].isnan()
            continue
        components = torch.arange(*layout.bounds[f : f + 2], device=device)
        rows = (x.new_full((n,), case.copies) if weight is None else weight) * (
            1 if job.weights is None else job.weights[f]
        )
        labels = None if job.labels is None else job.labels[f]
        total, classification, *moments = expected(take(p, components), x, rows, job.hard, labels)
        assert_close(whole[f], total, rtol=1e-6 if single else 1e-13, atol=0)
        assert_close(own[f], classification, rtol=1e-6 if single else 1e-13, atol=0)
        if statistics is not None:
            moments = as_seen_on(case.route, *moments)
            assert_statistics(take(statistics, components), take(p, components), *moments, 3e-5 if single else 1e-11)
