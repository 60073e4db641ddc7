/* Byte products without saturation, for a CPU whose only byte multiply adds two products into
 * a saturating int16, as x86's does before VNNI.
 *
 * A code less the middle of its range has a magnitude of at most 128, and two such products
 * with weights of int8 fit. So the magnitudes are multiplied, and the signs folded away:
 *
 *   x0 w0 + x1 w1 = sign(x0) * (|x0| w0 + |x1| (+-w1)),  minus where the two signs differ
 *
 * The outer sign rides on the multiply by 1 that widens the pair. The inner one selects among
 * four stored variants of a word's weights. It takes 3 instructions per 32 products, where
 * widening to int16 first takes 4.
 *
 * A panel is FOLDED_VECTORS wide, and has the four variants for each step: variant v
 * negates the word's second weight if v & 1, and its fourth if v & 2. A window's codes are one
 * run, which is folded in pieces of 4 steps. Only the last may be shorter.
 */

#define FOLDED_PANEL (FOLDED_VECTORS * LANES)
#define FOLDED_ROWS 2
#define VARIANT_BYTES (4 * FOLDED_PANEL)
#define FOLDED_STEP_BYTES (4 * VARIANT_BYTES)

/* No weight stays in a register, so a panel is cut into chunks that stay in the L1 cache. */
#define CHUNK_PIECES (22 * 1024 / (4 * FOLDED_STEP_BYTES))

/* The processor stalls on a weight's address unless its variant was loaded this many
 * words earlier. It divides a tile's words for one piece, 4 * FOLDED_ROWS. */
#define VARIANTS_AHEAD 4

/* 16 codes of each of a tile's rows. Pieces lie in the order of their use: by chunk and tile. */
struct piece {
    int32_t magnitudes[FOLDED_ROWS][4], signs[FOLDED_ROWS][4];
    uint32_t variants[FOLDED_ROWS][4]; /* byte offsets */
};

INLINE size_t count_pieces(size_t steps) { return divide_up(steps, 4); }

/* With a spare piece, which is read ahead but not used. */
INLINE size_t folded_bytes(size_t rows, size_t steps)
{
    return (count_pieces(steps) * divide_up(rows, FOLDED_ROWS) + 1) * sizeof(struct piece);
}

INLINE size_t chunk_pieces(size_t steps)
{
    return divide_up(count_pieces(steps), divide_up(count_pieces(steps), CHUNK_PIECES));
}

/* Folds rows of codes, which `flip` makes int8. The last row fills up the last tile. Both
 * instruction sets take 256 bits at a time, which is just one piece. */
static void fold_rows(const char *const *starts, size_t rows, size_t steps, char flip,
                      struct piece *to)
{
    const __m256i flips = _mm256_set1_epi8(flip), one = _mm256_set1_epi16(1);
    const __m256i negated_offsets = _mm256_unpacklo_epi16(_mm256_set1_epi16(-VARIANT_BYTES),
                                                          _mm256_set1_epi16(-2 * VARIANT_BYTES));
    const size_t longest = chunk_pieces(steps);
    for (size_t first = 0; first < count_pieces(steps); first += longest) {
        const size_t end = smaller(first + longest, count_pieces(steps));
        for (size_t row = 0; row < rows; row += FOLDED_ROWS) {
            const char *upper = starts[row], *lower = starts[smaller(row + 1, rows - 1)];
            for (size_t k = 16 * first; k < 16 * end; k += 16, to++) {
                const __m256i pairs =
                    flips ^ _mm256_loadu2_m128i((void *)(lower + k), (void *)(upper + k));
                const __m256i leading = _mm256_slli_epi16(pairs, 8);
                const __m256i differing = _mm256_srai_epi16(pairs ^ leading, 15); /* -1 or 0 */
                _mm256_store_si256((void *)to->magnitudes, _mm256_abs_epi8(pairs));
                _mm256_store_si256((void *)to->signs, _mm256_srai_epi16(leading, 15) | one);
                _mm256_store_si256((void *)to->variants,
                                   _mm256_madd_epi16(differing, negated_offsets));
            }
        }
    }
}

