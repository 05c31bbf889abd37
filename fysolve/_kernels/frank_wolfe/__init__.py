"""Active sets, their Cholesky factors, and the optimal faces for derivatives."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
