# cython: language_level=3, auto_pickle=False
"""The binding to csrc/. It trusts its arguments, which the operators have checked."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t


cdef extern from "qopt.h":
    enum: QOPT_MAX_PANEL, QOPT_MAX_SPAN, QOPT_MAX_THREADS

    enum qopt_rule:
        QOPT_RAW, QOPT_SATURATE, QOPT_FLOAT32, QOPT_FLOAT32_OFFSET, QOPT_FLOAT64
        QOPT_HALF_UP, QOPT_DOUBLE, QOPT_SHORT_HALF_UP

    enum qopt_estimate:
        QOPT_NO_ESTIMATE, QOPT_ESTIMATE, QOPT_SIGNED_ESTIMATE

    enum qopt_quads:
        QOPT_NO_QUADS, QOPT_UNSIGNED_QUADS, QOPT_SIGNED_QUADS, QOPT_FOLDED_QUADS

    struct qopt_type:
        size_t size
        int32_t lowest

    struct qopt_table:
        size_t input_size, output_size
        const void *entries

    struct qopt_multiplier:
        qopt_rule rule
        qopt_estimate estimate
        size_t step
        int large
        const float *float32
        const float *nudge
        const double *float64
        const int32_t *multiplier
        const int32_t *shift
        const int32_t *mantissa
        const int32_t *limit
        const int32_t *left
        const int32_t *right

    struct qopt_requantization:
        qopt_multiplier multiplier
        qopt_type type
        int32_t zero_point, low, high
        qopt_table table

    struct qopt_window:
        size_t kernel[2]
        size_t stride[2]
        size_t dilation[2]
        size_t padding[2]

    struct qopt_product:
        size_t groups, inputs, outputs, depth, steps, staged_size, chunk, planes, tile
        int32_t origin, padding
        int wide, whole_images

    struct qopt_line:
        size_t runs, run_bytes, planes
        ptrdiff_t x_stride, y_stride, plane_stride

    struct qopt_plan:
        qopt_type type[2]
        int32_t zero_point[2]
        qopt_requantization output
        qopt_window window
        qopt_product product
        qopt_line line
        size_t counted[4]
        int32_t factor[2]
        qopt_multiplier term[2]
        int64_t bias
        int wide
        float real[3]
        int per_channel, ties_away, divides

    struct qopt_tensor:
        char *data
        size_t size, rows, channels, stride, batch, height, width

    struct qopt_call:
        const qopt_plan *plan
        qopt_tensor x, other, y

    ctypedef int qopt_kernel(const qopt_call *, size_t, size_t) noexcept nogil

    struct qopt_named_kernel:
        const char *name
        qopt_kernel *run

    struct qopt_isa:
        const char *name
        size_t lanes
        qopt_quads quads
        const qopt_named_kernel *kernels

    const qopt_isa *qopt_supported_isa(size_t index)
    int qopt_run(qopt_kernel *kernel, const qopt_call *call, size_t threads, size_t parts) nogil


MAX_PANEL = QOPT_MAX_PANEL
MAX_SPAN = QOPT_MAX_SPAN

cdef enum:
    MOST_PARTS_PER_THREAD = 4
    ROWS_PER_PART = 192
    GRAINS_PER_PART = 8

cdef dict RULES = {
    "saturate": QOPT_SATURATE,
    "float32": QOPT_FLOAT32,
    "float32_offset": QOPT_FLOAT32_OFFSET,
    "float64": QOPT_FLOAT64,
    "half_up": QOPT_HALF_UP,
    "double": QOPT_DOUBLE,
    "short_half_up": QOPT_SHORT_HALF_UP,
}
cdef dict ESTIMATES = {
    None: QOPT_NO_ESTIMATE,
    "plain": QOPT_ESTIMATE,
    "signed": QOPT_SIGNED_ESTIMATE,
}


def instruction_sets():
    """(name, lanes, what its byte dot product takes) for each that runs here, fastest first."""
    quads = {
        QOPT_NO_QUADS: None,
        QOPT_UNSIGNED_QUADS: "unsigned",
        QOPT_SIGNED_QUADS: "signed",
        QOPT_FOLDED_QUADS: "folded",
    }
    found = []
    cdef const qopt_isa *isa = qopt_supported_isa(0)
    while isa:
        found.append((isa.name.decode(), isa.lanes, quads[isa.quads]))
        isa = qopt_supported_isa(len(found))
    return found


cdef int describe(object array, qopt_tensor *t) except -1:
    """The pointer stays good while the caller holds the array, as in any NumPy function."""
    cdef Py_buffer view
    cdef int axis
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    t.data = <char *>view.buf
    t.size = view.itemsize
    t.channels = view.shape[view.ndim - 1] if view.ndim else 1
    t.rows = 1
    t.stride = 0
    for axis in range(view.ndim - 1):
        t.rows *= view.shape[axis]
        if view.shape[axis] > 1:
            t.stride = view.strides[axis]
    if view.ndim == 4:
        t.batch, t.height, t.width = view.shape[0], view.shape[1], view.shape[2]
    else:
        t.batch, t.height, t.width = 1, t.rows, 1
    PyBuffer_Release(&view)
    return 0


cdef qopt_type type_of(object dtype):
    cdef size_t size = dtype.itemsize
    return qopt_type(size, -(1 << (8 * size - 1)) if dtype.kind == "i" else 0)


cdef class Kernel:
    """One C kernel with its plan. Set the plan up first; calls may then run at the same time."""

    cdef qopt_kernel *run
    cdef qopt_plan plan
    cdef qopt_tensor constant
    cdef size_t grain
    cdef list arrays  # those that the plan points into

    def __init__(self, size_t isa, str name, size_t grain):
        """`grain` is the number of outputs that makes another thread worth its start."""
        cdef const qopt_named_kernel *entry = qopt_supported_isa(isa).kernels
        while entry.name and entry.name.decode() != name:
            entry += 1
        if not entry.name:
            raise KeyError(name)
        self.run = entry.run
        self.grain = grain
        self.arrays = []

    cdef void *keep(self, object array) except NULL:
        cdef qopt_tensor tensor
        describe(array, &tensor)
        self.arrays.append(array)
        return tensor.data

    cdef int fill(self, qopt_multiplier *m, object packed) except -1:
        cdef size_t length = packed.integers.shape[1]
        m.rule = RULES[packed.rule]
        m.estimate = ESTIMATES[packed.estimate]
        m.step = packed.per_channel
        m.large = packed.large
        m.float32 = <float *>self.keep(packed.float32)
        m.nudge = m.float32 + length
        m.float64 = <double *>self.keep(packed.float64)
        m.multiplier = <int32_t *>self.keep(packed.integers)
        m.shift = m.multiplier + length
        m.mantissa = m.shift + length
        m.limit = m.mantissa + length
        m.left = m.limit + length
        m.right = m.left + length
        return 0

    def set_operand(self, size_t index, dtype, zero_point):
        self.plan.type[index] = type_of(dtype)
        self.plan.zero_point[index] = zero_point

    def set_constant(self, array):
        """The second operand of every call that passes none."""
        self.keep(array)
        describe(array, &self.constant)

    def set_requantization(self, multiplier, dtype, zero_point, low, high):
        self.fill(&self.plan.output.multiplier, multiplier)
        self.plan.output.type = type_of(dtype)
        self.plan.output.zero_point = zero_point
        self.plan.output.low = low
        self.plan.output.high = high

    def set_table(self, entries):
        self.plan.output.table.input_size = 1 if len(entries) == 256 else 2
        self.plan.output.table.output_size = entries.itemsize
        self.plan.output.table.entries = self.keep(entries)

    def set_window(self, kernel, stride, dilation, padding, counted=(0, 0, 0, 0)):
        self.plan.window.kernel = kernel
        self.plan.window.stride = stride
        self.plan.window.dilation = dilation
        self.plan.window.padding = padding[:2]
        self.plan.counted = counted

    def set_product(self, **fields):
        self.plan.product = fields

    def set_line(self, **fields):
        self.plan.line = fields

    def set_term(self, size_t index, factor, multiplier):
        self.plan.factor[index] = factor
        self.fill(&self.plan.term[index], multiplier)

    def set_scalars(
        self, *, bias=0, wide=False, real=(0, 0, 0), per_channel=False, ties_away=False,
        divides=False
    ):
        self.plan.bias = bias
        self.plan.wide = wide
        self.plan.real = real
        self.plan.per_channel = per_channel
        self.plan.ties_away = ties_away
        self.plan.divides = divides

    def __call__(self, x, other, y, threads):
        Call(self, x, other, y, threads).run()

    def bind(self, x, other, y, threads):
        """The same call, to be made later, and with no time spent on its arguments."""
        return Call(self, x, other, y, threads)


@cython.final
cdef class Call:
    cdef qopt_kernel *kernel
    cdef qopt_call call
    cdef size_t threads, parts
    cdef tuple owners  # of what `call` points into

    def __cinit__(self, Kernel kernel not None, x, other, y, threads):
        self.owners = kernel, x, other, y
        self.kernel = kernel.run
        self.call.plan = &kernel.plan
        describe(x, &self.call.x)
        describe(y, &self.call.y)
        if other is None:
            self.call.other = kernel.constant
        else:
            describe(other, &self.call.other)
        cdef size_t rows = self.call.y.rows, grains = rows * self.call.y.channels // kernel.grain
        cdef size_t allowed = min(threads, QOPT_MAX_THREADS)
        self.threads = max(min(allowed, grains), <size_t>1)
        # More parts than threads let a fast core relieve a slow one, but each part fetches all
        # the weights, so it needs rows enough.
        cdef size_t split = min(rows // ROWS_PER_PART, grains // GRAINS_PER_PART) // self.threads
        self.parts = self.threads * min(max(split, <size_t>1), <size_t>MOST_PARTS_PER_THREAD)

    cdef int run(self) except -1:
        cdef int failed
        with nogil:
            failed = qopt_run(self.kernel, &self.call, self.threads, self.parts)
        if failed:
            raise MemoryError("a kernel could not allocate its working memory")
        return 0

    def __call__(self):
        self.run()
