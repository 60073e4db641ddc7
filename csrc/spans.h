/* Walking elementwise operands in spans: contiguous pieces that fit a buffer on the stack. */

#define SPAN QOPT_MAX_SPAN

/* Starting a span costs as much as a hundred elements, so shorter rows than this are joined. */
#define SHORT_ROW (SPAN / 4)

struct span {
    const char *x, *other;
    char *y;
    size_t count, column;

    const struct qopt_call *call;
    size_t row, rows; /* more than one row if they are joined */
    size_t row_length, remaining, longest;
    int joins;
    _Alignas(64) char joined[3][SPAN * sizeof(int64_t)]; /* for x, other and y */
};

INLINE int is_dense(const struct qopt_tensor *t)
{
    return t->rows == 1 || t->stride == t->channels * t->size;
}

/* Starts on one part's share of the output. With `merge_rows`, which needs the same arithmetic
 * in every channel, a span may cover several rows. */
INLINE void start_spans(struct span *s, const struct qopt_call *call, int merge_rows,
                        size_t longest, size_t part, size_t parts)
{
    const struct qopt_tensor *x = &call->x, *other = &call->other, *y = &call->y;
    const size_t total = y->rows * y->channels;
    const int one_row = merge_rows && is_dense(y) && x->rows == y->rows && is_dense(x) &&
                        (!other->data || (other->rows == y->rows && is_dense(other)));
    s->call = call;
    s->row_length = one_row ? total : y->channels;
    s->joins = merge_rows && !one_row && s->row_length < SHORT_ROW;
    s->longest = longest;
    if (s->joins) {
        /* Whole vectors are the fastest, if the rows can be made to fill them. */
        const size_t rows = smaller(longest, SPAN) / s->row_length;
        s->longest = (rows > 8 ? rows - rows % 8 : rows) * s->row_length;
    }
    const struct range mine = share(total, s->joins ? s->longest : 64, part, parts);
    s->row = mine.begin / s->row_length;
    s->column = mine.begin % s->row_length;
    s->remaining = mine.end - mine.begin;
    s->count = s->rows = 0;
}

INLINE char *span_start(const struct span *s, const struct qopt_tensor *t)
{
    return t->data + s->row * t->stride + s->column * t->size;
}

/* Whether the tensor's rows have gaps between them, or are one row that repeats. */
INLINE int needs_joining(const struct span *s, const struct qopt_tensor *t)
{
    return s->rows > 1 && t->stride != s->row_length * t->size;
}

INLINE const char *span_input(const struct span *s, const struct qopt_tensor *t, char *joined)
{
    if (!needs_joining(s, t))
        return span_start(s, t);
    const size_t bytes = s->row_length * t->size;
    copy_rows(joined, bytes, span_start(s, t), t->stride, s->rows, bytes);
    return joined;
}

/* Puts the last span's results in their place, and moves on. 0 if there is no further span. */
INLINE int next_span(struct span *s)
{
    const struct qopt_tensor *y = &s->call->y;
    const size_t y_bytes = s->row_length * y->size;
    if (needs_joining(s, y))
        copy_rows(span_start(s, y), y->stride, s->joined[2], y_bytes, s->rows, y_bytes);
    if (s->joins)
        s->row += s->rows;
    else if ((s->column += s->count) == s->row_length)
        s->row++, s->column = 0;
    s->count = smaller(s->remaining, s->longest);
    if (!s->count)
        return 0;
    if (s->joins)
        s->rows = s->count / s->row_length;
    else
        s->count = smaller(s->count, s->row_length - s->column);
    s->remaining -= s->count;
    s->x = span_input(s, &s->call->x, s->joined[0]);
    if (s->call->other.data)
        s->other = span_input(s, &s->call->other, s->joined[1]);
    s->y = needs_joining(s, y) ? s->joined[2] : span_start(s, y);
    return 1;
}

/* Runs `statement` with `code` defined as the C type of a struct qopt_type. */
#define WITH_CODE_TYPE(type, statement)                                  \
    do {                                                                 \
        if ((type).size == 1 && (type).lowest) {                         \
            typedef int8_t code;                                         \
            statement;                                                   \
        } else if ((type).size == 1) {                                   \
            typedef uint8_t code;                                        \
            statement;                                                   \
        } else if ((type).lowest) {                                      \
            typedef int16_t code;                                        \
            statement;                                                   \
        } else {                                                         \
            typedef uint16_t code;                                       \
            statement;                                                   \
        }                                                                \
    } while (0)

INLINE vi32 widen_bytes(const char *x, struct qopt_type type, int32_t zero)
{
    return (load_bytes(x) ^ -type.lowest) + (type.lowest - zero);
}

/* y = x - zero, and zeros up to the end of the last panel. */
static void widen(const void *restrict x, struct qopt_type type, int32_t zero, size_t count,
                  int32_t *restrict y)
{
    size_t i = 0;
    if (type.size == 1)
        for (; i + LANES <= count; i += LANES)
            store(y + i, widen_bytes((const char *)x + i, type, zero));
    WITH_CODE_TYPE(type, for (; i < count; i++) y[i] = ((const code *)x)[i] - zero);
    for (; i % PANEL; i++)
        y[i] = 0;
}
