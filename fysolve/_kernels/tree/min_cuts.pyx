"""The sets of words with the least inflow, which are the tight or violated constraints of a tree.

A point is a convex combination of trees if each word has an inflow of 1, and each set of words at
least 1 (Edmonds, 1967). The sets whose first word is v are the cuts between v and a source that
merges the root with the earlier words, so one maximum flow for each v finds them all.
"""

from libc.stdint cimport int64_t

from fysolve._kernels.common.runtime cimport check_interrupt

import numpy as np

cdef enum:
    UNVISITED = -1
    ON_STACK = -2


cdef struct Graph:
    Py_ssize_t n, sink  # the nodes are `sink` to n - 1, and the source n
    double* residuals  # (n + 1, n + 1), from the column's node to the row's
    int64_t* queue
    int64_t* marks
    int64_t* levels
    Py_ssize_t stack_size, level_count
    double tolerance


cdef double augment_flow(Graph* graph) noexcept nogil:
    """Saturate a shortest path from the source to the sink. Returns its capacity, or 0."""
    cdef Py_ssize_t n = graph.n, start = 0, stop = 1, node, tail
    cdef int64_t* successors = graph.marks
    cdef double capacity = 1
    for node in range(graph.sink, n + 1):
        successors[node] = UNVISITED
    graph.queue[0] = successors[graph.sink] = graph.sink
    while successors[n] == UNVISITED:
        if start == stop:
            return 0
        node = graph.queue[start]
        start += 1
        for tail in range(graph.sink, n + 1):
            if successors[tail] == UNVISITED and graph.residuals[node * (n + 1) + tail] > 0:
                successors[tail], graph.queue[stop] = node, tail
                stop += 1
    node = n
    while node != graph.sink:
        capacity = min(capacity, graph.residuals[successors[node] * (n + 1) + node])
        node = successors[node]
    node = n
    while node != graph.sink:
        graph.residuals[successors[node] * (n + 1) + node] -= capacity
        graph.residuals[node * (n + 1) + successors[node]] += capacity
        node = successors[node]
    return capacity


cdef void exclude_reachable(Graph* graph, Py_ssize_t tail) noexcept nogil:
    """Give a level of n to the nodes that the residual graph reaches from `tail`."""
    cdef Py_ssize_t n = graph.n, node
    for node in range(graph.sink + 1, n):
        if graph.levels[node] != n and graph.residuals[node * (n + 1) + tail] > graph.tolerance:
            graph.levels[node] = n
            exclude_reachable(graph, node)


cdef Py_ssize_t number_components(Graph* graph, Py_ssize_t node) noexcept nogil:
    """Number the strongly connected components that reach `node`, each after its predecessors.

    This is Tarjan's algorithm. It returns the lowest index on the stack that reaches `node`.
    """
    cdef Py_ssize_t n = graph.n, index = graph.stack_size, lowest = index, tail
    graph.queue[index], graph.marks[node], graph.levels[node] = node, index, ON_STACK
    graph.stack_size += 1
    for tail in range(graph.sink, n):
        if graph.residuals[node * (n + 1) + tail] > graph.tolerance:
            if graph.levels[tail] == UNVISITED:
                lowest = min(lowest, number_components(graph, tail))
            elif graph.levels[tail] == ON_STACK:
                lowest = min(lowest, graph.marks[tail])
    if lowest == index:
        for tail in range(index, graph.stack_size):
            graph.levels[graph.queue[tail]] = graph.level_count
        graph.stack_size, graph.level_count = index, graph.level_count + 1
    return lowest


def find_min_cuts(const double[:, ::1] arcs, double tolerance):
    """Return for each word v the least inflow of a set that starts at v, and `levels[v]`.

    `arcs` is `[word, head]`, with root arcs on the diagonal. The sets `levels[v] <= k`, for k from
    `levels[v, v]` to the last level below n, are a maximal chain of the sets with that inflow.
    Their constraints span those of the others. A residual capacity below `tolerance` counts as 0.
    """
    cdef Py_ssize_t n = arcs.shape[0], v, i, j
    cdef double[::1] inflows = np.zeros(n)
    cdef double[:, ::1] residuals = np.zeros((n + 1, n + 1))
    cdef int64_t[:, ::1] levels = np.full((n, n), n, np.int64)
    cdef int64_t[:, ::1] workspace = np.empty((2, n + 1), np.int64)
    cdef Graph graph
    cdef double capacity
    with nogil:
        for v in range(n):
            graph = Graph(
                n, v, &residuals[0, 0], &workspace[0, 0], &workspace[1, 0], &levels[v, 0], 0, 0,
                tolerance,
            )
            for i in range(v, n):
                levels[v, i], residuals[i, n] = UNVISITED, 0
                for j in range(n):
                    residuals[i, j] = arcs[i, j]
                    residuals[i, n] += arcs[i, j] if j < v or j == i else 0
            capacity = 1
            while capacity > 0:
                capacity = augment_flow(&graph)
                inflows[v] += capacity
            exclude_reachable(&graph, n)
            for i in range(v, n):
                if levels[v, i] == UNVISITED:
                    number_components(&graph, i)
            if n > 100:
                check_interrupt()
    return inflows.base, levels.base
