/* 3x3 convolution of 8-bit codes with fewer multiplications, exactly: Winograd's minimal
 * filtering in integers.
 *
 *   tile  stride  products per tile  instead of  result is scaled by
 *    4      1            36             144          576 = 9 * 2^6
 *    2      1            16              36            4
 *    4      2            81             144           36 = 9 * 2^2
 *    2      2            25              36            1
 *
 * Transformed codes and weights fit int16. Their sums may wrap, since all that follows is
 * linear modulo 2^32: the 9 is undone by its inverse, and a shift undoes the power of two.
 * _methods.py picks a tile only if that shift loses nothing, and holds the weights' transform.
 * A panel has the steps of each product in turn. Stride 2 splits into a two-tap filter on the
 * even pixels and one tap on the odd.
 */

#define MAX_SIDE 9
#define WINOGRAD_BLOCK (4 * TILE_ROWS) /* tiles that are transformed together */
#define INVERSE_OF_NINE 0x38E38E39

/* Products along one side of a tile, which is also the pixels that it reads. */
INLINE size_t side_of(size_t tile, size_t stride) { return (tile - 1) * stride + 3; }

INLINE void transform_codes(size_t side, const vi16 *d, vi16 *v)
{
    if (side == 4) {
        v[0] = d[0] - d[2];
        v[1] = d[1] + d[2];
        v[2] = d[2] - d[1];
        v[3] = d[3] - d[1];
    } else if (side == 5) {
        v[0] = d[0] - d[2];
        v[1] = d[1];
        v[2] = d[2];
        v[3] = d[3];
        v[4] = d[4] - d[2];
    } else if (side == 9) {
        vi16 lower = d[4] - d[2], upper = d[6] - d[2];
        v[0] = (d[0] - d[4]) * 2 + upper;
        v[1] = upper - d[2] - d[4];
        v[2] = upper - lower * 3;
        v[3] = upper;
        v[4] = d[8] - d[4] - upper * 2;
        UNROLLED for (size_t i = 0; i < 4; i++)
            v[5 + i] = d[2 * i + 1];
    } else {
        vi16 even = d[4] - d[2], odd = d[3] - d[1];
        vi16 far_even = d[4] - d[2] * 4, far_odd = d[3] - d[1] * 4;
        v[0] = (d[0] - d[2]) * 4 + even;
        v[1] = far_even + far_odd;
        v[2] = far_even - far_odd;
        v[3] = even + (odd + odd);
        v[4] = even - (odd + odd);
        v[5] = d[5] - d[3] - odd * 4;
    }
}

INLINE void transform_sums(size_t side, const vi32 *m, vi32 *y)
{
    if (side == 4) {
        y[0] = m[0] + m[1] + m[2];
        y[1] = m[1] - m[2] + m[3];
    } else if (side == 5) {
        y[0] = m[0] + m[1] + m[2];
        y[1] = m[2] + m[3] + m[4];
    } else if (side == 9) {
        vi32 sum = m[1] + m[2], difference = m[1] - m[2];
        y[0] = m[5] + sum + m[3] + m[0];
        y[1] = m[6] + difference + m[3] * 2;
        y[2] = m[7] + sum + m[3] * 4;
        y[3] = m[8] + difference + m[3] * 8 + m[4];
    } else {
        /* The last product gets its factor of 8 here: the weights' int16 has no room for it. */
        vi32 near_sum = m[1] + m[2], near_difference = m[1] - m[2];
        vi32 far_sum = m[3] + m[4], far_difference = m[3] - m[4];
        y[0] = m[0] + near_sum + far_sum;
        y[1] = near_difference + (far_difference + far_difference);
        y[2] = near_sum + far_sum * 4;
        y[3] = near_difference + (far_difference + m[5]) * 8;
    }
}

struct winograd {
    size_t pixel_bytes, row_bytes;   /* of the staged input */
    size_t tile_bytes, plane_bytes;  /* of the transformed input: planes of one product's tiles */
};

/* The TILE_ROWS tiles that are multiplied together take turns, a vector each, so that the
 * hardware sees one stream to prefetch. */
INLINE size_t tile_offset(struct winograd g, size_t i)
{
    return i / TILE_ROWS * TILE_ROWS * g.tile_bytes + i % TILE_ROWS * VECTOR_BYTES;
}

#define SUMS_PLANE ((WINOGRAD_BLOCK + 1) * PANEL) /* the extra row spreads planes over cache sets */

/* Reads and writes whole vectors, past the last channel. */
INLINE void transform_input(struct winograd g, size_t side, const char *x, char *to)
{
    for (size_t c = 0; c < g.pixel_bytes; c += VECTOR_BYTES) {
        vi16 across[MAX_SIDE][MAX_SIDE], d[MAX_SIDE], v[MAX_SIDE];
        for (size_t i = 0; i < side; i++) {
            UNROLLED for (size_t j = 0; j < side; j++)
                d[j] = (vi16)load(x + i * g.row_bytes + j * g.pixel_bytes + c);
            transform_codes(side, d, across[i]);
        }
        for (size_t j = 0; j < side; j++) {
            UNROLLED for (size_t i = 0; i < side; i++)
                d[i] = across[i][j];
            transform_codes(side, d, v);
            UNROLLED for (size_t i = 0; i < side; i++)
                store(to + (i * side + j) * g.plane_bytes + c * TILE_ROWS, (vi32)v[i]);
        }
    }
}

