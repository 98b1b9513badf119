"""`fit_select`: checks, then the search, then the result."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from torchgmm import request, summary
from torchgmm.bayes import checks
from torchgmm.bayes.prior import Prior, checked_prior
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FAMILIES, WIDE, Model, ModelSpec, named_models, resolve_models
from torchgmm.data.prepare import make_source
from torchgmm.data.ranks import Ranks
from torchgmm.data.source import Source
from torchgmm.families.base import Family, OwnModel
from torchgmm.families.gaussian.dims import Dims, rule_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import checked_reg_covar
from torchgmm.given import GivenStart
from torchgmm.known import KnownLabels
from torchgmm.mixed import Columns
from torchgmm.mixing.base import Mixing
from torchgmm.nn import GaussianMixture
from torchgmm.progress import progress_bar
from torchgmm.result import Result
from torchgmm.search.grid import Start, fit_grid
from torchgmm.search.growth import Table, fill
from torchgmm.search.options import Options
from torchgmm.search.rivals import rival_results
from torchgmm.search.starts import INITS
from torchgmm.search.trust import grant_trust
from torchgmm.search.variants import fit_variants
from torchgmm.search.wide.default import fill_wide, wide_grid
from torchgmm.search.wide.sizes import resized


def _outline(init: Any) -> Any:
    """What the ranks' starts must have in common to be accepted or refused alike."""
    if isinstance(init, GaussianMixture):
        return init.fit_spec, init.transform.width
    return init if isinstance(init, str) else hasattr(init, "__len__")


