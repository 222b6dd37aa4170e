// What the generated kernels call. Each function treats NaN and the infinities as torch does.

// Only under this name does glibc declare its vector forms of exp, tanh and the like. The compiler
// itself gets no licence to bend the arithmetic.
#ifdef __linux__
#define __FAST_MATH__
#endif
#include <cmath>
#include <limits>

using Long = long long;
using Byte = unsigned char;
#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline)) void

// bfloat16: the upper half of a float, rounded to nearest even.
struct BFloat16 {
    unsigned short bits;
    BFloat16(float value) {
        unsigned whole;
        __builtin_memcpy(&whole, &value, 4);
        bits = value != value ? 0x7fc0 : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
    }
    operator float() const {
        unsigned whole = unsigned(bits) << 16;
        float value;
        __builtin_memcpy(&value, &whole, 4);
        return value;
    }
};

enum Fault { NONE, BAD_INDEX, ZERO_DIVISOR };
static thread_local Fault fault;

INLINE Long within(Long place, Long size) {
    if (__builtin_expect(place >= 0 && place < size, 1)) return place;
    fault = BAD_INDEX;
    return 0;
}

template <class T> using Limits = std::numeric_limits<T>;
template <class T> INLINE T highest() { return Limits<T>::has_infinity ? Limits<T>::infinity() : Limits<T>::max(); }
template <class T> INLINE T lowest() { return Limits<T>::has_infinity ? -Limits<T>::infinity() : Limits<T>::min(); }
template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T logistic(T x) { return 1 / (1 + std::exp(-x)); }
// Both sides are computed, since a call under a branch keeps a loop from being vectorised.
template <class A, class B> INLINE B pick(bool first, A a, B b) { return first ? B(a) : b; }

template <class T> INLINE T between(T start, T end, T share) {
    return std::abs(share) < T(0.5) ? start + share * (end - start) : end - (end - start) * (1 - share);
}

template <class T> INLINE T huber(T error, T width) {
    return std::abs(error) < width ? T(0.5) * error * error / width : std::abs(error) - T(0.5) * width;
}

template <class T> INLINE T huber_slope(T error, T width) {
    return error <= -width ? -1 : error >= width ? 1 : error / width;
}

// With the divisor's sign, as in Python.
template <class T> INLINE T modulo(T a, T b) {
    T rest;
    if constexpr (Limits<T>::is_integer) {
        if (b == 0) fault = ZERO_DIVISOR;
        rest = b == 0 || (Limits<T>::is_signed && b == T(-1)) ? 0 : a % b;
    } else {
        rest = std::fmod(a, b);
    }
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> INLINE T folded(T (&totals)[16]) {
    typedef T Four __attribute__((vector_size(4 * sizeof(T))));
    Four parts[4];
    __builtin_memcpy(parts, totals, sizeof(parts));
    Four sums = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// The place of the first best term, or of the first NaN.
template <class T> struct Best {
    T value;
    Long place, seen;
    void see(T term, bool better) {
        if (!seen || better || (term != term && value == value)) value = term, place = seen;
        seen++;
    }
};

// BLAS works by columns, so it is given the transposed product. Its integers may have 32 bits or 64.
using Gemm = void(const char*, const char*, Long*, Long*, Long*, float*, float*, Long*, float*, Long*, float*,
                  float*, Long*);
struct Blas {
    Gemm* gemm;
    int (*get_threads)();
    void (*set_threads)(int);
};
// What a program is called with.
struct Table {
    Blas small, large;
    Long threads;
    char* memory[];
};
static thread_local Table* table;

static void product(bool is_small, Long rows, Long columns, Long inner, float* left, bool left_by_columns,
                    Long left_step, float* right, bool right_by_columns, Long right_step, float* out, Long out_step) {
    Blas& blas = is_small ? table->small : table->large;
    int wanted = is_small ? 1 : table->threads, before = blas.get_threads ? blas.get_threads() : wanted;
    float one = 1, zero = 0;
    if (before != wanted) blas.set_threads(wanted);
    blas.gemm(right_by_columns ? "T" : "N", left_by_columns ? "T" : "N", &columns, &rows, &inner, &one, right,
              &right_step, left, &left_step, &zero, out, &out_step);
    if (before != wanted) blas.set_threads(before);
}

// For as long as it lives, numbers under 1e-38 count as 0. Adam's moments of an idle unit decay to such
// numbers, on which x86 processors take a hundred times as long.
struct Flushing {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    Flushing() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~Flushing() { __builtin_ia32_ldmxcsr(before); }
#endif
};

static int guarded(void (*kernels)(char**), Table* given) {
    Flushing flushing;
    table = given, fault = NONE;
    kernels(given->memory);
    return fault;
}