/* Writes a tile's sums into rows of pixels that are WINOGRAD_BLOCK tiles long. */
INLINE void transform_output(size_t side, size_t tile, const int32_t *products, const int32_t *bias,
                             int32_t *sums)
{
    for (size_t c = 0; c < PANEL; c += LANES) {
        vi32 across[MAX_SIDE][4], m[MAX_SIDE], y[4];
        UNROLLED for (size_t i = 0; i < side; i++) {
            UNROLLED for (size_t j = 0; j < side; j++)
                m[j] = load(products + (i * side + j) * SUMS_PLANE + c);
            transform_sums(side, m, across[i]);
        }
        UNROLLED for (size_t j = 0; j < tile; j++) {
            UNROLLED for (size_t i = 0; i < side; i++)
                m[i] = across[i][j];
            transform_sums(side, m, y);
            UNROLLED for (size_t i = 0; i < tile; i++) {
                vi32 sum = tile == 4 ? y[i] * INVERSE_OF_NINE : y[i];
                sum >>= side == 6 ? 6 : side == 5 ? 0 : 2;
                store(sums + (i * WINOGRAD_BLOCK * tile + j) * PANEL + c, sum + load(bias + c));
            }
        }
    }
}

INLINE int winograd_with(const struct qopt_call *call, size_t tile, size_t stride, size_t part,
                         size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const struct qopt_tensor *x = &call->x, *y = &call->y;
    const size_t side = side_of(tile, stride), pitch = tile * stride;
    const size_t steps = plan->product.steps / (side * side);
    const size_t across = divide_up(y->width, tile), down = divide_up(y->height, tile);
    const size_t width = (across - 1) * pitch + side;
    struct winograd g = {.pixel_bytes = 2 * x->channels, .row_bytes = 2 * x->channels * width};
    g.tile_bytes = round_up(g.pixel_bytes, VECTOR_BYTES);
    g.plane_bytes = WINOGRAD_BLOCK * g.tile_bytes + 64;

    const size_t bytes[] = {(steps + 1) * sizeof(size_t),
                            side * side * SUMS_PLANE * sizeof(int32_t),
                            tile * tile * WINOGRAD_BLOCK * PANEL * sizeof(int32_t),
                            side * side * g.plane_bytes, side * g.row_bytes + VECTOR_BYTES};
    void *memory[5];
    if (reserve(5, bytes, memory))
        return 1;
    int32_t *products = memory[1], *sums = memory[2];
    char *transformed = memory[3], *staged = memory[4];
    const char *starts[WINOGRAD_BLOCK];
    size_t *offsets = memory[0];
    for (size_t step = 0; step < steps; step++)
        offsets[step] = step / LANES * TILE_ROWS * VECTOR_BYTES + step % LANES * 4;
    struct product p = {.starts = starts, .offsets = offsets, .steps = steps, .depth = 2,
                        .access = RUNS_OF_FOUR, .initial = zero_panel};

    const struct portion mine =
        portion(call, y->batch * down * across, 2, divide_up(y->channels, PANEL), part, parts);
    size_t staged_row = SIZE_MAX;
    for (size_t first = mine.pixels.begin; first < mine.pixels.end; first += p.rows) {
        p.rows = even_block(mine.pixels.end - first, WINOGRAD_BLOCK);
        g.plane_bytes = round_up(p.rows, TILE_ROWS) * g.tile_bytes + 64;
        for (size_t i = 0; i < p.rows; i++) {
            starts[i] = transformed + tile_offset(g, i);
            const size_t row = (first + i) / across, top = row % down * pitch;
            if (row != staged_row)
                stage_rows(plan, x, row / down, (struct range){top, top + side}, width, staged);
            staged_row = row;
            transform_input(g, side, staged + (first + i) % across * pitch * g.pixel_bytes,
                            transformed + tile_offset(g, i));
        }
        for (size_t panel = mine.panels.begin; panel < mine.panels.end; panel++) {
            const int32_t *bias =
                (const int32_t *)call->other.data + panel * panel_words(&plan->product);
            for (size_t k = 0; k < side * side; k++) {
                p.shift = k * g.plane_bytes;
                p.weights = bias + BIAS_WORDS + k * steps * PANEL;
                multiply_rows(&p, products + k * SUMS_PLANE);
            }
            for (size_t i = 0; i < p.rows; i++)
                transform_output(side, tile, products + i * PANEL, bias, sums + i * tile * PANEL);

            for (size_t i = 0, run; i < p.rows; i += run) {
                const size_t row = (first + i) / across, column = (first + i) % across * tile;
                const size_t top = row % down * tile;
                run = smaller(p.rows - i, across - column / tile);
                for (size_t r = 0; r < smaller(tile, y->height - top); r++) {
                    const size_t pixel = (row / down * y->height + top + r) * y->width + column;
                    const struct block to =
                        block_of(call, sums + (r * WINOGRAD_BLOCK + i) * tile * PANEL, pixel,
                                 smaller(run * tile, y->width - column), panel * PANEL);
                    store_block(&plan->output, 0, &to);
                }
            }
        }
    }
    return 0;
}

static int winograd(const struct qopt_call *call, size_t part, size_t parts)
{
    const int large = call->plan->product.tile == 4;
    if (call->plan->window.stride[0] == 2)
        return large ? winograd_with(call, 4, 2, part, parts)
                     : winograd_with(call, 2, 2, part, parts);
    return large ? winograd_with(call, 4, 1, part, parts) : winograd_with(call, 2, 1, part, parts);
}
