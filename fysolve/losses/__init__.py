"""Losses, on the interface in `base`."""
