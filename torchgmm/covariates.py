"""`fit_select(covariates=)`: which rows have them, the mixing that fits them, and the winner's standard errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchgmm.assess.coefficients import TOLERANCE, coefficient_errors
from torchgmm.assess.trainable import family_for
from torchgmm.data.arrays import listed
from torchgmm.data.logs import with_logs
from torchgmm.data.reader import TableReader
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part, rejoined
from torchgmm.data.variables import Design, complete_weights, named_columns, refuse_codes_in
from torchgmm.em.loop import Settings
from torchgmm.fitting import Fitted
from torchgmm.mixing.covariates import WithCovariates
from torchgmm.plan import Plan
from torchgmm.result import Result
from torchgmm.search.variants import options_for


class Covariates:
    """The `mixing` for these predictors of the clusters, and the `source` without the rows that lack one.

    `read` makes the source again, under another `sample_weight`. `codes_known` says that `missing=` was given.
    """

    def __init__(self, given: Any, source: Source, read: Callable[..., Source], codes_known: bool) -> None:
        if not isinstance(source.reader, TableReader) or source.ranks.size > 1:
            raise ValueError(
                "covariates= needs every row in one table, to be matched by position, and x is a stream or a shard. "
                "Pass a table or a memmap in one process."
            )
        if not codes_known:
            refuse_codes_in(named_columns(given, source.n_rows, "covariates"))
        design = Design.of(given, source.n_rows, source.transform.missing)
        fitted = set(source.transform.names or ()) - set(source.left_out)
        if both := [repr(name) for name in design.names if name in fitted]:
            raise ValueError(
                f"x and covariates both have {listed(both)}, and a column cannot both define the clusters and predict "
                "them. Leave it out of one."
            )
        matrix = design.matrix(given, source.n_rows, source.transform.missing)
        self.given, self.incomplete = given, np.isnan(matrix).any(1).sum()
        self.source = read(sample_weight=complete_weights(matrix, source.reader.weights)) if self.incomplete else source
        if not source.reader.weighted:  # the caller need not hear about weights that are not theirs
            self.source.notes = source.notes
        self.mixing = WithCovariates.of(design, matrix, self.source)

    def completed(self, fitted: Fitted) -> Fitted:
        """With the rows labelled under their covariates. A cell that failed still counts its slopes as parameters."""
        ones = self.mixing.z.new_ones
        cells = [
            replace(c, regression=c.regression or self.mixing.regression(ones(c.spec.k), None)) for c in fitted.cells
        ]
        note = (
            f"Rows that lack a covariate are not fitted, and do not count in n or in the sizes: {self.incomplete:,} of "
            f"{self.source.n_rows:,}. Their clusters come from their other columns alone."
        )
        notes = fitted.notes + [note] * bool(self.incomplete)
        return Fitted(fitted.source, cells, notes, lambda mixture: partial(mixture.predict, covariates=self.given))


def add_errors(result: Result, source: Source, plan: Plan) -> None:
    """Give the winner its standard errors. Those of every cell would take longer than the search."""
    winner, gmm, part = result.winner, result.best, continuous_part(source)
    if winner.spec.k == 1:
        return
    if winner.transform is not None:
        source = rejoined(source, part := with_logs(part, winner.transform.log_columns.to(source.device)))
    options = options_for(winner.spec.model, part, plan.options)
    settings = Settings(family_for(gmm, plan.reg_covar), TOLERANCE, options.mixing, floor_share=options.floor_share)
    assert winner.regression is not None and gmm._regression is not None
    found = gmm._regression._replace(errors=coefficient_errors(gmm, source, settings))
    gmm._regress(found)
    winner.regression = found.to(winner.regression.coefficients.device).reordered(winner.order().argsort())
