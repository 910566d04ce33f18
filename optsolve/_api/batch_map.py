"""`batch_map`: `vmap` over every device, a chunk at a time."""

import math
import operator
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from optsolve._api import threads
from optsolve._api.arrays import as_arrays
from optsolve._api.compilation import Staged, compiled, is_eager, stage, with_stand_in
from optsolve._batching.errors import check_p
from optsolve._driver.reporting import ProgressBar, announcing
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import as_call, evaluate

_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**14, 2**16

AnyMesh = Mesh | AbstractMesh
Checks = list[tuple[dict[str, Any], int]]  # each one's parameters and operand count
Pending = list[tuple[Callable[..., Any], list[Array]]]  # each one, and its operands


def _returning_checks(closed: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, Checks]:
    """Turn the checks of `throw=True` into extra outputs.

    Run afterwards on the whole batch, they count no padding, give the index in `xs`,
    and raise in every process instead of leaving the others waiting for one.
    """
    eqns, operands, checks = [], [], []
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive is check_p:
            operands += eqn.invars
            checks.append((eqn.params, len(eqn.invars)))
            continue
        if eqn.primitive.name == "jit" and eqn.effects:
            inner, found = _returning_checks(eqn.params["jaxpr"])
            added = [core.Var(aval) for aval in inner.out_avals[len(eqn.outvars) :]]
            outvars = [*eqn.outvars, *added]
            eqn = as_call(eqn, inner, outvars=outvars, effects=inner.effects)
            operands += added
            checks += found
        eqns.append(eqn)
    jaxpr = closed.jaxpr.replace(
        eqns=eqns,
        outvars=[*closed.jaxpr.outvars, *operands],
        effects=frozenset().union(*(eqn.effects for eqn in eqns)),
        debug_info=closed.jaxpr.debug_info._replace(result_paths=None),
    )
    return core.ClosedJaxpr(jaxpr, closed.consts), checks


class _SharedBar(ProgressBar):
    """Each device ticks from its own thread, so the last tick closes the bar."""

    def __init__(self, total: int):
        super().__init__("item", total)
        self._lock = threading.Lock()

    def advance(self, by: Any, objective: Any = None) -> None:
        with self._lock:
            if by > 0:
                super().advance(by)
                if self._bar.n >= self._bar.total:
                    self._close(None)


def _padded(x: Array, size: int) -> Array:
    """Copies of a real item fail only where it does, and get a zero cotangent."""
    if len(x) == size:
        return x
    return jnp.concatenate([x, jnp.broadcast_to(x[-1:], (size - len(x), *x.shape[1:]))])


def _in_chunks(
    item: Callable[..., list[Array]],
    xs: list[Array],
    chunk_size: int,
    tick: Callable[[Array, int], None] | None,
) -> list[Array]:
    size = len(xs[0])
    count = math.ceil(size / chunk_size)
    width = math.ceil(size / count)
    # Without recomputation a gradient would keep the intermediates of every chunk.
    run = jax.vmap(item) if count == 1 else jax.checkpoint(jax.vmap(item))

    def chunk(inputs: tuple[Array, list[Array]]) -> list[Array]:
        start, xs = inputs
        outputs = run(*xs)
        if tick is not None:
            tick(start, width)
        return outputs

    if count == 1:
        return chunk((jnp.int32(0), xs))
    chunks = [_padded(x, count * width).reshape(count, width, *x.shape[1:]) for x in xs]
    outputs = lax.map(chunk, (width * jnp.arange(count, dtype=np.int32), chunks))
    return [y.reshape(count * width, *y.shape[2:])[:size] for y in outputs]


def _across(mesh: AnyMesh, local: Callable[..., Any], xs: list[Array]) -> list[Array]:
    size, spec = len(xs[0]), PartitionSpec(mesh.axis_names)
    padded_size = mesh.size * math.ceil(size / mesh.size)

    def retyped(x: Array, split: bool) -> Array:
        axes = mesh.explicit_axes
        if not axes:
            return x
        to = PartitionSpec(axes) if split else PartitionSpec()
        return jax.sharding.reshard(x, NamedSharding(mesh, to))

    if padded_size != size:
        xs = [_padded(retyped(x, False), padded_size) for x in xs]
    # Unchecked, because loops in Diffrax and in most users' code do not type their
    # carries as varying over devices.
    outputs = jax.shard_map(
        local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )([retyped(x, True) for x in xs])
    return (
        outputs if padded_size == size else [retyped(y, False)[:size] for y in outputs]
    )


