"""Separable regularizers on boxes, budgets, rankings and ordinal levels."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
