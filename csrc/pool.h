/* Max and average pools. Padding is left out of the maximum and adds nothing to a sum. */

/* The taps of one output pixel's window that fall inside the image. */
struct patch {
    const char *x; /* the first of them */
    size_t taps[2], step[2];
    size_t count; /* those, and the taps in padding that counts */
};

INLINE size_t taps_before(ptrdiff_t distance, size_t dilation, size_t kernel)
{
    if (distance <= 0)
        return 0;
    return smaller(dilation == 1 ? (size_t)distance : divide_up((size_t)distance, dilation),
                   kernel);
}

INLINE struct patch find_patch(const struct qopt_call *call, size_t pixel)
{
    const struct qopt_window *w = &call->plan->window;
    const size_t *counted = call->plan->counted;
    const struct qopt_tensor *x = &call->x, *y = &call->y;
    const size_t row = pixel / y->width, position[2] = {row % y->height, pixel % y->width};
    const size_t extent[2] = {x->height, x->width}, pitch[2] = {x->width * x->stride, x->stride};
    struct patch p = {.x = x->data + row / y->height * x->height * pitch[0], .count = 1};
    for (size_t axis = 0; axis < 2; axis++) {
        const size_t kernel = w->kernel[axis], dilation = w->dilation[axis];
        ptrdiff_t start = position[axis] * w->stride[axis] - w->padding[axis];
        size_t first = taps_before(-start, dilation, kernel);
        p.taps[axis] = taps_before(extent[axis] - start, dilation, kernel) - first;
        p.step[axis] = dilation * pitch[axis];
        if (p.taps[axis])
            p.x += (start + first * dilation) * pitch[axis];
        p.count *= taps_before(extent[axis] + counted[2 + axis] - start, dilation, kernel) -
                   taps_before(-counted[axis] - start, dilation, kernel);
    }
    return p;
}

#define EACH_TAP(p, tap)                                  \
    for (size_t down = 0; down < (p).taps[0]; down++)     \
        for (size_t across = 0, tap = down * (p).step[0]; \
             across < (p).taps[1]; across++, tap += (p).step[1])

/* A constant `bytes` lets the compiler keep `best` in a register. */
#define LARGEST_OF_TAPS(bytes)                                           \
    for (; c + (bytes) <= row_bytes; c += (bytes)) {                     \
        code best[(bytes) / sizeof(code)];                               \
        for (size_t i = 0; i < (bytes) / sizeof(code); i++)              \
            best[i] = (code)type.lowest;                                 \
        EACH_TAP(p, tap) {                                               \
            const code *v = (const code *)(p.x + tap + c);               \
            _Pragma("GCC unroll 1")                                      \
            for (size_t i = 0; i < (bytes) / sizeof(code); i++)          \
                best[i] = v[i] > best[i] ? v[i] : best[i];               \
        }                                                                \
        memcpy(y + c, best, bytes);                                      \
    }

static int max_pool(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_type type = call->plan->type[0];
    const size_t row_bytes = call->y.channels * type.size;
    struct range mine = share(call->y.rows, 1, part, parts);
    for (size_t pixel = mine.begin; pixel < mine.end; pixel++) {
        const struct patch p = find_patch(call, pixel);
        char *y = call->y.data + pixel * call->y.stride;
        size_t c = 0;
        WITH_CODE_TYPE(type, LARGEST_OF_TAPS(VECTOR_BYTES) LARGEST_OF_TAPS(8)
                                 LARGEST_OF_TAPS(sizeof(code)));
    }
    return 0;
}

enum summing { IN_INT32, IN_INT64, IN_FLOAT32 };

/* For IN_FLOAT32, real[] is the input's scale, the output's scale and its zero point.
 * Otherwise the multiplier is indexed by count - 1 if `per_channel` is set. */
INLINE int average(const struct qopt_call *call, enum summing summing, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const size_t channels = call->y.channels, size = call->y.size;
    /* With too few pixels to share, as in a global pool, the parts share channels. */
    const int few = call->y.rows < 4 * parts;
    const struct range pixels = share(call->y.rows, 1, few ? 0 : part, few ? 1 : parts);
    const struct range mine = share(channels, PANEL, few ? part : 0, few ? parts : 1);
    _Alignas(64) int32_t v[SPAN];
    _Alignas(64) union {
        int32_t narrow[SPAN];
        int64_t wide[SPAN];
        float real[SPAN];
    } sums;

    for (size_t pixel = pixels.begin; pixel < pixels.end; pixel++) {
        const struct patch p = find_patch(call, pixel);
        for (size_t c = mine.begin; c < mine.end; c += SPAN) {
            const size_t count = smaller(mine.end - c, SPAN), padded = round_up(count, PANEL);
            memset(&sums, 0, padded * (summing == IN_INT64 ? 8 : 4));
            EACH_TAP(p, tap) {
                widen(p.x + tap + c * call->x.size, plan->type[0], plan->zero_point[0], count, v);
                for (size_t i = 0; i < padded; i++) {
                    if (summing == IN_INT32)
                        sums.narrow[i] += v[i];
                    else if (summing == IN_INT64)
                        sums.wide[i] += v[i];
                    else
                        sums.real[i] += (float)v[i] * plan->real[0];
                }
            }
            if (summing == IN_FLOAT32)
                for (size_t i = 0; i < padded; i += LANES) {
                    vf32 mean = (vf32)load(sums.real + i) / (float)p.count;
                    store(sums.narrow + i, round_even(mean / plan->real[1] + plan->real[2]));
                }
            store_span(&plan->output, summing == IN_INT64, &sums, count,
                       plan->per_channel ? p.count - 1 : 0,
                       call->y.data + pixel * call->y.stride + c * size, size);
        }
    }
    return 0;
}

static int average_pool(const struct qopt_call *call, size_t part, size_t parts)
{
    return call->plan->wide ? average(call, IN_INT64, part, parts)
                            : average(call, IN_INT32, part, parts);
}

static int float_average_pool(const struct qopt_call *call, size_t part, size_t parts)
{
    return average(call, IN_FLOAT32, part, parts);
}
