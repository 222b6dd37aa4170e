// What the generated kernels call. Each function treats NaN and the infinities as torch does.

// Only under this name does glibc declare its vector forms of exp, tanh and the like. The compiler
// itself gets no licence to bend the arithmetic.
#ifdef __linux__
#define __FAST_MATH__
#endif
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // Only C's header. Reading those of C++ would take a fifth of a build.
#include <math.h>

using Long = long long;
using Byte = unsigned char;
using SignedByte = signed char;
#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline)) void

namespace maths {
#define BOTH(name)                                               \
    INLINE float name(float x) { return __builtin_##name##f(x); } \
    INLINE double name(double x) { return __builtin_##name(x); }
BOTH(exp) BOTH(expm1) BOTH(log) BOTH(log1p) BOTH(sqrt) BOTH(sin) BOTH(cos) BOTH(erf)
BOTH(floor) BOTH(ceil) BOTH(nearbyint)
INLINE float pow(float x, float y) { return __builtin_powf(x, y); }
INLINE double pow(double x, double y) { return __builtin_pow(x, y); }
INLINE float fmod(float x, float y) { return __builtin_fmodf(x, y); }
INLINE double fmod(double x, double y) { return __builtin_fmod(x, y); }
INLINE float abs(float x) { return __builtin_fabsf(x); }
INLINE double abs(double x) { return __builtin_fabs(x); }
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x; }
}  // namespace maths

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

template <class T> constexpr bool is_integer = T(0.5) == 0;
template <class T> constexpr bool is_signed = T(-1) < 0;
template <class T> INLINE T highest() {
    if constexpr (is_integer<T>) return T(~0ULL >> (64 - 8 * sizeof(T) + is_signed<T>));
    else return T(INFINITY);
}
template <class T> INLINE T lowest() { return is_signed<T> ? -highest<T>() - is_integer<T> : 0; }
template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T logistic(T x) { return 1 / (1 + maths::exp(-x)); }
// Both sides are computed, since a call under a branch keeps a loop from being vectorised.
template <class A, class B> INLINE B pick(bool first, A a, B b) { return first ? B(a) : b; }

// A variable, since GCC turns a bound that it knows into branches, which take twice as long as min and max.
__attribute__((visibility("hidden"))) float tanh_bounds[] = {81, -1, 1};

// A ratio of polynomials, fitted to the least relative error for |x| <= 9. Past that, tanh rounds to 1.
// It is within 5 units of the last place, and inlined it takes a fifth of the time of glibc's.
INLINE float hyperbolic_tangent(float x) {
    float most = tanh_bounds[0], low = tanh_bounds[1], high = tanh_bounds[2], s = x * x;
    s = s > most ? most : s;
    float above = 1 + s * (0.133839801f + s * (3.49899591e-3f + s * (2.06612604e-5f + s * 1.3419819e-8f)));
    float below = 1 + s * (0.46717301f + s * (2.58902051e-2f + s * (3.29103816e-4f + s * 7.80472817e-7f)));
    float y = x * above / below;
    y = y > high ? high : y;
    return y < low ? low : y;
}
INLINE double hyperbolic_tangent(double x) { return __builtin_tanh(x); }

template <class T> INLINE T between(T start, T end, T share) {
    return maths::abs(share) < T(0.5) ? start + share * (end - start) : end - (end - start) * (1 - share);
}

template <class T> INLINE T huber(T error, T width) {
    return maths::abs(error) < width ? T(0.5) * error * error / width : maths::abs(error) - T(0.5) * width;
}

template <class T> INLINE T huber_slope(T error, T width) {
    return error <= -width ? -1 : error >= width ? 1 : error / width;
}

// With the divisor's sign, as in Python.
template <class T> INLINE T modulo(T a, T b) {
    T rest;
    if constexpr (is_integer<T>) {
        if (b == 0) fault = ZERO_DIVISOR;
        rest = b == 0 || (is_signed<T> && b == T(-1)) ? 0 : a % b;
    } else {
        rest = maths::fmod(a, b);
    }
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Of integers, rounded down as in Python.
template <class T> INLINE T quotient(T a, T b) {
    if (b == 0) return fault = ZERO_DIVISOR, 0;
    return is_signed<T> && b == T(-1) ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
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

// The processor's widest vector, and how many of them a row of a product's tile has: four rows of totals, one
// row of the right factor and one number of the left must fit in the registers.
#if defined(__AVX512F__)
const int LANES = 16, TILE = 4;
#elif defined(__AVX__)
const int LANES = 8, TILE = 3;
#elif defined(__aarch64__)
const int LANES = 4, TILE = 4;
#else
const int LANES = 4, TILE = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define UNROLLED _Pragma("GCC unroll 16")

// Where the piece that would start at `start` does start: the last one overlaps the one before it.
constexpr Long inside(Long start, Long piece, Long size) { return start < size - piece ? start : size - piece; }

// ROWS rows of WIDTH columns of a product, in registers. DOWN and ACROSS are the strides of the left factor's rows
// and columns. STEP and OUT are those of the right factor's rows and the result's. A PACKED right factor has no overlap.
template <int ROWS, Long WIDTH, Long INNER, Long DOWN, Long ACROSS, Long STEP, Long OUT, bool PACKED = false>
INLINE void product_tile(float* out, float* left, float* right) {
    const int COUNT = (WIDTH + LANES - 1) / LANES;
    Vector sums[ROWS][COUNT] = {};
#pragma GCC unroll 2
    for (Long k = 0; k < INNER; k++) {
        Vector terms[COUNT];  // All are loaded first. Holding the left factor's numbers would take more registers.
        UNROLLED for (int v = 0; v < COUNT; v++) {
            Vector loaded = *(Vector*)(right + k * STEP + (PACKED ? v * LANES : inside(v * LANES, LANES, WIDTH)));
#ifdef __SSE__
            asm("" : "+v"(loaded));  // Or GCC loads it again for each row.
#endif
            terms[v] = loaded;
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < COUNT; v++) sums[r][v] += left[r * DOWN + k * ACROSS] * terms[v];
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < COUNT; v++) *(Vector*)(out + r * OUT + inside(v * LANES, LANES, WIDTH)) = sums[r][v];
    }
}

// ROWS rows of a product: up to four, or a multiple of eight. Each total adds its terms in the same order either way.
namespace {
template <int ROWS, Long COLUMNS, Long INNER, Long DOWN, Long ACROSS, Long STEP> struct Rows {
    static const bool PACKS_LEFT = ROWS > 4 && ACROSS > 1;
    // With the widest vectors, only the columns of a narrower tile fit in the L1 cache.
    static const int HEIGHT = ROWS > 4 && LANES == 16 ? 8 : 4, VECTORS = TILE * 4 / HEIGHT;
    alignas(64) float totals[ROWS][COLUMNS];
    alignas(64) float lefts[PACKS_LEFT ? ROWS / HEIGHT : 1][PACKS_LEFT ? INNER : 1][HEIGHT];

    // For many rows, these columns of the right factor are first copied side by side. They then stay in the L1 cache.
    template <Long WIDTH> __attribute__((always_inline)) void columns(float* left, float* right, Long start) {
        if constexpr (ROWS <= 4) {
            product_tile<ROWS, WIDTH, INNER, DOWN, ACROSS, STEP, COLUMNS>(totals[0] + start, left, right + start);
        } else {
            const int COUNT = (WIDTH + LANES - 1) / LANES;
            alignas(64) float packed[INNER][COUNT * LANES];
            for (Long k = 0; k < INNER; k++) {
                UNROLLED for (int v = 0; v < COUNT; v++)
                    ((Vector*)packed[k])[v] = *(Vector*)(right + k * STEP + start + inside(v * LANES, LANES, WIDTH));
            }
            for (Long r = 0; r < ROWS; r += HEIGHT) {
                product_tile<HEIGHT, WIDTH, INNER, PACKS_LEFT ? 1 : DOWN, PACKS_LEFT ? HEIGHT : ACROSS, COUNT * LANES, COLUMNS, true>(
                    totals[r] + start, PACKS_LEFT ? lefts[r / HEIGHT][0] : left + r * DOWN, packed[0]);
            }
        }
    }

    __attribute__((noinline)) void multiply(float* __restrict left, float* __restrict right) {
        for (Long k = 0; PACKS_LEFT && k < INNER; k++) {
            for (Long r = 0; r < ROWS; r += HEIGHT) {
                UNROLLED for (int n = 0; n < HEIGHT; n++) lefts[r / HEIGHT][k][n] = left[(r + n) * DOWN + k * ACROSS];
            }
        }
        const Long WIDTH = VECTORS * LANES, REST = COLUMNS % WIDTH;
        for (Long start = 0; start < COLUMNS - REST; start += WIDTH) columns<WIDTH>(left, right, start);
        if constexpr (REST > 0) columns<REST>(left, right, COLUMNS - REST);
    }
};
}  // Without linkage, its methods are called directly.

// a[FROM], b[FROM], a[FROM + 1], b[FROM + 1], ...
template <int FROM, int... I> INLINE Vector zipped(Vector a, Vector b) {
    if constexpr (sizeof...(I) < LANES) return zipped<FROM, I..., sizeof...(I)>(a, b);
    else return Vector{(I % 2 ? b[FROM + I / 2] : a[FROM + I / 2])...};
}

// A square at a time: zipping its upper half with its lower half log2(LANES) times transposes it.
[[maybe_unused]] KERNEL transpose(float* out, Long out_step, float* in, Long in_step, Long rows, Long columns) {
    for (Long i = 0; i < rows; i += LANES) {
        for (Long j = 0; j < columns; j += LANES) {
            Long row = inside(i, LANES, rows), column = inside(j, LANES, columns);
            Vector old[LANES], next[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) old[n] = *(Vector*)(in + (column + n) * in_step + row);
            for (int done = 1; done < LANES; done *= 2) {
                UNROLLED for (int n = 0; n < LANES / 2; n++) {
                    next[2 * n] = zipped<0>(old[n], old[n + LANES / 2]);
                    next[2 * n + 1] = zipped<LANES / 2>(old[n], old[n + LANES / 2]);
                }
                UNROLLED for (int n = 0; n < LANES; n++) old[n] = next[n];
            }
            UNROLLED for (int n = 0; n < LANES; n++) *(Vector*)(out + (row + n) * out_step + column) = old[n];
        }
    }
}

// BLAS works by columns, so it is given the transposed product. Its integers may have 32 bits or 64.
using Gemm = void(const char*, const char*, Long*, Long*, Long*, float*, float*, Long*, float*, Long*, float*,
                  float*, Long*);
// What a program is called with.
struct Table {
    Gemm* gemm;
    int (*get_threads)();
    void (*set_threads)(int);
    void (*in_pool)(void (*task)(void*), void* data, unsigned threads, unsigned flags);
    Long threads;
    char* memory[];
};
static thread_local Table* table;

struct Matrix {
    float* start;
    bool by_columns;
    Long step;
};

[[maybe_unused]] static void product(Long rows, Long columns, Long inner, Matrix out, Matrix left, Matrix right) {
    float one = 1, zero = 0;
    table->gemm(right.by_columns ? "T" : "N", left.by_columns ? "T" : "N", &columns, &rows, &inner, &one, right.start,
                &right.step, left.start, &left.step, &zero, out.start, &out.step);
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

// Calls work(begin, end) for each thread's piece of an axis. The pieces are fixed, whichever thread takes them.
template <class Work> static void share(Long size, Long grain, Work work) {
    struct Task {
        Work work;
        Table* table;
        Long size, piece, next;
    } task = {work, table, size, ((size - 1) / (grain * table->threads) + 1) * grain, 0};
    auto take_pieces = [](void* data) {
        Task& task = *(Task*)data;
        Flushing flushing;
        table = task.table;
        for (Long begin; (begin = __atomic_fetch_add(&task.next, task.piece, __ATOMIC_RELAXED)) < task.size;)
            task.work(begin, smaller(begin + task.piece, task.size));
    };
    table->in_pool(take_pieces, &task, table->threads, 0);
}

static int guarded(void (*kernels)(char**), Table* given, int iterations) {
    Flushing flushing;
    table = given, fault = NONE;
    int blas_threads = given->get_threads ? given->get_threads() : 1;  // BLAS is to use only its caller's.
    if (blas_threads != 1) given->set_threads(1);
    while (iterations-- && !fault) kernels(given->memory);
    if (blas_threads != 1) given->set_threads(blas_threads);
    return fault;
}
