/* Copying rows that are too short to be worth a call of memcpy each. */

/* Each row as two pieces of a constant length, which overlap as far as they must. */
#define COPY_ENDS(piece)                                                                 \
    _Pragma("GCC unroll 4") for (; rows; rows--, to += to_stride, from += from_stride) { \
        memcpy(to, from, piece);                                                         \
        if (bytes > (piece))                                                             \
            memcpy(to + bytes - (piece), from + bytes - (piece), piece);                 \
    }

NOINLINE void copy_rows(char *restrict to, ptrdiff_t to_stride, const char *restrict from,
                        ptrdiff_t from_stride, size_t rows, size_t bytes)
{
    if (bytes == 1)
        COPY_ENDS(1)
    else if (bytes < 4)
        COPY_ENDS(2)
    else if (bytes < 8)
        COPY_ENDS(4)
    else if (bytes < 16)
        COPY_ENDS(8)
    else if (bytes < 32)
        COPY_ENDS(16)
    else if (bytes < 64)
        COPY_ENDS(32)
    else if (bytes <= 128)
        COPY_ENDS(64)
    else
        for (; rows; rows--, to += to_stride, from += from_stride)
            memcpy(to, from, bytes);
}

/* `count` is at least 16. The last piece overlaps the one before it. */
INLINE void weave_planes(char *restrict to, const char *restrict from, ptrdiff_t plane_stride,
                         ptrdiff_t planes, ptrdiff_t count)
{
    for (ptrdiff_t done = 0; done < count; done += 16) {
        const ptrdiff_t first = smaller(done, count - 16);
        _Pragma("GCC unroll 1") for (ptrdiff_t i = 0; i < 16; i++)
            UNROLLED for (ptrdiff_t j = 0; j < planes; j++)
                to[(first + i) * planes + j] = from[j * plane_stride + first + i];
    }
}

/* Between any two layouts. `other` lists the lines; x and y give only their first element. */
static int copy(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_line line = call->plan->line;
    const int64_t(*starts)[2] = (const void *)call->other.data;
    const struct range mine = share(call->other.rows, 1, part, parts);
    for (size_t i = mine.begin; i < mine.end; i++) {
        const char *from = call->x.data + starts[i][0];
        char *to = call->y.data + starts[i][1];
        if (line.planes == 1)
            copy_rows(to, line.y_stride, from, line.x_stride, line.runs, line.run_bytes);
        UNROLLED for (size_t planes = 2; planes <= 4; planes++)
            if (planes == line.planes)
                weave_planes(to, from, line.plane_stride, planes, line.runs);
    }
    return 0;
}
