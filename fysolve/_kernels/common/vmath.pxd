# Elementary functions without branches or calls, so that loops over them vectorize.
#
# They are accurate to 1 to 3 ulp, given that sums are not reassociated. Every literal is cast,
# because Cython's are doubles and would widen a float32 loop.

from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, fabsf, sqrt, sqrtf
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef inline uint64_t to_bits(floating x) noexcept nogil:
    cdef uint32_t bits32
    cdef uint64_t bits64
    if floating is float:
        memcpy(&bits32, &x, 4)
        return bits32
    else:
        memcpy(&bits64, &x, 8)
        return bits64


cdef inline float float_from_bits(uint32_t bits) noexcept nogil:
    cdef float x
    memcpy(&x, &bits, 4)
    return x


cdef inline double double_from_bits(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, 8)
    return x


cdef inline floating select(bint condition, floating if_true, floating if_false) noexcept nogil:
    """`if_true if condition else if_false`, with both operands evaluated, so without a branch."""
    return if_true if condition else if_false


cdef inline floating vabs(floating x) noexcept nogil:
    if floating is float:
        return fabsf(x)
    else:
        return fabs(x)


cdef inline floating vsqrt(floating x) noexcept nogil:
    if floating is float:
        return sqrtf(x)
    else:
        return sqrt(x)


cdef inline floating _multiply_ln2_high(floating k) noexcept nogil:
    """k times the leading bits of log 2, which is exact for any exponent k."""
    return k * <floating>(0.693115234375 if sizeof(floating) == 4 else 0.6931471803691238)


cdef inline floating _multiply_ln2_low(floating k) noexcept nogil:
    return k * <floating>(
        3.1946184945309415e-05 if sizeof(floating) == 4 else 1.9082149292705877e-10
    )


cdef inline floating _reduce_argument(floating x, int bias, floating* r) noexcept nogil:
    """Write x as k log 2 + r. The low bits of the result hold k + bias."""
    cdef floating magic = <floating>(3LL << (22 if sizeof(floating) == 4 else 51)) + bias
    cdef floating rounded = x * <floating>1.4426950408889634 + magic
    cdef floating k = vabs(rounded) - magic  # vabs prevents algebraic simplification
    r[0] = (x - _multiply_ln2_high(k)) - _multiply_ln2_low(k)
    return rounded


cdef inline floating _make_power_of_two(floating rounded) noexcept nogil:
    """The power of two whose biased exponent is in the low bits of `rounded`."""
    if floating is float:
        return float_from_bits(<uint32_t>to_bits(rounded) << 23)
    else:
        return double_from_bits(to_bits(rounded) << 52)


cdef inline floating exp_remainder(floating r) noexcept nogil:
    """(exp(r) − 1 − r) / r² for |r| ≤ ½ log 2, by a Chebyshev fit."""
    cdef floating q
    if floating is float:
        q = <float>0.0013926250831497611 * r + <float>0.008363232883682618
        q = q * r + <float>0.04166655421298415
        q = q * r + <float>0.16666576666119928
    else:
        q = 2.5100472505694996e-08 * r + 2.7620201591031547e-07
        q = q * r + 2.7557268276905696e-06
        q = q * r + 2.4801521057868204e-05
        q = q * r + 0.00019841269863171557
        q = q * r + 0.0013888888917367081
        q = q * r + 0.008333333333330039
        q = q * r + 0.041666666666623824
        q = q * r + 0.16666666666666669
    return q * r + <floating>0.5


cdef inline floating vexp_nonpositive(floating x) noexcept nogil:
    """exp(x) for x ≤ 0 (in fact up to 40), -inf and NaN. It is cheaper than `vexp`."""
    # The power of two is 2⁶⁰ too large, so that it stays normal where the result does not.
    cdef floating r, unit = <floating>8.673617379884035e-19
    cdef floating rounded = _reduce_argument(x, (127 if sizeof(floating) == 4 else 1023) + 60, &r)
    cdef floating y = ((exp_remainder(r) * r + <floating>1) * (r * unit) + unit)
    cdef bint underflows = x < <floating>(-104 if sizeof(floating) == 4 else -745.2)
    return select(
        underflows, <floating>0, y * select(underflows, <floating>0, _make_power_of_two(rounded))
    )


cdef inline floating vexp(floating x) noexcept nogil:
    """exp(x) for any x, with gradual underflow, and overflow to inf."""
    cdef floating r, first, second
    cdef uint64_t exponent_sum = to_bits(
        _reduce_argument(x, 254 if sizeof(floating) == 4 else 2046, &r)
    )
    if floating is float:
        first = float_from_bits(<uint32_t>exponent_sum >> 1 << 23)
        second = float_from_bits(<uint32_t>(<uint32_t>exponent_sum + 1) >> 1 << 23)
    else:
        first = double_from_bits(exponent_sum >> 1 << 52)
        second = double_from_bits((exponent_sum + 1) >> 1 << 52)
    cdef floating y = ((exp_remainder(r) * r + <floating>1) * r + <floating>1) * first * second
    y = select(x < <floating>(-104 if sizeof(floating) == 4 else -745.2), <floating>0, y)
    return select(x > <floating>(89 if sizeof(floating) == 4 else 710), <floating>INFINITY, y)


