/* AVX-512 with VNNI. With QOPT_EMULATE_AVX512, SIMDe runs the same source on AVX2 for the tests. */
#ifdef __x86_64__

#ifdef QOPT_EMULATE_AVX512
#pragma GCC target("avx2,fma")
#include "emulated_avx512.h"
#define VBMI_TARGET
#else
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni")
#endif
#define VBMI_TARGET __attribute__((target("avx512f,avx512bw,avx512vbmi")))
#define has_vbmi() __builtin_cpu_supports("avx512vbmi")
#endif

#define ISA avx512
#define LANES 16
#define TILE_ROWS 8
#define QUADS QOPT_UNSIGNED_QUADS
#define INTERLEAVED_DEPTH 4
#define HAS_ESTIMATES
#include "vector.h"
#include "avx512.h"

INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    return (vi32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    return (vi32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

INLINE vi32 in_order(vi32 v) { return v; }

/* Each 128 bits take the same four channels of every pixel, and transpose them. */
INLINE void interleave(const char *const *pixel, vi32 words[2])
{
    const __m512i a = load_two_panels(pixel[0], pixel[1]), b = load_two_panels(pixel[2], pixel[3]);
    const vi32 channels = {0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27};
    const vi32 transpose = (channels >> 3) * 0x01010101 + 0x0C080400;
    UNROLLED for (int j = 0; j < 2; j++)
        words[j] = (vi32)_mm512_shuffle_epi8(
            _mm512_permutex2var_epi32(a, (__m512i)(channels + 4 * j), b), (__m512i)transpose);
}

VBMI_TARGET static inline __m512i permuted(const __m512i quarter[4], __m512i codes)
{
    __m512i low = _mm512_permutex2var_epi8(quarter[0], codes, quarter[1]);
    __m512i high = _mm512_permutex2var_epi8(quarter[2], codes, quarter[3]);
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(codes), low, high);
}

VBMI_TARGET static void look_up_by_permutes(const uint8_t *table, const uint8_t *x, uint8_t *y,
                                            size_t count)
{
    /* Loads run ahead, or each would wait for a store whose address only looks like its own. */
    enum { AHEAD = 8, BLOCK = AHEAD * VECTOR_BYTES };
    __m512i quarter[4], codes[AHEAD];
    memcpy(quarter, table, sizeof quarter);
    size_t i = 0;
    if (count >= 2 * BLOCK) {
        UNROLLED for (int k = 0; k < AHEAD; k++)
            codes[k] = _mm512_loadu_si512(x + k * VECTOR_BYTES);
        while (i + 2 * BLOCK <= count) {
            UNROLLED for (int k = 0; k < AHEAD; k++, i += VECTOR_BYTES) {
                __m512i found = permuted(quarter, codes[k]);
                codes[k] = _mm512_loadu_si512(x + i + BLOCK);
                _mm512_storeu_si512(y + i, found);
            }
        }
    }
    for (; i < count; i += VECTOR_BYTES)
        _mm512_storeu_si512(y + i, permuted(quarter, _mm512_loadu_si512(x + i)));
}

static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    count -= count % VECTOR_BYTES;
    (has_vbmi() ? look_up_by_permutes : look_up_by_words)(table, x, y, count);
    return count;
}

#include "kernels.h"

#if defined(__clang__) && !defined(QOPT_EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
