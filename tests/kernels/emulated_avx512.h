/* AVX-512 for csrc/isa_avx512.c on a CPU that has only AVX2, by SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>
#include <string.h>

/* SIMDe 0.7.4 lacks these two. Each is its AVX2 namesake on both halves. */
static inline simde__m512i join_halves(__m256i low, __m256i high)
{
    __m256i halves[2] = {low, high};
    return simde_mm512_loadu_si512(halves);
}

static inline simde__m512i emulated_cvtps_epi32(simde__m512 v)
{
    __m256 halves[2];
    memcpy(halves, &v, sizeof halves);
    return join_halves(_mm256_cvtps_epi32(halves[0]), _mm256_cvtps_epi32(halves[1]));
}

static inline simde__m512i emulated_cvtepu8_epi32(__m128i v)
{
    return join_halves(_mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_srli_si128(v, 8)));
}

#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32

/* Yes and no in turn, so that both table kernels run. */
static inline int has_vbmi(void)
{
    static _Thread_local int answer;
    return answer = !answer;
}
