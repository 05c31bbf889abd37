# The best arborescence of a dense graph in O(n²): Chu, Liu and Edmonds's contraction of cycles,
# along a growing path as in Tarjan's version.
#
# A node is a word or a contracted cycle. Its row holds the cost of the arc from each word.
# For a single root, arcs from the root have lexicographically infinite cost: a node selects one
# only if it has no other incoming arc. No penalty is added to the sums.

from libc.math cimport INFINITY
from libc.stdint cimport UINT64_MAX, int64_t, uint64_t
from libc.stdlib cimport free

from fysolve._kernels.common.costs cimport assign, cost, less, minimum, subtract, to_double
from fysolve._kernels.common.padded_rows cimport pad_size
from fysolve._kernels.common.runtime cimport allocate, check_interrupt
from fysolve._kernels.common.vmath cimport to_bits
from fysolve._kernels.tree.sentence cimport Sentence, compute_arc_costs


cdef enum:
    ROOT = -1
    NONE = -1


cdef enum State:
    UNVISITED
    ON_PATH
    ROOTED


cdef struct Node:
    State state
    Py_ssize_t head  # the source word of its selected arc, or ROOT
    Py_ssize_t parent  # in the union-find forest, whose roots are the outermost cycles
    Py_ssize_t previous  # on the path, and later among the members of a cycle
    Py_ssize_t last_member  # of a cycle: the head of its linked list of members


cdef inline Py_ssize_t find_argmin(const cost* row, Py_ssize_t width) noexcept nogil:
    """Return the index of the first minimum of `row`, where -inf is ordered last."""
    cdef Py_ssize_t j, best = width
    cdef uint64_t min_bits = UINT64_MAX
    if cost is double:
        # That is the order of their bits as unsigned integers, whose minimum vectorizes.
        for j in range(width):
            min_bits = min(min_bits, to_bits(row[j]))
        for j in range(width):
            best = min(best, j if to_bits(row[j]) == min_bits else width)
    else:
        best = 0
        for j in range(width):
            if to_double(row[best]) < 0 or (to_double(row[j]) >= 0 and less(row[j], row[best])):
                best = j
    return best


cdef inline Py_ssize_t find_outermost_cycle(Node* nodes, Py_ssize_t node) noexcept nogil:
    while nodes[node].parent != node:
        nodes[node].parent = nodes[nodes[node].parent].parent
        node = nodes[node].parent
    return node


cdef inline cost compute_reduced_cost(const cost* row, Node* node, Py_ssize_t head) noexcept nogil:
    """Return the cost of replacing a cycle member's selected arc by the arc from `head`."""
    return subtract(row[head], row[node.head])


cdef inline void contract_cycle(
    cost* rows, Py_ssize_t width, Node* nodes, Py_ssize_t first, Py_ssize_t last, Py_ssize_t cycle
) noexcept nogil:
    """Replace the path from `first` to `last`, which forms a cycle, by the node `cycle`."""
    cdef cost* merged = rows + cycle * (width + 1)
    cdef const cost* row
    cdef cost selected_cost
    cdef Py_ssize_t j, member = last
    nodes[cycle] = Node(ON_PATH, ROOT, cycle, nodes[first].previous, last)
    nodes[first].previous = NONE
    for j in range(ROOT, width):
        assign(merged + j, INFINITY)
    while member != NONE:
        row = rows + member * (width + 1)
        selected_cost = row[nodes[member].head]
        merged[ROOT] = minimum(merged[ROOT], subtract(row[ROOT], selected_cost))
        for j in range(width):
            merged[j] = minimum(merged[j], subtract(row[j], selected_cost))
        nodes[member].parent = cycle
        member = nodes[member].previous


cdef inline void expand_cycle(
    const cost* rows, Py_ssize_t width, Node* nodes, Py_ssize_t cycle
) noexcept nogil:
    """Assign the selected arc of a cycle to the member at which it ends."""
    cdef Py_ssize_t head = nodes[cycle].head, member = nodes[cycle].last_member, entered = member
    while member != NONE:
        if less(
            compute_reduced_cost(rows + member * (width + 1), nodes + member, head),
            compute_reduced_cost(rows + entered * (width + 1), nodes + entered, head),
        ):
            entered = member
        member = nodes[member].previous
    nodes[entered].head = head


cdef inline int find_best_arborescence(
    Sentence* sentence, int64_t* heads, cost* type_tag
) except -1 nogil:
    """Fill `heads`, and return whether a tree exists. `type_tag` only selects the cost type."""
    cdef Py_ssize_t n = sentence.n, width = pad_size(n), count = n, root_count = 0
    cdef Py_ssize_t word, j, node, head, source
    cdef Node* nodes = <Node*>allocate(2 * n * (sizeof(Node) + (width + 1) * sizeof(cost)))
    # Index -1 of a row holds the cost from the root. -inf marks the words inside the node.
    cdef cost* rows = <cost*>(nodes + 2 * n) + 1
    cdef cost* row
    try:
        for word in range(n):
            row = rows + word * (width + 1)
            for j in range(n, width):
                assign(row + j, INFINITY)
            compute_arc_costs(sentence, word, row)
            row[ROOT] = row[word]
            assign(row + word, -INFINITY)
            nodes[word] = Node(UNVISITED, ROOT, word, NONE, NONE)

        for word in range(n):
            node = word if nodes[word].state == UNVISITED else NONE
            while node != NONE:
                if n > 2048:
                    check_interrupt()
                row = rows + node * (width + 1)
                head = find_argmin(row, width)
                if not -INFINITY < to_double(row[head]) < INFINITY or (
                    not sentence.single_root and less(row[ROOT], row[head])
                ):
                    head, root_count = ROOT, root_count + 1
                    if to_double(row[ROOT]) == INFINITY or (
                        sentence.single_root and root_count > 1
                    ):
                        return False
                nodes[node].head, nodes[node].state = head, ON_PATH

                source = NONE if head == ROOT else find_outermost_cycle(nodes, head)
                if source == NONE or nodes[source].state == ROOTED:
                    while node != NONE:
                        nodes[node].state = ROOTED
                        node = nodes[node].previous
                elif nodes[source].state == UNVISITED:
                    nodes[source].previous, node = node, source
                else:
                    contract_cycle(rows, width, nodes, source, node, count)
                    node, count = count, count + 1

        for node in range(count - 1, n - 1, -1):
            expand_cycle(rows, width, nodes, node)
        for word in range(n):
            heads[word] = word if nodes[word].head == ROOT else nodes[word].head
        return True
    finally:
        free(nodes)
