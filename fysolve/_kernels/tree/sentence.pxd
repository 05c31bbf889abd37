# Definitions shared by the dependency tree kernels. `heads[word] == word` marks a root.

from libc.float cimport DBL_MAX
from libc.stdint cimport int64_t

from fysolve._kernels.common.costs cimport assign_difference, compute_overflow_scale, cost
from fysolve._kernels.common.vmath cimport vmax


cdef enum:
    ALIGNMENT = 64


cdef struct Sentence:
    const double* scores  # [word, head], with the root on the diagonal
    Py_ssize_t stride
    Py_ssize_t n
    bint single_root


cdef inline void* align_pointer(void* block) noexcept nogil:
    """Round up to a multiple of ALIGNMENT, so that no vector spans two cache lines."""
    return <char*>block + (-<size_t>block) % ALIGNMENT


cdef inline double compute_max_score(Sentence* sentence, Py_ssize_t word) noexcept nogil:
    """Return a word's maximum arc score, clipped to be finite so that subtraction gives no NaN."""
    return max(vmax(sentence.scores + word * sentence.stride, sentence.n), -DBL_MAX)


cdef inline void compute_arc_costs(Sentence* sentence, Py_ssize_t word, cost* costs) noexcept nogil:
    """Set `costs` to a word's maximum arc score minus each one, scaled to prevent overflow."""
    cdef const double* scores = sentence.scores + word * sentence.stride
    cdef Py_ssize_t head, n = sentence.n
    cdef double best = compute_max_score(sentence, word), scale = compute_overflow_scale(n)
    for head in range(n):
        assign_difference(costs + head, best, scores[head], scale)


cdef struct Subtree:
    Py_ssize_t first, last, size  # of a word's descendants, itself included
    Py_ssize_t unvisited  # the number of unvisited children


cdef inline bint sort_leaves_first(
    const int64_t* heads, Py_ssize_t n, Py_ssize_t* order, Subtree* subtrees
) noexcept nogil:
    """Order each word before its head, and fill `subtrees`. Return False if there is a cycle."""
    cdef Py_ssize_t word, visited_count = 0, sorted_count = 0
    cdef Subtree* parent
    for word in range(n):
        subtrees[word] = Subtree(word, word, 1, 0)
    for word in range(n):
        subtrees[heads[word]].unvisited += heads[word] != word
    for word in range(n):
        if subtrees[word].unvisited == 0:
            order[sorted_count] = word
            sorted_count += 1
    while visited_count < sorted_count:
        word = order[visited_count]
        visited_count += 1
        if heads[word] != word:
            parent = subtrees + heads[word]
            parent.first = min(parent.first, subtrees[word].first)
            parent.last = max(parent.last, subtrees[word].last)
            parent.size += subtrees[word].size
            parent.unvisited -= 1
            if parent.unvisited == 0:
                order[sorted_count] = heads[word]
                sorted_count += 1
    return sorted_count == n
