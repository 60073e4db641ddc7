/* From accumulators to stored codes. Every kernel ends here, so each rounding rule exists
 * on vectors for int32 accumulators and on scalars for int64, and no kernel has its own. */

#define STORE_ROWS 64 /* rows that pass through the stack together */

/* Rows of one panel of accumulators, and where their first `columns` go. */
struct block {
    const void *sums;
    size_t pitch; /* sums from one row to the next; a whole panel of each is readable */
    size_t rows, columns;
    size_t channel; /* indexes the multiplier */
    char *y;
    size_t y_stride;
};

/* The block of the output that begins at a pixel and a channel. */
INLINE struct block block_of(const struct qopt_call *call, const void *sums, size_t pixel,
                             size_t rows, size_t channel)
{
    const struct qopt_tensor *y = &call->y;
    return (struct block){sums, PANEL, rows, smaller(y->channels - channel, PANEL),
                          channel * call->plan->output.multiplier.step,
                          y->data + pixel * y->stride + channel * y->size, y->stride};
}

/* Asks for a block's cache lines while its sums are being computed, since stores that miss
 * hold up all that follows. Of the panels that share a line, the first does. */
INLINE void prefetch_block(const struct block *b, size_t panel_bytes)
{
    if (b->y_stride <= panel_bytes || (uintptr_t)b->y % 64 < panel_bytes)
        for (size_t i = 0; i < b->rows * b->y_stride; i += larger(b->y_stride, 64))
            __builtin_prefetch(b->y + i, 1);
}

/* Runs `statement` with `rule` as a constant, so that its loops hold no branch on it. */
#define RULE_CASE(name, statement)        \
    case name: {                          \
        const enum qopt_rule rule = name; \
        statement;                        \
    } break;
#define WITH_RULE(value, statement)               \
    switch (value) {                              \
        RULE_CASE(QOPT_FLOAT32, statement)        \
        RULE_CASE(QOPT_FLOAT32_OFFSET, statement) \
        RULE_CASE(QOPT_FLOAT64, statement)        \
        RULE_CASE(QOPT_HALF_UP, statement)        \
        RULE_CASE(QOPT_DOUBLE, statement)         \
        RULE_CASE(QOPT_SHORT_HALF_UP, statement)  \
    default:                                      \
        RULE_CASE(QOPT_SATURATE, statement)       \
    }

INLINE int64_t within(int64_t v, int64_t low, int64_t high)
{
    return v < low ? low : v > high ? high : v;
}

/* Far enough to saturate any output, and small enough to add a zero point to. */
#define FAR (INT64_C(1) << 61)

INLINE int64_t real_to_integer(double whole)
{
    return whole > FAR ? FAR : whole < -FAR ? -FAR : (int64_t)whole;
}

INLINE int64_t product_half_up(int64_t a, int32_t multiplier, int32_t shift)
{
    int64_t narrow;
    if (!__builtin_mul_overflow(a, 2 * (int64_t)multiplier, &narrow) && shift < 64)
        return ((narrow >> shift) + 1) >> 1;
    __int128 v = (((__int128)a * multiplier * 2 >> shift) + 1) >> 1;
    return v > FAR ? FAR : v < -FAR ? -FAR : (int64_t)v;
}

/* The scaled accumulator, without the zero point. Exact up to +-FAR. */
INLINE int64_t scale_one(const struct qopt_multiplier *m, enum qopt_rule rule, size_t i, int64_t a,
                         int32_t zero)
{
    switch (rule) {
    case QOPT_FLOAT32:
        return real_to_integer(nearbyintf((float)a * m->float32[i]));
    case QOPT_FLOAT32_OFFSET:
        return real_to_integer(nearbyintf((float)a * m->float32[i] + (float)zero)) - zero;
    case QOPT_FLOAT64:
        return real_to_integer(round((double)a * m->float64[i]));
    case QOPT_HALF_UP:
    case QOPT_SHORT_HALF_UP:
        return product_half_up(a, m->multiplier[i], m->shift[i]);
    case QOPT_DOUBLE: {
        int32_t second = m->shift[i] > 31 ? m->shift[i] - 31 : 0;
        int64_t high = product_half_up(a, m->multiplier[i], m->shift[i] - second);
        return second ? (((high - (high < 0)) >> (second - 1)) + 1) >> 1 : high;
    }
    default:
        return a;
    }
}

/* A multiplier's fields for one vector of channels. */
struct lane_multiplier {
    vf32 real;
    vi32 mantissa, limit, left, right;
    const double *float64;
    size_t step;
    int large;
};

