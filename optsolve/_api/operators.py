"""The many ways to give a matrix, as Lineax operators."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array

from optsolve._api.arrays import as_array, from_nested
from optsolve._api.unknowns import refuse_foreign
from optsolve._linear.krylov import function_operator
from optsolve._linear.sparse import is_jax_sparse, sparse_matrix
from optsolve._linear.structured.base import Structured
from optsolve._linear.structured.parts import explicit, flat, has_structure
from optsolve._linear.vectors import concatenate_leaves, matvec, split_like
from optsolve._problem.layout import Layout, is_complex


def inexact(x: Any) -> Array:
    x = from_nested(x)
    return (
        x
        if jnp.issubdtype(x.dtype, np.inexact)
        else jax.lax.convert_element_type(x, float)
    )


def as_matrix(x: Any, argument: str) -> Array:
    x = as_array(x, argument)
    refuse_foreign(x, argument)
    if not (eqx.is_array_like(x) or isinstance(x, list | tuple)):
        raise TypeError(
            f"{argument} must be a matrix, a JAX sparse matrix or a Lineax operator, "
            f"but is a `{type(x).__name__}`."
        )
    return inexact(x)


def flat_operator(
    given: Any, like: Array, inputs: Layout, outputs: Layout, argument: str
) -> Any:
    """An operator on flat real vectors such as `like`, from one between the pytrees."""
    shape = tuple(sum(x.size for x in layout.leaves) for layout in (outputs, inputs))
    real = not any(map(is_complex, inputs.leaves + outputs.leaves))
    apply: Callable[[Any], Any]
    if isinstance(given, lx.AbstractLinearOperator):
        if real and shape[0] == shape[1] and has_structure(given):
            _check_shape((given.out_size(), given.in_size()), shape, argument)
            return flat(explicit(given), inputs.dtype)
        found = given.out_size(), given.in_size()
        apply = lambda v: given.mv(_repacked(v, given.in_structure()))
    elif is_jax_sparse(given) and real:
        matrix = sparse_matrix(given, argument)
        _check_shape(matrix.shape, shape, argument)
        return matrix.with_values(matrix.values.astype(inputs.dtype)).operator()
    elif callable(given):
        found, apply = shape, given
    else:
        if 1 in shape and jax.tree.structure(given) == inputs.treedef:
            given = concatenate_leaves(given, _widest(given))  # a gradient
        dense = as_matrix(given, argument)
        if dense.ndim != 2 and dense.size == shape[0] * shape[1]:
            dense = dense.reshape(shape)
        _check_shape(dense.shape, shape, argument)
        if real:
            return lx.MatrixLinearOperator(dense.astype(inputs.dtype))
        found, dense = shape, dense.astype(_widest((dense, inputs.leaves)))
        apply = lambda v: matvec(dense, concatenate_leaves(v, dense.dtype))
    _check_shape(found, shape, argument)
    structure = outputs.treedef.unflatten(outputs.leaves)
    multiply = lambda v: outputs.flatten(
        _repacked(apply(inputs.unflatten(v)), structure)
    )
    return function_operator(multiply, like)


def minus_identity(operator: lx.AbstractLinearOperator, like: Array) -> Any:
    if isinstance(operator, Structured):
        shifted = operator.plus_diagonal(-jnp.ones_like(like))
        if shifted is not None:
            return explicit(shifted)
    return function_operator(lambda v: operator.mv(v) - v, like)


def _widest(tree: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(
            *(getattr(x, "dtype", x) for x in jax.tree.leaves(tree)), float
        )


def _repacked(tree: Any, structure: Any) -> Any:
    return split_like(concatenate_leaves(tree, _widest((tree, structure))), structure)


def _check_shape(
    found: tuple[int, ...], wanted: tuple[int, ...], argument: str
) -> None:
    if tuple(found) != wanted:
        raise ValueError(
            f"{argument} has shape {tuple(found)}, but must be {wanted}: a row for "
            "each flattened output and a column for each flattened unknown."
        )
