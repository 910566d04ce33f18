"""Local models of a problem, and their steps."""
