"""Viterbi and forward-backward on linear chains."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
