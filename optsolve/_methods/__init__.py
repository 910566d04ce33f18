"""The public solvers."""
