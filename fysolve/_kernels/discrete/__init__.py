"""Sorting, top-k, the knapsack and the argmax over a list of vertices."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
