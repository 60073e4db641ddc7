/* AArch64 NEON with the dot-product extension. */
#ifdef __aarch64__

#if !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#define ISA neon
#define LANES 4
#define TILE_ROWS 8
#define QUADS QOPT_SIGNED_QUADS
#include "vector.h"

INLINE vi32 dot_pairs(vi32 sum, vi32 x, vi32 w)
{
    int16x8_t a = (int16x8_t)x, b = (int16x8_t)w;
    int32x4_t low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    return sum + (vi32)vpaddq_s32(low, vmull_high_s16(a, b));
}

INLINE vi32 dot_quads(vi32 sum, vi32 x, vi32 w)
{
    /* Clang before 16 hides the intrinsic unless the whole build may use the instruction. */
    __asm__(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
    return sum;
}

INLINE vi32 high_product(vi32 a, vi32 b, int nudge)
{
    int32x4_t left = (int32x4_t)a, right = (int32x4_t)b;
    return (vi32)(nudge ? vqrdmulhq_s32(left, right) : vqdmulhq_s32(left, right));
}

INLINE vi32 round_even(vf32 v)
{
    /* The conversion saturates, but would turn NaN into 0. */
    uint32x4_t number = vceqq_f32((float32x4_t)v, (float32x4_t)v);
    return (vi32)vbslq_s32(number, vcvtnq_s32_f32((float32x4_t)v), vdupq_n_s32(INT32_MIN));
}

INLINE vi32 round_int32(vf32 v) { return (vi32)vcvtnq_s32_f32((float32x4_t)v); }

INLINE vi32 in_order(vi32 v) { return v; }

INLINE vf32 fused_multiply_add(vf32 a, vf32 b, vf32 c)
{
    return (vf32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vi32 clamp(vi32 v, vi32 low, vi32 high)
{
    return (vi32)vminq_s32(vmaxq_s32((int32x4_t)v, (int32x4_t)low), (int32x4_t)high);
}

INLINE vi32 load_bytes(const void *from)
{
    uint8x8_t bytes = vget_low_u8((uint8x16_t)load_splat(from));
    return (vi32)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}

INLINE vi8 pack_bytes(const vi32 v[4], int zero, int high)
{
    int16x8_t offset = vdupq_n_s16((int16_t)zero);
    int16x8_t first = vqmovn_high_s32(vqmovn_s32((int32x4_t)v[0]), (int32x4_t)v[1]);
    int16x8_t second = vqmovn_high_s32(vqmovn_s32((int32x4_t)v[2]), (int32x4_t)v[3]);
    uint8x16_t bytes = vqmovun_high_s16(vqmovun_s16(vqaddq_s16(first, offset)),
                                        vqaddq_s16(second, offset));
    return (vi8)vminq_u8(bytes, vdupq_n_u8((uint8_t)high));
}

static size_t look_up_vectors(const uint8_t *table, const uint8_t *x, uint8_t *y, size_t count)
{
    uint8x16x4_t quarter[4];
    memcpy(quarter, table, sizeof quarter);
    size_t done = 0;
    for (; done + VECTOR_BYTES <= count; done += VECTOR_BYTES) {
        uint8x16_t index = vld1q_u8(x + done), found = vqtbl4q_u8(quarter[0], index);
        UNROLLED for (int q = 1; q < 4; q++) {
            index = vsubq_u8(index, vdupq_n_u8(64));
            found = vqtbx4q_u8(found, quarter[q], index);
        }
        vst1q_u8(y + done, found);
    }
    return done;
}

#include "kernels.h"
#endif
