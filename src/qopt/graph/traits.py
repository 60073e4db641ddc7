"""What each operator is: whether it moves data, works element by element, or has weights."""

import math

import onnx

from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import read

FLOAT = onnx.TensorProto.FLOAT
Bounds = tuple[float, float]

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# Each result is an element of the first input, so these keep a scale; see `moves_data`.
MOVES = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GatherElements", "GlobalMaxPool", "Identity", "MaxPool"),
    *("Pad", "ReduceMax", "ReduceMin", "Resize", "Slice", "SpaceToDepth", "Split", "Tile"),
    "Transpose",
}
# Each result is an element of any of the inputs.
JOINS = frozenset({"Concat", "Max", "Min"})
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
ELEMENTWISE = ARITHMETIC | frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "  # noqa: SIM905
    "HardSigmoid HardSwish LeakyRelu Log Max Min Mish Neg Pow PRelu Reciprocal Relu Round Selu "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu".split()
)
COMPARISONS = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
)
CONTRIB_ACTIVATIONS = frozenset({"com.microsoft.Gelu", "com.microsoft.QuickGelu"})
# Each result depends on the same element of the inputs alone, whatever their types.
POINTWISE = (
    ELEMENTWISE
    | COMPARISONS
    | CONTRIB_ACTIVATIONS
    | {
        *("And", "Cast", "Identity", "Mean", "Mod", "Not", "Or", "Shrink", "Sum", "Where", "Xor"),
    }
)
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
PRODUCTS = CONVOLUTIONS | {"Gemm", "MatMul"}
# The inputs after the first are mostly trained weights.
WEIGHTED = PRODUCTS | {
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("GRU", "LSTM", "PRelu", "RMSNormalization", "RNN"),
}
POOLS = frozenset({"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxPool"})
# Their results depend on the order of their inputs, so a tiny error can change all of them.
SELECTIONS = frozenset({"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"})


def is_activation(value: Value) -> bool:
    return value.dtype == FLOAT and value.const is None


def variables(node: Node) -> list[Value]:
    return [value for value in node.reads if is_activation(value)]


def has_weights(node: Node) -> bool:
    return node.kind in PRODUCTS and node.reads[1].const is not None


def moves_data(graph: Graph, node: Node) -> bool:
    """Whether each element of the results is one of the first input's, or zero."""
    operands = read(node, graph.opset) if node.kind in MOVES else None
    if operands is None or node.reads[0].const is not None:
        return False
    values = operands.values
    if node.kind == "Resize":
        return bool(values["mode"] == "nearest" and not values["extrapolation_value"])
    return not values.get("constant_value")


def clamp_bounds(graph: Graph, node: Node | None) -> Bounds | None:
    """For a Relu, or a Clip between constants."""
    if node is not None and node.kind == "Relu":
        return 0.0, math.inf
    operands = read(node, graph.opset) if node is not None and node.kind == "Clip" else None
    if operands is None:
        return None
    low, high = operands.values["min"], operands.values["max"]
    if not all(bound is None or isinstance(bound, int | float) for bound in (low, high)):
        return None
    return -math.inf if low is None else low, math.inf if high is None else high
