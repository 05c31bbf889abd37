"""Marginal inference: the solvers for `Gibbs`."""
