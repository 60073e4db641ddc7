/* AVX2 with FMA. vpmaddubsw saturates, so bytes are widened first, or folded (folded.h). */
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define ISA avx2
#define LANES 8
#define TILE_ROWS 6
#define QUADS QOPT_FOLDED_QUADS
#define FOLDED_VECTORS 6
#define HAS_DOT_PAIRS_BROADCAST
#define INTERLEAVED_DEPTH 2
#define HAS_ESTIMATES
#include "vector.h"

/* A tile needs all 16 registers. Given intrinsics, or the choice of its temporaries, a compiler
 * spills sums to the stack. */
INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    __asm__ volatile("vpmaddwd %2, %1, %%ymm15\n\tvpaddd %%ymm15, %0, %0"
                     : "+x"(sum)
                     : "x"(w), "xm"(x)
                     : "xmm15");
    return sum;
}

INLINE void dot_pairs_broadcast(vi32 sum[2], const void *word, const vi32 w[2])
{
    __asm__ volatile("vpbroadcastd %2, %%ymm14\n\t"
                     "vpmaddwd %3, %%ymm14, %%ymm15\n\t"
                     "vpmaddwd %4, %%ymm14, %%ymm14\n\t"
                     "vpaddd %%ymm15, %0, %0\n\t"
                     "vpaddd %%ymm14, %1, %1"
                     : "+x"(sum[0]), "+x"(sum[1])
                     : "m"(*(const char(*)[4])word), "x"(w[0]), "x"(w[1])
                     : "xmm14", "xmm15");
}

#define FOLDED_PRODUCT(n)                                                                          \
    ".if " #n " < %c[vectors]\n\t"                                                                 \
    "vpmaddubsw %[w" #n "], %%ymm13, %%ymm15\n\t"                                                  \
    "vpmaddwd %%ymm14, %%ymm15, %%ymm15\n\t"                                                       \
    "vpaddd %%ymm15, %" #n ", %" #n "\n\t"                                                         \
    ".endif\n\t"

/* One word of magnitudes and signs times the first `count` of six vectors of weights. */
#define DOT_FOLDED(sum, magnitudes, signs, w, count)                                               \
    __asm__ volatile("vpbroadcastd %[x], %%ymm13\n\t"                                              \
                     "vpbroadcastd %[s], %%ymm14\n\t"                                              \
                     FOLDED_PRODUCT(0) FOLDED_PRODUCT(1) FOLDED_PRODUCT(2)                         \
                     FOLDED_PRODUCT(3) FOLDED_PRODUCT(4) FOLDED_PRODUCT(5)                         \
                     : "+x"(sum[0]), "+x"(sum[1]), "+x"(sum[2]),                                   \
                       "+x"(sum[3]), "+x"(sum[4]), "+x"(sum[5])                                    \
                     : [x] "m"(magnitudes), [s] "m"(signs), [vectors] "i"(count),                  \
                       [w0] "m"(w[0]), [w1] "m"(w[1]), [w2] "m"(w[2]),                             \
                       [w3] "m"(w[3]), [w4] "m"(w[4]), [w5] "m"(w[5])                              \
                     : "xmm13", "xmm14", "xmm15")

INLINE void dot_folded(vi32 *sum, const int32_t *magnitudes, const int32_t *signs, const vi32 *w,
                       size_t vectors)
{
    switch (vectors) {
    case 1: DOT_FOLDED(sum, *magnitudes, *signs, w, 1); break;
    case 2: DOT_FOLDED(sum, *magnitudes, *signs, w, 2); break;
    case 3: DOT_FOLDED(sum, *magnitudes, *signs, w, 3); break;
    case 4: DOT_FOLDED(sum, *magnitudes, *signs, w, 4); break;
    case 5: DOT_FOLDED(sum, *magnitudes, *signs, w, 5); break;
    default: DOT_FOLDED(sum, *magnitudes, *signs, w, 6);
    }
}

INLINE void interleave(const char *const *pixel, vi32 words[2])
{
    const __m256i a = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)pixel[0]));
    const __m256i b = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)pixel[1]));
    const vi16 widen = (vi16){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} | INT16_MIN;
    words[0] = (vi32)_mm256_shuffle_epi8(_mm256_unpacklo_epi8(a, b), (__m256i)widen);
    words[1] = (vi32)_mm256_shuffle_epi8(_mm256_unpackhi_epi8(a, b), (__m256i)widen);
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    (void)sum, (void)x, (void)w;
    __builtin_trap();
}

