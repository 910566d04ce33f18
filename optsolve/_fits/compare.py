"""`compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optsolve._extras import require
from optsolve._fits.fit import Fit
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.simulate import check_fit
from optsolve._solution import check_concrete

if TYPE_CHECKING:
    import pandas


def _check_comparable(fits: Sequence[Fit]) -> None:
    counts = [int(fit.dof + fit.rank) for fit in fits]
    if len(set(counts)) > 1:
        raise ValueError(
            f"The fits are to {counts} observations, so their likelihoods cannot be "
            "compared. Fit each model to the same data, with the same `mask`."
        )
    if len({fit._how for fit in fits if isinstance(fit, MixedFit)}) > 1:
        raise ValueError(
            "The fits differ in `method` or `nodes`, so their likelihoods are "
            "different approximations. Fit each model in the same way."
        )


def compare(*fits: Fit, names: Sequence[Any] | None = None) -> "pandas.DataFrame":
    """A table with a row for each of several fits to the same data.

    Its columns are `log_likelihood`, `parameters`, `aic` and `bic`. Against the row
    above, `ratio` is twice the gain in log likelihood, and `p_value` its chi-squared
    test on the added parameters, or NaN if there are none. That test needs the model
    above to be a special case of this one, and is cautious for an added spread. A
    failed fit has a row of NaN.

    Args:
        fits: From simplest to fullest.
        names: The index of the table.
    """
    pandas = require("pandas", "pandas", "`compare`")
    chi2 = require("scipy.stats", "scipy", "`compare`").chi2
    if not fits or isinstance(fits[0], list | tuple | dict):
        raise TypeError("Pass `fits` one by one, as in `compare(small, large)`.")
    for fit in fits:
        check_fit(fit)
        check_concrete(fit, "compare")
    if names is not None and (isinstance(names, str) or len(names) != len(fits)):
        raise ValueError(f"`names` must name {len(fits)} fits, but is {names!r}.")
    _check_comparable(fits)

    def row(fit: Fit) -> list[float]:
        count = int(fit.rank) + fit._noise.parameters if fit.success else np.nan
        return [float(fit.log_likelihood), count, float(fit.aic), float(fit.bic)]

    columns = ["log_likelihood", "parameters", "aic", "bic"]
    table = pandas.DataFrame(list(map(row, fits)), names, columns)
    ratio, added = 2 * table["log_likelihood"].diff(), table["parameters"].diff()
    return table.assign(ratio=ratio, p_value=chi2.sf(ratio, added.where(added > 0)))
