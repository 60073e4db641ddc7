/* Activation tables: 8 or 16 bits in, 8 or 16 bits out. x may be y. */

#define LOOK_UP(from, to, end) \
    for (; i < (end); i++)     \
        ((to *)y)[i] = ((const to *)entries)[((const from *)x)[i]]

static void apply_table(const struct qopt_table *table, const void *x, void *y, size_t count)
{
    const void *entries = table->entries;
    size_t i = 0;
    if (table->input_size == 1 && table->output_size == 1) {
        /* NumPy's arrays begin inside a cache line, where vectors would straddle two. */
        LOOK_UP(uint8_t, uint8_t, count < 4096 ? 0 : -(uintptr_t)y % 64);
        i += look_up_vectors(entries, (const uint8_t *)x + i, (uint8_t *)y + i, count - i);
        LOOK_UP(uint8_t, uint8_t, count);
    } else if (table->input_size == 1) {
        LOOK_UP(uint8_t, uint16_t, count);
    } else if (table->output_size == 1) {
        LOOK_UP(uint16_t, uint8_t, count);
    } else {
        LOOK_UP(uint16_t, uint16_t, count);
    }
}

static int look_up(const struct qopt_call *call, size_t part, size_t parts)
{
    struct span s;
    for (start_spans(&s, call, 1, SIZE_MAX, part, parts); next_span(&s);)
        apply_table(&call->plan->output.table, s.x, s.y, s.count);
    return 0;
}
