# A Cholesky factor L with O(k²) insertion and deletion of a row.
#
# Columns are packed and contiguous, so that the triangular solves and the Givens rotations
# vectorize. The diagonal stores reciprocals. A diagonal factor stores only those, in O(k).

from libc.math cimport fabs, sqrt
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove

from fysolve._kernels.common.runtime cimport allocate, reallocate


cdef struct Factor:
    double* data
    Py_ssize_t size
    Py_ssize_t capacity
    bint is_diagonal


cdef inline double* get_column(const Factor* f, Py_ssize_t c) noexcept nogil:
    """Return a pointer to column `c`, indexed by row and valid from row `c` on."""
    return f.data + c * f.capacity - c * (c + 1) // 2


cdef inline double get_last_inverse(const Factor* f) noexcept nogil:
    """Return the reciprocal of the last pivot."""
    return f.data[f.size - 1] if f.is_diagonal else get_column(f, f.size - 1)[f.size - 1]


cdef inline void release(Factor* f) noexcept nogil:
    free(f.data)
    f.data, f.size, f.capacity, f.is_diagonal = NULL, 0, 0, False


cdef inline void reset(Factor* f, bint is_diagonal) noexcept nogil:
    """Remove all rows, and select the layout."""
    if is_diagonal != f.is_diagonal:
        release(f)
    f.size, f.is_diagonal = 0, is_diagonal


