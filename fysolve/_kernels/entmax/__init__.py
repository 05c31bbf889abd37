"""Entmax, its derivatives and its loss."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
