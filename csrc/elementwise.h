/* Add and multiply. Either operand may be a single row, which repeats; y may be an operand. */

struct operands {
    _Alignas(64) int32_t a[SPAN], b[SPAN];
    int64_t wide[SPAN];
};

INLINE void load_operands(const struct qopt_call *call, const struct span *s, struct operands *v)
{
    const struct qopt_plan *plan = call->plan;
    widen(at(&call->x, s), plan->type[0], plan->zero_point[0], s->count, v->a);
    widen(at(&call->other, s), plan->type[1], plan->zero_point[1], s->count, v->b);
}

/* The result is in `wide` or in `a`, as the plan says. */
INLINE void store_result(const struct qopt_call *call, const struct span *s, struct operands *v)
{
    const struct qopt_plan *plan = call->plan;
    store_span(&plan->output, plan->wide, plan->wide ? (void *)v->wide : v->a, s->count, 0,
               at(&call->y, s), call->y.size);
}

/* A term's rule is QOPT_DOUBLE with a ratio below 1, or QOPT_SATURATE. */
INLINE void add_terms(const struct qopt_plan *plan, enum qopt_rule a_rule, enum qopt_rule b_rule,
                      struct operands *v, size_t count)
{
    const struct lane_multiplier ma = load_multiplier(&plan->term[0], a_rule, 0);
    const struct lane_multiplier mb = load_multiplier(&plan->term[1], b_rule, 0);
    const int32_t ka = plan->factor[0], kb = plan->factor[1], bias = (int32_t)plan->bias;
    for (size_t i = 0; i < count; i += LANES)
        store(v->a + i, scale(&ma, a_rule, load(v->a + i) * ka, 0) +
                            scale(&mb, b_rule, load(v->b + i) * kb, 0) + bias);
}

static int add(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_multiplier *term = plan->term;
    const int64_t bias = plan->bias, factor[2] = {plan->factor[0], plan->factor[1]};
    struct operands v;
    for (struct span s = spans(call, 1, SPAN, part, parts); next_span(&s);) {
        load_operands(call, &s, &v);
        if (plan->wide) {
            for (size_t i = 0; i < round_up(s.count, PANEL); i++)
                v.wide[i] = scale_one(&term[0], term[0].rule, 0, v.a[i] * factor[0], 0) +
                            scale_one(&term[1], term[1].rule, 0, v.b[i] * factor[1], 0) + bias;
        } else if (term[0].rule == QOPT_DOUBLE && term[1].rule == QOPT_DOUBLE) {
            add_terms(plan, QOPT_DOUBLE, QOPT_DOUBLE, &v, s.count);
        } else if (term[0].rule == QOPT_DOUBLE) {
            add_terms(plan, QOPT_DOUBLE, QOPT_SATURATE, &v, s.count);
        } else if (term[1].rule == QOPT_DOUBLE) {
            add_terms(plan, QOPT_SATURATE, QOPT_DOUBLE, &v, s.count);
        } else {
            add_terms(plan, QOPT_SATURATE, QOPT_SATURATE, &v, s.count);
        }
        store_result(call, &s, &v);
    }
    return 0;
}

/* even(fma(a, real[0], fma(b, real[1], real[2]))) on raw codes. */
static int float_add(const struct qopt_call *call, size_t part, size_t parts)
{
    const float *real = call->plan->real;
    const vf32 ra = splat_float(real[0]), rb = splat_float(real[1]), offset = splat_float(real[2]);
    struct operands v;
    for (struct span s = spans(call, 1, SPAN, part, parts); next_span(&s);) {
        load_operands(call, &s, &v);
        for (size_t i = 0; i < s.count; i += LANES) {
            vf32 inner = fused_multiply_add(to_float(load(v.b + i)), rb, offset);
            store(v.a + i, round_even(fused_multiply_add(to_float(load(v.a + i)), ra, inner)));
        }
        store_result(call, &s, &v);
    }
    return 0;
}

static int multiply(const struct qopt_call *call, size_t part, size_t parts)
{
    const int64_t bias = call->plan->bias;
    struct operands v;
    for (struct span s = spans(call, 1, SPAN, part, parts); next_span(&s);) {
        load_operands(call, &s, &v);
        if (call->plan->wide)
            for (size_t i = 0; i < round_up(s.count, PANEL); i++)
                v.wide[i] = (int64_t)v.a[i] * v.b[i] + bias;
        else
            for (size_t i = 0; i < s.count; i += LANES)
                store(v.a + i, load(v.a + i) * load(v.b + i) + (int32_t)bias);
        store_result(call, &s, &v);
    }
    return 0;
}
