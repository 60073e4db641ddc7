/* AVX-512 without VNNI, as on Skylake. Bytes are widened or folded, as on AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512bw,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512vl")
#endif

#define ISA avx512bw
#define LANES 16
#define TILE_ROWS 8
#define QUADS QOPT_FOLDED_QUADS
#define FOLDED_VECTORS 4
#define INTERLEAVED_DEPTH 2
#define HAS_ESTIMATES
#include "vector.h"
#include "avx512.h"

INLINE vi32 in_order(vi32 v) { return v; }

/* Left to itself, a compiler regroups a tile's additions until its sums spill. */
INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    const vi32 products = (vi32)_mm512_madd_epi16((__m512i)w, (__m512i)x);
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
    return sum;
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    (void)sum, (void)x, (void)w;
    __builtin_trap();
}

INLINE void dot_folded(vi32 *sum, const int32_t *magnitudes, const int32_t *signs, const vi32 *w,
                       size_t vectors)
{
    const vi32 x = load_splat(magnitudes), s = load_splat(signs);
    __asm__("" : "+r"(w)); /* an address with an index would cost each product one more uop */
    UNROLLED for (size_t j = 0; j < vectors; j++)
        sum[j] = dot_pairs(sum[j], s, (vi32)_mm512_maddubs_epi16((__m512i)x, (__m512i)load(w + j)));
}

/* Each 128 bits take two fours of channels from both pixels, one four for each result. */
INLINE void interleave(const char *const *pixel, vi32 words[2])
{
    const vi32 fours = {0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15};
    const __m512i both =
        _mm512_permutexvar_epi32((__m512i)fours, load_two_panels(pixel[0], pixel[1]));
    const vu32 channel = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    UNROLLED for (unsigned j = 0; j < 2; j++)
        words[j] = (vi32)_mm512_shuffle_epi8(both, (__m512i)((channel + 8 * j) * 0x10001 + 0x80048000));
}

static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    count -= count % VECTOR_BYTES;
    look_up_by_words(table, x, y, count);
    return count;
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