#define FIELD(name) (m->step ? load(m->name + channel) : load_splat(m->name + channel))

INLINE struct lane_multiplier load_multiplier(const struct qopt_multiplier *m, enum qopt_rule rule,
                                              size_t channel)
{
    struct lane_multiplier lanes = {.step = m->step, .large = m->large};
    if (rule == QOPT_FLOAT32 || rule == QOPT_FLOAT32_OFFSET)
        lanes.real = (vf32)FIELD(float32);
    if (rule == QOPT_FLOAT64)
        lanes.float64 = m->float64 + channel;
    if (rule == QOPT_HALF_UP || rule == QOPT_DOUBLE) {
        lanes.mantissa = FIELD(mantissa);
        lanes.limit = FIELD(limit);
        lanes.left = FIELD(left);
        lanes.right = FIELD(right);
    }
    if (rule == QOPT_SHORT_HALF_UP) {
        lanes.mantissa = FIELD(multiplier);
        lanes.limit = FIELD(limit);
        lanes.right = FIELD(shift);
    }
    return lanes;
}

INLINE vi32 scale_in_float64(const struct lane_multiplier *m, vi32 a)
{
    /* The largest double below a half: adding a half would round that very value up. */
    const vi64 nearly_half = (vi64)((vf64){0} + 0x1.fffffffffffffp-2),
               far = (vi64)((vf64){0} + 0x1p30);
    half_vi32 halves[2];
    memcpy(halves, &a, sizeof a);
    UNROLLED for (size_t h = 0; h < 2; h++) {
        const vf64 factor =
            m->step ? (vf64)load(m->float64 + h * LANES / 2) : (vf64){0} + *m->float64;
        const vi64 real = (vi64)(__builtin_convertvector(halves[h], vf64) * factor);
        const vi64 sign = real & INT64_MIN, beyond = (vf64)(real ^ sign) > (vf64)far;
        const vi64 bounded = (real & ~beyond) | ((far | sign) & beyond);
        halves[h] = __builtin_convertvector((vf64)bounded + (vf64)(nearly_half | sign), half_vi32);
    }
    return load(halves);
}

/* v must leave room for the half. */
INLINE vi32 shift_half_up(vi32 v, vi32 shift)
{
    return (v + (vi32)((vu32)(splat(1) << shift) >> 1)) >> shift;
}

/* scale_one on int32 lanes. Exact wherever the output does not saturate. */
INLINE vi32 scale(const struct lane_multiplier *m, enum qopt_rule rule, vi32 a, int32_t zero)
{
    if ((rule == QOPT_HALF_UP || rule == QOPT_DOUBLE) && m->large)
        a = clamp(a, ~m->limit, m->limit) << m->left;
    switch (rule) {
    case QOPT_FLOAT32:
        return round_even(to_float(a) * m->real);
    case QOPT_FLOAT32_OFFSET: {
        vi32 rounded = round_even(to_float(a) * m->real + (float)zero);
        return clamp(rounded, splat(-(1 << 30)), splat(1 << 30)) - zero;
    }
    case QOPT_FLOAT64:
        return scale_in_float64(m, a);
    case QOPT_HALF_UP:
        return ((high_product(a, m->mantissa, 0) >> (m->right - 1)) + 1) >> 1;
    case QOPT_SHORT_HALF_UP:
        a = m->large ? clamp(a, -m->limit, m->limit) : a;
        return shift_half_up(a * m->mantissa, m->right);
    case QOPT_DOUBLE: {
        /* A negative tie goes down. `a` has the sign of any product that is not 0. */
        const vi32 rounds = m->right > 0; /* -1 or 0 */
        vi32 high = high_product(a, m->mantissa, 1) + ((a >> 31) & rounds);
        return ((high >> (m->right + rounds)) - rounds) >> -rounds;
    }
    default:
        return a;
    }
}

/* Stores up to four vectors' worth of bytes as `rows` rows of `vectors` each. */
INLINE void store_codes(vi8 codes, size_t rows, size_t vectors, char *y, size_t y_stride)
{
    typedef int8_t quarter_vector __attribute__((vector_size(LANES)));
    union {
        vi8 whole;
        quarter_vector quarter[4];
    } parts = {codes};
    if (vectors == 2)
        store_halves(y, y + (rows > 1) * y_stride, codes);
    else if (rows == 4 && y_stride == LANES)
        store(y, (vi32)codes);
    else
        UNROLLED for (size_t r = 0; r < rows; r++) {
            const quarter_vector row = parts.quarter[r];
            memcpy(y + r * y_stride, &row, sizeof row);
        }
}

