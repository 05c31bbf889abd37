# Strongly connected components of a fractional assignment's residual graph. Only an entry inside
# one component can be nonzero.
#
# A positive weight is an arc from a row to a column, and one above `threshold` also an arc back.
# The slack node is one more node, for the mass that each row and column leaves unmatched.

from fysolve._kernels.assignment.laplacian cimport Graph
from fysolve._kernels.assignment.matching cimport count_work


cdef struct Search:
    const double* unmatched  # for each node, a weight like the others
    double threshold
    Py_ssize_t* cursor  # the index of each node's next neighbour


cdef inline Py_ssize_t find_next_neighbour(
    const Graph* g, Search* s, Py_ssize_t node
) noexcept nogil:
    """Return the next successor of `node`, or -1. The slack node has the index `g.size`."""
    cdef Py_ssize_t k = s.cursor[node], width = g.width, neighbour = -1
    if node == g.size:
        while k < width + g.n and not s.unmatched[k] > (0 if k < width else s.threshold):
            k += 1
        neighbour = k if k < width + g.n else -1
    elif node < width:
        while k < g.n and not g.weights[k * width + node] > s.threshold:
            k += 1
        if k < g.n or (k == g.n and s.unmatched[node] > s.threshold):
            neighbour = width + k if k < g.n else g.size
    else:
        while k < g.m and not g.weights[(node - width) * width + k] > 0:
            k += 1
        if k < g.m or (k == g.m and s.unmatched[node] > 0):
            neighbour = k if k < g.m else g.size
    s.cursor[node] = k + 1
    return neighbour


cdef inline int label_components(
    Graph* g, const double* unmatched, double threshold, Py_ssize_t* labels
) except -1 nogil:
    """Label the strongly connected components, by Tarjan's algorithm.

    `labels` has five entries for each node, including the slack node.
    """
    cdef Py_ssize_t node_count = g.size + 1, root, node, successor, depth, stack_size = 0
    cdef Py_ssize_t* low = labels + node_count
    cdef Py_ssize_t* stack = labels + 2 * node_count
    cdef Py_ssize_t* path = labels + 3 * node_count
    cdef Search search = Search(unmatched, threshold, labels + 4 * node_count)
    # A label is first -1, then the node's stack index, then `node_count` plus its component.
    for node in range(node_count):
        labels[node], search.cursor[node] = -1, 0
    for root in range(g.width, g.width + g.n):
        depth, successor = 0, root
        while depth or labels[root] < 0:
            if successor >= 0 and labels[successor] < 0:
                labels[successor] = low[successor] = stack_size
                stack[stack_size], path[depth] = successor, successor
                stack_size, depth = stack_size + 1, depth + 1
                count_work(&g.work, g.m)
            node = path[depth - 1]
            successor = find_next_neighbour(g, &search, node)
            while successor >= 0 and labels[successor] >= 0:
                low[node] = min(low[node], labels[successor])
                successor = find_next_neighbour(g, &search, node)
            if successor >= 0:
                continue
            depth -= 1
            if low[node] < labels[node]:
                low[path[depth - 1]] = min(low[path[depth - 1]], low[node])
                continue
            while stack_size > low[node]:
                stack_size -= 1
                labels[stack[stack_size]] = node_count + node
    return 0
