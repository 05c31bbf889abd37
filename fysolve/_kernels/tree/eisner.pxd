# Eisner's chart of projective trees, over any semiring.
#
# The root is at position 0 and word i at i + 1. A table is indexed [width, start], so that all
# spans of one width are filled by one vectorized loop. Spans past the end hold zero.

from fysolve._kernels.common.padded_rows cimport LANES, Lanes, pad_size, select_lanes
from fysolve._kernels.common.runtime cimport check_interrupt
from fysolve._kernels.tree.semirings cimport Real, accumulate, element, set_one, set_zero, times
from fysolve._kernels.tree.sentence cimport Sentence


cdef enum Table:
    RIGHT  # the first position, with descendants that fill the span
    LEFT  # the last position, likewise
    ADJACENT  # a RIGHT followed by a LEFT, before an arc joins their heads
    RIGHT_JOINED  # ADJACENT, with an arc from the first position to the last
    LEFT_JOINED
    RIGHT_ARC  # that arc alone
    LEFT_ARC
    TABLE_COUNT


cdef struct Rule:
    # The item at `start` is the sum, over each split below its width, of the product of
    # chart[first + start + split * stride] and chart[second + start - split * (stride - 1)].
    Py_ssize_t item, first, second


cdef inline Py_ssize_t get_chart_stride(Py_ssize_t n) noexcept nogil:
    return pad_size(n + LANES)


cdef inline Py_ssize_t get_chart_size(Py_ssize_t n) noexcept nogil:
    return TABLE_COUNT * (n + 1) * get_chart_stride(n)


cdef inline Py_ssize_t get_offset(Py_ssize_t n, Table table, Py_ssize_t width) noexcept nogil:
    return (<Py_ssize_t>table * (n + 1) + width) * get_chart_stride(n)


cdef inline Py_ssize_t get_arc_offset(
    Py_ssize_t n, Py_ssize_t word, Py_ssize_t head
) noexcept nogil:
    if head == word:
        return get_offset(n, RIGHT_ARC, word + 1)
    if head < word:
        return get_offset(n, RIGHT_ARC, word - head) + head + 1
    return get_offset(n, LEFT_ARC, head - word) + word + 1


cdef inline Rule get_rule(Py_ssize_t n, Table table, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t item = get_offset(n, table, width)
    if table == RIGHT:
        return Rule(item, get_offset(n, RIGHT_JOINED, 1), get_offset(n, RIGHT, width - 1) + 1)
    if table == LEFT:
        return Rule(item, get_offset(n, LEFT, 0), get_offset(n, LEFT_JOINED, width))
    return Rule(item, get_offset(n, RIGHT, 0), get_offset(n, LEFT, width - 1) + 1)


cdef inline element compute_term(
    const element* chart, Py_ssize_t n, Rule rule, Py_ssize_t start, Py_ssize_t split
) noexcept nogil:
    cdef Py_ssize_t stride = get_chart_stride(n)
    return times(
        chart[rule.first + start + split * stride],
        chart[rule.second + start - split * (stride - 1)],
    )


cdef inline void clear_chart(element* chart, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(get_chart_size(n)):
        set_zero(chart + i)


cdef inline void apply_rule(
    element* chart, Py_ssize_t n, Table table, Py_ssize_t width
) noexcept nogil:
    """Apply a rule to all spans of one width."""
    cdef Rule rule = get_rule(n, table, width)
    cdef Py_ssize_t i, split, span_count = n + 1 - width, stride = get_chart_stride(n)
    cdef element* items = chart + rule.item
    cdef const element* first = chart + rule.first
    cdef const element* second = chart + rule.second
    cdef Lanes a, b, sums
    if element is Real or element is double:
        for i in range(pad_size(span_count) // LANES):
            sums = (<Lanes*>items)[i]
            for split in range(width):
                a = (<const Lanes*>(first + split * stride))[i]
                b = (<const Lanes*>(second - split * (stride - 1)))[i]
                sums = a * b + sums if element is Real else select_lanes(sums, a + b, a + b, sums)
            (<Lanes*>items)[i] = sums
    else:
        for _ in range(width):
            for i in range(span_count):
                accumulate(items + i, first[i], second[i])
            first, second = first + stride, second - (stride - 1)


cdef inline int run_inside(Sentence* sentence, element* chart) except -1 nogil:
    """Fill a chart in which only the arcs are set. The sum over all trees is RIGHT[n, 0]."""
    cdef Py_ssize_t start, width, n = sentence.n
    cdef element adjacent
    for start in range(n + 1):
        set_one(chart + get_offset(n, RIGHT, 0) + start)
        set_one(chart + get_offset(n, LEFT, 0) + start)
    for width in range(1, n + 1):
        apply_rule(chart, n, ADJACENT, width)
        for start in range(pad_size(n + 1 - width)):
            adjacent = chart[get_offset(n, ADJACENT, width) + start]
            chart[get_offset(n, RIGHT_JOINED, width) + start] = times(
                adjacent, chart[get_offset(n, RIGHT_ARC, width) + start]
            )
            chart[get_offset(n, LEFT_JOINED, width) + start] = times(
                adjacent, chart[get_offset(n, LEFT_ARC, width) + start]
            )
        apply_rule(chart, n, RIGHT, width)
        apply_rule(chart, n, LEFT, width)
        if sentence.single_root and width < n:
            set_zero(chart + get_offset(n, RIGHT, width))  # only a second root could extend it
        if n > 256:
            check_interrupt()
    return 0
