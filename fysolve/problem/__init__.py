"""Validated batches of scores, and the one function that calls their oracle."""
