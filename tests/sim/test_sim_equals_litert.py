"""The `tflite` profile against LiteRT's reference kernels, on every tensor of whole models."""

import numpy as np
import pytest
from onnx import helper
from qdq import forms, quantize

import qopt

flatbuffers = pytest.importorskip("flatbuffers")
litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

SAME, VALID = 0, 1
UNARY = {"Sigmoid": "LOGISTIC", "Tanh": "TANH", "Exp": "EXP", "Relu": "RELU"}


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if array.ndim == 4 else array


class Converter:
    """Writes the TFLite model that stands for a quantized one, node by node."""

    def __init__(self, q, shapes):
        self.q, self.shapes, self.ids = q, shapes, {}
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs = [self.tensor(shapes["x"], np.float32)]
        self.op("QUANTIZE", self.graph.inputs, self.named("x"))
        nodes = list(q.source.graph.node)
        for node, after in zip(nodes, [*nodes[1:], None], strict=True):
            if node.input[0] in q.codings:
                fused = node.output[0] not in q.codings
                self.convert(node, (after if fused else node).output[0], int(fused))
        self.graph.outputs = [self.ids[output.name] for output in q.source.graph.output]

    def tensor(self, shape, dtype, scale=None, zero=0, data=None, axis=0):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = (
            list(shape),
            getattr(schema.TensorType, np.dtype(dtype).name.upper()),
        )
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero, np.int64)
            tensor.quantization.quantizedDimension = axis
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def named(self, name):
        self.ids[name] = self.tensor(self.shapes[name], *self.q.codings[name])
        return self.ids[name]

    def constant(self, data, scale=None, axis=0):
        return self.tensor(data.shape, data.dtype, scale, 0, data, axis)

    def op(self, name, inputs, output, options=None, **fields):
        code, node = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = {
            "CONV_2D": 3,
            "DEPTHWISE_CONV_2D": 3,
            "FULLY_CONNECTED": 5,
            "RESHAPE": 1,
        }.get(name, 2)
        node.opcodeIndex, node.inputs, node.outputs = (
            len(self.model.operatorCodes),
            inputs,
            [output],
        )
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            node.builtinOptions = getattr(schema, options + "T")()
            vars(node.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(node)
        return output

    def convert(self, node, y, relu):
        op, x, codings = node.op_type, node.input[0], self.q.codings
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        inputs = [self.ids[name] for name in node.input if name in self.ids]
        stride = given.get("strides", [1])[0]
        fields = {"strideH": stride, "strideW": stride, "fusedActivationFunction": relu}
        fields["padding"] = SAME if "pads" in given else VALID
        if op in ("Conv", "ConvTranspose", "Gemm"):
            (w, scales, _), (b, steps, _) = (self.q.constants[name] for name in node.input[1:])
            bias = self.constant(
                b.astype(np.int32 if codings[x][0] == np.int8 else np.int64), steps
            )
        if op == "Conv" and "group" in given:
            inputs += [self.constant(w.transpose(1, 2, 3, 0), scales, 3), bias]
            self.op(
                "DEPTHWISE_CONV_2D",
                inputs,
                self.named(y),
                "DepthwiseConv2DOptions",
                depthMultiplier=1,
                **fields,
            )
        elif op == "Conv":
            inputs += [self.constant(channels_last(w), scales), bias]
            self.op("CONV_2D", inputs, self.named(y), "Conv2DOptions", **fields)
        elif op == "ConvTranspose":
            shape, w = np.int32(self.shapes[y]), w.transpose(1, 2, 3, 0)
            inputs = [self.constant(shape), self.constant(w, scales), *inputs, bias]
            self.op("TRANSPOSE_CONV", inputs, self.named(y), "TransposeConvOptions", **fields)
        elif op == "Gemm":
            inputs += [self.constant(w, scales), bias]
            self.op("FULLY_CONNECTED", inputs, self.named(y), "FullyConnectedOptions", **fields)
        elif op in ("Add", "Sub", "Mul"):
            self.op(
                op.upper(), inputs, self.named(y), f"{op}Options", potScaleInt16=False, **fields
            )
        elif op == "MatMul":
            self.op("BATCH_MATMUL", inputs, self.named(y), "BatchMatMulOptions")
        elif op in UNARY:
            self.op(UNARY[op], inputs, self.named(y))
        elif op == "LeakyRelu":
            self.op("LEAKY_RELU", inputs, self.named(y), "LeakyReluOptions", alpha=given["alpha"])
        elif op == "Concat":
            parts = [self.tensor(self.shapes[name], *codings[y]) for name in node.input]
            parts = [self.op("QUANTIZE", [a], b) for a, b in zip(inputs, parts, strict=True)]
            self.op("CONCATENATION", parts, self.named(y), "ConcatenationOptions", axis=3)
        else:
            coding = (np.int8, 1 / 256, -128) if op == "Softmax" else codings[x]
            between = self.tensor(self.shapes[y], *coding)
            self.keeping_scale(op, given, fields, inputs, between, x, y)
            self.op("QUANTIZE", [between], self.named(y))

    def keeping_scale(self, op, given, fields, inputs, result, x, y):
        if op.endswith("Pool"):
            size = given.get("kernel_shape", self.shapes[x][1:3])
            name = "MAX_POOL_2D" if op == "MaxPool" else "AVERAGE_POOL_2D"
            self.op(
                name,
                inputs,
                result,
                "Pool2DOptions",
                filterHeight=size[0],
                filterWidth=size[1],
                **fields,
            )
        elif op == "Softmax":
            self.op("SOFTMAX", inputs, result, "SoftmaxOptions", beta=1.0)
        elif op == "Resize":
            mode = given["coordinate_transformation_mode"]
            flags = {
                "alignCorners": mode == b"align_corners",
                "halfPixelCenters": mode == b"half_pixel",
            }
            inputs += [self.constant(np.int32(self.shapes[y][1:3]))]
            self.op("RESIZE_BILINEAR", inputs, result, "ResizeBilinearOptions", **flags)
        else:
            self.op("RESHAPE", [*inputs, self.constant(np.int32(self.shapes[y]))], result)

    def run(self, x):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        interpreter = litert.Interpreter(
            model_content=bytes(builder.Output()),
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, channels_last(x))
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self.ids.items()}