/* The variant of the n-th word from `pieces` on, in the order of use. */
INLINE size_t nth_variant(const struct piece *pieces, size_t n)
{
    return early(pieces[n / (4 * FOLDED_ROWS)].variants[n % FOLDED_ROWS][n / FOLDED_ROWS % 4]);
}

/* Where a tile's loop is, and what it has loaded ahead. */
struct cursor {
    const struct piece *x;
    size_t variant[VARIANTS_AHEAD];
    struct lookahead ahead;
};

INLINE void start_variants(struct cursor *at)
{
    UNROLLED for (size_t n = 0; n < VARIANTS_AHEAD - 1; n++)
        at->variant[n] = nth_variant(at->x, n);
}

/* Multiplies a piece's first `steps`, and moves on to the next piece. */
INLINE void multiply_piece(struct cursor *at, size_t steps, const char *weights, size_t vectors,
                           vi32 sum[][FOLDED_VECTORS])
{
    UNROLLED for (size_t n = 0; n < 4 * FOLDED_ROWS; n++) {
        const size_t step = n / FOLDED_ROWS, i = n % FOLDED_ROWS, later = n + VARIANTS_AHEAD - 1;
        if (step == steps)
            break;
        if (n % (2 * FOLDED_ROWS) == 0) {
            __builtin_prefetch((const void *)at->ahead.next, 0, 2);
            at->ahead.next += at->ahead.stride;
        }
        at->variant[later % VARIANTS_AHEAD] = nth_variant(at->x, later);
        const char *w = weights + at->variant[n % VARIANTS_AHEAD] + step * FOLDED_STEP_BYTES;
        dot_folded(sum[i], &at->x->magnitudes[i][step], &at->x->signs[i][step], (const vi32 *)w,
                   vectors);
    }
    at->x++;
    if (steps < 4)
        start_variants(at);
}

/* Multiplies folded rows by a packed panel's first `vectors`, into whole tiles of rows of
 * FOLDED_PANEL sums. */
INLINE void multiply_folded_by(const struct piece *x, size_t rows, size_t steps,
                               const int32_t *panel, size_t vectors, int32_t *sums)
{
    const size_t longest = chunk_pieces(steps) * 4 * FOLDED_STEP_BYTES;
    const size_t tiles = divide_up(rows, FOLDED_ROWS);
    const int32_t *const sums_end = sums + tiles * FOLDED_ROWS * FOLDED_PANEL;
    const char *const first = (const char *)(panel + 2 * FOLDED_PANEL);
    const char *const last = first + steps * FOLDED_STEP_BYTES;
    struct cursor at = {.x = x};
    at.ahead.stride = smaller(2 * FOLDED_STEP_BYTES / (unsigned)tiles, 64);
    start_variants(&at);

    for (const char *chunk = first, *end; chunk < last; chunk = end) {
        end = chunk + smaller(longest, (size_t)(last - chunk));
        const size_t rest = end == last ? steps % 4 : 0;
        const char *const pieces_end = end - rest * FOLDED_STEP_BYTES;
        at.ahead.next = (uintptr_t)end;
        for (int32_t *tile = sums; tile < sums_end; tile += FOLDED_ROWS * FOLDED_PANEL) {
            vi32 sum[FOLDED_ROWS][FOLDED_VECTORS] = {0};
            UNROLLED for (size_t i = 0; i < FOLDED_ROWS; i++)
                UNROLLED for (size_t j = 0; j < vectors; j++)
                    sum[i][j] =
                        load((chunk == first ? panel : tile + i * FOLDED_PANEL) + j * LANES);
            for (const char *w = chunk; w < pieces_end; w += 4 * FOLDED_STEP_BYTES)
                multiply_piece(&at, 4, w, vectors, sum);
            if (rest)
                multiply_piece(&at, rest, pieces_end, vectors, sum);
            UNROLLED for (size_t i = 0; i < FOLDED_ROWS; i++)
                UNROLLED for (size_t j = 0; j < vectors; j++)
                    store(tile + i * FOLDED_PANEL + j * LANES, sum[i][j]);
        }
    }
}

