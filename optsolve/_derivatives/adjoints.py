"""The ways to differentiate a solve."""

import equinox as eqx
import lineax as lx


class ImplicitAdjoint(eqx.Module):
    """Differentiates the conditions that hold at the solution, at the cost of one
    linear solve however many steps were taken.

    Args:
        linear_solver: For that solve. By default it follows the forward solver: dense,
            sparse or matrix-free. A pseudoinverse solver such as `lineax.SVD()` turns
            off the check for a singular Jacobian.
    """

    linear_solver: lx.AbstractLinearSolver | None = None

    def __check_init__(self) -> None:
        if not isinstance(self.linear_solver, lx.AbstractLinearSolver | None):
            raise TypeError(
                "`ImplicitAdjoint(linear_solver)` needs a linear solver such as "
                "`optsolve.LU()` or `lineax.GMRES(...)`, but got "
                f"{self.linear_solver!r}."
            )


class RecursiveCheckpointAdjoint(eqx.Module):
    """Differentiates the iterations themselves, `y0` included.

    Step lengths, trust radii and damping count as constants.

    Args:
        checkpoints: How many states each level of recomputation stores. 16 by default.
    """

    checkpoints: int | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if self.checkpoints is not None and self.checkpoints < 1:
            raise ValueError(
                f"`checkpoints` must be positive, but got {self.checkpoints}."
            )
