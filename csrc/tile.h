/* The multiplying loop that all convolutions share, exact modulo 2^32:
 *
 *   sums[i][j] = initial[j] + sum over s < steps of dot(word(i, j, s), weights[s][j])
 *
 * for i < rows and j < PANEL. The word lies at starts[i] + shift + offsets[s], so one
 * list of offsets describes any window on a padded image, and nothing is gathered. It is the
 * same word for every j, or in a depthwise layer the j-th from there. No alignment is needed.
 */

enum access {
    SCATTERED,
    THREES,       /* scattered, and 3 divides steps, as under most windows */
    RUNS_OF_FOUR, /* offsets[4n + k] = offsets[4n] + 4k, and 4 divides steps */
    PER_CHANNEL,
};

struct product {
    const char *const *starts;
    const size_t *offsets; /* and one more, which is read but not used */
    size_t shift; /* added to every start */
    size_t rows, steps, depth;
    enum access access;
    const int32_t *initial, *weights;
};

/* Panels lie in the order of their use, and a large layer's come from beyond the L2 cache.
 * The hardware would fetch each in a rush for the first tile, so all tiles share in
 * fetching the next one. */
struct lookahead {
    uintptr_t next;
    size_t stride;
};

/* Keeps the compiler from moving the load of an index down to its use, where the processor's
 * vector units would wait for it. */
INLINE size_t early(size_t index)
{
    __asm__ volatile("" : "+r"(index));
    return index;
}

INLINE void multiply_tile(const struct product *p, size_t first, size_t rows, size_t depth,
                          enum access access, struct lookahead *ahead, int32_t *sums)
{
    const size_t run = access == RUNS_OF_FOUR ? 4 : access == THREES ? 3 : 1;
    const char *start[TILE_ROWS];
    vi32 sum[TILE_ROWS][2];
    UNROLLED for (size_t i = 0; i < rows; i++) {
        start[i] = p->starts[first + i] + p->shift;
        sum[i][0] = load(p->initial);
        sum[i][1] = load(p->initial + LANES);
    }
    const int32_t *weights = p->weights;
    const size_t *offset = p->offsets, *end = offset + p->steps;
    size_t next = *offset;
    do {
        size_t now = next;
        if (access == RUNS_OF_FOUR)
            UNROLLED for (size_t k = 0; k < 2; k++, ahead->next += ahead->stride)
                __builtin_prefetch((const void *)ahead->next, 0, 2);
        UNROLLED for (size_t k = 0; k < run; k++, weights += PANEL) {
            if (access != RUNS_OF_FOUR || k == 0) {
                now = next;
                next = early(offset[access == RUNS_OF_FOUR ? 4 : k + 1]);
            }
            const vi32 w[2] = {load(weights), load(weights + LANES)};
            UNROLLED for (size_t i = 0; i < rows; i++) {
                const char *word = start[i] + now + (access == RUNS_OF_FOUR ? 4 * k : 0);
#ifdef HAS_AVX2_PRIMITIVES
                if (access != PER_CHANNEL) {
                    dot_pairs_broadcast(sum[i], word, w);
                    continue;
                }
#endif
                UNROLLED for (size_t j = 0; j < 2; j++) {
                    vi32 x =
                        access == PER_CHANNEL ? load(word + j * VECTOR_BYTES) : load_splat(word);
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
    struct lookahead ahead = {(uintptr_t)(p.weights + p.steps * PANEL),
                              2 * 4 * PANEL / (unsigned)divide_up(p.rows, TILE_ROWS)};
    size_t done = 0;
    for (; done + TILE_ROWS <= p.rows; done += TILE_ROWS)
        multiply_tile(&p, done, TILE_ROWS, depth, access, &ahead, sums);
    UNROLLED for (size_t rows = 4; rows; rows /= 2)
        if (rows < TILE_ROWS && done + rows <= p.rows) {
            multiply_tile(&p, done, rows, depth, access, &ahead, sums);
            done += rows;
        }
}

/* A function for each form of the loop: in one large function, compilers spill its sums. */
#define DEFINE_LOOP(name, depth, access)                             \
    NOINLINE void name(const struct product *p, int32_t *sums)       \
    {                                                                \
        if (depth == 2 || HAS_DOT_QUADS)                             \
            multiply_tiles(*p, depth, access, sums);                 \
    }
DEFINE_LOOP(scattered_pairs, 2, SCATTERED)
DEFINE_LOOP(threes_of_pairs, 2, THREES)
DEFINE_LOOP(runs_of_pairs, 2, RUNS_OF_FOUR)
DEFINE_LOOP(channel_pairs, 2, PER_CHANNEL)
DEFINE_LOOP(scattered_quads, 4, SCATTERED)
DEFINE_LOOP(runs_of_quads, 4, RUNS_OF_FOUR)
DEFINE_LOOP(channel_quads, 4, PER_CHANNEL)

INLINE void multiply_rows(const struct product *p, int32_t *sums)
{
    if (p->access == RUNS_OF_FOUR)
        (p->depth == 2 ? runs_of_pairs : runs_of_quads)(p, sums);
    else if (p->access == PER_CHANNEL)
        (p->depth == 2 ? channel_pairs : channel_quads)(p, sums);
    else if (p->depth == 2)
        (p->steps % 3 ? scattered_pairs : threes_of_pairs)(p, sums);
    else
        scattered_quads(p, sums);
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

/* Sums in int64, from pieces that int32 holds. */
static void multiply_wide(const struct qopt_product *plan, struct product p, const int32_t *panel,
                          int32_t *sums, int64_t *restrict totals)
{
    const size_t *offsets = p.offsets;
    for (size_t i = 0; i < p.rows; i++)
        memcpy(totals + i * PANEL, panel, PANEL * sizeof *totals);
    for (size_t plane = 0; plane < plan->planes; plane++)
        for (size_t step = 0; step < plan->steps; step += p.steps, p.weights += p.steps * PANEL) {
            p.offsets = offsets + step;
            p.steps = smaller(plan->steps - step, plan->chunk);
            multiply_rows(&p, sums);
            for (size_t i = 0; i < p.rows * PANEL; i++)
                totals[i] += (int64_t)((uint64_t)sums[i] << 8 * plane);
        }
}

/* Multiplies rows by a packed panel and stores them. `to->sums` has room for sums_bytes(). */
INLINE void multiply_and_store(const struct qopt_plan *plan, struct product *p,
                               const int32_t *panel, struct block *to)
{
    int32_t *sums = (int32_t *)to->sums;
    p->weights = panel + BIAS_WORDS;
    p->initial = plan->product.wide ? zero_panel : panel;
    if (plan->product.wide) {
        to->sums = sums + p->rows * PANEL;
        multiply_wide(&plan->product, *p, panel, sums, (int64_t *)to->sums);
    } else {
        multiply_rows(p, sums);
    }
    store_block(&plan->output, plan->product.wide, to);
}

/* The next block's rows. A short last block would fetch all the weights for little. */
INLINE size_t even_block(size_t left, size_t most)
{
    if (left <= most || left >= 4 * most)
        return smaller(left, most);
    return round_up(divide_up(left, divide_up(left, most)), TILE_ROWS);
}
