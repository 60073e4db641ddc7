/* Which instruction sets this CPU runs. */
#include "qopt.h"

extern const struct qopt_isa qopt_avx512, qopt_avx512bw, qopt_avx2, qopt_neon, qopt_portable;

#if defined(__x86_64__)

static int has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static int has_avx512bw(void)
{
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
}

static int has_avx512(void)
{
#ifdef QOPT_EMULATE_AVX512
    return has_avx2();
#else
    return has_avx512bw() && __builtin_cpu_supports("avx512vnni");
#endif
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int has_dot_product(void)
{
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

#elif defined(__aarch64__)

static int has_dot_product(void)
{
#ifdef __ARM_FEATURE_DOTPROD /* as on every Apple Mac */
    return 1;
#else
    return 0;
#endif
}

#endif

const struct qopt_isa *qopt_supported_isa(size_t index)
{
    const struct qopt_isa *supported[4];
    size_t count = 0;
#if defined(__x86_64__)
    if (has_avx512())
        supported[count++] = &qopt_avx512;
    if (has_avx512bw())
        supported[count++] = &qopt_avx512bw;
    if (has_avx2())
        supported[count++] = &qopt_avx2;
#elif defined(__aarch64__)
    if (has_dot_product())
        supported[count++] = &qopt_neon;
#endif
    supported[count++] = &qopt_portable;
    return index < count ? supported[index] : NULL;
}
