"""`fit_select`: check the call, read the rows, fit the cells, and choose among them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchgmm import request, summary
from torchgmm.bayes.prior import Prior
from torchgmm.covariates import Covariates, add_errors
from torchgmm.data.prepare import make_source
from torchgmm.data.ranks import Ranks
from torchgmm.data.variables import check_same_order
from torchgmm.families.base import Family
from torchgmm.families.gaussian.dims import Dims
from torchgmm.fitting import fit_cells
from torchgmm.plan import checked_plan
from torchgmm.progress import progress_bar
from torchgmm.result import Result
from torchgmm.search.trust import grant_trust


def fit_select(
    x: Any,
    n_components: int | Iterable[int] | None = None,
    models: str | Iterable[str] | Family = "auto",
    method: str = "em",
    *,
    criterion: str | None = None,
    init: Any = "search",
    labels: Any = None,
    covariates: Any = None,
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
    """Fit a mixture for every model and number of components, and choose among them.

    Args:
        x: Rows (n, d) or one column (n,): a tensor, array, memmap, DataFrame or Series, or a re-iterable of batches.
            NaN is a missing cell.
        n_components: One K or several. The default is 1 to 9, and then up to 2,000 for as long as the further clusters
            are distinct. With models="all", `covariates`, "map" or "vi" it stops at 9.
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
        covariates: Predictors of the clusters, fitted with them in one step: a table or vector with a row for each row
            of x. A multinomial logit then gives each row its own mixing proportions; see the mixture's `coefficients`.
            Text, booleans and categories are compared with their first level. A row that lacks one is not fitted.
        column_types: "continuous", "nominal" or "ordinal" for all columns, or a dict for some. Of the rest, text,
            booleans and categories are discrete, and under models="auto" so are numbers with two values, or whole
            numbers with at most 10 (see docs/columns.md).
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
            Under "map" it is the log posterior that gains, and under "vi" the ELBO (see docs/priors.md).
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
        request.check_switches(equal_weights=equal_weights, standardize=standardize)
        plan = checked_plan(
            n_components=n_components,
            models=models,
            method=method,
            criterion=criterion,
            init=init,
            labels=labels,
            covariates=covariates,
            column_types=column_types,
            dims=dims,
            equal_weights=equal_weights,
            standardize=standardize,
            reduce=reduce,
            reg_covar=reg_covar,
            prior=prior,
            tol=tol,
            max_iter=max_iter,
            seed=seed,
        )
    ranks.check_same(**plan.outline(), covariates=covariates is None)

    read = partial(
        make_source,
        x,
        weight_type=weight_type,
        missing=missing,
        standardize=standardize,
        reduce=reduce,
        keep_columns=plan.copes_with_any_column,
        drop_wild_rows=True,
        raw=plan.own_family,
        types=plan.column_types,
        seed=seed,
        device=device,
        process_group=process_group,
        work=plan.work,
    )
    source = read(sample_weight=sample_weight)
    check_same_order(x, covariates, "covariates")
    if predictors := covariates is not None and Covariates(covariates, source, read, missing is not None):
        source, plan = predictors.source, replace(plan, options=replace(plan.options, mixing=predictors.mixing))
    with progress_bar(progress) as tick:
        fitted = fit_cells(x, source, plan, replace(plan.options, tick=tick))
    source, cells, notes, labeller, optima = predictors.completed(fitted) if predictors else fitted

    criterion = plan.options.criterion
    grant_trust(cells, criterion, source.n, source.d, equal_weights)
    result = Result.of(cells, x, source, plan.method, criterion, equal_weights, notes, labeller)
    result.weight_type = weight_type
    if optima:
        result.notes += summary.pull_of_prior(result, optima)
    if predictors:
        add_errors(result, source, plan)
    return result
