"""The 0/1 knapsack: variable fixing by the LP bound, then dynamic programming over capacities."""

from libc.float cimport DBL_EPSILON
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from fysolve._kernels.common.runtime cimport allocate, check_interrupt, reallocate
from fysolve._kernels.common.vmath cimport vmax


cdef struct Item:
    Py_ssize_t index
    int64_t weight
    double score
    int64_t first  # the least capacity in its row of the table


cdef class KnapsackSolver:
    cdef Item* items  # the undecided items, by descending score per weight
    cdef Py_ssize_t count, word_count, cell_count
    cdef int64_t capacity
    cdef double* values  # two rows of best scores by capacity
    cdef uint64_t* table  # a bit for each item and capacity: whether it is selected

    def __cinit__(self, Py_ssize_t d, int64_t capacity):
        self.items = <Item*> allocate(d * sizeof(Item))
        self.values = <double*> allocate(2 * (capacity + 64) * sizeof(double))

    def __dealloc__(self):
        free(self.items)
        free(self.values)
        free(self.table)

    cdef void collect_items(
        self, const double* x, const int64_t* weights, const int64_t* order, Py_ssize_t d
    ) noexcept nogil:
        """List the items that fit and have a positive score."""
        cdef Py_ssize_t i, j
        # Sums must not overflow, and scaling by a power of two is exact.
        cdef double scale = 2.0 ** -90 if vmax(x, d) > 1e280 else 1
        self.count = 0
        for j in range(d):
            i = order[j]
            self.items[self.count] = Item(i, weights[i], scale * x[i], 0)
            self.count += (x[i] > 0) & (weights[i] <= self.capacity)

    cdef void fix_items(self, double* selected) noexcept nogil:
        """Fix the items on which every optimal set agrees with the linear relaxation.

        With the relaxation's dual price, differing from it on an item loses the reduced cost
        |score − price · weight|. No optimal set loses more in total than the greedy set does.
        """
        cdef Py_ssize_t j, undecided_count = 0
        cdef int64_t free_capacity = self.capacity
        cdef double price = 0, gap = 0, reduced_cost
        cdef bint is_full = False
        cdef Item item
        for j in range(self.count):
            item = self.items[j]
            if item.weight <= free_capacity:
                free_capacity -= item.weight
                if is_full and item.weight:
                    gap += price * item.weight * (1 + 8 * DBL_EPSILON) - item.score
            elif not is_full:
                is_full, price = True, item.score / item.weight
        # The order and the reduced costs are rounded, by a relative eps or else by underflow.
        gap = (gap + price * free_capacity) * (1 + 1e-6)
        gap += 16 * DBL_EPSILON * price * self.capacity + 1e-300
        for j in range(self.count):
            item = self.items[j]
            reduced_cost = item.score - price * item.weight
            if is_full and item.weight and fabs(reduced_cost) <= gap:
                self.items[undecided_count] = item
                undecided_count += 1
            elif reduced_cost >= 0:
                selected[item.index] = 1
                self.capacity -= item.weight
        self.count = undecided_count

    cdef int run_dynamic_program(self, double* selected) except -1 nogil:
        cdef Py_ssize_t j, c, stride = self.capacity // 64 + 1
        cdef int64_t min_capacity, remaining_weight = 0, capacity = self.capacity
        cdef double* old = self.values
        cdef double* new = self.values + capacity + 64
        cdef Item* item
        if self.count * stride > self.word_count:
            self.table = <uint64_t*> reallocate(self.table, self.count * stride * sizeof(uint64_t))
            self.word_count = self.count * stride
        memset(self.values, 0, 2 * (capacity + 64) * sizeof(double))
        for j in range(self.count):
            remaining_weight += self.items[j].weight

        for j in range(self.count):
            item = self.items + j
            remaining_weight -= item.weight
            # Backtracking cannot reach a capacity that the remaining items cannot fill.
            min_capacity = max(capacity - remaining_weight, 0)
            item.first = min(max(min_capacity, item.weight), capacity + 1)
            memcpy(
                new + min_capacity, old + min_capacity, (item.first - min_capacity) * sizeof(double)
            )
            for c in range(item.first, capacity + 1, 64):
                self.table[j * stride + (c - item.first) // 64] = update_capacities(
                    old + c, old + c - item.weight, item.score, new + c
                )
            old, new = new, old
            self.cell_count += capacity
            if self.cell_count > 30_000_000:
                self.cell_count = 0
                check_interrupt()

        for j in range(self.count - 1, -1, -1):
            item = self.items + j
            c = capacity - item.first
            if c >= 0 and self.table[j * stride + c // 64] >> (c % 64) & 1:
                selected[item.index] = 1
                capacity -= item.weight
        return 0


cdef inline uint64_t update_capacities(
    const double* previous, const double* shifted, double score, double* best
) noexcept nogil:
    """Update 64 capacities for one item, and return a bit for each at which it is selected."""
    cdef uint64_t c, bits = 0
    cdef double excluded, included
    for c in range(64):
        excluded, included = previous[c], shifted[c] + score
        best[c] = included if included > excluded else excluded
        bits |= <uint64_t> (included > excluded) << c
    return bits


def solve_knapsacks(
    const double[:, ::1] scores,
    const int64_t[:, ::1] order,
    const int64_t[::1] weights,
    int64_t capacity,
    double[:, ::1] selected,
):
    """Write ones at an optimal set into `selected`, given the `order` by score per weight."""
    cdef Py_ssize_t b, d = scores.shape[1]
    cdef KnapsackSolver solver = KnapsackSolver(d, capacity)
    with nogil:
        for b in range(scores.shape[0]):
            solver.capacity = capacity
            solver.collect_items(&scores[b, 0], &weights[0], &order[b, 0], d)
            solver.fix_items(&selected[b, 0])
            if solver.count:
                solver.run_dynamic_program(&selected[b, 0])
