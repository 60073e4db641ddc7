/* Depthwise convolution of bytes that pairs its taps in registers, as it multiplies.
 *
 * depthwise.h stages each pair once, which pays if many outputs use it. Here the staged input is
 * only a padded copy, and any two taps make a pair. An odd last one pairs with a weight of 0.
 */

#define INTERLEAVED_ROWS 4

INLINE void multiply_interleaved(const struct product *p, size_t first, size_t rows, int32_t *sums)
{
    const char *start[INTERLEAVED_ROWS];
    vi32 sum[INTERLEAVED_ROWS][2];
    UNROLLED for (size_t i = 0; i < rows; i++) {
        start[i] = p->starts[first + i] + p->shift;
        UNROLLED for (size_t j = 0; j < 2; j++)
            sum[i][j] = load(p->initial + j * LANES);
    }
    const int32_t *weights = p->weights;
    const size_t *offset = p->offsets, *end = offset + 2 * p->steps;
    size_t next[2] = {offset[0], offset[1]};
    do {
        const size_t now[2] = {next[0], next[1]};
        next[0] = early(offset[2]), next[1] = early(offset[3]);
        const vi32 w[2] = {load(weights), load(weights + LANES)};
        UNROLLED for (size_t i = 0; i < rows; i++) {
            vi32 pairs[2];
            interleave((const char *[]){start[i] + now[0], start[i] + now[1]}, pairs);
            UNROLLED for (size_t j = 0; j < 2; j++)
                sum[i][j] = dot_pairs(sum[i][j], pairs[j], w[j]);
        }
        weights += PANEL;
    } while ((offset += 2) < end);
    UNROLLED for (size_t i = 0; i < 2 * rows; i++)
        store(sums + first * PANEL + i * LANES, sum[i / 2][i % 2]);
}

NOINLINE void multiply_interleaved_rows(const struct product *given, int32_t *sums)
{
    const struct product p = *given;
    size_t done = 0;
    for (; done + INTERLEAVED_ROWS <= p.rows; done += INTERLEAVED_ROWS)
        multiply_interleaved(&p, done, INTERLEAVED_ROWS, sums);
    for (; done < p.rows; done++)
        multiply_interleaved(&p, done, 1, sums);
}

static int interleaved(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_window *w = &plan->window;
    const size_t steps = plan->product.steps, taps = w->kernel[0] * w->kernel[1];
    struct bands b =
        plan_bands(call, share(call->y.rows, INTERLEAVED_ROWS, part, parts), call->x.channels);

    const size_t bytes[] = {b.staged_bytes, b.block * sizeof(char *),
                            (2 * steps + 2) * sizeof(size_t), sums_bytes(&plan->product, b.block)};
    void *memory[4];
    if (reserve(4, bytes, memory))
        return 1;
    size_t *offsets = memory[2];
    for (size_t tap = 0; tap < taps; tap++)
        offsets[tap] = tap / w->kernel[1] * w->dilation[0] * b.row_bytes +
                       tap % w->kernel[1] * w->dilation[1] * b.pixel_bytes;
    offsets[taps] = 0;

    struct product p = {.starts = memory[1], .offsets = offsets, .steps = steps};
    while (next_block(&b, memory[0], memory[1])) {
        p.rows = b.rows;
        p.initial = (const int32_t *)call->other.data;
        for (p.shift = 0; p.shift < call->y.channels; p.shift += PANEL) {
            const struct block to = block_of(call, memory[3], b.first, b.rows, p.shift);
            prefetch_block(&to, PANEL * call->y.size);
            p.weights = p.initial + BIAS_WORDS;
            multiply_interleaved_rows(&p, memory[3]);
            store_block(&plan->output, 0, &to);
            p.initial += panel_words(&plan->product);
        }
    }
    return 0;
}
