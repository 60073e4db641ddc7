/* Between float32 and codes. `other` is two rows with an element per channel, or for a
 * whole tensor SPAN equal ones: the scales, and the zero points as floats. */

INLINE const float *scales_at(const struct qopt_call *call, const struct span *s)
{
    return (const float *)call->other.data + (call->plan->per_channel ? s->column : 0);
}

/* From a number and its even rounding, to its rounding with ties away from zero. */
INLINE vi32 with_ties_away(vf32 real, vi32 even)
{
    const vf32 outward_half = (vf32)(((vi32)real & INT32_MIN) | (vi32)splat_float(0.5f));
    return even + ((real - to_float(even) == outward_half) & ((vi32)real >> 31 | 1));
}

static int quantize(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_call unary = {.x = call->x, .y = call->y};
    const int ties_away = call->plan->ties_away;
    _Alignas(64) int32_t v[SPAN] = {0};
    struct span s;
    for (start_spans(&s, &unary, !call->plan->per_channel, SPAN, part, parts); next_span(&s);) {
        const float *x = (const float *)s.x, *scales = scales_at(call, &s);
        const float *zeros = scales + call->other.channels;
        const size_t count = s.count;
        if (count % LANES)
            x = memcpy(v, x, count * sizeof *x);
        for (size_t i = 0; i < count; i += LANES) {
            const vf32 real = (vf32)load(x + i) / (vf32)load(scales + i);
            vi32 rounded = clamp(round_even(real), splat(-(1 << 30)), splat(1 << 30));
            if (ties_away)
                rounded = with_ties_away(real, rounded);
            store(v + i, rounded + __builtin_convertvector((vf32)load(zeros + i), vi32));
        }
        store_span(&call->plan->output, 0, v, count, 0, s.y, call->y.size);
    }
    return 0;
}

static int dequantize(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_call unary = {.x = call->x, .y = call->y};
    const int divides = call->plan->divides;
    struct span s;
    for (start_spans(&s, &unary, !call->plan->per_channel, SPAN, part, parts); next_span(&s);) {
        const float *scales = scales_at(call, &s), *zeros = scales + call->other.channels;
        float *restrict y = (float *)s.y;
        const size_t count = s.count;
        WITH_CODE_TYPE(call->plan->type[0], {
            const code *x = (const code *)s.x;
            if (divides)
                for (size_t i = 0; i < count; i++)
                    y[i] = ((float)x[i] - zeros[i]) / scales[i];
            else
                for (size_t i = 0; i < count; i++)
                    y[i] = ((float)x[i] - zeros[i]) * scales[i];
        });
    }
    return 0;
}
