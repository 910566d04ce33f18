"""Pictures of solves and fits. These need Matplotlib, from the `plot` extra."""

from optsolve.plot._convergence import convergence
from optsolve.plot._diagnostics import diagnostics
from optsolve.plot._fits import fits
from optsolve.plot._predictive_check import predictive_check
from optsolve.plot._profile import profile

__all__ = ["convergence", "diagnostics", "fits", "predictive_check", "profile"]