/* What a panel's store needs, as copies that the stores cannot alias. */
struct panel_store {
    struct lane_multiplier m[2];
    int32_t zero, low, high;
};

INLINE struct panel_store prepare_store(const struct qopt_requantization *rq, enum qopt_rule rule,
                                        int large, size_t channel)
{
    const struct qopt_multiplier *m = &rq->multiplier;
    struct panel_store s = {
        {load_multiplier(m, rule, channel), load_multiplier(m, rule, channel + LANES * m->step)},
        rq->zero_point, rq->low, rq->high};
    s.m[0].large = s.m[1].large = large;
    return s;
}

/* Stores `rows` rows of `vectors` sums as bytes. v is overwritten up to a multiple of four.
 * A result takes some forty cycles from load to store, more than a processor's scheduler can
 * bridge, so the float32 rule takes each of its steps for the whole batch before the next. */
INLINE void store_bytes(const struct panel_store *s, enum qopt_rule rule, vi32 *v, size_t rows,
                        size_t vectors, char *y, size_t y_stride)
{
#define EACH_VECTOR UNROLLED for (size_t i = 0; i < rows * vectors; i++)
    if (rule == QOPT_FLOAT32) {
        EACH_VECTOR v[i] = in_order((vi32)to_float(v[i]));
        EACH_VECTOR v[i] = in_order((vi32)((vf32)v[i] * s->m[i % vectors].real));
        /* Chosen as a function pointer, these would not be inlined. */
        EACH_VECTOR v[i] = in_order(s->m->large ? round_even((vf32)v[i]) : round_int32((vf32)v[i]));
    } else {
        EACH_VECTOR v[i] = scale(&s->m[i % vectors], rule, v[i], s->zero);
    }
#undef EACH_VECTOR
    UNROLLED for (size_t i = rows * vectors; i < round_up(rows * vectors, 4); i++)
        v[i] = v[i - vectors];
    const size_t together = 4 / vectors;
    UNROLLED for (size_t r = 0; r < rows; r += together)
        v[r / together] = (vi32)pack_bytes(v + r * vectors, s->zero - s->low, s->high - s->low);
    UNROLLED for (size_t r = 0; r < rows; r += together)
        store_codes((vi8)v[r / together] + (int8_t)s->low, smaller(rows - r, together), vectors,
                    y + r * y_stride, y_stride);
}

#define BATCH_ROWS 4

/* Takes `rows` rows at a time off the block, while it has as many. */
INLINE void store_batches(const struct panel_store *s, enum qopt_rule rule, size_t rows,
                          struct block *b)
{
    for (; b->rows >= rows; b->rows -= rows, b->y += rows * b->y_stride) {
        const int32_t *sums = b->sums;
        vi32 v[2 * BATCH_ROWS];
        UNROLLED for (size_t i = 0; i < 2 * rows; i++)
            v[i] = load(sums + i / 2 * b->pitch + i % 2 * LANES);
        store_bytes(s, rule, v, rows, 2, b->y, b->y_stride);
        b->sums = sums + rows * b->pitch;
    }
}

/* Writes whole panels. */
INLINE void store_panels_by(const struct qopt_requantization *rq, enum qopt_rule rule, int large,
                            const struct block *block)
{
    struct block b = *block;
    const struct panel_store s = prepare_store(rq, rule, large, b.channel);
    if (rq->type.size == 2) {
        const int32_t *sums = b.sums;
        typedef int16_t half_vector __attribute__((vector_size(VECTOR_BYTES / 2)));
        for (size_t r = 0; r < b.rows; r++, sums += b.pitch, b.y += b.y_stride)
            UNROLLED for (size_t j = 0; j < 2; j++) {
                vi32 v = scale(&s.m[j], rule, load(sums + j * LANES), s.zero);
                v = clamp(v, splat(s.low - s.zero), splat(s.high - s.zero)) + s.zero;
                half_vector codes = __builtin_convertvector(v, half_vector);
                memcpy(b.y + j * sizeof codes, &codes, sizeof codes);
            }
        return;
    }
    store_batches(&s, rule, BATCH_ROWS, &b);
    store_batches(&s, rule, 2, &b);
    store_batches(&s, rule, 1, &b);
}

