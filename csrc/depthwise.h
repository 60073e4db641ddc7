/* Depthwise convolution of at least PANEL channels.
 *
 * The dot product runs across the taps: a staged word holds `depth` horizontal neighbours of
 * one channel. One panel of channels at a time goes down the image, so that the staged rows
 * under the window, kept in a ring, stay in the L1 cache. The last panel overlaps the one
 * before it rather than run past the channels.
 */

#define WORDS_BYTES (4 * PANEL) /* one position of a staged row */
#define DEPTHWISE_BAND_BYTES (128 * 1024)

INLINE size_t common_divisor(size_t a, size_t b)
{
    while (b) {
        size_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

/* Interleaves one panel from each of `depth` pixels. */
INLINE void stage_words(const char *const *pixel, size_t size, size_t depth, int32_t flip,
                        int32_t *words)
{
    if (size == 2) {
        const uint16_t *first = (const uint16_t *)pixel[0], *second = (const uint16_t *)pixel[1];
        int32_t joined[PANEL];
        for (size_t c = 0; c < PANEL; c++)
            joined[c] = (int32_t)(first[c] | (uint32_t)second[c] << 16) ^ flip;
        memcpy(words, joined, sizeof joined);
        return;
    }
    UNROLLED for (size_t c = 0; c < PANEL; c += LANES) {
        vi32 word = load_bytes(pixel[0] + c);
        UNROLLED for (size_t t = 1; t < depth; t++)
            word |= load_bytes(pixel[t] + c) << (int)(32 / depth * t);
        store(words + c, word ^ flip);
    }
}

struct depthwise_row {
    const char *x; /* the panel in the row's first pixel; NULL for a row of padding */
    const char *padding;
    size_t positions, step; /* position n begins at padded column n * step */
};

INLINE void stage_depthwise_row_as(const struct qopt_call *call, struct depthwise_row row,
                                   size_t size, size_t depth, int32_t *words)
{
    const struct qopt_plan *plan = call->plan;
    const size_t dilation = plan->window.dilation[1], stride = call->x.stride;
    const size_t width = row.x ? call->x.width : 0, reach = (depth - 1) * dilation;
    /* The origin is the type's lowest or middle value, so subtracting it flips a top bit. */
    const uint32_t top_bit = plan->product.origin ? 1u << (8 * size - 1) : 0;
    const int32_t flip = (int32_t)(top_bit * (depth == 2 ? 0x10001u : 0x1010101u));
    const char *pixel[4];
    size_t column = -plan->window.padding[1]; /* wraps: left of the image is beyond its width */
    for (size_t n = 0; n < row.positions;) {
        for (; n < row.positions && column < width && column + reach < width;
             n++, column += row.step) {
            UNROLLED for (size_t t = 0; t < depth; t++)
                pixel[t] = row.x + (column + t * dilation) * stride;
            stage_words(pixel, size, depth, flip, words + n * PANEL);
        }
        if (n < row.positions) {
            UNROLLED for (size_t t = 0; t < depth; t++, column += dilation)
                pixel[t] = column < width ? row.x + column * stride : row.padding;
            stage_words(pixel, size, depth, flip, words + n++ * PANEL);
            column += row.step - depth * dilation;
        }
    }
}

static void stage_depthwise_row(const struct qopt_call *call, struct depthwise_row row, int32_t *words)
{
    if (call->x.size == 2)
        stage_depthwise_row_as(call, row, 2, 2, words);
    else if (QUADS != QOPT_NO_QUADS && call->plan->product.depth == 4)
        stage_depthwise_row_as(call, row, 1, 4, words);
    else
        stage_depthwise_row_as(call, row, 1, 2, words);
}

static int depthwise(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_product *product = &plan->product;
    const struct qopt_window *w = &plan->window;
    const struct qopt_tensor *x = &call->x, *y = &call->y;

    const size_t row_words = divide_up(w->kernel[1], product->depth);
    const size_t word_reach = product->depth * w->dilation[1];
    struct depthwise_row row = {.step = row_words > 1 ? common_divisor(w->stride[1], word_reach)
                                                      : w->stride[1]};
    row.positions = ((y->width - 1) * w->stride[1] + (row_words - 1) * word_reach) / row.step + 1;
    const size_t row_bytes = row.positions * WORDS_BYTES, ring_rows = window_extent(w, 0);

    const size_t bytes[] = {product->steps * sizeof(size_t), y->width * sizeof(char *),
                            sums_bytes(product, y->width), PANEL * x->size, ring_rows * row_bytes};
    void *pieces[5];
    if (reserve(5, bytes, pieces))
        return 1;
    const char **starts = pieces[1];
    char *ring = pieces[4];
    size_t *offsets = pieces[0];
    WITH_CODE_TYPE(plan->type[0], for (size_t c = 0; c < PANEL; c++)
                                      ((code *)pieces[3])[c] = (code)plan->zero_point[0]);
    row.padding = pieces[3];
    for (size_t i = 0; i < y->width; i++)
        starts[i] = ring + i * (w->stride[1] / row.step) * WORDS_BYTES;
    const struct product p = {.starts = starts, .offsets = offsets, .rows = y->width,
                              .steps = product->steps, .depth = product->depth, .access = PER_CHANNEL};
    const size_t word_bytes = word_reach / row.step * WORDS_BYTES;

    /* Every panel passes over the same band of the input, which the L2 cache keeps. */
    const size_t band = larger(DEPTHWISE_BAND_BYTES / (x->width * x->channels * x->size * w->stride[0]), 8);
    const struct range mine = share(y->batch * y->height, 1, part, parts);
    for (size_t first = mine.begin, end; first < mine.end; first = end) {
        const size_t image = first / y->height, base = image * y->height;
        end = smaller(smaller(mine.end, first + band), base + y->height);
        for (size_t panel = 0; panel * PANEL < y->channels; panel++) {
            const size_t channel = smaller(panel * PANEL, y->channels - PANEL);
            const int32_t *weights = (const int32_t *)call->other.data + panel * panel_words(product);
            size_t staged = 0, slot = 0; /* the next padded row to stage, and its place in the ring */
            for (size_t out_row = first; out_row < end; out_row++) {
                const size_t top = (out_row - base) * w->stride[0];
                for (staged = larger(staged, top); staged < top + ring_rows; staged++) {
                    const size_t in_row = staged - w->padding[0];
                    row.x = in_row < x->height
                                ? x->data + (image * x->height + in_row) * x->width * x->stride + channel * x->size
                                : NULL;
                    stage_depthwise_row(call, row, (int32_t *)(ring + slot * row_bytes));
                    slot = slot + 1 < ring_rows ? slot + 1 : 0;
                }
                for (size_t down = 0, step = 0; down < w->kernel[0]; down++) {
                    size_t tap_slot = slot + down * w->dilation[0];
                    tap_slot -= tap_slot < ring_rows ? 0 : ring_rows;
                    for (size_t word = 0; word < row_words; word++)
                        offsets[step++] = tap_slot * row_bytes + word * word_bytes;
                }
                struct block to = {pieces[2], y->width, PANEL, channel * plan->output.multiplier.step,
                                   y->data + out_row * y->width * y->stride + channel * y->size, y->stride};
                multiply_and_store(plan, p, weights, to);
            }
        }
    }
    return 0;
}
