"""The ways to differentiate a solve."""

import equinox as eqx
import lineax as lx


class ImplicitAdjoint(eqx.Module):
    """Differentiates the conditions that hold at the solution, at the cost of one
    linear solve however many steps were taken.

    The condition follows the problem, not the solver: a root found by `BFGS` has the
    root's derivative. For least squares it uses the full Hessian, so it is right at a
    residual that is not zero. The linear solve follows the forward solve:

    | Forward solve | Linear solve of the derivative |
    |---|---|
    | A dense Jacobian or Hessian | LU. A fit's is in the basis of its QR factors |
    | A sparse or structured Jacobian | The same kind of factorisation |
    | A Krylov `linear_solver` | Krylov, with the same preconditioner |
    | No matrix, as in `LBFGS` | Dense up to 400 unknowns, and Krylov above |

    A callable `jacobian=` steers the steps, so an approximate one does not spoil the
    derivative. It must be exact if it returns a sparse or structured operator for a
    root, or if JAX cannot differentiate `fn` in `y`. Then the derivative uses it too.

    Some functions allow only one mode of differentiation:

    | Inside `fn` | Derivatives of the solution |
    |---|---|
    | `lax.while_loop`, or Diffrax with any adjoint but `BacksolveAdjoint` | All |
    | A `jax.custom_vjp` whose rules JAX can differentiate | All |
    | Any other `custom_vjp` | First ones, of a root, fixed point or minimum's `fun` |
    | A callback with no rule | First ones of a root, given `jacobian=` |

    The last excludes inputs that pass through the callback. To offer every mode, the
    Jacobian of a one-mode function in its differentiated inputs is formed as a matrix.
    Past 2^22 entries, a function that allows reverse mode gets that mode alone. If its
    solve is also matrix-free and that large, a singular Jacobian is still flagged, but
    a double root is not. Any other function costs a forward pass for each input, up to
    2^28 entries.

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

    Step lengths, trust radii and damping count as constants. A solve that starts at the
    solution takes no step, so its derivative in `args` is zero.

    It needs a whole number for `max_steps`. It refuses methods that only compare
    values, such as `Bisection`. It does not work under a `vmap` over an explicitly
    sharded axis.

    Args:
        checkpoints: How many states each level of recomputation stores. 16 by default.
    """

    checkpoints: int | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if self.checkpoints is not None and self.checkpoints < 1:
            raise ValueError(
                f"`checkpoints` must be positive, but got {self.checkpoints}."
            )
