"""Fitting a model to data, with standard errors, intervals and reports."""