def _devices(mesh: AnyMesh | None) -> list[Any]:
    if isinstance(mesh, Mesh):
        return list(mesh.devices.flat)
    # A mesh found while tracing does not name its devices.
    return jax.local_devices()[:1] if mesh is None else jax.devices()[: mesh.size]


def _ticker(mesh: AnyMesh | None, size: int) -> Callable[[Array, int], None]:
    """Counts the real items of a chunk, on a bar of this process's share."""
    devices = _devices(mesh)
    each = math.ceil(size / len(devices))
    shares = np.clip(size - each * np.arange(len(devices)), 0, each).astype(np.int32)
    ours = [device.process_index == jax.process_index() for device in devices]
    bar = _SharedBar(int(shares[ours].sum()))

    def tick(start: Array, width: int) -> None:
        device = 0 if mesh is None else lax.axis_index(mesh.axis_names)
        bar.count(jnp.clip(jnp.asarray(shares)[device] - start, 0, width))

    return tick


def _mapped(
    f: Callable[[PyTree], PyTree],
    mesh: AnyMesh | None,
    chunk_size: int,
    progress: bool,
    xs: PyTree,
) -> tuple[PyTree, Pending]:
    leaves, treedef = jax.tree.flatten(xs)
    tick = _ticker(mesh, len(leaves[0])) if progress else None
    found = []

    def local(xs: list[Array]) -> list[Array]:
        traced = trace(lambda *x: f(treedef.unflatten(x)), *(x[0] for x in xs))
        jaxpr, checks = _returning_checks(traced.jaxpr)
        found.extend([traced.rebuild, len(traced.jaxpr.out_avals), checks])
        item = partial(evaluate, threads.with_callbacks_in_turn(jaxpr), *traced.params)
        return _in_chunks(item, xs, chunk_size, tick)

    outputs = local(leaves) if mesh is None else _across(mesh, local, leaves)
    rebuild, count, checks = found
    rest = iter(lax.stop_gradient(outputs[count:]))
    pending = [
        (partial(check_p.bind, **params), [next(rest) for _ in range(operands)])
        for params, operands in checks
    ]
    return rebuild(outputs[:count]), pending


def _item_type(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape[1:], aval.dtype, weak_type=aval.weak_type)


def _call_once(f: Callable[[PyTree], PyTree], *rest: Any) -> PyTree:
    return f(jax.tree.map(lambda x: lax.full_like(_item_type(x), 0), rest[-1]))


_compiled = compiled(_mapped, uses=_call_once)


def _suits_threads(f: Staged, xs: PyTree) -> bool:
    """Whether the call is eager, on a CPU, and of arrays that NumPy can hold."""
    jaxpr = _returning_checks(f.program.jaxpr)[0]
    plain = all(isinstance(x.dtype, np.dtype) for x in jaxpr.in_avals + jaxpr.out_avals)
    return is_eager((f, xs)) and plain and not jaxpr.effects


