/* Vectors of LANES int32, and what an instruction set must supply for them.
 *
 * Each isa_*.c defines LANES, TILE_ROWS and QUADS, includes this file, defines
 * the functions declared below, and includes kernels.h. So every kernel is
 * written once and compiled once per instruction set.
 */
#include <math.h>
#include <string.h>

#include "qopt.h"

#ifdef QOPT_QUICK_BUILD /* emulated or sanitized code would take minutes to inline */
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define NOINLINE static __attribute__((noinline))

#define VECTOR_BYTES (4 * LANES)
#define PANEL (2 * LANES) /* channels that are computed and stored together */

#define HAS_DOT_QUADS (QUADS == QOPT_UNSIGNED_QUADS || QUADS == QOPT_SIGNED_QUADS)

/* With 32 registers, there is room to store a tile from them. That is compiled for one depth. */
#define FUSED_DEPTH (HAS_DOT_QUADS ? 4 : LANES == 16 ? 2 : 0)

typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vi8 __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vi64 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vf64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t half_vi32 __attribute__((vector_size(VECTOR_BYTES / 2)));

/* sum + the dot product of each lane's two int16. Wraps; never saturates. */
INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w);

/* The same for four bytes: w signed, x as QUADS says. */
INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w);

/* (a * b + (nudge ? 2^30 : 0)) >> 31, for b >= 0. */
INLINE vi32 high_product(vi32 a, vi32 b, int nudge);

/* Ties to even. Beyond +-2^22, any value that far out on the same side. NaN is far below. */
INLINE vi32 round_even(vf32 v);

/* The same for a number that is known to fit int32. */
INLINE vi32 round_int32(vf32 v);

/* v, computed no later than where this stands. */
INLINE vi32 in_order(vi32 v);

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c);
INLINE vi32 clamp(vi32 v, vi32 low, vi32 high);

/* LANES unsigned bytes, widened. */
INLINE vi32 load_bytes(const void *from);

#ifdef INTERLEAVED_DEPTH
/* Optional. A panel of words, each with a byte from each of so many pixels, widened to fill it. */
INLINE void interleave(const char *const *pixel, vi32 words[2]);
#endif

#ifdef HAS_ESTIMATES
/* Optional, where round_int32 gives INT32_MIN for all that does not fit. */
INLINE vf32 choose_by_sign(vi32 v, vf32 otherwise, vf32 negative);

/* Whether any lane's low 16 bits are less than `limit`, a power of two. */
INLINE int any_low_half_below(const vi32 *v, size_t count, int limit);
#endif

#ifdef FOLDED_VECTORS
/* Optional, for folded.h: one word of magnitudes and signs times so many vectors of weights. */
INLINE void dot_folded(vi32 *sum, const int32_t *magnitudes, const int32_t *signs, const vi32 *w,
                       size_t vectors);
#endif

/* clamp(v + zero, 0, high) for four vectors, in order, as uint8. |zero| and high fit that. */
INLINE vi8 pack_bytes(const vi32 v[4], int zero, int high);

/* y[i] = table[x[i]] for a leading part of the `count` bytes. Returns its length. */
static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count);

INLINE vi32 load(const void *from)
{
    vi32 v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vi32 v) { memcpy(to, &v, sizeof v); }
INLINE vi32 splat(int32_t value) { return (vi32){0} + value; }
INLINE vf32 splat_float(float value) { return value - (vf32){0}; }
INLINE vf32 to_float(vi32 v) { return __builtin_convertvector(v, vf32); }

typedef double two_vf64 __attribute__((vector_size(2 * VECTOR_BYTES)));

INLINE vf32 narrow_floats(const vf64 v[2])
{
    two_vf64 joined;
    memcpy(&joined, v, sizeof joined);
    return __builtin_convertvector(joined, vf32);
}

INLINE void widen_floats(vf32 v, vf64 wide[2])
{
    const two_vf64 joined = __builtin_convertvector(v, two_vf64);
    memcpy(wide, &joined, sizeof joined);
}

/* The low or the high 32 bits of each number. */
INLINE vi32 words_of(const vf64 v[2], int high)
{
    typedef uint64_t two_vu64 __attribute__((vector_size(2 * VECTOR_BYTES)));
    two_vu64 joined;
    memcpy(&joined, v, sizeof joined);
    return __builtin_convertvector(joined >> 32 * high, vi32);
}

INLINE void store_halves(void *first, void *second, vi8 v)
{
    typedef int8_t half_vector __attribute__((vector_size(VECTOR_BYTES / 2)));
    union {
        vi8 whole;
        half_vector half[2];
    } parts = {v};
    half_vector low = parts.half[0], high = parts.half[1];
    memcpy(first, &low, sizeof low);
    memcpy(second, &high, sizeof high);
}

INLINE vi64 load_widened(const int32_t *from)
{
    vi64 v;
    UNROLLED for (size_t i = 0; i < LANES / 2; i++)
        v[i] = from[i];
    return v;
}

INLINE vi32 load_splat(const void *from)
{
    int32_t word;
    memcpy(&word, from, sizeof word);
    return splat(word);
}

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

struct range {
    size_t begin, end;
};

/* One part's share of 0..count, cut at multiples of `unit`. */
INLINE struct range share(size_t count, size_t unit, size_t part, size_t parts)
{
    size_t units = divide_up(count, unit);
    return (struct range){smaller(units * part / parts * unit, count),
                          smaller(units * (part + 1) / parts * unit, count)};
}
