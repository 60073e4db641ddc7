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

static int convolution(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_product *product = &plan->product;
    const size_t group_columns = round_up(product->outputs, PANEL);
    const struct portion mine = portion(call, call->y.rows, TILE_ROWS,
                                        product->groups * group_columns / PANEL, part, parts);
    struct bands b = plan_bands(call, mine.pixels, call->x.channels * product->staged_size);

    const size_t bytes[] = {b.staged_bytes, b.block * sizeof(char *),
                            (product->steps + 1) * sizeof(size_t), sums_bytes(product, b.block)};
    void *memory[4];
    if (reserve(4, bytes, memory))
        return 1;
    const char **starts = memory[1];
    struct product p = {.starts = starts, .offsets = memory[2], .steps = product->steps,
                        .depth = product->depth,
                        .access = list_offsets(plan, b.pixel_bytes, b.row_bytes, memory[2])};

    while (next_block(&b, memory[0], starts)) {
        const int32_t *weights = (const int32_t *)(call->other.data + b.image * call->other.stride);
        size_t group = 0, column = mine.panels.begin * PANEL;
        p.rows = b.rows;
        for (size_t panel = mine.panels.begin; panel < mine.panels.end; panel++, column += PANEL) {
            for (; column >= group_columns; column -= group_columns)
                group++;
            p.shift = group * product->inputs * product->staged_size;
            struct block to =
                block_of(call, memory[3], b.first, b.rows, group * product->outputs + column);
            to.columns = smaller(product->outputs - column, PANEL);
            prefetch_block(&to, PANEL * call->y.size);
            multiply_and_store(plan, &p, weights + panel * panel_words(product), &to);
        }
    }
    return 0;
}
