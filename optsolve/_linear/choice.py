"""Which solver suits an operator."""

from typing import Any

import lineax as lx

from optsolve._linear.cholesky import Cholesky
from optsolve._linear.kernels import SMALL
from optsolve._linear.lu import LU
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU, is_sparse
from optsolve._linear.structured.parts import ByStructure, dense_solver, has_structure
from optsolve._linear.structured.tridiagonal import Tridiagonal
from optsolve._linear.triangular import Diagonal, Triangular


def is_iterative(solver: Any) -> bool:
    return hasattr(getattr(solver, "inner_solver", solver), "rtol")


def is_default(solver: Any) -> bool:
    """Whether `solver` leaves the choice to us and does not ask for a pseudoinverse."""
    automatic = isinstance(solver, lx.AutoLinearSolver)
    return solver is None or (automatic and solver.well_posed is not False)


def _equivalent(operator: lx.AbstractLinearOperator, solver: Any) -> Any:
    """The same method, in a version that detects singularity and batches better.

    Where the operator lacks a tag, Lineax's own is left to say so.
    """
    triangular = lx.is_lower_triangular(operator) or lx.is_upper_triangular(operator)
    ours = {lx.LU: LU(), lx.QR: QR(), lx.Cholesky: Cholesky()}
    if operator.in_size() == operator.out_size():
        ours |= {lx.Tridiagonal: Tridiagonal()} if lx.is_tridiagonal(operator) else {}
        ours |= {lx.Triangular: Triangular()} if triangular else {}
        if lx.is_diagonal(operator) and solver.assume_full_rank():
            ours[lx.Diagonal] = Diagonal()
    if type(solver) is lx.Normal and type(solver.inner_solver) is lx.Cholesky:
        return lx.Normal(Cholesky())
    return ours.get(type(solver), solver)


def choose_solver(
    operator: lx.AbstractLinearOperator, requested: lx.AbstractLinearSolver | None
) -> lx.AbstractLinearSolver:
    if not is_default(requested):
        return _equivalent(operator, requested)
    if is_sparse(operator):
        return SparseLU()
    if has_structure(operator):
        return ByStructure()
    size = operator.in_size()
    if size == operator.out_size() > 1 and lx.is_diagonal(operator):
        return Diagonal()
    if size == operator.out_size() > SMALL and lx.is_tridiagonal(operator):
        return Tridiagonal()
    return dense_solver(operator)
