"""The one loop of every nonlinear solve."""
