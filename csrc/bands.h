/* Walking a convolution's output in blocks of pixels, over bands of staged input rows. */

#define BAND_BYTES (96 * 1024)       /* staged input, to stay in the L2 cache */
#define NEAR_WEIGHTS (192 * 1024)    /* weights up to this size stay there with it */
#define NEAR_BLOCK (8 * TILE_ROWS)   /* pixels per pass over such weights */
#define FAR_BLOCK (36 * TILE_ROWS)   /* and over larger ones, which cost more to fetch, */
#define FAR_BLOCK_BYTES (320 * 1024) /* if their input is no more than this */

struct bands {
    const struct qopt_call *call;
    int pointwise; /* such a layer has no use for rows, so its image counts as one column */
    size_t readable; /* the pixels of a pointwise layer that the kernel can read where they lie */
    int in_place;    /* whether the current block is such, and so is not staged */
    size_t out_width, width, pixel_bytes, row_bytes;
    size_t block, band; /* the most output pixels in a block, and output rows in a band */
    size_t staged_bytes;
    size_t end, band_end, column;
    const char *row;
    size_t image, first, rows; /* the current block */
};

/* `block_row_bytes` is what each pixel of a block adds to the input that is read for a panel. */
INLINE struct bands plan_bands(const struct qopt_call *call, struct range pixels,
                               size_t block_row_bytes)
{
    const struct qopt_window *w = &call->plan->window;
    const struct qopt_tensor *x = &call->x, *y = &call->y;
    struct bands b = {
        .call = call, .first = pixels.begin, .band_end = pixels.begin, .end = pixels.end};
    b.pointwise = w->kernel[0] == 1 && w->kernel[1] == 1 && w->stride[0] == 1 &&
                  w->stride[1] == 1 && x->rows == y->rows;
    b.out_width = b.pointwise ? 1 : y->width;
    b.width = (b.out_width - 1) * w->stride[1] + window_extent(w, 1);
    b.pixel_bytes = x->channels * call->plan->product.staged_size;
    b.row_bytes = b.width * b.pixel_bytes;
    b.block = NEAR_BLOCK;
    if (call->other.channels * call->other.size > NEAR_WEIGHTS)
        b.block = larger(smaller(FAR_BLOCK_BYTES / block_row_bytes, FAR_BLOCK), NEAR_BLOCK);
    b.block -= b.block % TILE_ROWS;
    b.band = larger(BAND_BYTES / (b.row_bytes * w->stride[0]), divide_up(b.block, b.out_width));
    b.band = b.pointwise ? b.block : smaller(b.band, y->height);
    /* Words and vectors are read past the end. */
    b.staged_bytes =
        ((b.band - 1) * w->stride[0] + window_extent(w, 0)) * b.row_bytes + VECTOR_BYTES;
    return b;
}

INLINE void stage_band(struct bands *b, char *staged)
{
    const struct qopt_call *call = b->call;
    const struct qopt_window *w = &call->plan->window;
    const size_t image_pixels = call->y.height * call->y.width;
    b->image = b->first / image_pixels;
    const size_t base = b->image * image_pixels, end = smaller(b->end, base + image_pixels);
    b->row = staged;
    if (b->pointwise) {
        b->band_end = b->first + even_block(end - b->first, b->block);
        b->in_place = b->band_end <= b->readable;
        if (b->in_place)
            b->row = call->x.data + b->first * call->x.stride;
        else
            stage_pixels(call->plan, &call->x, b->first, b->band_end - b->first, staged);
        return;
    }
    const size_t top = (b->first - base) / b->out_width;
    b->column = (b->first - base) % b->out_width;
    b->band_end = smaller(end, base + (top + b->band) * b->out_width);
    const size_t bottom = (b->band_end - 1 - base) / b->out_width;
    const struct range rows = {top * w->stride[0], bottom * w->stride[0] + window_extent(w, 0)};
    stage_rows(call->plan, &call->x, b->image, rows, b->width, staged);
}

/* Moves on to the next block, and lists where its windows begin. 0 if there is none. */
static int next_block(struct bands *b, char *staged, const char **restrict starts)
{
    b->first += b->rows;
    if (b->first == b->end)
        return 0;
    if (b->first == b->band_end)
        stage_band(b, staged);
    b->rows = even_block(b->band_end - b->first, b->block);

    const size_t *stride = b->call->plan->window.stride;
    const size_t step = b->in_place ? b->call->x.stride : stride[1] * b->pixel_bytes;
    for (size_t left = b->rows, run; left; left -= run) {
        run = b->pointwise ? left : smaller(left, b->out_width - b->column);
        const char *start = b->row + b->column * step;
        for (size_t i = 0; i < run; i++, start += step)
            *starts++ = start;
        if (!b->pointwise && (b->column += run) == b->out_width) {
            b->column = 0;
            b->row += stride[0] * b->row_bytes;
        }
    }
    return 1;
}
