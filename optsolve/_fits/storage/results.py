"""`save` and `load`. The names in a record are the stored format: never change one."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from optsolve._api.arguments import Bounds
from optsolve._fits.elimination import Own
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.global_result import GlobalFit, Sharing
from optsolve._fits.mixed.effects import Random, Slot
from optsolve._fits.mixed.fit import Individuals, MixedFit, Variation
from optsolve._fits.mixed.marginal import Approximation
from optsolve._fits.noise import (
    GivenLikelihood,
    Noise,
    NormalLikelihood,
    NormalNoise,
    ResidualNoise,
)
from optsolve._fits.profile import Profile
from optsolve._fits.storage.archive import DAMAGE, Reader, damaged, write
from optsolve._problem.layout import Layout
from optsolve._solution import (
    RESULT_NAMES,
    History,
    Solution,
    check_concrete,
    from_code,
    to_code,
)

# Each kind of noise, and its fields in the order of its constructor.
_NOISES: dict[str, tuple[type[Noise], tuple[str, ...]]] = {
    "given": (GivenLikelihood, ()),
    "squares": (NormalNoise, ("sigma", "log_sigma", "f_scale", "loss", "absolute")),
    "normal": (NormalLikelihood, ("sigma", "level")),
    "levels": (ResidualNoise, ("levels",)),
}
_PROFILE = "endings", "values", "roots", "better"


def _fit_record(fit: Fit) -> dict[str, Any]:
    """A pytree like the parameters is stored as a list, with `None` where it has no
    entry."""
    listed = jax.tree.structure(fit.value).flatten_up_to
    noise = next(name for name, x in _NOISES.items() if x[0] is type(fit._noise))
    profile = fit._profile and {name: getattr(fit._profile, name) for name in _PROFILE}
    return {
        "kind": "fit",
        "covariance": fit.covariance,
        "stderr": listed(fit._stderr),
        "rank": fit.rank,
        "observations": fit.dof + fit.rank,
        "level": fit._level,
        "bounds": fit._bounds and list(map(listed, fit._bounds)),
        "noise_kind": noise,
        "noise": {name: getattr(fit._noise, name) for name in _NOISES[noise][1]},
        "profile": profile,
        "limits": fit._profile and list(map(listed, fit._profile.limits)),
    }


def _global_record(fit: GlobalFit) -> dict[str, Any]:
    return {
        "kind": "global_fit",
        "shared": jax.tree.structure(fit.value).flatten_up_to(fit._sharing.flags),
        "own_covariance": fit._own.covariance,
        "coupling": fit._own.coupling,
        "cross_covariance": fit._own.cross,
        "shared_covariance": fit._own.shared,
    }


def _mixed_record(fit: MixedFit) -> dict[str, Any]:
    random, variation, people = fit._random, fit._variation, fit._people
    return {
        "kind": "mixed_fit",
        "random": random.treedef.unflatten(range(len(random.slots))),
        "slots": [(x.first, x.shape, x.fixed, x.shared) for x in random.slots],
        "places": random.places,
        "blocks": random.blocks,
        "method": "foce" if fit._how.expected else "laplace",
        "nodes": fit._how.nodes,
        "factor": variation.factor,
        "spread": variation.spread,
        "correlation": variation.correlation,
        "noise_stderr": variation.noise_stderr,
        "effects": people.effects,
        "observed": people.observed,
        "failed": people.failed,
    }


_RECORDS: list[tuple[type, Callable[[Any], dict[str, Any]]]] = [
    (Fit, _fit_record),
    (GlobalFit, _global_record),
    (MixedFit, _mixed_record),
]


def save(path: str | os.PathLike[str], result: Solution) -> None:
    """Write a solution or a fit, or a batch of them, as one `.npz` file at `path`.

    The file holds named arrays and a JSON header, and no pickle. Every later release
    opens it. It appears whole or not at all, so a failure leaves an older file as it
    was. A solver's `state` is left out.
    """
    if isinstance(path, Solution):
        raise TypeError("`path` is a result. The order is `save(path, result)`.")
    check_concrete(result, "save")
    record = {
        "kind": "solution",
        "result": to_code(result.result),
        "result_names": RESULT_NAMES,
        "history": result.history and tuple(result.history),
    }
    record |= {
        x: getattr(result, x) for x in ("value", "fun", "aux", "stats", "multipliers")
    }
    for kind, more in _RECORDS:
        record |= more(result) if isinstance(result, kind) else {}
    write(path, record)


def _solution(read: Reader, like: Any) -> Solution:
    own = lambda name: read(
        name, getattr(like, name) if isinstance(like, Solution) else like
    )
    codes = np.array([RESULT_NAMES.index(x) for x in read("result_names")], np.int32)
    result = from_code(jax.device_put(codes[np.asarray(read("result"))]))
    history = read("history") and History(*read("history"))
    rest = own("fun"), own("aux"), read("stats"), history, None, own("multipliers")
    return Solution(own("value"), result, *rest)


def _uncertainty(read: Reader, shaped: Callable[[Any], PyTree]) -> Uncertainty:
    noise, names = _NOISES[read("noise_kind")]
    profile = bounds = None
    if (found := read("profile")) is not None:
        lower, upper = map(shaped, read("limits"))
        profile = Profile((lower, upper), *(found[name] for name in _PROFILE))
    if (sides := read("bounds")) is not None:
        bounds = Bounds(shaped(sides[0]), shaped(sides[1]), True)
    return Uncertainty(
        read("covariance"),
        shaped(read("stderr")),
        read("rank"),
        read("observations"),
        noise(*(read("noise")[name] for name in names)),
        profile,
        bounds,
    )


def _sharing(read: Reader, shaped: Callable[[Any], PyTree]) -> Sharing:
    batch = np.ndim(read("result"))
    pairs = list(zip(read("shared"), read("stderr"), strict=True))

    def layout(shared: bool) -> Layout:
        like = lambda x: jax.ShapeDtypeStruct(x.shape[batch + (not shared) :], x.dtype)
        leaves = [like(x) if flag is shared else None for flag, x in pairs]
        return Layout.of(shaped(leaves), read("covariance").dtype)

    return Sharing(layout(False), layout(True))


def _mixed(
    read: Reader, value: PyTree
) -> tuple[Variation, Individuals, Random, Approximation]:
    treedef = jax.tree.structure(read("random", value))
    size = read("covariance").shape[-1]
    slots = tuple(Slot(*slot) for slot in read("slots"))
    return (
        Variation(*map(read, ("factor", "spread", "correlation", "noise_stderr"))),
        Individuals(*map(read, ("effects", "observed", "failed"))),
        Random(read("places"), size, treedef, slots, read("blocks")),
        Approximation(read("method") == "foce", read("nodes")),
    )


def _result(read: Reader, like: Any) -> Solution:
    solution, kind = _solution(read, like), read("kind")
    if kind == "solution":
        return solution
    shaped = jax.tree.structure(solution.value).unflatten
    common = solution, _uncertainty(read, shaped), read("level")
    if kind == "mixed_fit":
        return MixedFit(*common, *_mixed(read, solution.value))
    if kind == "global_fit":
        blocks = "own_covariance", "coupling", "cross_covariance", "shared_covariance"
        return GlobalFit(*common, Own(*map(read, blocks)), _sharing(read, shaped))
    return Fit(*common)


def load(path: str | os.PathLike[str], like: PyTree = None) -> Any:
    """The solution or fit that `save` wrote. Reading it runs no code from the file.

    Float64 arrays come back as NumPy's while `jax_enable_x64` is off, so that they keep
    their digits.

    Args:
        path: The file.
        like: Needed only for a pytree other than dicts, lists and tuples: the `p0` or
            `y0` that was solved from, or a result of the same structure.
    """
    read = Reader(path)
    try:
        return _result(read, like)
    except DAMAGE as error:
        raise damaged(path) from error
