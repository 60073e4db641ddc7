/* Direct convolution, dense or grouped, and matrix products as its 1x1 case.
 *
 * `other` holds the packed panels of all groups: one row for all images, or a row for each.
 */

/* A kernel row is one run of codes if nothing lies between its taps; otherwise each tap is.
 * Runs are read in whole words: the weights past their end are 0. */
static enum access list_offsets(const struct qopt_plan *plan, size_t pixel_bytes, size_t row_bytes,
                                size_t *offsets)
{
    const struct qopt_window *w = &plan->window;
    const size_t taps = plan->product.groups == 1 && w->dilation[1] == 1 ? w->kernel[1] : 1;
    const size_t words = divide_up(taps * plan->product.inputs, plan->product.depth);
    for (size_t down = 0; down < w->kernel[0]; down++)
        for (size_t across = 0; across < w->kernel[1]; across += taps)
            for (size_t word = 0; word < words; word++)
                *offsets++ = down * w->dilation[0] * row_bytes +
                             across * w->dilation[1] * pixel_bytes + 4 * word;
    return words % 4 ? SCATTERED : RUNS_OF_FOUR;
}

/* Consecutive pixels of a block, and the steps that they need. */
struct segment {
    struct range pixels, steps;
};

/* In a layer with fewer steps, looking for rows to skip costs more than it saves. */
#define LEAST_STEPS_TO_SKIP 32

/* Padding that is staged as 0 adds nothing, so the kernel rows over it are skipped: a tenth of
 * the work in a 7x7 image. Returns the number of segments, at most one for each pixel. */
static size_t list_segments(const struct bands *b, struct segment *segments)
{
    const struct qopt_call *call = b->call;
    const struct qopt_product *product = &call->plan->product;
    const struct qopt_window *w = &call->plan->window;
    *segments = (struct segment){{0, b->rows}, {0, product->steps}};
    if (!has_fused_loops(product) || product->padding || w->kernel[0] == 1 ||
        product->steps < LEAST_STEPS_TO_SKIP)
        return 1;
    const size_t row_steps = product->steps / w->kernel[0], width = call->y.width;
    size_t count = 0;
    for (size_t i = 0, end; i < b->rows; i = end) {
        const size_t top = (b->first + i) / width % call->y.height * w->stride[0] - w->padding[0];
        end = smaller(i + width - (b->first + i) % width, b->rows);
        /* Rows above the image wrap. One kernel row stays, since the loops need a step. */
        size_t first = 0, last = w->kernel[0] - 1;
        while (first < last && top + first * w->dilation[0] >= call->x.height)
            first++;
        while (first < last && top + last * w->dilation[0] >= call->x.height)
            last--;
        const struct range steps = {first * row_steps, (last + 1) * row_steps};
        if (count && !memcmp(&steps, &segments[count - 1].steps, sizeof steps))
            segments[count - 1].pixels.end = end;
        else
            segments[count++] = (struct segment){{i, end}, steps};
    }
    return count;
}

static int convolution(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_product *product = &plan->product;
    const size_t group_columns = round_up(product->outputs, PANEL);
    const struct portion mine = portion(call, call->y.rows, TILE_ROWS,
                                        product->groups * group_columns / PANEL, part, parts);
    struct bands b = plan_bands(call, mine.pixels, call->x.channels * product->staged_size);

    const size_t bytes[] = {b.staged_bytes, b.block * sizeof(char *),
                            (product->steps + 1) * sizeof(size_t), sums_bytes(product, b.block),
                            b.block * sizeof(struct segment)};
    void *memory[5];
    if (reserve(5, bytes, memory))
        return 1;
    const char **starts = memory[1];
    size_t *offsets = memory[2];
    struct segment *segments = memory[4];
    const enum access access = list_offsets(plan, b.pixel_bytes, b.row_bytes, offsets);

    while (next_block(&b, memory[0], starts)) {
        const struct segment *end = segments + list_segments(&b, segments);
        const int32_t *weights = (const int32_t *)(call->other.data + b.image * call->other.stride);
        size_t group = 0, column = mine.panels.begin * PANEL;
        for (size_t panel = mine.panels.begin; panel < mine.panels.end; panel++, column += PANEL) {
            for (; column >= group_columns; column -= group_columns)
                group++;
            const size_t columns = smaller(product->outputs - column, PANEL);
            for (const struct segment *s = segments; s < end; s++) {
                struct product p = {
                    .starts = starts + s->pixels.begin,
                    .offsets = offsets + s->steps.begin,
                    .shift = group * product->inputs * product->staged_size,
                    .rows = s->pixels.end - s->pixels.begin,
                    .steps = s->steps.end - s->steps.begin,
                    .depth = product->depth,
                    .access = has_fused_loops(product) && columns <= LANES ? HALF_PANEL : access};
                struct block to = block_of(call, memory[3], b.first + s->pixels.begin, p.rows,
                                           group * product->outputs + column);
                to.columns = columns;
                /* Beside products of bytes, prefetching costs more than it saves. */
                if (!HAS_DOT_QUADS || !has_fused_loops(product))
                    prefetch_block(&to, PANEL * call->y.size);
                multiply_and_store(plan, &p, weights + panel * panel_words(product),
                                   s->steps.begin, &to);
            }
        }
    }
    return 0;
}
