/* Between float32 and codes. `other` is two rows with an element per channel, or for a
 * whole tensor SPAN equal ones: the scales, and the zero points as floats. */

INLINE struct span scaled_spans(const struct qopt_call *call, size_t part, size_t parts)
{
    struct qopt_call unary = {.x = call->x, .y = call->y};
    return spans(&unary, !call->plan->per_channel, SPAN, part, parts);
}

INLINE const float *scales_at(const struct qopt_call *call, const struct span *s)
{
    return (const float *)call->other.data + (call->plan->per_channel ? s->column : 0);
}

static int quantize(const struct qopt_call *call, size_t part, size_t parts)
{
    _Alignas(64) int32_t v[SPAN] = {0};
    for (struct span s = scaled_spans(call, part, parts); next_span(&s);) {
        const float *x = (const float *)at(&call->x, &s), *scales = scales_at(call, &s);
        const float *zeros = scales + call->other.channels;
        if (s.count % LANES)
            x = memcpy(v, x, s.count * sizeof *x);
        for (size_t i = 0; i < s.count; i += LANES) {
            vi32 rounded = round_even((vf32)load(x + i) / (vf32)load(scales + i));
            rounded = clamp(rounded, splat(-(1 << 30)), splat(1 << 30));
            store(v + i, rounded + __builtin_convertvector((vf32)load(zeros + i), vi32));
        }
        store_span(&call->plan->output, 0, v, s.count, 0, at(&call->y, &s), call->y.size);
    }
    return 0;
}

static int dequantize(const struct qopt_call *call, size_t part, size_t parts)
{
    _Alignas(64) int32_t v[SPAN];
    for (struct span s = scaled_spans(call, part, parts); next_span(&s);) {
        const float *scales = scales_at(call, &s), *zeros = scales + call->other.channels;
        float *restrict y = (float *)at(&call->y, &s);
        widen(at(&call->x, &s), call->plan->type[0], 0, s.count, v);
        for (size_t i = 0; i < s.count; i++)
            y[i] = ((float)v[i] - zeros[i]) * scales[i];
    }
    return 0;
}
