/* The part of the vector layer that needs only AVX-512 BW and VL, with or without VNNI. */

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

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vf32 choose_by_sign(vi32 v, vf32 otherwise, vf32 negative)
{
    return (vf32)(((vi32)negative & v >> 31) | ((vi32)otherwise & ~(v >> 31)));
}

INLINE int any_low_half_below(const vi32 *v, size_t count, int limit)
{
    const __m512i upper_bits = _mm512_set1_epi32(0x10000 - limit);
    __mmask16 above = 0xFFFF;
    UNROLLED for (size_t i = 0; i < count; i++)
        above = _mm512_mask_test_epi32_mask(above, (__m512i)v[i], upper_bits);
    return above != 0xFFFF;
}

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

INLINE vi8 pack_bytes(const vi32 v[4], int zero, int high)
{
    __m512i offset = _mm512_set1_epi16((short)zero);
    __m512i first = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]), offset);
    __m512i second = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)v[2], (__m512i)v[3]), offset);
    __m512i bytes = _mm512_packus_epi16(first, second);
    bytes = _mm512_min_epu8(bytes, _mm512_set1_epi8((char)high));
    vi32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (vi8)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

/* Skylake and Cascade Lake have no byte permutes, so they look up two entries as a word. */
static void look_up_by_words(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    __m512i quarter[4];
    memcpy(quarter, table, sizeof quarter);
    for (size_t i = 0; i < count; i += VECTOR_BYTES) {
        __builtin_prefetch(x + i + 2048);
        __builtin_prefetch(y + i + 2048, 1);
        const __m512i codes = _mm512_loadu_si512(x + i);
        __m512i pairs[2]; /* for the even codes, and for the odd */
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const __m512i index = _mm512_srli_epi16(codes, 1 + 8 * odd);
            pairs[odd] = _mm512_mask_blend_epi16(
                _mm512_test_epi16_mask(index, _mm512_set1_epi16(64)),
                _mm512_permutex2var_epi16(quarter[0], index, quarter[1]),
                _mm512_permutex2var_epi16(quarter[2], index, quarter[3]));
        }
        const __mmask64 odd = 0xAAAAAAAAAAAAAAAA;
        const __m512i first = _mm512_mask_blend_epi8(odd, pairs[0], _mm512_slli_epi16(pairs[1], 8));
        const __m512i second = _mm512_mask_blend_epi8(odd, _mm512_srli_epi16(pairs[0], 8), pairs[1]);
        _mm512_storeu_si512(y + i, _mm512_mask_blend_epi8(
                                       _mm512_test_epi8_mask(codes, _mm512_set1_epi8(1)), first, second));
    }
}