NOINLINE void store_any_panels(const struct qopt_requantization *rq, const struct block *b)
{
    if (rq->multiplier.rule == QOPT_SHORT_HALF_UP && !rq->multiplier.large)
        store_panels_by(rq, QOPT_SHORT_HALF_UP, 0, b);
    else
        WITH_RULE(rq->multiplier.rule, store_panels_by(rq, rule, rq->multiplier.large, b))
}

NOINLINE void store_usual_panels(const struct qopt_requantization *rq, const struct block *b)
{
    store_panels_by(rq, QOPT_FLOAT32, 0, b);
}

#ifdef HAS_ESTIMATES
/* An integer rule takes twice the instructions of an estimate in float32, which counts 65536ths of
 * a step. Up to 257 steps, its three float roundings are off by about one such unit each, and its
 * conversion by a half. Adding ESTIMATE_ERROR puts it above the exact value, by less than twice
 * that. So both have the same whole part unless the estimate's fraction is that small, and such a
 * batch, one in a hundred, is stored by the rule itself. An estimate beyond int32 counts as one. */
#define ESTIMATE_ERROR 4

struct estimator {
    vf32 slope, above, below; /* the offsets for sums from 0 up, and for negative ones */
};

INLINE struct estimator load_estimator(const struct qopt_multiplier *m, size_t channel)
{
    const float unit = 0x1p16f, middle = unit / 2 + ESTIMATE_ERROR;
    const vf32 nudge = (vf32)FIELD(nudge) * unit;
    return (struct estimator){(vf32)FIELD(float32) * unit, middle + nudge, middle - nudge};
}

INLINE void estimate_batches(const struct qopt_requantization *rq, const struct panel_store *s,
                             const struct estimator e[2], int is_signed, size_t rows,
                             struct block *b)
{
    for (; b->rows >= rows; b->rows -= rows, b->y += rows * b->y_stride) {
        const int32_t *sums = b->sums;
        vi32 v[2 * BATCH_ROWS];
        UNROLLED for (size_t i = 0; i < 2 * rows; i++) {
            const struct estimator *by = &e[i % 2];
            const vi32 a = load(sums + i / 2 * b->pitch + i % 2 * LANES);
            const vf32 offset = is_signed ? choose_by_sign(a, by->above, by->below) : by->above;
            v[i] = in_order((vi32)fused_multiply_add(to_float(a), by->slope, offset));
        }
        UNROLLED for (size_t i = 0; i < 2 * rows; i++)
            v[i] = in_order(round_int32((vf32)v[i]));
        if (__builtin_expect(any_low_half_below(v, 2 * rows, 2 * ESTIMATE_ERROR), 0)) {
            store_any_panels(
                rq, &(struct block){sums, b->pitch, rows, PANEL, b->channel, b->y, b->y_stride});
        } else {
            UNROLLED for (size_t i = 0; i < 2 * rows; i++)
                v[i] >>= 16;
            store_bytes(s, QOPT_SATURATE, v, rows, 2, b->y, b->y_stride);
        }
        b->sums = sums + rows * b->pitch;
    }
}

INLINE void estimate_panels(const struct qopt_requantization *rq, int is_signed, struct block b)
{
    const struct qopt_multiplier *m = &rq->multiplier;
    const struct panel_store s = prepare_store(rq, QOPT_SATURATE, 0, b.channel);
    const struct estimator e[2] = {load_estimator(m, b.channel),
                                   load_estimator(m, b.channel + LANES * m->step)};
    estimate_batches(rq, &s, e, is_signed, BATCH_ROWS, &b);
    estimate_batches(rq, &s, e, is_signed, 2, &b);
    estimate_batches(rq, &s, e, is_signed, 1, &b);
}

NOINLINE void store_estimated_panels(const struct qopt_requantization *rq, const struct block *b)
{
    if (rq->multiplier.estimate == QOPT_SIGNED_ESTIMATE)
        estimate_panels(rq, 1, *b);
    else
        estimate_panels(rq, 0, *b);
}
#endif

INLINE int is_usual(const struct qopt_multiplier *m)
{
    return m->rule == QOPT_FLOAT32 && !m->large;
}

INLINE void store_panels(const struct qopt_requantization *rq, const struct block *b)
{
    if (is_usual(&rq->multiplier))
        store_usual_panels(rq, b);
#ifdef HAS_ESTIMATES
    else if (rq->multiplier.estimate && rq->type.size == 1)
        store_estimated_panels(rq, b);
#endif
    else
        store_any_panels(rq, b);
}

