/* Any 64-bit CPU: plain C on each lane, for the compiler to vectorize as it can. */
#define ISA portable
#define LANES 4
#define TILE_ROWS 4
#define QUADS QOPT_NO_QUADS
#include "vector.h"

#define EACH_LANE for (int i = 0; i < LANES; i++)

INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    return sum + (x >> 16) * (w >> 16) + (x << 16 >> 16) * (w << 16 >> 16);
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    (void)sum, (void)x, (void)w;
    __builtin_trap();
}

INLINE vi32 high_product(vi32 a, vi32 b, int nudge)
{
    EACH_LANE a[i] = (int32_t)(((int64_t)a[i] * b[i] + (nudge << 30)) >> 31);
    return a;
}

INLINE vi32 choose(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }

INLINE vi32 round_even(vf32 v)
{
    /* Adding 1.5 * 2^23 leaves no fraction bits, so the adder does the rounding. */
    vf32 magic = splat_float(0x1.8p23f);
    vi32 rounded = (vi32)(v + magic) - (vi32)magic;
    rounded = choose(v < splat_float(0x1p22f), rounded, splat(1 << 30));
    return choose(v > splat_float(-0x1p22f), rounded, splat(-(1 << 30)));
}

INLINE vi32 round_int32(vf32 v) { return round_even(v); }

INLINE vi32 in_order(vi32 v) { return v; }

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c)
{
    EACH_LANE c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

INLINE vi32 clamp(vi32 v, vi32 low, vi32 high)
{
    return choose(v < low, low, choose(v > high, high, v));
}

INLINE vi32 load_bytes(const void *from)
{
    const uint8_t *bytes = from;
    return (vi32){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE vi8 pack_bytes(const vi32 v[4], int zero, int high)
{
    vi8 bytes = {0};
    for (int k = 0; k < 4; k++) {
        vi32 codes = clamp(v[k], splat(-zero), splat(high - zero)) + zero;
        EACH_LANE bytes[k * LANES + i] = (int8_t)codes[i];
    }
    return bytes;
}

static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    (void)table, (void)x, (void)y, (void)count;
    return 0;
}

#include "kernels.h"
