"""Keeping LLVM from unrolling a short loop that it would otherwise vectorise.

LLVM first unrolls any loop that stays small when unrolled, and XLA turns off the pass
that would vectorise the result. So the exponential of 16 numbers takes longer than that
of 48. A loop is left rolled if its body looks large. The dead code that we add for this
depends on the index alone, and folds away after vectorisation. If a compiler sees
through it, only speed changes.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool

from optsolve._jax.primitives import primitive_of

_UNROLLED_SIZE = 400  # instructions, where LLVM's limit is 300
# LLVM simulates a shorter loop, and finds that the dead code folds. It unrolls no
# longer one, even if the body is a single operation.
ROLLABLE = range(11, 48)
_SCRAMBLE = np.uint32(0x9E3779B9)  # so large that no range can be proved for a hash


def _true(seed: Array) -> Bool[Array, "..."]:
    return lax.full_like(seed, True, bool)


def _true_by_dead_code(seed: Array) -> Bool[Array, "..."]:
    if seed.shape[-1] not in ROLLABLE:  # a batch axis has come last
        return _true(seed)
    # LLVM knows that this is zero. XLA does not, so it leaves the rest in its loop.
    bits = lax.bitcast_convert_type(seed.real.astype(np.float32), np.uint32)
    zero = (bits >> np.uint32(31) > 1).astype(np.uint32)
    hashed = index = lax.broadcasted_iota(np.uint32, seed.shape, seed.ndim - 1) + zero
    for _ in range(math.ceil(_UNROLLED_SIZE / seed.shape[-1] / 2)):
        hashed = hashed * index + _SCRAMBLE
    return hashed != 1  # at every index of every rollable loop, as a test shows


_true_p = primitive_of(
    "optsolve_true_by_dead_code", _true, lambda seed: seed.update(dtype=np.dtype(bool))
)
batching.defvectorized(_true_p)
mlir.register_lowering(
    _true_p, mlir.lower_fun(_true_by_dead_code, multiple_results=False), platform="cpu"
)


def rolled(x: Array, seed: Array) -> Array:
    """`x`, computed by a loop over its last axis that stays a loop.

    `seed` is any number that is at hand, and that changes when `x` does.
    """
    if x.shape[-1] not in ROLLABLE:
        return x
    seeds = jnp.broadcast_to(lax.stop_gradient(seed), x.shape)
    return jnp.where(_true_p.bind(seeds), x, x.dtype.type(0))
