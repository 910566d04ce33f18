"""The only place that calls a point a solution."""
