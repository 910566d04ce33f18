"""Batches of small constrained problems, against the usual ways to solve them."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optsolve
from tests.benchmarks import timing
from tests.constraints import problems
from tests.constraints.problems import EQUAL, UNEQUAL, N, limited, objective

PROGRAMS, MINIMA = 10_000, 1_000


def our_program(P, q, A, b, G, h):
    return optsolve.quadratic_program(P, q, A=A, b=b, G=G, h=h, throw=False).value


def by_qpax(*data):
    import qpax

    return qpax.solve_qp_primal(*data, solver_tol=1e-9, target_kappa=1e-9)


def by_daqp(P, q, A, b, G, h):
    """The data are rearranged outside the timing."""
    import daqp

    rows, upper = np.concatenate([A, G], 1), np.c_[b, h]
    lower = np.c_[b, np.full_like(h, -1e30)]
    sense = np.array([5] * EQUAL + [0] * (UNEQUAL + N), np.intc)  # 5 is an equality
    lanes = list(zip(P, q, rows, upper, lower, strict=True))
    return lambda: np.array([daqp.solve(*lane, sense)[0] for lane in lanes])


def our_minimum(weights, tilt, centre, lower, upper):
    return optsolve.minimise(
        lambda y, _: objective(jnp, y, weights, tilt),
        optsolve.SQP(),
        jnp.ones(N),
        bounds=(0, None),
        constraints=optsolve.Constraint(
            lambda y, _: limited(jnp, y, centre), lower, upper
        ),
        throw=False,
    ).value


def by_slsqp(weights, tilt, centre, _, upper):
    normals = lambda y: np.stack([np.ones(N), 2 * (y - centre), 4 * y**3])
    constraints = [
        {
            "type": kind,
            "fun": lambda y, rows=rows: (upper - limited(np, y, centre))[rows],
            "jac": lambda y, rows=rows: -normals(y)[rows],
        }
        for kind, rows in [("eq", slice(1)), ("ineq", slice(1, 3))]
    ]
    return scipy.optimize.minimize(
        lambda y: objective(np, y, weights, tilt),
        np.ones(N),
        jac=lambda y: weights * np.exp(y) + y + tilt,
        method="SLSQP",
        bounds=[(0, None)] * N,
        constraints=constraints,
        options={"ftol": 1e-10},
    ).x


def batched(solve, data):
    return timing.compiled(jax.vmap(solve), *map(jnp.asarray, data)).run


def compare(job, peer, ours, theirs):
    mine, other = timing.fastest([ours, theirs], rounds=2, seconds=1)
    agree = np.isclose(ours(), theirs(), 1e-4, 1e-4).all(1).mean()
    times = map(timing.milliseconds, (mine, other))
    timing.print_row(job, peer, *times, f"{other / mine:.1f}", f"{agree:.1%}")


def report():
    timing.print_header("Job", "Peer", "Ours, ms", "Peer's, ms", "Ratio", "Agreeing")
    (*data, G, h, lower, _), *_ = problems.batch(problems.known_program, lanes=PROGRAMS)
    # The bounds become rows, which every peer takes.
    data += [
        np.concatenate([G, np.tile(-np.eye(N), (PROGRAMS, 1, 1))], 1),
        np.c_[h, -lower],
    ]
    ours, job = batched(our_program, data), f"{PROGRAMS:,} QPs"
    if importlib.util.find_spec("daqp"):
        compare(job, "a loop over DAQP", ours, by_daqp(*data))
    if importlib.util.find_spec("qpax"):
        compare(job, "qpax", ours, batched(by_qpax, data))
        slope = lambda solve: jax.grad(lambda *xs: jnp.square(solve(*xs)).sum(), 1)
        runs = (batched(slope(solve), data) for solve in (our_program, by_qpax))
        compare("Their gradients", "qpax", *runs)
    data = problems.known_minima(lanes=MINIMA)[0]
    loop = lambda: np.array(list(map(by_slsqp, *data)))
    compare(f"{MINIMA:,} minima", "a loop over SLSQP", batched(our_minimum, data), loop)
