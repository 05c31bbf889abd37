# Memory allocation and interrupt checks for kernels that run without the GIL.

from libc.stdlib cimport realloc
from libc.string cimport memset


cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/mman.h>
    #define fy_use_huge_pages(start, size) madvise(start, size, MADV_HUGEPAGE)
    #else
    #define fy_use_huge_pages(start, size)
    #endif
    """
    void use_huge_pages "fy_use_huge_pages"(void* start, size_t size) noexcept nogil

cdef enum:
    PAGE_SIZE = 4096
    HUGE_PAGE_THRESHOLD = 4 << 20  # the same threshold as NumPy's


cdef inline int check_interrupt() except -1 with gil:
    """Raise if SIGINT was received. A long-running kernel calls this every few milliseconds."""
    from fysolve.threads import check_interrupt as raise_if_interrupted
    raise_if_interrupted()
    return 0


cdef inline void* reallocate(void* block, size_t size) except NULL nogil:
    cdef void* resized = realloc(block, size if size else 1)
    if resized == NULL:
        with gil:
            raise MemoryError(f"could not allocate {size} bytes")
    if size >= HUGE_PAGE_THRESHOLD:
        # Faulting in small pages can take longer than the kernel that fills them.
        use_huge_pages(<char*>resized + -<size_t>resized % PAGE_SIZE, size - PAGE_SIZE)
    return resized


cdef inline void* allocate(size_t size) except NULL nogil:
    return reallocate(NULL, size)


cdef inline void* allocate_zeros(size_t size) except NULL nogil:
    return memset(allocate(size), 0, size)
