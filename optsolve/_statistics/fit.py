"""What `curve_fit` returns."""

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree

from optsolve._solution import Solution
from optsolve._statistics.covariance import Uncertainty


class Fit(Solution):
    """A `Solution` with the uncertainty of its parameters.

    `fun` holds the residuals `(model(x, value) - y) / sigma`, zero where masked.

    Attributes:
        covariance: Over the parameters, flattened in the order of `jax.tree.leaves`. A
            complex leaf gives its real parts, then its imaginary parts.
        stderr: Standard errors, shaped like `p0`: zero for a frozen parameter, infinite
            for one that the data cannot identify, and NaN if the fit failed.
        rank: How many combinations of the parameters the data determine. Zero if the
            fit failed.
        dof: The number of observations, less `rank`. A complex one counts twice.
    """

    covariance: Float[Array, "n n"]
    rank: Int[Array, ""]
    dof: Int[Array, ""]
    _stderr: PyTree  # `None` at the leaves of `p0` that ride along
    _absolute_sigma: bool = eqx.field(static=True)

    def __init__(
        self, solution: Solution, uncertainty: Uncertainty, absolute_sigma: bool
    ):
        super().__init__(
            solution.value,
            solution.result,
            solution.fun,
            solution.aux,
            solution.stats,
            solution.history,
            solution.state,
        )
        self.covariance, self._stderr, self.rank, self.dof = uncertainty
        self._absolute_sigma = absolute_sigma

    @property
    def stderr(self) -> PyTree:
        return eqx.combine(self._stderr, self.value)

    __repr__ = Solution.__repr__
