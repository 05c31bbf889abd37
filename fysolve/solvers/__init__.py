"""The solvers behind predictions and losses. `registry` selects one for each pair."""
