"""Calls to a user's Python or compiled oracle."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
