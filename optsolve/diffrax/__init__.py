"""For Diffrax users: optsolve's stiff stepper, its root finders, and steady states."""

from optsolve._extras import require

require("diffrax", "diffrax", "`optsolve.diffrax`")

from optsolve.diffrax._root_finder import RootFinder  # noqa: E402
from optsolve.diffrax._rosenbrock import Rosenbrock  # noqa: E402
from optsolve.diffrax._steady_state import steady_state  # noqa: E402

__all__ = ["RootFinder", "Rosenbrock", "steady_state"]
