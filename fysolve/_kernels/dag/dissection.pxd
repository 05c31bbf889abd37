# Linear systems in the Laplacian of a graph whose nodes have coordinates in the plane.
#
# Nested dissection (George, 1973) orders the nodes, and the multifrontal method eliminates them:
# for n nodes of a grid, in O(n^1.5) time and O(n log n) memory. A front is a dense upper triangular
# matrix of weights, over one separator and the later nodes that its subgraph is adjacent to.

from libc.stdint cimport int32_t
from libc.stdlib cimport free, qsort
from libc.string cimport memcpy

from fysolve._kernels.common.elimination cimport add_scaled, invert_pivot
from fysolve._kernels.common.padded_rows cimport (
    LANES, Lanes, clear, dot, pad_size, row_sum, specialized
)
from fysolve._kernels.common.runtime cimport allocate, allocate_zeros, check_interrupt, reallocate

cdef enum:
    LEAF_SIZE = 8  # the number of nodes below which a subgraph is not split
    BLOCK = 4  # the number of rows of a front that are updated together


cdef struct Front:
    int32_t first, pivot_count  # its separator, as a range of the elimination order
    int32_t size, pitch
    int32_t[2] children  # or -1
    Py_ssize_t node_offset  # in `nodes` and `parent_columns`
    Py_ssize_t factor_offset


cdef struct Laplacian:
    Py_ssize_t node_count, front_count
    int32_t* starts  # the offset of each node in `neighbours`, `arcs` and `columns`
    int32_t* neighbours
    int32_t* arcs
    int32_t* columns  # of each later neighbour in the node's front, and -1 for an earlier one
    int32_t* order  # the nodes in elimination order
    Front* fronts  # in postorder
    int32_t* nodes  # of each front, in elimination order
    int32_t* parent_columns  # of those nodes in the parent front
    double* factor  # the pivot rows of each front, from the vector that holds the diagonal
    double* inverses  # reciprocals of the pivots, in elimination order
    double* vector  # workspace for BLOCK rows of a front
    double* stack  # workspace for the fronts on a path of the separator tree


cdef inline int32_t* allocate_indices(Py_ssize_t count) except NULL nogil:
    return <int32_t*> allocate_zeros(count * sizeof(int32_t))


cdef inline int compare_indices(const void* a, const void* b) noexcept nogil:
    return (<const int32_t*> a)[0] - (<const int32_t*> b)[0]


cdef inline Py_ssize_t align_down(Py_ssize_t column) noexcept nogil:
    return <size_t> column // LANES * LANES


cdef inline int32_t append_front(
    Laplacian* system, int32_t start, int32_t stop, int32_t lower_child, int32_t upper_child
) noexcept nogil:
    cdef Front* front = &system.fronts[system.front_count]
    front.first, front.pivot_count = start, stop - start
    front.children[0], front.children[1] = lower_child, upper_child
    system.front_count += 1
    return system.front_count - 1


cdef inline int32_t dissect(
    Laplacian* system, const int32_t* coordinates, int32_t* labels, int32_t start, int32_t stop
) noexcept nogil:
    """Reorder `order[start:stop]`, and append its fronts. Returns the last, or -1 if it is empty.

    `labels` is workspace, in which a node on the lower side of a cut gets that cut's unique label.
    """
    cdef int32_t* order = system.order
    cdef int32_t[2] low = [2147483647, 2147483647], high = [0, 0], children = [-1, -1]
    cdef int32_t k, e, node, axis, label, middle = start, first = start
    if start == stop:
        return -1
    for k in range(start, stop):
        for axis in range(2):
            low[axis] = min(low[axis], coordinates[2 * order[k] + axis])
            high[axis] = max(high[axis], coordinates[2 * order[k] + axis])
    axis = high[1] - low[1] > high[0] - low[0]
    if stop - start > LEAF_SIZE and high[axis] > low[axis]:
        labels[system.node_count] += 1
        label = labels[system.node_count]
        for k in range(start, stop):
            node = order[k]
            if coordinates[2 * node + axis] <= low[axis] + (high[axis] - low[axis] - 1) // 2:
                order[k], order[middle], labels[node] = order[middle], node, label
                middle += 1
        first = middle
        for k in range(middle, stop):
            node = order[k]
            for e in range(system.starts[node], system.starts[node + 1]):
                if labels[system.neighbours[e]] == label:
                    break
            else:
                order[k], order[first] = order[first], node
                first += 1
        children[0] = dissect(system, coordinates, labels, start, middle)
        children[1] = dissect(system, coordinates, labels, middle, first)
    return append_front(system, first, stop, children[0], children[1])