INLINE void store_wide_by(const struct qopt_requantization *rq, enum qopt_rule rule, struct block b)
{
    const struct qopt_multiplier m = rq->multiplier;
    const int32_t zero = rq->zero_point, low = rq->low, high = rq->high;
    const size_t size = rq->type.size;
    const int64_t *sums = b.sums;
    for (size_t r = 0; r < b.rows; r++, sums += b.pitch, b.y += b.y_stride)
        for (size_t c = 0; c < b.columns; c++) {
            int64_t v = scale_one(&m, rule, b.channel + c * m.step, sums[c], zero);
            v = within(v, low - zero, high - zero) + zero;
            if (size == 1)
                b.y[c] = (char)v;
            else
                ((uint16_t *)b.y)[c] = (uint16_t)v;
        }
}

/* Float64 holds the sums of all but absurd layers exactly, and has vectors where int64 has none.
 * Scales whole panels of them into `scaled`, or returns 0 if one is beyond 2^51 or in doubt.
 *
 * An integer rule's result is taken with 32 bits of fraction, and so is exact up to that shift.
 * Beyond it, rounding may reach a whole number but cannot pass one, so only those are in doubt. */
INLINE int scale_wide_in_float64(const struct qopt_multiplier *m, int is_float32,
                                 const struct block *b, int32_t *scaled)
{
    enum { HALF = LANES / 2 };
    const vf64 units = (vf64){0} + 0x1.8p52; /* its last bits count units */
    const vf64 point = (vf64){0} + 0x1.8p20; /* and here its high word does */
    vi64 strayed = {0};
    vi32 doubts = {0};
    for (size_t j = 0; j < PANEL; j += LANES) {
        const size_t channel = b->channel + j * m->step;
        const vf32 factor = (vf32)FIELD(float32);
        const vi32 inexact = FIELD(shift) > 32;
        vf64 ratio[2], nudge[2];
        widen_floats((vf32)FIELD(nudge), nudge);
        UNROLLED for (size_t h = 0; h < 2; h++)
            ratio[h] = m->step ? (vf64)load(m->float64 + channel + h * HALF)
                               : (vf64){0} + m->float64[channel];
        const int64_t *sums = (const int64_t *)b->sums + j;
        for (size_t r = 0; r < b->rows; r++, sums += b->pitch) {
            vf64 real[2];
            UNROLLED for (size_t h = 0; h < 2; h++) {
                const vi64 bits = (vi64)load(sums + h * HALF) + (vi64)units;
                strayed |= bits ^ (vi64)units;
                real[h] = (vf64)bits - units;
            }
            if (is_float32) {
                store(scaled + r * PANEL + j, round_even(narrow_floats(real) * factor));
                continue;
            }
            UNROLLED for (size_t h = 0; h < 2; h++) {
                const vf64 outward = (vf64)(((vi64)real[h] & INT64_MIN) | (vi64)nudge[h]);
                real[h] = real[h] * ratio[h] + (point + 0.5 + outward);
            }
            doubts |= (words_of(real, 0) == 0) & inexact;
            /* High words grow with their numbers, but those of negative ones are negative. */
            const vi32 zero = words_of((vf64[]){point, point}, 1);
            const vi32 whole = clamp(words_of(real, 1), splat(0), splat(INT32_MAX));
            store(scaled + r * PANEL + j, whole - zero);
        }
    }
    int64_t any = 0;
    UNROLLED for (size_t i = 0; i < HALF; i++)
        any |= strayed[i] >> 52 | ((vi64)doubts)[i];
    return !any;
}

/* Writes whole panels. */
static void store_wide(const struct qopt_requantization *rq, const struct block *block)
{
    const struct qopt_multiplier *m = &rq->multiplier;
    const int is_integer = m->rule != QOPT_FLOAT32_OFFSET && m->rule != QOPT_FLOAT64;
    struct qopt_requantization saturation = *rq;
    saturation.multiplier = (struct qopt_multiplier){.rule = QOPT_SATURATE};
    _Alignas(64) int32_t scaled[STORE_ROWS * PANEL];
    for (size_t r = 0; r < block->rows; r += STORE_ROWS) {
        struct block b = *block;
        b.sums = (const int64_t *)b.sums + r * b.pitch;
        b.rows = smaller(b.rows - r, STORE_ROWS);
        b.y += r * b.y_stride;
        if (m->rule == QOPT_FLOAT32 ? scale_wide_in_float64(m, 1, &b, scaled)
                                    : is_integer && scale_wide_in_float64(m, 0, &b, scaled)) {
            b.sums = scaled, b.pitch = PANEL;
            store_panels(&saturation, &b);
        } else {
            WITH_RULE(m->rule, store_wide_by(rq, rule, b))
        }
    }
}