def assert_equals_litert(q):
    simulator = qopt.Simulator(q.model, "tflite")
    seen = {name: channels_last(t.data) for name, t in simulator.inspect(q.feeds).items()}
    expected = Converter(q, {name: a.shape for name, a in seen.items()}).run(q.feeds["x"])
    assert expected.keys() == q.codings.keys()
    for name, codes in expected.items():
        np.testing.assert_array_equal(seen[name], codes, name, strict=True)
        assert len(np.unique(codes)) > 2, name
    _, scale, zero = q.codings["y"]
    real = (expected["y"].astype(np.float32) - zero) * np.float32(scale)
    np.testing.assert_array_equal(channels_last(simulator.run(q.feeds)["y"]), real)
    assert not {"float", "sums"} & set(forms(simulator).values())


NETWORK = """(float[2,3,24,24] x) => (float y)
<float[24,3,3,3] w1, float[24] b1, float[24,1,3,3] w2, float[24] b2, float[24,24,1,1] w3,
 float[24] b3, float[24,8,2,2] w4, float[8] b4, float[30,32] w5, float[30] b5>
{
  stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
  gate = Sigmoid(stem)
  swish = Mul(stem, gate)
  depthwise = Conv<group = 24, pads = [1, 1, 1, 1]>(swish, w2, b2)
  active = Relu(depthwise)
  mixed = Conv(active, w3, b3)
  residual = Add(mixed, swish)
  leaky = LeakyRelu<alpha = 0.1>(residual)
  contrast = Sub(leaky, mixed)
  positive = Relu(contrast)
  pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(positive)
  large = ConvTranspose<strides = [2, 2]>(pooled, w4, b4)
  smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(residual)
  joined = Concat<axis = 1>(large, smooth)
  mean = GlobalAveragePool(joined)
  flat = Flatten(mean)
  y = Gemm<transB = 1>(flat, w5, b5)
}"""
GATES = {np.int8: (np.int8, 1 / 256, -128), np.int16: (np.int16, 2**-15, 0)}


