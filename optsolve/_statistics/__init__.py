"""Fitting a model to data, with standard errors and diagnostics."""
