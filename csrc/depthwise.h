/* Depthwise convolution of at least PANEL channels.
 *
 * The dot product runs across the taps: a staged word holds `depth` horizontal neighbours of
 * one channel. One panel of channels at a time goes down the image, so that the staged rows
 * under the window, kept in a ring, stay in the L1 cache. The last panel overlaps the one
 * before it rather than run past the channels.
 *
 * Where a window leaves part of its last word unused, a `tile` of neighbouring outputs shares the
 * same words, so that fewer are staged. Each place in the tile has panels of its own, with the
 * weights moved along.
 *
 * A small image is staged whole and multiplied at once, since its rows are too short to pay for
 * starting on each.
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
#ifdef INTERLEAVED_DEPTH
    if (depth == INTERLEAVED_DEPTH) {
        vi32 joined[2];
        interleave(pixel, joined);
        store(words, joined[0] ^ flip);
        store(words + LANES, joined[1] ^ flip);
        return;
    }
#endif
    UNROLLED for (size_t c = 0; c < PANEL; c += LANES) {
        vi32 word = load_bytes(pixel[0] + c);
        UNROLLED for (size_t t = 1; t < depth; t++)
            word |= load_bytes(pixel[t] + c) << (int)(32 / depth * t);
        store(words + c, word ^ flip);
    }
}

/* How a padded input row maps to a staged one. */
struct row_layout {
    size_t positions, step; /* position n begins at padded column n * step */
    struct range inner;     /* the positions whose pixels all lie in the image */
    const char *padding;    /* a panel of zero points */
    int32_t flip;           /* the origin is a type's lowest or middle value: it flips a top bit */
};

/* `x` is the panel in the row's first pixel, or NULL for a row of padding. */
INLINE void stage_depthwise_row_as(const struct qopt_call *call, const struct row_layout *layout,
                                   const char *x, size_t size, size_t depth, int32_t flip,
                                   int32_t *words)
{
    const size_t dilation = call->plan->window.dilation[1], left = call->plan->window.padding[1];
    const size_t stride = call->x.stride, width = x ? call->x.width : 0;
    const size_t positions = layout->positions, step = layout->step;
    const struct range inner = x ? layout->inner : (struct range){0, 0};
    const char *pixel[4];
    if (inner.begin < inner.end) {
        const char *first = x + (inner.begin * step - left) * stride;
        int32_t *to = words + inner.begin * PANEL, *end = words + inner.end * PANEL;
        _Pragma("GCC unroll 2") for (size_t i = 0; to < end; to += PANEL, i += step * stride) {
            UNROLLED for (size_t t = 0; t < depth; t++)
                pixel[t] = first + i + t * dilation * stride;
            stage_words(pixel, size, depth, flip, to);
        }
    }
    for (size_t n = 0; n < positions; n++) {
        if (n == inner.begin && (n = larger(n, inner.end)) == positions)
            break;
        UNROLLED for (size_t t = 0; t < depth; t++) {
            size_t column = n * step + t * dilation - left; /* wraps if left of the image */
            pixel[t] = column < width ? x + column * stride : layout->padding;
        }
        stage_words(pixel, size, depth, flip, words + n * PANEL);
    }
}

NOINLINE void stage_depthwise_row(const struct qopt_call *call, const struct row_layout *layout,
                                  const char *x, int32_t *words)
{
    if (call->x.size == 2)
        stage_depthwise_row_as(call, layout, x, 2, 2, layout->flip, words);
    else if (HAS_DOT_QUADS && call->plan->product.depth == 4)
        stage_depthwise_row_as(call, layout, x, 1, 4, layout->flip, words);
    else if (layout->flip)
        stage_depthwise_row_as(call, layout, x, 1, 2, layout->flip, words);
    else
        stage_depthwise_row_as(call, layout, x, 1, 2, 0, words);
}

static struct row_layout lay_out_row(const struct qopt_call *call, size_t row_words)
{
    const struct qopt_window *w = &call->plan->window;
    const size_t depth = call->plan->product.depth, word_reach = depth * w->dilation[1];
    const size_t tile = call->plan->product.tile, pitch = tile * w->stride[1];
    struct row_layout row = {.step = row_words > 1 ? common_divisor(pitch, word_reach) : pitch};
    row.positions =
        ((call->y.width - 1) / tile * pitch + (row_words - 1) * word_reach) / row.step + 1;
    const size_t beyond = w->padding[1] + call->x.width, last_tap = word_reach - w->dilation[1];
    row.inner.begin = divide_up(w->padding[1], row.step);
    row.inner.end =
        beyond > last_tap ? smaller(divide_up(beyond - last_tap, row.step), row.positions) : 0;
    const uint32_t top_bit = call->plan->product.origin ? 1u << (8 * call->x.size - 1) : 0;
    row.flip = (int32_t)(top_bit * (depth == 2 ? 0x10001u : 0x1010101u));
    return row;
}

