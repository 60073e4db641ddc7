/* Every kernel, compiled for the instruction set that includes this file. */
#include "copy.h"
#include "spans.h"
#include "table.h"
#include "requantize.h"

#include "elementwise.h"
#include "pool.h"
#include "quantize.h"
#include "softmax.h"

#include "tile.h"
#include "stage.h"
#include "bands.h"
#include "convolution.h"
#include "depthwise.h"
#include "winograd.h"
#ifdef FOLDED_VECTORS
#include "folded.h"
#include "interleaved.h"
#endif

#define NAMED(kernel) {#kernel, kernel}

static const struct qopt_named_kernel kernels[] = {
#ifdef FOLDED_VECTORS
    NAMED(folded),    NAMED(interleaved),
#endif
    NAMED(add),       NAMED(average_pool), NAMED(convolution),
    NAMED(depthwise), NAMED(dequantize),   NAMED(float_add),
    NAMED(look_up),   NAMED(max_pool),     NAMED(float_average_pool),
    NAMED(multiply),  NAMED(quantize),     NAMED(requantize),
    NAMED(softmax),   NAMED(winograd),     NAMED(copy),
    {NULL, NULL},
};

#define DEFINE_ISA(name) const struct qopt_isa qopt_##name = {#name, LANES, QUADS, kernels}
#define DEFINE_EXPANDED_ISA(name) DEFINE_ISA(name)
DEFINE_EXPANDED_ISA(ISA);
