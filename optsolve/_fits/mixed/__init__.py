"""Nonlinear mixed effects."""
