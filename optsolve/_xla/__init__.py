"""Rewrites for speed alone. Each gives the same values as doing nothing, up to the
order of a sum, and `pytest --plain-xla` runs the tests with nothing in their place."""

from optsolve._xla.identity import at_identity
from optsolve._xla.kernel import with_native_loops
from optsolve._xla.unrolling import rolled

__all__ = ["at_identity", "rolled", "with_native_loops"]
