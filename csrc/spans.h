/* Walking elementwise operands in pieces that fit a buffer on the stack. */

#define SPAN QOPT_MAX_SPAN

struct span {
    size_t row, column, count;
    size_t row_length, remaining, longest;
};

INLINE int is_dense(const struct qopt_tensor *t)
{
    return t->rows == 1 || t->stride == t->channels * t->size;
}

/* One part's share of the output. With `merge_rows`, which needs the same arithmetic in
 * every channel, tensors without gaps count as one long row. */
INLINE struct span spans(const struct qopt_call *call, int merge_rows, size_t longest, size_t part,
                         size_t parts)
{
    const struct qopt_tensor *x = &call->x, *other = &call->other, *y = &call->y;
    size_t total = y->rows * y->channels, row_length = y->channels;
    if (merge_rows && is_dense(y) && x->rows == y->rows && is_dense(x) &&
        (!other->data || (other->rows == y->rows && is_dense(other))))
        row_length = total;
    struct range mine = share(total, 64, part, parts);
    return (struct span){mine.begin / row_length, mine.begin % row_length, 0,
                         row_length, mine.end - mine.begin, longest};
}

INLINE int next_span(struct span *s)
{
    s->column += s->count;
    if (s->column == s->row_length)
        s->row++, s->column = 0;
    s->count = smaller(smaller(s->row_length - s->column, s->remaining), s->longest);
    s->remaining -= s->count;
    return s->count != 0;
}

INLINE char *at(const struct qopt_tensor *t, const struct span *s)
{
    return t->data + s->row * t->stride + s->column * t->size;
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
