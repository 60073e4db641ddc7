/* Depthwise convolution of bytes that pairs its taps in registers, as it multiplies. The window is
 * 3 or 5 adjacent pixels wide, and moves across by 1 or 2.
 *
 * A word pairs a pixel with the one below it, and serves every output of a tile whose window holds
 * it. In an odd last row of the window it pairs a pixel with the next, and the last tap with a
 * weight of 0.
 *
 * The staged input is only a padded copy, and a block of pixels is finished before the next. So
 * threads keep out of each other's cache lines, which they cannot in depthwise.h.
 */

#define INTERLEAVED_TILE 4

struct slider {
    size_t across, stride, tile; /* constants, so that a tile's sums stay in registers */
    size_t down, down_bytes, pixel_bytes;
};

/* Adds a row of words, from `x` and from `partner` bytes on, for every `spacing`-th tap. */
INLINE void slide(struct slider s, const char *x, size_t partner, size_t spacing,
                  const vi32 *weights, vi32 sum[][2])
{
    const size_t step = s.stride == spacing ? spacing : 1;
    UNROLLED for (size_t n = 0; n < (s.tile - 1) * s.stride + s.across; n += step) {
        vi32 words[2];
        interleave((const char *[]){x, x + partner}, words);
        x += step * s.pixel_bytes;
        /* Hidden, since a compiler would keep addresses and weights in place of sums. */
        __asm__ volatile("" : "+r"(x), "+r"(weights));
        UNROLLED for (size_t i = 0; i < s.tile; i++) {
            const size_t tap = n - i * s.stride; /* wraps if left of the window */
            if (tap < s.across && tap % spacing == 0)
                UNROLLED for (size_t j = 0; j < 2; j++)
                    sum[i][j] = dot_pairs(sum[i][j], weights[tap / spacing * 2 + j], words[j]);
        }
    }
}

INLINE void multiply_sliding(struct slider s, const char *x, const int32_t *panel, int32_t *sums)
{
    vi32 sum[INTERLEAVED_TILE][2];
    UNROLLED for (size_t i = 0; i < 2 * s.tile; i++)
        sum[i / 2][i % 2] = load(panel + i % 2 * LANES);
    const vi32 *weights = (const vi32 *)(panel + BIAS_WORDS);
    for (; s.down > 1; s.down -= 2, x += 2 * s.down_bytes, weights += 2 * s.across)
        slide(s, x, s.down_bytes, 1, weights, sum);
    if (s.down)
        slide(s, x, s.pixel_bytes, 2, weights, sum);
    UNROLLED for (size_t i = 0; i < 2 * s.tile; i++)
        store(sums + i * LANES, sum[i / 2][i % 2]);
}

/* One panel of a block. A tile ends where a row of the image does. */
INLINE void multiply_interleaved_by(const struct bands *b, size_t across, size_t stride,
                                    const struct product *p, int32_t *sums)
{
    const struct qopt_window *w = &b->call->plan->window;
    const size_t down = w->kernel[0], down_bytes = w->dilation[0] * b->row_bytes;
    const size_t pixel_bytes = b->pixel_bytes, width = b->out_width, count = b->rows;
    for (size_t i = 0, end = width - b->first % width; i < count; end += width)
        while (i < smaller(end, count)) {
            const size_t length = smaller(smaller(end, count) - i, INTERLEAVED_TILE);
            UNROLLED for (size_t tile = INTERLEAVED_TILE; tile; tile--)
                if (tile == length)
                    multiply_sliding(
                        (struct slider){across, stride, tile, down, down_bytes, pixel_bytes},
                        p->starts[i] + p->shift, p->initial, sums + i * PANEL);
            i += length;
        }
}

NOINLINE void multiply_interleaved(const struct bands *b, const struct product *p, int32_t *sums)
{
    const struct qopt_window *w = &b->call->plan->window;
    UNROLLED for (size_t across = 3; across <= 5; across += 2)
        UNROLLED for (size_t stride = 1; stride <= 2; stride++)
            if (across == w->kernel[1] && stride == w->stride[1])
                multiply_interleaved_by(b, across, stride, p, sums);
}

static int interleaved(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    struct bands b = plan_bands(call, share(call->y.rows, 1, part, parts), call->x.channels);

    /* The last tap's partner lies a pixel beyond the window. */
    const size_t bytes[] = {b.staged_bytes + b.pixel_bytes, b.block * sizeof(char *),
                            sums_bytes(&plan->product, b.block)};
    void *memory[3];
    if (reserve(3, bytes, memory))
        return 1;
    struct product p = {.starts = memory[1]};
    while (next_block(&b, memory[0], memory[1])) {
        p.initial = (const int32_t *)call->other.data;
        for (p.shift = 0; p.shift < call->y.channels; p.shift += PANEL) {
            const struct block to = block_of(call, memory[2], b.first, b.rows, p.shift);
            prefetch_block(&to, PANEL * call->y.size);
            multiply_interleaved(&b, &p, memory[2]);
            store_block(&plan->output, 0, &to);
            p.initial += panel_words(&plan->product);
        }
    }
    return 0;
}