cdef inline floating vexpm1(floating x) noexcept nogil:
    """exp(x) − 1 for x ≤ 80, -inf and NaN."""
    cdef floating r
    cdef floating power = _make_power_of_two(
        _reduce_argument(x, 127 if sizeof(floating) == 4 else 1023, &r)
    )
    cdef floating y = (exp_remainder(r) * r * r + r) * power + (power - <floating>1)
    return select(x < <floating>-40, <floating>-1, y)


cdef inline floating _split_exponent(floating x, floating* mantissa) noexcept nogil:
    """Write a positive normal x as mantissa · 2^result, with the mantissa from √½ to √2."""
    cdef uint32_t bits32
    cdef uint64_t bits64
    if floating is float:
        bits32 = <uint32_t>to_bits(x) + 0x004AFB0DU
        mantissa[0] = float_from_bits((bits32 & 0x007FFFFFU) + 0x3F3504F3U)
        return <float>(<int32_t>(bits32 >> 23) - 127)
    else:
        bits64 = to_bits(x) + 0x00095F6200000000ULL
        mantissa[0] = double_from_bits((bits64 & 0x000FFFFFFFFFFFFFULL) + 0x3FE6A09E00000000ULL)
        # AVX2 cannot convert int64, so the exponent goes into the low bits of 2⁵².
        return double_from_bits(bits64 >> 52 | 0x4330000000000000ULL) - 4503599627371519.0


cdef inline floating _compute_log(floating exponent, floating f) noexcept nogil:
    """log((1 + f) · 2^exponent), by a Chebyshev fit to 2 atanh(f / (2 + f))."""
    cdef floating q, s = f / (<floating>2 + f), z = s * s
    if floating is float:
        q = <float>0.29580985929974424 * z + <float>0.39988757716604845
        q = q * z + <float>0.6666668509542907
    else:
        q = 0.14617807153417325 * z + 0.15331611722055008
        q = q * z + 0.1818289243253687
        q = q * z + 0.22222211089379496
        q = q * z + 0.28571428626253836
        q = q * z + 0.3999999999989889
        q = q * z + 0.666666666666667
    return exponent * <floating>0.6931471805599453 + (f - s * (f - z * q))


cdef inline floating vlog_normal(floating x) noexcept nogil:
    """log(x) for positive, finite, normal x, and something finite for any other."""
    cdef floating mantissa
    cdef floating exponent = _split_exponent(x, &mantissa)
    return _compute_log(exponent, mantissa - <floating>1)


cdef inline floating vlog_positive(floating x) noexcept nogil:
    """`vlog_normal` that is also right for subnormal x."""
    cdef bint is_small = x < <floating>1e-30
    cdef floating mantissa, scaled = x * <floating>18446744073709551616.0
    cdef floating exponent = _split_exponent(select(is_small, scaled, x), &mantissa)
    return _compute_log(
        exponent - select(is_small, <floating>64, <floating>0), mantissa - <floating>1
    )


cdef inline floating vlog(floating x) noexcept nogil:
    """log(x) for any x: -inf at 0, and NaN below it."""
    cdef floating y = select(x < <floating>INFINITY, vlog_positive(x), x)
    y = select(x == <floating>0, <floating>-INFINITY, y)
    return select(x < <floating>0, <floating>NAN, y)


cdef inline floating vlog_sum(floating base, floating x) noexcept nogil:
    """`vlog_normal(base + x)` for a base of 0 or 1, as accurate near 1 as if the sum were exact."""
    cdef floating mantissa, one = 1
    cdef floating exponent = _split_exponent(base + x, &mantissa)
    return _compute_log(exponent, select(exponent == <floating>0, x + (base - one), mantissa - one))


cdef inline floating vlog1p(floating x) noexcept nogil:
    """log(1 + x) for finite x > −1, and something finite for any other finite x."""
    return vlog_sum(<floating>1, x)


cdef inline floating vmax(const floating* x, Py_ssize_t n) noexcept nogil:
    """Return the maximum of `n` numbers that are not NaN, or -inf if `n` is 0."""
    # Compilers vectorize a maximum only over integers, so compare keys of the same order.
    cdef Py_ssize_t i
    cdef int32_t bits32, max_key32 = -0x7F800001
    cdef int64_t bits64, max_key64 = -0x7FF0000000000001LL
    if floating is float:
        for i in range(n):
            bits32 = <int32_t>to_bits(x[i])
            max_key32 = max(max_key32, bits32 ^ (bits32 >> 31 & INT32_MAX))
        return float_from_bits(max_key32 ^ (max_key32 >> 31 & INT32_MAX))
    else:
        for i in range(n):
            bits64 = <int64_t>to_bits(x[i])
            max_key64 = max(max_key64, bits64 ^ (bits64 >> 63 & INT64_MAX))
        return double_from_bits(max_key64 ^ (max_key64 >> 63 & INT64_MAX))
