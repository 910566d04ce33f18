"""The active-set solver for dense quadratic programmes."""