INLINE vi32 high_product(vi32 a, vi32 b, int nudge)
{
    __m256i half = _mm256_set1_epi64x(nudge << 30);
    __m256i even = _mm256_mul_epi32((__m256i)a, (__m256i)b) + half;
    __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64((__m256i)a, 32),
                                   _mm256_srli_epi64((__m256i)b, 32)) + half;
    return (vi32)_mm256_blend_epi32(_mm256_srli_epi64(even, 31), odd + odd, 0xAA);
}

INLINE vi32 round_even(vf32 v)
{
    /* Overflow and NaN convert to INT32_MIN, which is wrong only for large positive values. */
    return (vi32)_mm256_cvtps_epi32(_mm256_min_ps(splat_float(0x1p30f), v));
}

INLINE vi32 round_int32(vf32 v) { return (vi32)_mm256_cvtps_epi32(v); }

INLINE vi32 in_order(vi32 v)
{
    __asm__ volatile("" : "+x"(v));
    return v;
}

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vf32 choose_by_sign(vi32 v, vf32 otherwise, vf32 negative)
{
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(otherwise) : "x"(otherwise), "xm"(negative), "x"(v));
    return otherwise;
}

INLINE int any_low_half_below(const vi32 *v, size_t count, int limit)
{
    __m256i least = (__m256i)v[0];
    UNROLLED for (size_t i = 1; i < count; i++)
        least = _mm256_min_epu16(least, (__m256i)v[i]);
    const __m256i lacking = _mm256_subs_epu16(_mm256_set1_epi32(limit), least);
    return !_mm256_testz_si256(lacking, lacking);
}

INLINE vi32 clamp(vi32 v, vi32 low, vi32 high)
{
    return (vi32)_mm256_min_epi32(_mm256_max_epi32((__m256i)v, (__m256i)low), (__m256i)high);
}

INLINE vi32 load_bytes(const void *from)
{
    return (vi32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE vi8 pack_bytes(const vi32 v[4], int zero, int high)
{
    __m256i offset = _mm256_set1_epi16((short)zero);
    __m256i first = _mm256_adds_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]), offset);
    __m256i second = _mm256_adds_epi16(_mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]), offset);
    __m256i bytes = _mm256_packus_epi16(first, second);
    bytes = _mm256_min_epu8(bytes, _mm256_set1_epi8((char)high));
    return (vi8)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Bytes of `set` where the mask's top bit is. GCC would spend a comparison on the intrinsic. */
INLINE vi32 blend(vi32 clear, vi32 set, vi32 mask)
{
    __asm__("vpblendvb %2, %1, %0, %0" : "+x"(clear) : "x"(set), "x"(mask));
    return clear;
}

/* vpshufb looks up 16 entries, and gives 0 for a negative index. Stepping a 6-bit
 * index down by 16 so switches off the later rows of a quarter of the table, and
 * if each row is stored XORed with the one before, those left cancel to the right
 * one. The top two bits then choose among the quarters. */
static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    __m256i rows[16];
    UNROLLED for (int i = 0; i < 16; i++)
        rows[i] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + i));
    UNROLLED for (int i = 15; i > 0; i--)
        if (i % 4)
            rows[i] ^= rows[i - 1];

    /* Two vectors share each load of a row, since the rows do not fit in registers. */
    size_t done = 0;
    for (; done + 2 * VECTOR_BYTES <= count; done += 2 * VECTOR_BYTES) {
        vi8 index[2] = {(vi8)load(x + done) & 63, (vi8)load(x + done + VECTOR_BYTES) & 63};
        vi32 quarter[2][4] = {0};
        UNROLLED for (int row = 0; row < 4; row++, index[0] -= 16, index[1] -= 16)
            UNROLLED for (int q = 0; q < 4; q++) {
                __m256i entries = *(volatile __m256i *)&rows[4 * q + row];
                UNROLLED for (int v = 0; v < 2; v++)
                    quarter[v][q] = in_order(quarter[v][q] ^
                                             (vi32)_mm256_shuffle_epi8(entries, (__m256i)index[v]));
            }
        UNROLLED for (int v = 0; v < 2; v++) {
            const vi32 codes = load(x + done + v * VECTOR_BYTES), bit6 = codes + codes,
                       *q = quarter[v];
            store(y + done + v * VECTOR_BYTES,
                  blend(blend(q[0], q[1], bit6), blend(q[2], q[3], bit6), codes));
        }
    }
    return done;
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
