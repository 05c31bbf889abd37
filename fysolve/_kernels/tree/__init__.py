"""Best dependency trees and their marginals."""

from fysolve._kernels import add_level_directory

add_level_directory(__path__)
