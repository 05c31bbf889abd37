# Row operations for Gaussian elimination in a graph Laplacian.
#
# Elimination keeps only the weights between nodes, and takes each pivot as their sum (Grassmann,
# Taksar and Heyman). It never subtracts, so weights may differ by any factor. A node that no
# remaining arc reaches gets a potential of 0.

from fysolve._kernels.common.padded_rows cimport LANES, Lanes


cdef inline double invert_pivot(double pivot) noexcept nogil:
    return 1 / pivot if pivot > 1e-290 else 0


cdef inline void add_scaled(
    double* out, double factor, const double* x, Py_ssize_t width
) noexcept nogil:
    """Add `factor * x` to `out`. `width` is a multiple of `LANES`."""
    cdef Py_ssize_t k
    for k in range(width // LANES):
        (<Lanes*> out)[k] = (<Lanes*> out)[k] + (<const Lanes*> x)[k] * factor
