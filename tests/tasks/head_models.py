"""Tiny seeded models with each family's head, spelled as the usual exporters spell them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from oracle import session

from qopt.graph.load import load
from qopt.graph.source import open_model

HEIGHT, WIDTH = 64, 96
STRIDES = (8, 16, 32)
ANCHORS = (
    ((5, 7), (9, 6), (11, 14)),
    ((15, 22), (27, 17), (25, 31)),
    ((40, 33), (38, 55), (70, 60)),
)


class Net:
    def __init__(self, shape=(1, 3, HEIGHT, WIDTH)):
        self.shape, self.nodes, self.weights = shape, [], []
        self.random = np.random.default_rng(0)

    def name(self, given):
        if isinstance(given, str):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"c{len(self.weights)}"))
        return self.weights[-1].name

    def __call__(self, op, *inputs, results=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(op, list(map(self.name, inputs)), names, **attributes))
        return names[0] if results == 1 else names

    def conv(self, x, channels, bias=0.0, inputs=6, stride=1):
        weights = self.random.normal(
            0, 1 / stride / inputs**0.5, (channels, inputs, stride, stride)
        )
        biases = self.random.normal(bias, 0.1, channels)
        return self("Conv", x, weights, biases, strides=[stride] * 2)

    def linear(self, x, count, bias=0.0, inputs=6):
        product = self("MatMul", x, self.random.normal(0, 1, (inputs, count)))
        return self("Add", product, self.random.normal(bias, 0.1, count))

    def features(self, stride):
        return self("Relu", self.conv("x", 6, inputs=3, stride=stride))

    def branch(self, x):
        return self("Relu", self.conv(x, 6))

    def tokens(self, stride=16):
        flat = self("Reshape", self.features(stride), [0, 6, -1])
        return self("Transpose", flat, perm=[0, 2, 1])

    def pooled(self):
        return self("Flatten", self("GlobalAveragePool", self.features(8)))

    def split(self, x, sizes, axis):
        return self("Split", x, sizes, axis=axis, results=len(sizes))

    def model(self, *outputs, **metadata):
        given = helper.make_tensor_value_info("x", 1, self.shape)
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", [given], ends, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        helper.set_model_props(model, metadata)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)


def cells(stride):
    """The column and row of each cell, as [cells, 2]."""
    return np.array(
        [(x, y) for y in range(HEIGHT // stride) for x in range(WIDTH // stride)], float
    )


def yolov5(classes=3, gain=2.0, extra=""):
    """With keypoints it is YOLOv7-pose, whose channels come from two convolutions."""
    n, rows = Net(), []
    more = {"": 0, "masks": 8, "keypoints": 6}[extra]
    width = 5 + classes + more
    for stride, anchors in zip(STRIDES, ANCHORS, strict=True):
        x, grid = n.features(stride), cells(stride) - 0.5
        if extra == "keypoints":
            raw = n("Concat", n.conv(x, 3 * (width - more)), n.conv(n.branch(x), 3 * more), axis=1)
        else:
            raw = n.conv(x, 3 * width, np.tile([0] * 4 + [-2] * (width - 4), 3))
        raw = n("Transpose", n("Reshape", raw, [1, 3, width, -1]), perm=[0, 1, 3, 2])
        t, *rest = n.split(raw, [width - more, more], 3) if more else [raw]
        xy, wh, scores = n.split(n("Sigmoid", t), [2, 2, 1 + classes], 3)
        xy = n("Mul", n("Add", n("Mul", xy, gain), grid), float(stride))
        wh = n("Mul", n("Pow", n("Mul", wh, 2.0), 2.0), np.array(anchors, float)[:, None])
        if extra == "keypoints":
            points, visible = n.split(n("Reshape", rest[0], [3, -1, 2, 3]), [2, 1], 3)
            points = n("Mul", n("Add", n("Mul", points, 2.0), grid[:, None]), float(stride))
            rest = [n("Reshape", n("Concat", points, n("Sigmoid", visible), axis=3), [1, 3, -1, 6])]
        rows.append(n("Reshape", n("Concat", xy, wh, scores, *rest, axis=3), [1, -1, width]))
    prototypes = [n("Tanh", n.conv(n.features(4), 8))] if extra == "masks" else []
    return n.model(n("Concat", *rows, axis=1), *prototypes)


def in_float16(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            half = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def yolox(classes=3, decoded=False):
    n, levels = Net(), []
    for stride in STRIDES:
        x = n.features(stride)
        box, scores = n.branch(x), n("Sigmoid", n.conv(n.branch(x), classes, -2))
        joined = n("Concat", n.conv(box, 4), n("Sigmoid", n.conv(box, 1, -2)), scores, axis=1)
        levels.append(n("Reshape", joined, [1, 5 + classes, -1]))
    out = n("Transpose", n("Concat", *levels, axis=2), perm=[0, 2, 1])
    if decoded:
        grid, steps = _all_cells()
        xy, wh, rest = n.split(out, [2, 2, 1 + classes], 2)
        xy, wh = n("Mul", n("Add", xy, grid.T), steps.T), n("Mul", n("Exp", wh), steps.T)
        out = n("Concat", xy, wh, rest, axis=2)
    return n.model(out)


def _all_cells():
    steps = np.concatenate([np.full(len(cells(stride)), float(stride)) for stride in STRIDES])
    return np.concatenate([cells(stride) for stride in STRIDES]).T, steps[None]


def yolov8(classes=3, extra="", bins=16, ending="", batch=1, words=False, **metadata):
    n = Net((batch, 3, HEIGHT, WIDTH))
    features, (grid, steps) = [n.features(stride) for stride in STRIDES], _all_cells()

    def matched(x, stride):
        product = n("MatMul", n.random.normal(size=(classes, 6)), n("Reshape", x, [0, 6, -1]))
        product = n("Reshape", product, [0, classes, HEIGHT // stride, WIDTH // stride])
        return n("Add", n("Mul", product, n("Exp", -1.0)), [-2.0])

    def joined(channels, bias=0.0):
        raws = (n.conv(n.branch(x), channels, bias) for x in features)
        if words and channels == classes:
            raws = map(matched, features, STRIDES)
        return n("Concat", *(n("Reshape", raw, [0, channels, -1]) for raw in raws), axis=2)

    sides, scores = joined(4 * bins, 2.0), n("Sigmoid", joined(classes, -2))
    if bins > 1:
        binned = n("Transpose", n("Reshape", sides, [0, 4, bins, -1]), perm=[0, 2, 1, 3])
        mean = n("Conv", n("Softmax", binned, axis=1), np.arange(bins * 1.0).reshape(1, -1, 1, 1))
        sides = n("Reshape", mean, [0, 4, -1])
    if ending == "distances":  # in pixels, for the application to add to the cells' centres
        return n.model(n("Concat", n("Mul", sides, steps), scores, axis=1))
    near, far = n.split(sides, [2, 2], 1)
    shift, more, outputs = n("Div", n("Sub", far, near), 2.0), [], []
    if extra == "angle":
        angle = n("Mul", n("Sub", n("Sigmoid", joined(1)), 0.25), np.pi)
        (x, y), cos, sin = n.split(shift, [1, 1], 1), n("Cos", angle), n("Sin", angle)
        across = n("Sub", n("Mul", x, cos), n("Mul", y, sin))
        shift = n("Concat", across, n("Add", n("Mul", x, sin), n("Mul", y, cos)), axis=1)
        more = [angle]
    elif extra == "keypoints":
        xy, visible = n.split(n("Reshape", joined(15), [0, 5, 3, -1]), [2, 1], 2)
        xy = n("Mul", n("Add", n("Mul", xy, 2.0), grid), steps)
        more = [n("Reshape", n("Concat", xy, n("Sigmoid", visible), axis=2), [0, 15, -1])]
    elif extra == "masks":
        more, outputs = [joined(8)], [n("Tanh", n.conv(n.features(4), 8))]
    boxes = n("Mul", n("Concat", n("Add", shift, grid + 0.5), n("Add", near, far), axis=1), steps)
    if not ending:
        return n.model(n("Concat", boxes, scores, *more, axis=1), *outputs, **metadata)

    rows = n("Transpose", boxes, perm=[0, 2, 1])
    if ending == "rows":  # YOLOv6 has an objectness of 1
        ones = np.ones((1, grid.shape[1], 1))
        return n.model(n("Concat", rows, ones, n("Transpose", scores, perm=[0, 2, 1]), axis=2))
    if ending == "topk":
        best, index = n("TopK", n("Flatten", scores), [20], results=2)
        label, cell = n("Div", index, grid.shape[1]), n("Mod", index, grid.shape[1])
        chosen = n("Gather", rows, n("Squeeze", cell, [0]), axis=1)
        columns = (n("Unsqueeze", one, [2]) for one in (best, n("Cast", label, to=1)))
        return n.model(n("Concat", chosen, *columns, axis=2))
    kept = n(
        "NonMaxSuppression",
        rows,
        scores,
        [500],
        np.array([0.6]),
        np.array([0.001]),
        center_point_box=1,
    )
    label, cell = n("Gather", kept, 1, axis=1), n("Gather", kept, 2, axis=1)
    return n.model(label, n("GatherND", scores, kept), n("Gather", n("Squeeze", rows, [0]), cell))


def nanodet(classes=3):
    n, levels = Net(), []
    for stride in STRIDES:
        scores, box = n.split(n.conv(n.features(stride), classes + 32), [classes, 32], 1)
        joined = n("Concat", n("Sigmoid", scores), box, axis=1)
        levels.append(n("Reshape", joined, [1, classes + 32, -1]))
    return n.model(n("Transpose", n("Concat", *levels, axis=2), perm=[0, 2, 1]))


def ssd(classes=4, decoded=True):
    n, boxes, scores, priors = Net(), [], [], []
    for stride, anchors in zip(STRIDES, (ANCHORS[0][:2], *ANCHORS[1:]), strict=True):
        x = n.features(stride)
        for rows, width in ((boxes, 4), (scores, classes)):
            last = n("Transpose", n.conv(x, len(anchors) * width), perm=[0, 2, 3, 1])
            rows.append(n("Reshape", last, [1, -1, width]))
        priors += [(*(cell + 0.5) * stride, *size) for cell in cells(stride) for size in anchors]
    out, chances = n("Concat", *boxes, axis=1), n("Softmax", n("Concat", *scores, axis=1), axis=2)
    if decoded:
        centre, size = np.split(np.array(priors) / ([WIDTH, HEIGHT] * 2), 2, axis=1)
        xy, wh = n.split(out, [2, 2], 2)
        xy = n("Add", n("Mul", xy, 0.1 * size), centre)
        half = n("Mul", n("Exp", n("Mul", wh, 0.2)), size / 2)
        out = n("Concat", n("Sub", xy, half), n("Add", xy, half), axis=2)
    return n.model(chances, out)


def detr(classes=5, bias=0.0, boxes="plain", layers=0):
    """With `layers`, that many results are stacked, and the last is picked."""
    n = Net()
    x = n.tokens()
    x = n("MatMul", n("Softmax", n("MatMul", x, n("Transpose", x, perm=[0, 2, 1])), axis=2), x)
    box = n("Sigmoid", n.linear(x, 4))
    if boxes == "refined":
        box = n("Sigmoid", n("Add", n.linear(x, 4), n("Log", box)))
    elif boxes == "corners":
        x1, y1, x2, y2 = n.split(box, [1] * 4, 2)
        centre = n("Div", n("Add", x1, x2), 2.0), n("Div", n("Add", y1, y2), 2.0)
        box = n("Concat", *centre, n("Sub", x2, x1), n("Sub", y2, y1), axis=2)
    outputs = [n.linear(x, classes, bias), box]
    if layers:
        stacks = (n("Concat", *[n("Unsqueeze", one, [1])] * layers, axis=1) for one in outputs)
        outputs = [n("Gather", stack, -1, axis=1) for stack in stacks]
    return n.model(*outputs)


def built(make, shape=(1, 3, HEIGHT, WIDTH), **metadata):
    """A model from a function of a `Net` that gives one output or several."""
    net = Net(shape)
    outputs = make(net)
    return net.model(*([outputs] if isinstance(outputs, str) else outputs), **metadata)


def graph_of(model):
    return load(open_model(model))


def outputs_of(model, seed=0, noise=0.0, batch=None):
    """On a seeded input, to which `noise` adds a little of another."""
    runner = session(model)
    shape = [batch or 1, *runner.get_inputs()[0].shape[1:]]
    x, other = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    results = runner.run(None, {"x": x + np.float32(noise) * other})
    return {output.name: one for output, one in zip(runner.get_outputs(), results, strict=True)}
