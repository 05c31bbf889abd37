"""Arithmetic, buffers and array scans that several kernel families share."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