cdef inline int analyze_fronts(
    Laplacian* system, const int32_t* ranks, int32_t* columns, Py_ssize_t* stack_sizes
) except -1 nogil:
    """Find each front's nodes, and allocate the factor. `columns` is zeroed workspace."""
    cdef Py_ssize_t f, c, k, e, capacity = 0, node_total = 0, factor_size = 0, max_pitch = 0
    cdef int32_t node, rank, size, stop
    cdef int32_t* nodes
    cdef Front* front
    cdef Front* child
    for f in range(system.front_count):
        if capacity < node_total + system.node_count:
            capacity = 2 * node_total + system.node_count
            system.nodes = <int32_t*> reallocate(system.nodes, capacity * sizeof(int32_t))
            system.parent_columns = <int32_t*> reallocate(
                system.parent_columns, capacity * sizeof(int32_t)
            )
        front, nodes = &system.fronts[f], system.nodes + node_total
        size, stop = front.pivot_count, front.first + front.pivot_count
        # `nodes` holds ranks until it is sorted. A column of -1 marks a node that it contains.
        for k in range(front.first, stop):
            nodes[k - front.first], node = k, system.order[k]
            for e in range(system.starts[node], system.starts[node + 1]):
                rank = ranks[system.neighbours[e]]
                if rank >= stop and columns[rank] >= 0:
                    nodes[size], columns[rank] = rank, -1
                    size += 1
        for c in range(2):
            if front.children[c] >= 0:
                child = &system.fronts[front.children[c]]
                for k in range(child.pivot_count, child.size):
                    rank = ranks[system.nodes[child.node_offset + k]]
                    if rank >= stop and columns[rank] >= 0:
                        nodes[size], columns[rank] = rank, -1
                        size += 1
        qsort(nodes + front.pivot_count, size - front.pivot_count, sizeof(int32_t), compare_indices)
        for k in range(size):
            columns[nodes[k]] = k
            nodes[k] = system.order[nodes[k]]

        front.size, front.pitch = size, pad_size((size + BLOCK - 1) // BLOCK * BLOCK)
        front.node_offset, front.factor_offset = node_total, factor_size
        for k in range(front.pivot_count):
            factor_size += front.pitch - align_down(k)
            for e in range(system.starts[nodes[k]], system.starts[nodes[k] + 1]):
                rank = ranks[system.neighbours[e]]
                system.columns[e] = columns[rank] if rank > front.first + k else -1
        stack_sizes[f] = 0
        for c in range(2):
            if front.children[c] >= 0:
                child = &system.fronts[front.children[c]]
                stack_sizes[f] = max(stack_sizes[f], stack_sizes[front.children[c]])
                for k in range(child.pivot_count, child.size):
                    e = child.node_offset + k
                    system.parent_columns[e] = columns[ranks[system.nodes[e]]]
        stack_sizes[f] += <Py_ssize_t> front.pitch * front.pitch
        node_total, max_pitch = node_total + size, max(max_pitch, front.pitch)
    system.factor = <double*> allocate(factor_size * sizeof(double))
    system.inverses = <double*> allocate(system.node_count * sizeof(double))
    system.vector = <double*> allocate(BLOCK * max_pitch * sizeof(double))
    system.stack = <double*> allocate(stack_sizes[system.front_count - 1] * sizeof(double))
    return 0


cdef inline int initialize(
    Laplacian* system,
    const int32_t* coordinates,
    Py_ssize_t node_count,
    const int32_t* endpoints,
    Py_ssize_t arc_count,
) except -1 nogil:
    """Analyze a connected graph. `system` must be zeroed, and passed to `release` afterwards."""
    cdef Py_ssize_t k, e
    system.node_count = node_count
    system.starts, system.order = allocate_indices(node_count + 2), allocate_indices(node_count)
    system.neighbours = allocate_indices(2 * arc_count)
    system.arcs = allocate_indices(2 * arc_count)
    system.columns = allocate_indices(2 * arc_count)
    for k in range(2 * arc_count):
        system.starts[endpoints[k] + 2] += 1
    for k in range(node_count):
        system.starts[k + 2] += system.starts[k + 1]
        system.order[k] = k
    for k in range(2 * arc_count):
        e = system.starts[endpoints[k] + 1]
        system.neighbours[e], system.arcs[e] = endpoints[k ^ 1], k >> 1
        system.starts[endpoints[k] + 1] += 1
    # A front without pivots has two children, so there are fewer than two fronts for each node.
    system.fronts = <Front*> allocate(2 * node_count * sizeof(Front))
    cdef int32_t* workspace = allocate_indices(6 * node_count + 2)
    try:
        # The last node is grounded, in a front of its own. A weakly connected ground would give
        # the other nodes a large common potential, and their differences large rounding errors.
        k = dissect(system, coordinates, workspace, 0, node_count - 1)
        append_front(system, node_count - 1, node_count, k, -1)
        workspace[node_count] = 0
        for k in range(node_count):
            workspace[system.order[k]] = k
        analyze_fronts(
            system, workspace, workspace + node_count, <Py_ssize_t*> (workspace + 2 * node_count)
        )
    finally:
        free(workspace)
    return 0


cdef inline void release(Laplacian* system) noexcept nogil:
    free(system.starts)
    free(system.neighbours)
    free(system.arcs)
    free(system.columns)
    free(system.order)
    free(system.fronts)
    free(system.nodes)
    free(system.parent_columns)
    free(system.factor)
    free(system.inverses)
    free(system.vector)
    free(system.stack)


cdef inline specialized add_block_product(
    const double* factors, const double* rows, Py_ssize_t row_count, Py_ssize_t pitch,
    double* out, int count,
) noexcept nogil:
    """Add `factors.T @ rows` to BLOCK rows and `count` vectors of `out`."""
    cdef Lanes[3 * BLOCK] sums
    cdef Py_ssize_t k, r, v
    for r in range(BLOCK):
        for v in range(count):
            sums[3 * r + v] = (<Lanes*> (out + r * pitch))[v]
    for k in range(row_count):
        for r in range(BLOCK):
            for v in range(count):
                sums[3 * r + v] += (<const Lanes*> (rows + k * pitch))[v] * factors[BLOCK * k + r]
    for r in range(BLOCK):
        for v in range(count):
            (<Lanes*> (out + r * pitch))[v] = sums[3 * r + v]


cdef inline void eliminate_pivots(
    const Laplacian* system, const Front* front, double* matrix
) noexcept nogil:
    """Store the pivot rows in the factor, and add their fill-in to the other rows of `matrix`."""
    cdef Py_ssize_t pitch = front.pitch, block, i, j, k, first, column, count
    cdef double* inverses = system.inverses + front.first
    cdef double* factor = system.factor + front.factor_offset
    cdef double* factors = system.vector
    cdef double* row
    for k in range((front.size + BLOCK - 1) // BLOCK):
        block = BLOCK * k
        count, column = min(block, front.pivot_count), align_down(block)
        row = matrix + block * pitch
        for i in range(count):
            for j in range(BLOCK):
                factors[BLOCK * i + j] = matrix[i * pitch + block + j] * inverses[i]
        while column + 3 * LANES <= pitch:
            add_block_product(factors, matrix + column, count, pitch, row + column, 3)
            column += 3 * LANES
        if column + 2 * LANES == pitch:
            add_block_product(factors, matrix + column, count, pitch, row + column, 2)
        elif column < pitch:
            add_block_product(factors, matrix + column, count, pitch, row + column, 1)
        for i in range(block, min(block + BLOCK, front.pivot_count)):
            row, first = matrix + i * pitch, align_down(i)
            for j in range(LANES):
                row[first + j] = row[first + j] if first + j > i else 0
            inverses[i] = invert_pivot(row_sum(row + first, pitch - first))
            for j in range(i + 1, block + BLOCK):
                add_scaled(
                    matrix + j * pitch + first, row[j] * inverses[i], row + first, pitch - first
                )
            memcpy(factor, row + first, (pitch - first) * sizeof(double))
            factor += pitch - first


cdef inline int factorize_subtree(
    const Laplacian* system, const Front* front, const double* weights, double* matrix
) except -1 nogil:
    cdef Py_ssize_t pitch = front.pitch, c, i, j, e
    cdef double* update = matrix + pitch * pitch
    cdef double* row
    cdef const int32_t* columns
    cdef const Front* child
    clear(matrix, (front.size + BLOCK - 1) // BLOCK * BLOCK * pitch)
    for i in range(front.pivot_count):
        j = system.order[front.first + i]
        for e in range(system.starts[j], system.starts[j + 1]):
            if system.columns[e] >= 0:
                matrix[i * pitch + system.columns[e]] += weights[system.arcs[e]]
    for c in range(2):
        if front.children[c] >= 0:
            child = &system.fronts[front.children[c]]
            factorize_subtree(system, child, weights, update)
            columns = system.parent_columns + child.node_offset
            for i in range(child.pivot_count, child.size):
                row = matrix + columns[i] * pitch
                for j in range(i + 1, child.size):
                    row[columns[j]] += update[i * child.pitch + j]
    eliminate_pivots(system, front, matrix)
    if front.size > 400:
        check_interrupt()
    return 0


cdef inline int factorize(const Laplacian* system, const double* weights) except -1 nogil:
    return factorize_subtree(system, &system.fronts[system.front_count - 1], weights, system.stack)


cdef inline const int32_t* gather_values(
    const Laplacian* system, const Front* front, const double* values
) noexcept nogil:
    """Copy the values at the front's nodes to `system.vector`, and return those nodes."""
    cdef const int32_t* nodes = system.nodes + front.node_offset
    cdef Py_ssize_t k
    for k in range(front.pitch):
        system.vector[k] = values[nodes[k]] if k < front.size else 0
    return nodes


cdef inline void solve(const Laplacian* system, double* values) noexcept nogil:
    """Replace the supplies `values`, which sum to 0, by the potentials."""
    cdef double* x = system.vector
    cdef const double* row = system.factor
    cdef const int32_t* nodes
    cdef const Front* front
    cdef Py_ssize_t f, i, first
    for f in range(system.front_count):
        front = &system.fronts[f]
        nodes = gather_values(system, front, values)
        for i in range(front.pivot_count):
            first = align_down(i)
            add_scaled(x + first, x[i] * system.inverses[front.first + i], row, front.pitch - first)
            row += front.pitch - first
        for i in range(front.size):
            values[nodes[i]] = x[i]
    for f in range(system.front_count - 1, -1, -1):
        front = &system.fronts[f]
        nodes = gather_values(system, front, values)
        for i in range(front.pivot_count - 1, -1, -1):
            first = align_down(i)
            row -= front.pitch - first
            x[i] += dot(row, x + first, front.pitch - first)
            x[i] *= system.inverses[front.first + i]
            values[nodes[i]] = x[i]
