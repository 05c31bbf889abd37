"""Each module has a `run(bench)` that adds its tables."""