def quantized(text, dtype, seed, **options):
    return quantize(text, dtype, symmetric=dtype == np.int16, seed=seed, **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_convolutional_network(dtype, seed):
    codings = {"gate": GATES[dtype]}
    assert_equals_litert(quantized(NETWORK, dtype, seed, bare=["depthwise"], codings=codings))


def test_a_network_of_both_widths():
    text = """(float[1,3,16,16] x) => (float y)
      <float[8,3,3,3] w, float[8] b, float[8,8,1,1] v, float[8] c>
    { a = Conv(x, w, b)  wide = MaxPool<kernel_shape = [1, 1]>(a)  d = Conv(wide, v, c)
      narrow = MaxPool<kernel_shape = [1, 1]>(d)  y = Add(narrow, a) }"""
    assert_equals_litert(
        quantize(text, np.int8, symmetric=True, types={"wide": np.int16, "d": np.int16})
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_products_of_two_tensors_and_exponentials(dtype, seed):
    text = "(float[8,60,60] x) => (float y) { e = Exp(x)  y = MatMul(x, e) }"
    assert_equals_litert(quantized(text, dtype, seed))


@pytest.mark.parametrize("scale", [0.004, 0.03, 0.11, 0.9])
@pytest.mark.parametrize("length", [2, 16, 100])
def test_softmax_and_tanh(length, scale):
    text = f"(float[400,{length}] x) => (float y) {{ t = Tanh(x)  y = Softmax(x) }}"
    text = text.replace("(float y)", "(float y, float t)")
    codings = {"x": (np.int8, scale, 3), "t": (np.int8, 1 / 128, 0), "y": GATES[np.int8]}
    assert_equals_litert(quantize(text, np.int8, codings=codings))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("size", ["14, 18", "10, 31", "4, 5"])
def test_bilinear_resize(size, mode, dtype):
    text = f"""(float[2,5,7,9] x) => (float y) <int64[4] sizes = {{2, 5, {size}}}>
    {{ y = Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, , , sizes) }}"""
    assert_equals_litert(quantized(text, dtype, 0))


def test_inputs_round_their_ties_away_from_zero():
    q = quantize(
        "(float[400] x) => (float y) { y = Relu(x) }", np.int8, codings={"x": (np.int8, 0.25, 3)}
    )
    q.feeds["x"] = np.arange(-200, 200, dtype=np.float32) / 8
    assert_equals_litert(q)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("op", ["Relu", "LeakyRelu<alpha = 0.3>", "Sigmoid", "Identity"])
def test_every_code_of_a_table(op, dtype):
    """Whether a ratio of scales is formed in float32 shows in few codes."""
    info = np.iinfo(dtype)
    for sx, sy in [(0.03, 0.02), (0.05, 0.06), (0.07, 0.04), (0.0123, 0.0171), (0.09, 0.1)]:
        sx, sy = sx * 128 / -info.min, sy * 128 / -info.min
        codings = {"x": (dtype, sx, 0), "y": GATES[dtype] if op == "Sigmoid" else (dtype, sy, 0)}
        text = f"(float[{2**info.bits}] x) => (float y) {{ y = {op}(x) }}"
        q = quantize(text, dtype, codings=codings)
        q.feeds["x"] = np.float32(np.arange(info.min, info.max + 1) * sx)
        assert_equals_litert(q)
