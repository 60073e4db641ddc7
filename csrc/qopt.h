/* The C kernels' interface. docs/arithmetic.md gives each formula.
 *
 * Nothing here checks its arguments: qopt.kernels has done that. Build with
 * -fwrapv, because sums may wrap on their way to a result that fits, and with
 * -ffp-contract=off, because every float operation is rounded on its own.
 */
#ifndef QOPT_H
#define QOPT_H

#include <stddef.h>
#include <stdint.h>

/* Per-channel arrays are padded by this many elements, the widest panel. */
#define QOPT_MAX_PANEL 32

/* Elementwise kernels take this many elements at a time. */
#define QOPT_MAX_SPAN 1024

/* An integer type: bytes per element, and the lowest value. */
struct qopt_type {
    size_t size;
    int32_t lowest;
};

/* Entries are indexed by the input's bits, read as unsigned. */
struct qopt_table {
    size_t input_size, output_size;
    const void *entries;
};

enum qopt_rule {
    QOPT_RAW,      /* store the accumulator as it is */
    QOPT_SATURATE, /* a multiplier of exactly 1 */
    QOPT_FLOAT32,
    QOPT_FLOAT32_OFFSET,
    QOPT_FLOAT64,
    QOPT_HALF_UP,
    QOPT_DOUBLE,
    QOPT_SHORT_HALF_UP, /* faster, where int32 holds the product of accumulators up to `limit` */
};

/* QOPT_HALF_UP and QOPT_DOUBLE both give floor(a * ratio + 1/2 + nudge), with the nudge negated
 * for a negative a. requantize.h estimates that in float32 for an 8-bit output. */
enum qopt_estimate {
    QOPT_NO_ESTIMATE,
    QOPT_ESTIMATE, /* the nudge is 0, or negative results saturate, as under a Relu */
    QOPT_SIGNED_ESTIMATE,
};

/* For int32 lanes, multiplier / 2^shift is restated so that the high half of
 * one product does the work:
 *
 *   multiplier / 2^shift = 2^left * (mantissa / 2^31) / 2^right
 *
 * Accumulators beyond +-limit saturate any output, and are clamped to it so
 * that the left shift cannot overflow. `right` is at least 1 for QOPT_HALF_UP.
 */
struct qopt_multiplier {
    enum qopt_rule rule;
    enum qopt_estimate estimate;
    size_t step; /* 1: an element per lane. 0: the indexed element serves all lanes. */
    int large; /* a sum may need clamping to `limit`, or a float multiplier is 1 or more */
    const float *float32, *nudge;
    const double *float64; /* this and float32 hold the ratio, under any rule */
    const int32_t *multiplier, *shift;
    const int32_t *mantissa, *limit, *left, *right;
};

struct qopt_requantization {
    struct qopt_multiplier multiplier;
    struct qopt_type type; /* before the table */
    int32_t zero_point, low, high;
    struct qopt_table table; /* none if entries is NULL */
};

/* Index 0 is vertical, 1 horizontal. The output's size implies the far padding. */
struct qopt_window {
    size_t kernel[2], stride[2], dilation[2], padding[2];
};

/* A convolution multiplies words: 32 bits that hold `depth` staged codes, two
 * int16 or four bytes. A staged code is x - origin. Weights come in panels of
 * 2 * lanes outputs: the bias (room for int64; int32 unless `wide`), then one
 * word per output for each step. qopt/kernels/_packing.py writes them.
 */
struct qopt_product {
    size_t groups, inputs, outputs; /* channels per group */
    size_t depth, steps;
    size_t staged_size;      /* bytes of a staged code */
    int32_t origin, padding; /* padding is staged: zero point - origin */
    int wide;                /* sum in int64, `chunk` steps at a time in int32 */
    size_t chunk;
    size_t planes; /* 2: all steps for the weights' low bytes, then for the high */
    size_t tile;   /* outputs along each side of a Winograd tile, or in a depthwise one */
    int whole_images; /* depthwise: no ring. The tile divides the output's width */
};

/* A copy goes line by line, and a line is so many runs of adjacent bytes. With more than one
 * plane, a run of y is a byte from each plane of x, where the line's bytes are adjacent. */
struct qopt_line {
    size_t runs, run_bytes;
    ptrdiff_t x_stride, y_stride;
    size_t planes;
    ptrdiff_t plane_stride;
};

/* What is fixed for an operator. Each kernel reads the fields that it needs. */
struct qopt_plan {
    struct qopt_type type[2]; /* of the operands */
    int32_t zero_point[2];
    struct qopt_requantization output;
    struct qopt_window window;
    struct qopt_product product;
    struct qopt_line line;
    size_t counted[4];              /* average pools: the padding that counts, on each side */
    int32_t factor[2];              /* add */
    struct qopt_multiplier term[2]; /* add */
    int64_t bias;                   /* add, multiply */
    int wide;                       /* add, multiply, average pool: int32 might overflow */
    float real[3];                  /* the float kernels' constants */
    int per_channel;                /* quantize, dequantize; average pool: per count */
    int ties_away;                  /* quantize */
    int divides;                    /* dequantize */
};

/* Rows of `channels` contiguous elements, `stride` bytes apart. An operand of
 * a single row has stride 0, and so repeats. */
struct qopt_tensor {
    char *data;
    size_t size, rows, channels, stride;
    size_t batch, height, width; /* of a rank-4 tensor */
};

struct qopt_call {
    const struct qopt_plan *plan;
    struct qopt_tensor x, other, y;
};

/* Computes one of `parts` disjoint shares of y. Returns 0, or 1 if out of memory. */
typedef int qopt_kernel(const struct qopt_call *call, size_t part, size_t parts);

struct qopt_named_kernel {
    const char *name;
    qopt_kernel *run;
};

/* Folded: bytes can be multiplied only as folded.h describes. */
enum qopt_quads { QOPT_NO_QUADS, QOPT_UNSIGNED_QUADS, QOPT_SIGNED_QUADS, QOPT_FOLDED_QUADS };

struct qopt_isa {
    const char *name;
    size_t lanes;          /* int32 per vector */
    enum qopt_quads quads; /* the activations that its byte dot product takes */
    const struct qopt_named_kernel *kernels; /* ends with a NULL name */
};

/* The instruction sets that this CPU runs, fastest first; NULL past the last. */
const struct qopt_isa *qopt_supported_isa(size_t index);

#define QOPT_MAX_THREADS 256

/* Runs all parts, at least one for each of the threads, the caller's among them. */
int qopt_run(qopt_kernel *kernel, const struct qopt_call *call, size_t threads, size_t parts);

/* This thread's working memory, 64-byte aligned, valid until its next request. */
void *qopt_scratch(size_t bytes);

#endif
