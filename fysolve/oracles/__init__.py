"""One module for each polytope, on the interface in `base`."""