NOINLINE void multiply_folded(const struct piece *x, size_t rows, size_t steps,
                              const int32_t *panel, size_t columns, int32_t *sums)
{
    const size_t wanted = smaller(divide_up(columns, LANES), FOLDED_VECTORS);
    UNROLLED for (size_t vectors = 1; vectors <= FOLDED_VECTORS; vectors++)
        if (vectors == wanted)
            multiply_folded_by(x, rows, steps, panel, vectors, sums);
}

/* Copies each window's codes into one run of `line_bytes`, and points `starts` at those. */
static void gather_windows(const struct bands *b, const char **starts, size_t rows, char *lines,
                           size_t line_bytes)
{
    const struct qopt_window *w = &b->call->plan->window;
    const size_t run = w->kernel[1] * b->pixel_bytes;
    const size_t down_bytes = w->dilation[0] * b->row_bytes, height = w->kernel[0];
    for (size_t i = 0; i < rows; i++, lines += line_bytes) {
        const char *from = starts[i];
        char *to = lines;
        for (size_t down = 0; down < height; down++, from += down_bytes, to += run)
            for (size_t k = 0; k < run; k += VECTOR_BYTES)
                store(to + k, load(from + k));
        starts[i] = lines;
    }
}

/* Dense convolution without horizontal dilation. */
static int folded(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const size_t steps = plan->product.steps, channels = call->y.channels;
    const struct portion mine =
        portion(call, call->y.rows, FOLDED_ROWS, divide_up(channels, FOLDED_PANEL), part, parts);
    struct bands b = plan_bands(call, mine.pixels, folded_bytes(FOLDED_ROWS, steps) / FOLDED_ROWS);
    const int gathers = plan->window.kernel[0] > 1;
    /* Folding can do the work of staging. What it reads past a pixel's codes counts for nothing,
     * but must lie within the input. */
    const size_t line_bytes = 16 * count_pieces(steps), beyond = line_bytes - call->x.channels;
    if (b.pointwise && call->x.rows > beyond)
        b.readable = call->x.rows - beyond;

    const size_t bytes[] = {b.staged_bytes, b.block * sizeof(char *), folded_bytes(b.block, steps),
                            b.block * FOLDED_PANEL * sizeof(int32_t),
                            gathers ? b.block * line_bytes + VECTOR_BYTES : 0};
    void *memory[5];
    if (reserve(5, bytes, memory))
        return 1;
    const char **starts = memory[1];
    int32_t *sums = memory[3];

    while (next_block(&b, memory[0], starts)) {
        if (gathers)
            gather_windows(&b, starts, b.rows, memory[4], line_bytes);
        fold_rows(starts, b.rows, steps, b.in_place ? (char)plan->product.origin : 0, memory[2]);
        for (size_t panel = mine.panels.begin; panel < mine.panels.end; panel++) {
            const size_t channel = panel * FOLDED_PANEL;
            struct block to = block_of(call, sums, b.first, b.rows, channel);
            prefetch_block(&to, FOLDED_PANEL * call->y.size);
            multiply_folded(memory[2], b.rows, steps,
                            (const int32_t *)call->other.data + channel * (2 + 4 * steps),
                            channels - channel, sums);
            for (size_t c = 0; c < FOLDED_PANEL && channel + c < channels; c += PANEL) {
                to = block_of(call, sums + c, b.first, b.rows, channel + c);
                to.pitch = FOLDED_PANEL;
                store_block(&plan->output, 0, &to);
            }
        }
    }
    return 0;
}
