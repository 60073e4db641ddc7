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
    HALF_PANEL, /* scattered, and only for j < LANES */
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

/* Where a tile goes: into `sums`, or if `fused`, from its registers to bytes by the usual rule. */
struct destination {
    int fused;
    int32_t *sums;
    struct panel_store store;
    char *y;
    size_t y_stride;
};

INLINE void multiply_tile(const struct product *p, size_t first, size_t rows, size_t depth,
                          enum access access, struct lookahead *ahead, const struct destination *to)
{
    const size_t vectors = access == HALF_PANEL ? 1 : 2;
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
#ifdef HAS_DOT_PAIRS_BROADCAST
                if (access != PER_CHANNEL) {
                    dot_pairs_broadcast(sum[i], word, w);
                    continue;
                }
#endif
                UNROLLED for (size_t j = 0; j < vectors; j++) {
                    vi32 x =
                        access == PER_CHANNEL ? load(word + j * VECTOR_BYTES) : load_splat(word);
                    sum[i][j] = (depth == 2 ? dot_pairs : dot_quads)(sum[i][j], x, w[j]);
                }
            }
        }
    } while ((offset += run) < end);
    if (to->fused) {
        vi32 v[2 * TILE_ROWS];
        UNROLLED for (size_t i = 0; i < rows * vectors; i++)
            v[i] = sum[i / vectors][i % vectors];
        store_bytes(&to->store, QOPT_FLOAT32, v, rows, vectors, to->y + first * to->y_stride,
                    to->y_stride);
        return;
    }
    UNROLLED for (size_t i = 0; i < rows; i++)
        UNROLLED for (size_t j = 0; j < vectors; j++)
            store(to->sums + (first + i) * PANEL + j * LANES, sum[i][j]);
}

INLINE void multiply_tiles(struct product p, size_t depth, enum access access,
                           const struct destination *to)
{
    struct lookahead ahead = {(uintptr_t)(p.weights + p.steps * PANEL),
                              2 * 4 * PANEL / (unsigned)divide_up(p.rows, TILE_ROWS)};
    size_t done = 0;
    for (; done + TILE_ROWS <= p.rows; done += TILE_ROWS)
        multiply_tile(&p, done, TILE_ROWS, depth, access, &ahead, to);
    /* A dot product of bytes has a long latency, which a tile of one row cannot hide. */
    const size_t rest = p.rows - done;
    UNROLLED for (size_t rows = TILE_ROWS - 1; rows; rows--)
        if (depth == 4 ? rest == rows : (rows & (rows - 1)) == 0 && rest & rows) {
            multiply_tile(&p, done, rows, depth, access, &ahead, to);
            done += rows;
        }
}

/* A function for each form of the loop: in one large function, compilers spill its sums. */
#define DEFINE_LOOP(name, depth, access)                                            \
    NOINLINE void name(const struct product *p, int32_t *sums)                      \
    {                                                                               \
        if (depth == 2 || (depth == 4 && HAS_DOT_QUADS))                            \
            multiply_tiles(*p, depth, access, &(struct destination){.sums = sums}); \
    }
DEFINE_LOOP(scattered_pairs, 2, SCATTERED)
DEFINE_LOOP(threes_of_pairs, 2, THREES)
DEFINE_LOOP(runs_of_pairs, 2, RUNS_OF_FOUR)
DEFINE_LOOP(channel_pairs, 2, PER_CHANNEL)
DEFINE_LOOP(scattered_quads, 4, SCATTERED)
DEFINE_LOOP(runs_of_quads, 4, RUNS_OF_FOUR)
DEFINE_LOOP(channel_quads, 4, PER_CHANNEL)
DEFINE_LOOP(half_panels, FUSED_DEPTH, HALF_PANEL)

#define DEFINE_FUSED_LOOP(name, access)                                                   \
    NOINLINE void name(const struct product *p, const struct qopt_requantization *rq,     \
                       const struct block *b)                                             \
    {                                                                                     \
        const struct destination to = {                                                   \
            1, NULL, prepare_store(rq, QOPT_FLOAT32, 0, b->channel), b->y, b->y_stride};  \
        if (FUSED_DEPTH)                                                                  \
            multiply_tiles(*p, FUSED_DEPTH, access, &to);                                 \
    }
DEFINE_FUSED_LOOP(fused_scattered, SCATTERED)
DEFINE_FUSED_LOOP(fused_runs, RUNS_OF_FOUR)
DEFINE_FUSED_LOOP(fused_channels, PER_CHANNEL)
DEFINE_FUSED_LOOP(fused_half, HALF_PANEL)

INLINE void multiply_rows(const struct product *p, int32_t *sums)
{
    if (p->access == RUNS_OF_FOUR)
        (p->depth == 2 ? runs_of_pairs : runs_of_quads)(p, sums);
    else if (p->access == PER_CHANNEL)
        (p->depth == 2 ? channel_pairs : channel_quads)(p, sums);
    else if (p->access == HALF_PANEL)
        half_panels(p, sums);
    else if (p->depth == 2)
        (p->steps % 3 ? scattered_pairs : threes_of_pairs)(p, sums);
    else
        scattered_quads(p, sums);
}

INLINE int has_fused_loops(const struct qopt_product *plan)
{
    return FUSED_DEPTH && plan->depth == FUSED_DEPTH && !plan->wide;
}

/* With few steps, a trip through memory would cost as much as the products. 0 if it must be. */
INLINE int multiply_fused(const struct qopt_plan *plan, const struct product *p,
                          const struct block *to)
{
    const struct qopt_requantization *rq = &plan->output;
    if (!has_fused_loops(&plan->product) || !is_usual(&rq->multiplier) || rq->type.size != 1 ||
        rq->table.entries || to->columns != (p->access == HALF_PANEL ? LANES : PANEL))
        return 0;
    (p->access == RUNS_OF_FOUR  ? fused_runs
     : p->access == PER_CHANNEL ? fused_channels
     : p->access == HALF_PANEL  ? fused_half
                                : fused_scattered)(p, rq, to);
    return 1;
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
                          int32_t *sums, int64_t *totals)
{
    const size_t *offsets = p.offsets;
    const int64_t *before = (const int64_t *)panel; /* at first the bias, for every row */
    size_t pitch = 0;
    for (size_t plane = 0; plane < plan->planes; plane++)
        for (size_t step = 0; step < plan->steps; step += p.steps, p.weights += p.steps * PANEL) {
            p.offsets = offsets + step;
            p.steps = smaller(plan->steps - step, plan->chunk);
            multiply_rows(&p, sums);
            for (size_t r = 0; r < p.rows; r++)
                UNROLLED for (size_t j = 0; j < PANEL; j += LANES / 2) {
                    const vi64 part = load_widened(sums + r * PANEL + j) << 8 * plane;
                    const vi64 total = part + (vi64)load(before + r * pitch + j);
                    store(totals + r * PANEL + j, (vi32)total);
                }
            before = totals, pitch = PANEL;
        }
}

/* Multiplies rows by a packed panel, from its step `skipped` on, and stores them.
 * `to->sums` has room for sums_bytes(). */
INLINE void multiply_and_store(const struct qopt_plan *plan, struct product *p,
                               const int32_t *panel, size_t skipped, struct block *to)
{
    int32_t *sums = (int32_t *)to->sums;
    p->weights = panel + BIAS_WORDS + skipped * PANEL;
    p->initial = plan->product.wide ? zero_panel : panel;
    if (multiply_fused(plan, p, to))
        return;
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