def _on_threads(
    f: Staged, xs: PyTree, size: int, chunk_size: int, progress: bool
) -> tuple[PyTree, Pending]:
    step = threads.part_size(size, chunk_size // threads.cores())
    part = jax.tree.map(lambda x: np.asarray(x)[:step], xs)
    run = _compiled.ahead_of_time(f, None, step, False, part)
    done = _SharedBar(size).advance if progress else lambda _: None
    outputs, pending = threads.on_threads(run, xs, step, done)
    arrays, rest = eqx.partition(outputs, eqx.is_array)
    failed = [(check, operands) for check, operands in pending if operands[0].any()]
    return eqx.combine(jax.device_put(arrays), rest), failed


def _checked(outputs: PyTree, pending: Pending) -> PyTree:
    for check, operands in pending:
        jax.vmap(check)(*operands)
    return outputs


def map_in_trace(f: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    """`batch_map`, for our own functions inside a compiled program."""
    mesh = _checked_mesh(None, xs)
    return _checked(*_mapped(f, mesh, _checked_chunk_size(None, mesh), False, xs))


def _checked_items(xs: PyTree) -> int:
    sizes = set()
    for path, x in jax.tree.leaves_with_path(xs):
        if not eqx.is_array(x) or x.ndim == 0:
            raise TypeError(
                f"`xs{jax.tree_util.keystr(path)}` must be an array with an axis "
                f"to map over, but is {x!r}. Bind shared inputs to `f`, as with "
                "`equinox.Partial`."
            )
        sizes.add(len(x))
    if len(sizes) != 1:
        raise ValueError(
            "`xs` must hold arrays with equally long leading axes, but the "
            f"lengths are {sorted(sizes)}."
        )
    return sizes.pop()


def _checked_chunk_size(chunk_size: Any, mesh: AnyMesh | None) -> int:
    if chunk_size is None:
        return _CPU_CHUNK if _devices(mesh)[0].platform == "cpu" else _ACCELERATOR_CHUNK
    if not isinstance(chunk_size, int | np.integer) or chunk_size < 1:
        raise ValueError(
            f"`chunk_size` must be a positive integer, but got {chunk_size!r}."
        )
    return operator.index(chunk_size)


def _checked_mesh(mesh: Any, xs: PyTree) -> AnyMesh | None:
    """The mesh to spread over, or `None` to stay on the current device."""
    current = jax.sharding.get_abstract_mesh()
    typed = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(xs)]
    in_use = next((found for found in (current, *typed) if not found.empty), None)
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"`mesh` must be a `jax.sharding.Mesh` or `None`, but got {mesh!r}. "
                'Build one as `Mesh(devices, "batch")`.'
            )
        # Explicit axes would make the caller enter the mesh just to use the result.
        return Mesh(mesh.devices, mesh.axis_names) if in_use is None else mesh
    if current.manual_axes or jax.device_count() == 1:
        return None
    return Mesh(jax.devices(), "batch") if in_use is None else in_use


def batch_map(
    f: Callable[[PyTree], PyTree],
    xs: PyTree,
    *,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> PyTree:
    """`jax.vmap(f)(xs)`, spread over cores and devices, in chunks of bounded memory.

    It is differentiable in `xs` and in whatever `f` closes over. Under
    `jax.distributed`, every process makes the same call, and the result is a global
    array.

    With one CPU device, a call outside `jit` and `grad` runs parts of the batch on
    Python's threads. Inside them, the work is spread over devices only. On several
    devices the batch is padded with copies of real items, which add nothing to any
    result.

    With `throw=True`, the error comes when all chunks are done. It counts the failures
    and gives the first one's index in `xs`. A solve inside `lax.scan` or `lax.cond`
    raises at once, and counts within its chunk.

    On several devices, Diffrax's default adjoint cannot be run in reverse. A fit of up
    to 20 parameters over it uses forward mode, and works, as does its gradient in a
    few shared inputs. Otherwise use `DirectAdjoint`.

    Args:
        f: A function of one item.
        xs: A pytree of arrays with one length, any length, of leading axis.
        mesh: The devices to use, along all of its axes. By default the current mesh,
            or the one that `xs` is on, or else every device of every process.
        chunk_size: The most items that a device holds intermediates for at once: 16,384
            by default on a CPU and 65,536 elsewhere. With several chunks, a gradient
            runs each one a second time.
        progress: Show a tqdm bar.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function of one item, but got {f!r}.")
    xs = as_arrays(xs, "`xs`")
    size, devices = _checked_items(xs), _checked_mesh(mesh, xs)
    chunk_size = _checked_chunk_size(chunk_size, devices)
    if size == 0:
        return eqx.filter_vmap(f)(xs)

    def run(staged: Staged) -> tuple[PyTree, Pending]:
        if _suits_threads(staged, xs):
            return _on_threads(staged, xs, size, chunk_size, bool(progress))
        return _compiled.staged(staged, None, chunk_size, bool(progress), xs)

    staged = lambda: stage(f, (jax.tree.map(_item_type, xs),), f)
    with announcing(bool(progress)):
        outputs, pending = with_stand_in(
            lambda: staged() if devices is None else None,
            run,
            partial(_compiled, f, devices, chunk_size, bool(progress), xs),
        )
    # Outside the `jit`, so that an eager call raises an ordinary exception.
    return _checked(outputs, pending)
