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
#include "vector.h"

INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    return (vi32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    return (vi32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

INLINE vi32 high_product(vi32 a, vi32 b, int nudge)
{
    __m512i half = _mm512_set1_epi64(nudge << 30);
    __m512i even = _mm512_mul_epi32((__m512i)a, (__m512i)b) + half;
    __m512i odd = _mm512_mul_epi32(_mm512_srli_epi64((__m512i)a, 32),
                                   _mm512_srli_epi64((__m512i)b, 32)) + half;
    return (vi32)_mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 31), odd + odd);
}

INLINE vi32 round_even(vf32 v)
{
    /* Overflow and NaN convert to INT32_MIN, which is wrong only for large positive values. */
    return (vi32)_mm512_cvtps_epi32(_mm512_min_ps(splat_float(0x1p30f), v));
}

INLINE vi32 round_int32(vf32 v) { return (vi32)_mm512_cvtps_epi32(v); }

INLINE vi32 in_order(vi32 v) { return v; }

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vi32 clamp(vi32 v, vi32 low, vi32 high)
{
    return (vi32)_mm512_min_epi32(_mm512_max_epi32((__m512i)v, (__m512i)low), (__m512i)high);
}

INLINE vi32 load_bytes(const void *from)
{
    return (vi32)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE __m512i load_two_panels(const void *first, const void *second)
{
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(first)),
                              _mm256_loadu_si256(second), 1);
}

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

INLINE vi8 pack_bytes(const vi32 v[4], int zero, int low, int high)
{
    __m512i offset = _mm512_set1_epi16((short)zero);
    __m512i first = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]), offset);
    __m512i second = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)v[2], (__m512i)v[3]), offset);
    __m512i bytes = _mm512_packs_epi16(first, second);
    bytes = _mm512_max_epi8(bytes, _mm512_set1_epi8((char)low));
    bytes = _mm512_min_epi8(bytes, _mm512_set1_epi8((char)high));
    vi32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (vi8)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

VBMI_TARGET static void look_up_by_permutes(const uint8_t *table, const uint8_t *x, uint8_t *y,
                                            size_t count)
{
    __m512i quarter[4];
    memcpy(quarter, table, sizeof quarter);
    for (size_t i = 0; i < count; i += VECTOR_BYTES) {
        __m512i codes = _mm512_loadu_si512(x + i);
        __m512i low = _mm512_permutex2var_epi8(quarter[0], codes, quarter[1]);
        __m512i high = _mm512_permutex2var_epi8(quarter[2], codes, quarter[3]);
        _mm512_storeu_si512(y + i, _mm512_mask_blend_epi8(_mm512_movepi8_mask(codes), low, high));
    }
}

/* Cascade Lake has VNNI but no byte permutes: one shuffle per 16 entries. */
static void look_up_by_shuffles(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    for (size_t i = 0; i < count; i += VECTOR_BYTES) {
        vi8 codes = (vi8)load(x + i);
        __m512i column = (__m512i)(codes & 15), row = (__m512i)(codes & -16), found = {0};
        UNROLLED for (int r = 0; r < 16; r++) {
            __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table + r));
            __mmask64 here = _mm512_cmpeq_epi8_mask(row, _mm512_set1_epi8((char)(16 * r)));
            found = _mm512_mask_shuffle_epi8(found, here, entries, column);
        }
        store(y + i, (vi32)found);
    }
}

static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    count -= count % VECTOR_BYTES;
    (has_vbmi() ? look_up_by_permutes : look_up_by_shuffles)(table, x, y, count);
    return count;
}

#include "kernels.h"

#if defined(__clang__) && !defined(QOPT_EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
