/* Staging: copying input rows, padded, in the form that the dot product takes. */

/* Under the address sanitizer, a guarded gap follows each piece of scratch memory. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GAP 64
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define GAP 0
#endif

/* Points each of `memory` at its own `bytes` of this thread's scratch. 1 if out of memory. */
INLINE int reserve(size_t count, const size_t *bytes, void **memory)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += round_up(bytes[i], 64) + GAP;
    char *next = qopt_scratch(total);
    if (!next)
        return 1;
    for (size_t i = 0; i < count; next += round_up(bytes[i++], 64) + GAP) {
        memory[i] = next;
        ASAN_POISON_MEMORY_REGION(next + bytes[i], GAP);
    }
    return 0;
}

INLINE size_t window_extent(const struct qopt_window *w, size_t axis)
{
    return (w->kernel[axis] - 1) * w->dilation[axis] + 1;
}

INLINE void stage_codes(const struct qopt_plan *plan, const void *restrict x, size_t count,
                        void *restrict y)
{
    const int32_t origin = plan->product.origin;
    if (plan->product.staged_size == 1)
        for (size_t i = 0; i < count; i++)
            ((uint8_t *)y)[i] = (uint8_t)(((const uint8_t *)x)[i] - origin);
    else
        WITH_CODE_TYPE(plan->type[0], {
            for (size_t i = 0; i < count; i++)
                ((int16_t *)y)[i] = (int16_t)(((const code *)x)[i] - origin);
        });
}

INLINE void stage_padding(const struct qopt_product *plan, size_t count, void *y)
{
    const int32_t padding = plan->padding;
    if (plan->staged_size == 1)
        memset(y, padding, count);
    else
        for (size_t i = 0; i < count; i++)
            ((int16_t *)y)[i] = (int16_t)padding;
}

static void stage_pixels(const struct qopt_plan *plan, const struct qopt_tensor *x, size_t first,
                         size_t pixels, char *y)
{
    const size_t run = is_dense(x) ? pixels : 1;
    for (size_t i = 0; i < pixels; i += run)
        stage_codes(plan, x->data + (first + i) * x->stride, run * x->channels,
                    y + i * x->channels * plan->product.staged_size);
}

/* Stages `width` pixels of each of the padded image's `rows`. */
static void stage_rows(const struct qopt_plan *plan, const struct qopt_tensor *x, size_t image,
                       struct range rows, size_t width, char *y)
{
    const size_t pixel_bytes = x->channels * plan->product.staged_size;
    const size_t top = plan->window.padding[0], left = smaller(plan->window.padding[1], width);
    const size_t inside = smaller(x->width, width - left);
    for (size_t row = rows.begin; row < rows.end; row++, y += width * pixel_bytes) {
        if (row < top || row - top >= x->height) {
            stage_padding(&plan->product, width * x->channels, y);
            continue;
        }
        stage_padding(&plan->product, left * x->channels, y);
        stage_pixels(plan, x, (image * x->height + row - top) * x->width, inside,
                     y + left * pixel_bytes);
        stage_padding(&plan->product, (width - left - inside) * x->channels,
                      y + (left + inside) * pixel_bytes);
    }
}

/* What one part of a convolution computes. */
struct portion {
    struct range pixels, panels;
};

/* Each part reads all of what is not shared out, so the larger of the two operands is, if
 * it divides evenly enough. */
INLINE struct portion portion(const struct qopt_call *call, size_t pixels, size_t unit,
                              size_t panels, size_t part, size_t parts)
{
    const size_t weights = call->other.channels * call->other.size;
    const size_t activations =
        4 * call->x.rows * call->x.channels + call->y.rows * call->y.channels;
    const int even = panels % parts == 0 || panels > 8 * parts ||
                     (panels > 2 * parts && pixels < 32 * parts); /* too few to pay for a fetch */
    if ((weights > 2 * activations && even) || pixels < parts * unit)
        return (struct portion){{0, pixels}, share(panels, 1, part, parts)};
    return (struct portion){share(pixels, unit, part, parts), {0, panels}};
}
