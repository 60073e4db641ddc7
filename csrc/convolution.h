/* Direct convolution, dense or grouped, and matrix products as its 1x1 case.
 *
 * `other` holds the packed panels of all groups: one row for all images, or a row for each.
 * A band of input rows is staged, and then multiplied block by block of output pixels.
 */

#define BAND_BYTES (96 * 1024)       /* staged input, to stay in the L2 cache */
#define NEAR_WEIGHTS (192 * 1024)    /* weights up to this size stay there with it */
#define NEAR_BLOCK (8 * TILE_ROWS)   /* pixels per pass over such weights */
#define FAR_BLOCK (36 * TILE_ROWS)   /* and over larger ones, which cost more to fetch */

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

/* Computes the output pixels from `first` on, whose windows begin at p.starts. */
static void convolve_block(const struct qopt_call *call, struct product p, const char **starts,
                           size_t image, size_t first, struct range panels, void *sums)
{
    const struct qopt_product *plan = &call->plan->product;
    const struct qopt_tensor *y = &call->y;
    const int32_t *weights = (const int32_t *)(call->other.data + image * call->other.stride);
    const size_t group_panels = divide_up(plan->outputs, PANEL);
    size_t group = 0;
    for (size_t panel = panels.begin; panel < panels.end; panel++) {
        if (panel / group_panels != group) {
            size_t skip = (panel / group_panels - group) * plan->inputs * staged_size(plan);
            for (size_t i = 0; i < p.rows; i++)
                starts[i] += skip;
            group = panel / group_panels;
        }
        const size_t within_group = panel % group_panels * PANEL;
        const size_t channel = group * plan->outputs + within_group;
        struct block to = {sums, p.rows, smaller(plan->outputs - within_group, PANEL),
                           channel * call->plan->output.multiplier.step,
                           y->data + first * y->stride + channel * y->size, y->stride};
        multiply_and_store(call->plan, p, weights + panel * panel_words(plan), to);
    }
}

static int convolution(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_product *product = &plan->product;
    const struct qopt_window *w = &plan->window;
    const struct qopt_tensor *x = &call->x, *y = &call->y;

    /* A pointwise layer has no use for rows, so its image is taken as one column. */
    const int pointwise = w->kernel[0] * w->kernel[1] * w->stride[0] * w->stride[1] == 1 &&
                          x->rows == y->rows;
    const size_t out_width = pointwise ? 1 : y->width, image_pixels = y->height * y->width;
    const size_t width = (out_width - 1) * w->stride[1] + window_extent(w, 1);
    const size_t pixel_bytes = x->channels * staged_size(product), row_bytes = width * pixel_bytes;
    const size_t block = call->other.channels * call->other.size <= NEAR_WEIGHTS ? NEAR_BLOCK : FAR_BLOCK;
    size_t band = pointwise ? block
                            : larger(BAND_BYTES / (row_bytes * w->stride[0]), divide_up(block, out_width));
    band = smaller(band, image_pixels / out_width);

    const size_t bytes[] = {
        product->steps * sizeof(size_t),
        block * sizeof(char *),
        sums_bytes(product, block),
        ((band - 1) * w->stride[0] + window_extent(w, 0)) * row_bytes + 4, /* to a whole word */
    };
    void *pieces[4];
    if (reserve(4, bytes, pieces))
        return 1;
    size_t *offsets = pieces[0];
    const char **starts = pieces[1];
    char *sums = pieces[2], *staged = pieces[3];
    struct product p = {.starts = starts, .offsets = offsets, .steps = product->steps,
                        .depth = product->depth,
                        .access = list_offsets(plan, pixel_bytes, row_bytes, offsets)};

    const size_t panels = product->groups * divide_up(product->outputs, PANEL);
    const struct portion mine = portion(call, y->rows, TILE_ROWS, panels, part, parts);
    for (size_t pixel = mine.pixels.begin; pixel < mine.pixels.end;) {
        const size_t image = pixel / image_pixels, base = image * image_pixels;
        const size_t top = (pixel - base) / out_width;
        const size_t end = smaller(mine.pixels.end, base + smaller((top + band) * out_width, image_pixels));
        const size_t bottom = (end - 1 - base) / out_width;
        if (pointwise)
            stage_pixels(plan, x, pixel, end - pixel, staged);
        else
            stage_rows(plan, x, image,
                       (struct range){top * w->stride[0], bottom * w->stride[0] + window_extent(w, 0)},
                       width, staged);

        const char *row = staged;
        for (size_t column = (pixel - base) % out_width; pixel < end; pixel += p.rows) {
            p.rows = smaller(end - pixel, block);
            for (size_t i = 0; i < p.rows; i++) {
                starts[i] = row + column * w->stride[1] * pixel_bytes;
                if (++column == out_width)
                    column = 0, row += w->stride[0] * row_bytes;
            }
            convolve_block(call, p, starts, image, pixel, mine.panels, sums);
        }
    }
    return 0;
}
