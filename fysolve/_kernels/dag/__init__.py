"""Best paths and marginals on acyclic graphs and alignments."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