/* By way of the stack: for a table, a part of a panel, or accumulators that stay as they are. */
NOINLINE void store_indirectly(const struct qopt_requantization *rq, int wide,
                               const struct block *b)
{
    const size_t sum_size = wide ? sizeof(int64_t) : sizeof(int32_t),
                 row_bytes = b->pitch * sum_size;
    if (rq->multiplier.rule == QOPT_RAW) {
        copy_rows(b->y, b->y_stride, b->sums, row_bytes, b->rows, b->columns * sum_size);
        return;
    }
    _Alignas(64) uint16_t codes[STORE_ROWS * PANEL + 2 * VECTOR_BYTES];
    _Alignas(64) uint16_t activated[STORE_ROWS * PANEL];
    for (size_t r = 0; r < b->rows; r += STORE_ROWS) {
        size_t rows = smaller(b->rows - r, STORE_ROWS), size = rq->type.size;
        struct block staged = {(const char *)b->sums + r * row_bytes, b->pitch, rows, PANEL,
                               b->channel, (char *)codes, PANEL * size};
        if (wide)
            store_wide(rq, &staged);
        else
            store_panels(rq, &staged);
        if (rq->table.entries) {
            /* Whole vectors, since a last odd few would be looked up one by one. */
            const size_t count = round_up(rows * PANEL, 2 * VECTOR_BYTES);
            memset((char *)codes + rows * PANEL * size, 0, 2 * VECTOR_BYTES * sizeof *codes);
            apply_table(&rq->table, codes, activated, count);
            staged.y = (char *)activated;
            size = rq->table.output_size;
        }
        copy_rows(b->y + r * b->y_stride, b->y_stride, staged.y, PANEL * size, rows,
                  b->columns * size);
    }
}

/* Requantizes a block of int32 sums, or of int64 if `wide`, and applies the table. */
INLINE void store_block(const struct qopt_requantization *rq, int wide, const struct block *b)
{
    if (rq->multiplier.rule == QOPT_RAW || rq->table.entries || b->columns < PANEL)
        store_indirectly(rq, wide, b);
    else if (wide)
        store_wide(rq, b);
    else
        store_panels(rq, b);
}

/* Stores `count` consecutive sums with one multiplier. They are readable to a whole panel. */
static void store_span(const struct qopt_requantization *rq, int wide, const void *sums,
                       size_t count, size_t channel, char *y, size_t y_size)
{
    size_t rows = count / PANEL, done = rows * PANEL;
    if (rows)
        store_block(rq, wide,
                    &(struct block){sums, PANEL, rows, PANEL, channel, y, PANEL * y_size});
    if (done < count)
        store_block(rq, wide, &(struct block){(const char *)sums + done * (wide ? 8 : 4), PANEL, 1,
                                             count - done, channel, y + done * y_size, 0});
}

static int requantize(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_requantization *rq = &call->plan->output;
    const struct qopt_tensor *x = &call->x, *y = &call->y;
    const int wide = x->size == sizeof(int64_t);
    _Alignas(64) int64_t sums[STORE_ROWS * PANEL] = {0};
    if (!rq->multiplier.step) {
        struct span s;
        for (start_spans(&s, call, 1, STORE_ROWS * PANEL, part, parts); next_span(&s);) {
            const void *from = s.x;
            if (s.count % PANEL)
                from = memcpy(sums, from, s.count * x->size);
            store_span(rq, wide, from, s.count, 0, s.y, y->size);
        }
        return 0;
    }
    struct range mine = share(y->rows, 1, part, parts);
    for (size_t r = mine.begin; r < mine.end; r += STORE_ROWS)
        for (size_t c = 0; c < y->channels; c += PANEL) {
            struct block b = block_of(call, sums, r, smaller(mine.end - r, STORE_ROWS), c);
            const char *from = x->data + r * x->stride + c * x->size;
            if (b.columns == PANEL)
                b.sums = from, b.pitch = x->stride / x->size;
            else
                copy_rows((char *)sums, PANEL * x->size, from, x->stride, b.rows,
                          b.columns * x->size);
            store_block(rq, wide, &b);
        }
    return 0;
}
