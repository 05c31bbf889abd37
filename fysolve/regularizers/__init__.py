"""One module for each regularizer."""