cdef inline int reserve(Factor* f, Py_ssize_t capacity) except -1 nogil:
    cdef Factor resized
    cdef Py_ssize_t c
    if capacity <= f.capacity:
        return 0
    if f.is_diagonal:
        f.data = <double*> reallocate(f.data, capacity * sizeof(double))
        f.capacity = capacity
        return 0
    resized.data = <double*> allocate(capacity * (capacity + 1) // 2 * sizeof(double))
    resized.size, resized.capacity, resized.is_diagonal = f.size, capacity, False
    for c in range(f.size):
        memcpy(get_column(&resized, c) + c, get_column(f, c) + c, (f.size - c) * sizeof(double))
    free(f.data)
    f[0] = resized
    return 0


cdef inline void solve_diagonal(const Factor* f, double* x) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(f.size):
        x[i] *= f.data[i]


cdef inline void solve_lower(const Factor* f, double* x) noexcept nogil:
    """x ← L⁻¹x, four columns per pass."""
    cdef Py_ssize_t k = f.size, c = 0, i
    cdef const double *p
    cdef const double *q
    cdef const double *r
    cdef const double *s
    cdef double xp, xq, xr, xs
    if f.is_diagonal:
        solve_diagonal(f, x)
        return
    while c + 4 <= k:
        p, q, r, s = (
            get_column(f, c), get_column(f, c + 1), get_column(f, c + 2), get_column(f, c + 3)
        )
        xp = x[c] * p[c]
        xq = (x[c + 1] - xp * p[c + 1]) * q[c + 1]
        xr = (x[c + 2] - xp * p[c + 2] - xq * q[c + 2]) * r[c + 2]
        xs = (x[c + 3] - xp * p[c + 3] - xq * q[c + 3] - xr * r[c + 3]) * s[c + 3]
        x[c], x[c + 1], x[c + 2], x[c + 3] = xp, xq, xr, xs
        c += 4
        for i in range(c, k):
            x[i] -= xp * p[i] + xq * q[i] + xr * r[i] + xs * s[i]
    while c < k:
        p = get_column(f, c)
        x[c] *= p[c]
        for i in range(c + 1, k):
            x[i] -= x[c] * p[i]
        c += 1


cdef inline void solve_upper(const Factor* f, double* x) noexcept nogil:
    """x ← L⁻ᵀx, four columns per pass."""
    cdef Py_ssize_t k = f.size, c = k, i
    cdef const double *p
    cdef const double *q
    cdef const double *r
    cdef const double *s
    cdef double xp, xq, xr, xs
    if f.is_diagonal:
        solve_diagonal(f, x)
        return
    while c % 4:
        c -= 1
        p = get_column(f, c)
        xp = x[c]
        for i in range(c + 1, k):
            xp -= p[i] * x[i]
        x[c] = xp * p[c]
    while c > 0:
        c -= 4
        p, q, r, s = (
            get_column(f, c), get_column(f, c + 1), get_column(f, c + 2), get_column(f, c + 3)
        )
        xp = xq = xr = xs = 0
        for i in range(c + 4, k):
            xp += p[i] * x[i]
            xq += q[i] * x[i]
            xr += r[i] * x[i]
            xs += s[i] * x[i]
        xs = (x[c + 3] - xs) * s[c + 3]
        xr = (x[c + 2] - xr - r[c + 3] * xs) * r[c + 2]
        xq = (x[c + 1] - xq - q[c + 3] * xs - q[c + 2] * xr) * q[c + 1]
        xp = (x[c] - xp - p[c + 3] * xs - p[c + 2] * xr - p[c + 1] * xq) * p[c]
        x[c], x[c + 1], x[c + 2], x[c + 3] = xp, xq, xr, xs


cdef inline double append_row(Factor* f, double* row, double diagonal) noexcept nogil:
    """Border the matrix with `row` and `diagonal`. Leaves L's new row in `row`.

    Returns the reciprocal of the pivot. A dependent row gets a pivot at rounding level, so the
    next step follows the null direction until some weight blocks it.
    """
    cdef Py_ssize_t k = f.size, c
    cdef double squared = 0, inverse
    solve_lower(f, row)
    for c in range(k):
        squared += row[c] * row[c]
    for c in range(k):
        get_column(f, c)[k] = row[c]
    # A negative squared pivot measures the rounding error, which a smaller pivot would amplify.
    inverse = 1 / sqrt(max(fabs(diagonal - squared), 1e-14 * diagonal))
    get_column(f, k)[k] = inverse
    f.size = k + 1
    return inverse


cdef inline double append_diagonal(Factor* f, double diagonal) noexcept nogil:
    """Extend a diagonal matrix by a positive entry. Returns the reciprocal of the pivot."""
    f.data[f.size] = 1 / sqrt(diagonal)
    f.size += 1
    return f.data[f.size - 1]


cdef inline void remove_row(
    Factor* f, Py_ssize_t j, double* a, double* b, double* workspace
) noexcept nogil:
    """Delete row and column `j`, and update `a` and `b`, which both have the form L⁻¹x."""
    cdef Py_ssize_t k = f.size, c, i
    cdef double* old
    cdef double* new
    cdef double removed_a = a[j], removed_b = b[j], pivot, inverse, cos, sin, retained, removed
    if f.is_diagonal:
        f.size = k - 1
        for i in range(j, k - 1):
            f.data[i], a[i], b[i] = f.data[i + 1], a[i + 1], b[i + 1]
        return
    for c in range(j):
        old = get_column(f, c)
        memmove(old + j, old + j + 1, (k - j - 1) * sizeof(double))
    memcpy(workspace + j, get_column(f, j) + j, (k - j) * sizeof(double))
    for c in range(j + 1, k):
        old, new = get_column(f, c), get_column(f, c - 1)
        pivot = 1 / old[c]
        inverse = 1 / sqrt(pivot * pivot + workspace[c] * workspace[c])
        cos, sin = pivot * inverse, workspace[c] * inverse
        new[c - 1] = inverse
        for i in range(c + 1, k):
            retained, removed = old[i], workspace[i]
            new[i - 1] = cos * retained + sin * removed
            workspace[i] = cos * removed - sin * retained
        a[c - 1], removed_a = cos * a[c] + sin * removed_a, cos * removed_a - sin * a[c]
        b[c - 1], removed_b = cos * b[c] + sin * removed_b, cos * removed_b - sin * b[c]
    f.size = k - 1
