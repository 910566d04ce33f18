"""Operators whose solves and determinants cost what their structure costs."""
