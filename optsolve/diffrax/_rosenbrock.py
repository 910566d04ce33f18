"""A linearly implicit stepper for stiff ODEs.

With `F = h f` and `J` its Jacobian at the start of the step, stage `i` solves

    (I / gamma - J) k_i = F(t + node_i h, y + A_i k) + C_i k + drift_i h dF/dt.

The coefficients are those of RODAS (Hairer and Wanner, Solving Ordinary Differential
Equations II, section VI.4).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._linear.lu import LUFactors
from optsolve._linear.vectors import Matrix, Scalar, Vector, divide, matvec, vecmat
from optsolve._problem.layout import Layout
from optsolve._problem.problem import check_dense_size

_STAGES, _GAMMA = 7, 0.25
# In a stiff direction the end of a step is right however long the step is, but the
# interpolant is not. So a seventh stage measures its error from its defect, at this
# share of the step. Half way along, that error changes sign.
_CHECKED = 0.25


def _rows(*rows: list[float]) -> np.ndarray:
    return np.array([[*row, *[0] * (_STAGES - len(row))] for row in rows])


# fmt: off
_EMBEDDED = [1.221224509226641, 6.019134481288629, 12.53708332932087,
             -0.6878860361058950, 1.0]
_A = _rows(
    [],
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _EMBEDDED[:4],
    _EMBEDDED,
)
_C = _rows(
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054],
)
_NODES, _DRIFT = _rows([0, 0.386, 0.21, 0.63, 1, 1, _CHECKED],
                       [0.25, -0.1043, 0.1035, -0.0362])
# The whole step, and the two terms by which the interpolant leaves a straight line.
_STEP, _BOW, _SKEW = _WEIGHTS = _rows(
    [*_EMBEDDED, 1],
    [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823,
     1.025137723295662],
    [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386,
     -6.594389125716872],
)
# fmt: on

_S = _CHECKED
_A = np.vstack([_A, _S * (_STEP + (1 - _S) * (_BOW + _S * _SKEW))])
_C = np.vstack([_C, -_STEP - (1 - 2 * _S) * _BOW - _S * (2 - 3 * _S) * _SKEW])


class _Cubic(diffrax.AbstractLocalInterpolation):
    t0: Any
    t1: Any
    y0: PyTree
    y1: PyTree
    bow: PyTree
    skew: PyTree

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        share = divide(t0 - self.t0, self.t1 - self.t0)

        def at(y0: Array, y1: Array, bow: Array, skew: Array) -> Array:
            s = share.astype(y0.dtype)
            return (1 - s) * y0 + s * (y1 + (1 - s) * (bow + s * skew))

        return jax.tree.map(at, self.y0, self.y1, self.bow, self.skew)


def _solver(matrix: Matrix) -> Callable[[Vector], Vector]:
    """A fit solves for each stage and each parameter. With so many right-hand sides,
    products with the inverse take half the time of substitutions."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    columns = jax.vmap(LUFactors.of(lax.stop_gradient(matrix)).solve)(identity)
    return partial(
        lax.custom_linear_solve,
        partial(matvec, matrix),
        solve=lambda _, b: vecmat(b, columns),
        transpose_solve=lambda _, b: matvec(columns, b),
    )


def _stages(
    change: Callable[[Scalar, Vector], Vector], t0: Scalar, t1: Scalar, y0: Vector
) -> Float[Array, "stages n"]:
    in_time, jacobian = jax.jacfwd(change, (0, 1))(t0, y0)
    in_time = (in_time * (t1 - t0).astype(in_time.dtype)).astype(y0.dtype)
    solve = _solver(jnp.eye(len(y0), dtype=y0.dtype) / _GAMMA - jacobian)

    def stage(k: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        index, node, a, c, drift = row
        # A step ends just short of a jump, and rounding must not carry it across.
        time = jnp.where(node == 1, t1, t0 + node.astype(t0.dtype) * (t1 - t0))
        forcing = change(time, y0 + vecmat(a, k)) + vecmat(c, k) + drift * in_time
        return lax.dynamic_update_index_in_dim(k, solve(forcing), index, 0), None

    # A loop, so that the vector field is compiled once for all the stages.
    tableau = (x.astype(y0.dtype) for x in (_NODES, _A, _C, _DRIFT))
    rows: Any = np.arange(_STAGES, dtype=np.uint32), *tableau
    return lax.scan(stage, jnp.zeros_like(y0, shape=(_STAGES, len(y0))), rows)[0]


class Rosenbrock(diffrax.AbstractAdaptiveSolver):
    """A Diffrax solver for a stiff `ODETerm`: Rodas4, of order 4 and L-stable.

    A step takes one Jacobian and one dense factorisation, and has no inner iteration.
    So it suits fitting, with up to some dozens of states. The vector field must allow
    forward-mode derivatives, and may depend on `t`.

    The interpolant is of order 3. The error estimate covers it too, so values that are
    saved between steps are as good as those at their ends.
    """

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = _Cubic

    def order(self, terms: Any) -> int:
        return 4

    def init(self, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any) -> None:
        size = Layout.of(y0).size
        check_dense_size(size, size, "Jacobian", "Use a matrix-free stepper.")

    def func(self, terms: Any, t0: Any, y0: PyTree, args: Any) -> PyTree:
        return terms.vf(t0, y0, args)

    def step(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: PyTree,
        args: Any,
        solver_state: None,
        made_jump: Any,
    ) -> tuple[PyTree, PyTree, dict[str, PyTree], None, diffrax.RESULTS]:
        layout, (t0, t1) = Layout.of(y0), map(jnp.asarray, (t0, t1))
        start, span = layout.flatten(y0), terms.contr(t0, t1)

        def change(t: Scalar, y: Vector) -> Vector:
            return layout.flatten(terms.vf_prod(t, layout.unflatten(y), args, span))

        k = _stages(change, t0, t1, start)
        step, bow, skew = (vecmat(jnp.asarray(x, k.dtype), k) for x in _WEIGHTS)
        error = jnp.maximum(*jnp.abs(lax.stop_gradient(k[-2:])))
        error = jnp.where(jnp.isnan(error), np.inf, error)
        y1, error, bow, skew = map(layout.unflatten, (start + step, error, bow, skew))
        dense = {"y0": y0, "y1": y1, "bow": bow, "skew": skew}
        return y1, error, dense, None, diffrax.RESULTS.successful
