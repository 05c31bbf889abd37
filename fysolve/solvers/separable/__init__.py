"""Closed forms and specialized solvers for separable regularizers."""
