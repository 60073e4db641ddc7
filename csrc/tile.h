/* The multiplying loop that all convolutions share, exact modulo 2^32:
 *
 *   sums[i][j] = initial[j] + sum over s < steps of dot(word(i, j, s), weights[s][j])
 *
 * for i < rows and j < PANEL. The word lies at starts[i] + offsets[s], so one list of
 * offsets describes any window on a padded image, and nothing is gathered. It is the same
 * word for every j, or in a depthwise layer the j-th from there. No alignment is needed.
 */

enum access {
    SCATTERED,
    RUNS_OF_FOUR, /* offsets[4n + k] = offsets[4n] + 4k, and 4 divides steps */
    PER_CHANNEL,
};

struct product {
    const char *const *starts;
    const size_t *offsets;
    size_t rows, steps, depth;
    enum access access;
    const int32_t *initial, *weights;
};

/* Asks for the weights this far ahead: a large layer's come from beyond the L2 cache. */
#define PREFETCH_BYTES 2048

INLINE void multiply_tile(const struct product *p, size_t first, size_t rows, size_t depth,
                          enum access access, int32_t *sums)
{
    const size_t run = access == RUNS_OF_FOUR ? 4 : 1;
    const char *start[TILE_ROWS];
    vi32 sum[TILE_ROWS][2];
    UNROLLED for (size_t i = 0; i < rows; i++) {
        start[i] = p->starts[first + i];
        sum[i][0] = load(p->initial);
        sum[i][1] = load(p->initial + LANES);
    }
    const int32_t *weights = p->weights;
    const size_t *offset = p->offsets, *end = offset + p->steps;
    do {
        UNROLLED for (size_t k = 0; k < run; k++, weights += PANEL) {
            const vi32 w[2] = {load(weights), load(weights + LANES)};
            UNROLLED for (size_t i = 0; i < rows; i++) {
                const char *word = start[i] + *offset + 4 * k;
                UNROLLED for (size_t j = 0; j < 2; j++) {
                    vi32 x = access == PER_CHANNEL ? load(word + j * VECTOR_BYTES) : load_splat(word);
                    sum[i][j] = (depth == 2 ? dot_pairs : dot_quads)(sum[i][j], x, w[j]);
                }
            }
        }
    } while ((offset += run) < end);
    UNROLLED for (size_t i = 0; i < rows; i++) {
        store(sums + (first + i) * PANEL, sum[i][0]);
        store(sums + (first + i) * PANEL + LANES, sum[i][1]);
    }
}

INLINE void multiply_tiles(struct product p, size_t depth, enum access access, int32_t *sums)
{
    size_t done = 0;
    for (; done + TILE_ROWS <= p.rows; done += TILE_ROWS)
        multiply_tile(&p, done, TILE_ROWS, depth, access, sums);
    UNROLLED for (size_t rows = 4; rows; rows /= 2)
        if (rows < TILE_ROWS && done + rows <= p.rows) {
            multiply_tile(&p, done, rows, depth, access, sums);
            done += rows;
        }
}

INLINE void multiply_at_depth(const struct product *p, size_t depth, int32_t *sums)
{
    if (p->access == SCATTERED)
        multiply_tiles(*p, depth, SCATTERED, sums);
    else if (p->access == RUNS_OF_FOUR)
        multiply_tiles(*p, depth, RUNS_OF_FOUR, sums);
    else
        multiply_tiles(*p, depth, PER_CHANNEL, sums);
}

NOINLINE void multiply_rows(const struct product *p, int32_t *sums)
{
    if (QUADS != QOPT_NO_QUADS && p->depth == 4)
        multiply_at_depth(p, 4, sums);
    else
        multiply_at_depth(p, 2, sums);
}

static const int32_t zero_panel[PANEL];

#define BIAS_WORDS (2 * PANEL)

INLINE size_t panel_words(const struct qopt_product *plan)
{
    return BIAS_WORDS + plan->planes * plan->steps * PANEL;
}

/* Room for the sums of `rows` rows: int32, then int64 if they are wide. */
INLINE size_t sums_bytes(const struct qopt_product *plan, size_t rows)
{
    return rows * PANEL * (plan->wide ? 12 : 4);
}

/* Multiplies rows by a packed panel, in pieces that int32 holds if the layer is wide, and
 * stores them. `to.sums` is working memory of sums_bytes(). */
static void multiply_and_store(const struct qopt_plan *layer, struct product p, const int32_t *panel,
                               struct block to)
{
    const struct qopt_product *plan = &layer->product;
    int32_t *sums = (int32_t *)to.sums;
    p.weights = panel + BIAS_WORDS;
    if (!plan->wide) {
        p.initial = panel;
        multiply_rows(&p, sums);
        store_block(&layer->output, 0, to);
        return;
    }
    int64_t *restrict totals = (int64_t *)(sums + p.rows * PANEL);
    for (size_t i = 0; i < p.rows; i++)
        memcpy(totals + i * PANEL, panel, PANEL * sizeof *totals);
    const size_t *offsets = p.offsets;
    p.initial = zero_panel;
    for (size_t plane = 0; plane < plan->planes; plane++)
        for (size_t step = 0; step < plan->steps; step += p.steps, p.weights += p.steps * PANEL) {
            p.offsets = offsets + step;
            p.steps = smaller(plan->steps - step, plan->chunk);
            multiply_rows(&p, sums);
            for (size_t i = 0; i < p.rows * PANEL; i++)
                totals[i] += (int64_t)((uint64_t)sums[i] << 8 * plane);
        }
    to.sums = totals;
    store_block(&layer->output, 1, to);
}
