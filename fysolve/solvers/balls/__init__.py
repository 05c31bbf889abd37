"""Solvers on the balls of norms."""
