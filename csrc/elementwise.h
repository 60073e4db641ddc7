/* Add and multiply. Either operand may be a single row, which repeats; y may be an operand. */

enum operation {
    MULTIPLY,
    FLOAT_ADD, /* even(fma(a, real[0], fma(b, real[1], real[2]))) on raw codes */
    /* A term's rule is QOPT_DOUBLE with a ratio below 1, or QOPT_SATURATE. */
    PLAIN_ADD,
    SCALED_ADD,
    FIRST_SCALED_ADD,
    SECOND_SCALED_ADD,
};

struct operands {
    _Alignas(64) int32_t a[SPAN], b[SPAN];
};

INLINE void widen_operands(const struct qopt_call *call, const struct span *s, struct operands *v)
{
    const struct qopt_plan *plan = call->plan;
    widen(s->x, plan->type[0], plan->zero_point[0], s->count, v->a);
    widen(s->other, plan->type[1], plan->zero_point[1], s->count, v->b);
}

/* Leaves a span's sums in v->a. Whole panels of bytes are read `directly`, and all else from v. */
INLINE void combine(const struct qopt_call *call, const struct span *s, enum operation operation,
                    int directly, struct operands *v)
{
    const struct qopt_plan plan = *call->plan; /* a copy, which the stores cannot alias */
    const enum qopt_rule a_rule =
        operation == SCALED_ADD || operation == FIRST_SCALED_ADD ? QOPT_DOUBLE : QOPT_SATURATE;
    const enum qopt_rule b_rule =
        operation == SCALED_ADD || operation == SECOND_SCALED_ADD ? QOPT_DOUBLE : QOPT_SATURATE;
    struct lane_multiplier ma = load_multiplier(&plan.term[0], a_rule, 0);
    struct lane_multiplier mb = load_multiplier(&plan.term[1], b_rule, 0);
    ma.large = mb.large = 0;
    const char *first = s->x, *second = s->other;
    const size_t count = round_up(s->count, PANEL);
    for (size_t i = 0; i < count; i += LANES) {
        vi32 a =
            directly ? widen_bytes(first + i, plan.type[0], plan.zero_point[0]) : load(v->a + i);
        vi32 b =
            directly ? widen_bytes(second + i, plan.type[1], plan.zero_point[1]) : load(v->b + i);
        if (operation == FLOAT_ADD) {
            vf32 inner = fused_multiply_add(to_float(b), splat_float(plan.real[1]),
                                            splat_float(plan.real[2]));
            a = round_even(fused_multiply_add(to_float(a), splat_float(plan.real[0]), inner));
        } else if (operation == MULTIPLY) {
            a = a * b + (int32_t)plan.bias;
        } else {
            a = scale(&ma, a_rule, a * plan.factor[0], 0) +
                scale(&mb, b_rule, b * plan.factor[1], 0) + (int32_t)plan.bias;
        }
        store(v->a + i, a);
    }
}

INLINE int elementwise(const struct qopt_call *call, enum operation operation, size_t part,
                       size_t parts)
{
    struct operands v;
    struct span s;
    for (start_spans(&s, call, 1, SPAN, part, parts); next_span(&s);) {
        if (call->x.size == 1 && call->other.size == 1 && s.count % PANEL == 0) {
            combine(call, &s, operation, 1, &v);
        } else {
            widen_operands(call, &s, &v);
            combine(call, &s, operation, 0, &v);
        }
        store_span(&call->plan->output, 0, v.a, s.count, 0, s.y, call->y.size);
    }
    return 0;
}

static int elementwise_wide(const struct qopt_call *call, int multiplies, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_multiplier *term = plan->term;
    struct operands v;
    int64_t sums[SPAN];
    struct span s;
    for (start_spans(&s, call, 1, SPAN, part, parts); next_span(&s);) {
        widen_operands(call, &s, &v);
        for (size_t i = 0; i < round_up(s.count, PANEL); i++) {
            const int64_t a = v.a[i], b = v.b[i];
            sums[i] =
                plan->bias +
                (multiplies ? a * b
                            : scale_one(&term[0], term[0].rule, 0, a * plan->factor[0], 0) +
                                  scale_one(&term[1], term[1].rule, 0, b * plan->factor[1], 0));
        }
        store_span(&plan->output, 1, sums, s.count, 0, s.y, call->y.size);
    }
    return 0;
}

static int add(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_multiplier *term = call->plan->term;
    if (call->plan->wide)
        return elementwise_wide(call, 0, part, parts);
    if (term[0].rule == QOPT_DOUBLE)
        return term[1].rule == QOPT_DOUBLE ? elementwise(call, SCALED_ADD, part, parts)
                                           : elementwise(call, FIRST_SCALED_ADD, part, parts);
    return term[1].rule == QOPT_DOUBLE ? elementwise(call, SECOND_SCALED_ADD, part, parts)
                                       : elementwise(call, PLAIN_ADD, part, parts);
}

static int float_add(const struct qopt_call *call, size_t part, size_t parts)
{
    return elementwise(call, FLOAT_ADD, part, parts);
}

static int multiply(const struct qopt_call *call, size_t part, size_t parts)
{
    return call->plan->wide ? elementwise_wide(call, 1, part, parts)
                            : elementwise(call, MULTIPLY, part, parts);
}