/* The padded input rows that so many output rows read. */
INLINE size_t rows_under(const struct qopt_window *w, size_t rows)
{
    return (rows - 1) * w->stride[0] + window_extent(w, 0);
}

static int depthwise(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_product *product = &plan->product;
    const struct qopt_window *w = &plan->window;
    const struct qopt_tensor *x = &call->x, *y = &call->y;

    const size_t row_words = divide_up(w->kernel[1], product->depth);
    const size_t word_reach = product->depth * w->dilation[1];
    struct row_layout row = lay_out_row(call, row_words);
    const size_t row_bytes = row.positions * WORDS_BYTES;
    const size_t most_rows = product->whole_images ? y->height : 1; /* of the output, at once */

    const size_t bytes[] = {(product->steps + 1) * sizeof(size_t),
                            most_rows * y->width * sizeof(char *),
                            sums_bytes(product, most_rows * y->width), PANEL * x->size,
                            rows_under(w, most_rows) * row_bytes};
    void *memory[5];
    if (reserve(5, bytes, memory))
        return 1;
    const char **starts = memory[1];
    char *ring = memory[4];
    size_t *offsets = memory[0];
    WITH_CODE_TYPE(plan->type[0], for (size_t c = 0; c < PANEL; c++)
                                      ((code *)memory[3])[c] = (code)plan->zero_point[0]);
    row.padding = memory[3];
    const size_t tile = product->tile, tiles = divide_up(y->width, tile);
    for (size_t r = 0; r < most_rows; r++)
        for (size_t i = 0; i < tiles; i++)
            starts[r * tiles + i] = ring + r * w->stride[0] * row_bytes +
                                    i * (tile * w->stride[1] / row.step) * WORDS_BYTES;
    struct product p = {.starts = starts,
                        .offsets = offsets,
                        .steps = product->steps,
                        .depth = product->depth,
                        .access = PER_CHANNEL};
    const size_t word_bytes = word_reach / row.step * WORDS_BYTES;

    /* Every panel passes over the same band of the input, which the L2 cache keeps. */
    const size_t step_bytes = x->width * x->channels * x->size * w->stride[0];
    const size_t band = larger(DEPTHWISE_BAND_BYTES / step_bytes, larger(most_rows, 8));
    const struct range mine = share(y->batch * y->height, 1, part, parts);
    for (size_t first = mine.begin, end; first < mine.end; first = end) {
        const size_t image = first / y->height, base = image * y->height;
        end = smaller(smaller(mine.end, first + band), base + y->height);
        const size_t at_once = smaller(most_rows, end - first), ring_rows = rows_under(w, at_once);
        for (size_t panel = 0; panel * PANEL < y->channels; panel++) {
            const size_t channel = smaller(panel * PANEL, y->channels - PANEL);
            const int32_t *weights =
                (const int32_t *)call->other.data + panel * tile * panel_words(product);
            size_t staged = 0, slot = 0; /* the next padded row, and its place in the ring */
            for (size_t out_row = first; out_row < end; out_row += at_once) {
                const size_t top = (out_row - base) * w->stride[0];
                for (staged = larger(staged, top); staged < top + ring_rows; staged++) {
                    const size_t in_row = staged - w->padding[0];
                    const size_t pixel = (image * x->height + in_row) * x->width;
                    stage_depthwise_row(
                        call, &row,
                        in_row < x->height ? x->data + pixel * x->stride + channel * x->size : NULL,
                        (int32_t *)(ring + slot * row_bytes));
                    slot = slot + 1 < ring_rows ? slot + 1 : 0;
                }
                for (size_t down = 0, step = 0; down < w->kernel[0]; down++) {
                    size_t tap_slot = slot + down * w->dilation[0];
                    tap_slot -= tap_slot < ring_rows ? 0 : ring_rows;
                    for (size_t word = 0; word < row_words; word++)
                        offsets[step++] = tap_slot * row_bytes + word * word_bytes;
                }
                for (size_t place = 0; place < smaller(tile, y->width); place++) {
                    p.rows = at_once * tiles - ((tiles - 1) * tile + place >= y->width);
                    struct block to =
                        block_of(call, memory[2], out_row * y->width + place, p.rows, channel);
                    to.y_stride *= tile;
                    multiply_and_store(plan, &p, weights + place * panel_words(product), 0, &to);
                }
            }
        }
    }
    return 0;
}