def fit_select(
    x: Any,
    n_components: int | Iterable[int] | None = None,
    models: str | Iterable[str] | Family = "auto",
    method: str = "em",
    *,
    criterion: str | None = None,
    init: Any = "search",
    labels: Any = None,
    column_types: str | Mapping[Any, str] | None = None,
    sample_weight: Any = None,
    weight_type: str = "auto",
    missing: float | Iterable[float] | None = None,
    dims: Dims | None = None,
    equal_weights: bool = False,
    standardize: bool = False,
    reduce: int | float | None = None,
    reg_covar: float | str = "auto",
    prior: Prior | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    process_group: Any = None,
    progress: bool | None = None,
) -> Result:
    """Fit a Gaussian mixture for every model and number of components, and choose among them.

    Args:
        x: Rows (n, d) or one column (n,): a tensor, array, memmap, DataFrame or Series, or a re-iterable of batches.
            NaN is a missing cell.
        n_components: One K or several. The default is 1 to 9, and then up to 2,000 for as long as the further clusters
            are distinct. With models="all", "map" or "vi" it stops at 9.
        models: Names such as "VVV", or families: "spherical", "diagonal", "ellipsoidal", "subspace", "all".
            Suffixes, as in "VVV+t", take logs of skewed columns (+log), allow heavy tails (+t) or scattered outliers
            (+noise); "log", "t" and "noise" are the 14 models with that suffix. "all" is mclust's search.
            "auto" is all 14 for up to 50 columns, and, unless `init` is given, suffixed rivals to their winner.
            Beyond 50 it is round, diagonal and subspace models, and the silhouette has a say in K if their clusters
            are far from Gaussian (see docs/models.md).
            Discrete columns go beside any of these; with no others, the models are "LCA" and its rival "trait".
            Or your own `Family` of components (see docs/architecture.md).
        method: "em" (the exact MLE), "cem" (classification EM), or, with Pyro, "map" or "vi".
        criterion: "bic", "icl" or "aic" (lower is better), or "elbo", the default under "vi" (higher is better).
        init: "search" tries many starts for each cell. "hierarchical", "kmeans++" and "random" try one. Labels (n,) or
            a GaussianMixture give the start, and with it K. A classifier keeps its classes, in their order.
        labels: The class of some or all rows; None, NaN, and -1 among whole numbers from 0 mean unknown. For a stream,
            they may be the index or key of each batch's labels. Components follow the sorted classes, and any more
            are new classes, which by default are kept only where labelled rows avoid them (see docs/labels.md).
        column_types: "continuous", "nominal" or "ordinal" for all columns, or a dict for some. Of the rest, text,
            booleans and categories are discrete, and under models="auto" so are numbers with two values, or whole
            numbers with at most 10 (see docs/latent-classes.md).
        sample_weight: A weight for each row. For a stream, the index or key of each batch's weights.
        weight_type: "frequency" (2 is the row twice, and n is the sum) or "sampling" (only the ratios count, and n is
            Kish's effective sample size). "auto" takes whole numbers for frequencies, and others for sampling weights.
        missing: No-data codes, such as -9999, to read as missing cells, here and in all that the fitted mixtures score.
            By default a value that seems to be one is an error; () says that there are none.
        dims: The subspace size of subspace models: an int, one per component, "scree" or "bic". The default is 5,
            or the sizes of a subspace mixture given as `init`.
        equal_weights: Hold every mixing proportion at 1/K.
        standardize: Fit on z-scores. Parameters and densities are still reported in the original units.
        reduce: Fit on principal components: this many, or enough for this fraction of the variance.
        reg_covar: "auto" gives the exact MLE wherever it exists. A fit that collapses or sits on tied values gets a
            floor instead, and the status "regularized". A number is added to every variance, as in scikit-learn.
            With 0, nothing is floored, and a cell that collapses has no fit.
        prior: A `torchgmm.Prior`, for "map" and "vi".
        tol: Stop every cell when it has less than this many nats left to gain; 0 runs exactly `max_iter` iterations.
            By default the leaders run to 0.0003 nats, and other cells more loosely the further they trail.
            Under "map" it is the log posterior that gains, and under "vi" the ELBO (see docs/bayes.md).
        max_iter: The most iterations for one fit; under "map" and "vi", the most steps of SVI.
        seed: The same seed gives the same result. No global random state is used.
        device: Where the fit runs: by default a tensor's own device, and otherwise the GPU if there is one and the job
            is big enough. Results go back to where `x` was.
        process_group: A torch.distributed group. `x` is then this rank's shard, and every rank gets the same result.
        progress: Whether to draw a progress bar; by default, only for a long run on a terminal.

    Returns:
        A `Result`, with the chosen mixture as `best`, each row's cluster as `labels`, and every fit in `table`.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> result = torchgmm.fit_select(load_iris().data, models="all")
        >>> result.best.model, result.best.n_components, result.sizes
        ('VEV', 2, [100, 50])
    """
    ranks = Ranks(process_group)
    with ranks.together():
        method = request.one_of("method", method, request.METHODS)
        criterion = request.checked_criterion(criterion, method)
        max_iter, seed = request.checked_max_iter(tol, max_iter), request.checked_seed(seed)
        ridge = checked_reg_covar(reg_covar)
        request.check_switches(equal_weights=equal_weights, standardize=standardize)
        ks, rule = request.checked_components(n_components), rule_of(dims)
        gaussian_only = {
            f"method={method!r}": method in ("map", "vi"),
            "labels=": labels is not None,
            "A mixture as init": isinstance(init, torch.nn.Module),
        }
        columns = Columns(models, column_types, gaussian_only)
        models = columns.models
        family = models if isinstance(models, Family) else Gaussian(ridge)
        asked: list[Model] | None = [OwnModel.of(models)] if isinstance(models, Family) else named_models(models)
        if own_family := family is models:
            request.check_own_family(family, method, init, standardize, reduce, dims, ridge)
        if labels is not None:
            request.check_labels(method, own_family)
        if isinstance(init, str):
            init = request.one_of("init", init, INITS)
        if prior is not None and method in ("em", "cem"):
            raise ValueError(f'method={method!r} uses no prior. Use method="map" or "vi", or drop prior.')
        prior, bayesian = checked_prior(prior), method in ("map", "vi")
        if bayesian:
            checks.check_method(method, prior)
        bayesian = bayesian and not prior.is_flat  # under which the mode is EM's fit
    ranks.check_same(
        n_components=ks,
        models=asked and {model.name for model in asked},
        method=method,
        criterion=criterion,
        init=_outline(init),
        labels=labels is None,
        column_types=(columns.given, columns.item_models),
        dims=(rule, dims is None),
        equal_weights=equal_weights,
        reg_covar=ridge,
        prior=prior,
        tol=tol,
        max_iter=max_iter,
    )

    def cope_with_any_column(width: int) -> bool:
        return width > WIDE if asked is None else all(m.kind == "subspace" or m.name in ("EII", "VII") for m in asked)

    source = make_source(
        x,
        sample_weight=sample_weight,
        weight_type=weight_type,
        missing=missing,
        standardize=standardize,
        reduce=reduce,
        keep_columns=cope_with_any_column,
        drop_wild_rows=True,
        raw=own_family,
        types=None if own_family else columns.reading(asked is None and reduce is None and dims is None),
        seed=seed,
        device=device,
        process_group=process_group,
        work=sum(ks or range(10)) * (len(asked) if asked else 14),
    )
    if source.has_missing and not family.takes_missing_cells:
        raise ValueError(f"x has missing cells, which {family.name} does not take. Drop those rows, or fill them in.")
    options = Options(family, criterion, method == "cem", Mixing(equal_weights), tol, max_iter, seed, float(ridge != 0))
    if columns.are_mixed(source):
        with progress_bar(progress) as tick:
            cells, notes = columns.fit(x, source, asked, ks, init, dims, replace(options, tick=tick))
        grant_trust(cells, criterion, source.n, source.d, equal_weights)
        notes = source.notes + notes
        result = Result.of(cells, x, source, method, criterion, equal_weights, notes, attrgetter("predict"))
        result.weight_type = weight_type
        return result
    start = init if isinstance(init, str) else GivenStart(init, x, source)
    known = None if labels is None else KnownLabels(labels, x, source, start)
    with ranks.together():
        chosen = asked if asked and own_family else resolve_models(asked, source.d)
        if isinstance(start, GivenStart):
            ks, dims = start.components(ks), start.dims(dims, chosen)
        grid = request.grid(source, chosen, known.components(ks, dims) if known else ks, dims)
        if bayesian:
            checks.check_models([cell.model for cell in grid])
            if method == "vi":
                checks.check_width(grid, source.d, equal_weights)
            checks.check_memory(grid, source)
        request.check_memory(source, grid)
    ranks.check_same(dims=[cell.dims for cell in grid])
    growing = len(grid) > len(chosen) and ks is None and set(asked or ()) != set(FAMILIES["all"])
    notes, refine = list(source.notes), partial(resized, rule=rule) if rule else None

    def fit(source: Source, specs: list[ModelSpec], start: Start) -> list[FitResult]:
        logs = start.log_columns(source) if isinstance(start, GivenStart) else None
        return fit_variants(
            source, specs, options, lambda rows, some, own: fit_grid(rows, some, start, own, refine), logs
        )

    with progress_bar(progress) as tick:
        options = replace(options, compared=len(grid) > 1, tick=tick)
        wide_default = asked is None and source.d > WIDE
        with_rivals = asked is None and start == "search" and source.d <= WIDE
        table = Table(source, options, start, partial(request.grid, source, dims=dims), fit)
        if bayesian:
            from torchgmm.bayes.grid import fit_bayes_cells

            cells, optima = fit_bayes_cells(source, grid, start, options, prior, method == "vi", with_rivals)
        elif known:
            grid = wide_grid(source, grid, labelled=True) if wide_default else grid
            cells = known.cells(grid, options, refine, with_rivals)
        else:
            if wide_default:
                notes += fill_wide(table, grid, growing, checked=dims is None)
            else:
                fill(table, grid, growing)
            source, cells = table.source, table.cells
            if with_rivals:
                cells += rival_results(source, cells, options)
    if isinstance(start, GivenStart) and not known:
        cells = [replace(cell, classes=start.classes) for cell in cells]
    grant_trust(cells, criterion, source.n, source.d, equal_weights)
    notes, labeller = (notes + known.notes(), known.labeller) if known else (notes, attrgetter("predict"))
    result = Result.of(cells, x, source, method, criterion, equal_weights, notes, labeller)
    result.weight_type = weight_type
    if bayesian:
        result.notes += summary.pull_of_prior(result, optima)
    return result
