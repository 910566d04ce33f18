"""Which entries of a Jacobian can be non-zero."""

from optsolve._jax.sparsity.detection import detect_pattern

__all__ = ["detect_pattern"]
