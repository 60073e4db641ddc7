"""`check` against the operator table that edgeai-tidl-tools publishes for each SDK.

Each operator has one plain node. The tables also list Q and DQ, Cast at a model's ends, and
Upsample, which is read as Resize; other tests have those.
"""

import pytest
from oracle import model

import qopt

ADDED = {
    "10.0": """Add ArgMax AveragePool BatchNormalization Clip Concat Conv ConvTranspose DepthToSpace
        Div Elu Flatten Gather Gemm GlobalAveragePool GridSample HardSigmoid LayerNormalization
        LeakyRelu MatMul MaxPool Mul PRelu Pad ReduceMax ReduceMin Relu Reshape Resize
        ScatterElements ScatterND Sigmoid Slice Softmax Split Squeeze Sub Sum Tanh Transpose""",
    "10.1": "Abs Asin Asinh Exp Floor HardSwish Log Max Mish Pow Sin Sqrt TopK",
    "11.0": """Acos Atan Cos Cosh DeformConv InstanceNormalization Neg Sinh SpaceToDepth Tan
        Unsqueeze""",
    "11.2": "ArgMin Expand Min ReduceMean ReduceSum",
}
IN_NO_TABLE = """Acosh Atanh Ceil Celu Erf GlobalMaxPool Greater Hardmax LogSoftmax Reciprocal
    ReduceL2 ReduceProd Round Selu Sign Softplus Softsign Tile Trilu"""
CONSTANTS = """float[4,4,3,3] w, float[4,4,2,2] up, float[4] c, float[4,1,1] cc, float[8] row,
    float[8,8] m, float[1,8,8,2] grid, float zero={0}, float six={6}, float[4] scales={1,1,2,2},
    int64[1] i0={0}, int64[1] i1={1}, int64[1] i2={2}, int64[2] flat={32,8},
    int64[4] same={1,4,8,8}, int64[8] pads={0,0,1,1,0,0,1,1}, int64[4] twice={1,1,2,1},
    float[1,16] zeros={0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}, int64[1,2] at={1,3},
    float[16] line={0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}, int64[2,1] places={1,3}"""
NODES = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "PRelu"), "(x, cc)"),
    **dict.fromkeys(("Sum", "Max", "Min", "Greater"), "(x, x)"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "<axis=1>(x)"),
    **dict.fromkeys(("AveragePool", "MaxPool"), "<kernel_shape=[2,2], strides=[2,2]>(x)"),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), "<blocksize=2>(x)"),
    **{f"Reduce{kind}": "(x, i2)" for kind in ("Max", "Min", "Mean", "Sum", "L2", "Prod")},
    **dict.fromkeys(("Squeeze", "Unsqueeze"), "(x, i0)"),
    **dict.fromkeys(("Gemm", "MatMul"), "(rows, m)"),
    "BatchNormalization": "(x, c, c, c, c)",
    "Clip": "(x, zero, six)",
    "Concat": "<axis=1>(x, x)",
    "Conv": "(x, w)",
    "ConvTranspose": "<kernel_shape=[2,2], strides=[2,2], pads=[0,0,0,0]>(x, up)",
    "DeformConv": "(x, w, offsets)",
    "Expand": "(x, same)",
    "Gather": "(rows, i1)",
    "GridSample": '<mode="nearest">(x, grid)',
    "InstanceNormalization": "(x, c, c)",
    "LayerNormalization": "(x, row)",
    "Pad": "(x, pads)",
    "Pow": "(x, six)",
    "Reshape": "(x, flat)",
    "Resize": '<mode="linear">(x, "", scales)',
    "ScatterElements": "<axis=1>(zeros, at, two)",
    "ScatterND": "(line, places, pair)",
    "Slice": "(x, i0, i2, i1)",
    "Split": "<axis=1, num_outputs=2>(x)",
    "Tile": "(x, twice)",
    "TopK": "<axis=2>(x, i2)",
    "Transpose": "<perm=[0,2,3,1]>(x)",
}
INPUTS = """float[1,4,8,8] image, float[4,8] rows, float[1,18,6,6] offsets, float[1,2] two,
    float[2] pair"""


def is_accepted(op, sdk):
    """Behind a Relu, since TIDL makes no subgraph of a reshape alone."""
    results = "y, other" if op in ("Split", "TopK") else "y"
    body = f"x = Relu(image) {results} = {op}{NODES.get(op, '(x)')}"
    made = model(
        f"({INPUTS}) => ({results}) <{CONSTANTS}> {{ {body} }}", 19 if op == "DeformConv" else 18
    )
    return not qopt.check(made, "tidl", sdk=sdk).cpu_nodes


@pytest.mark.parametrize("sdk", ADDED)
def test_check_accepts_the_operators_of_the_sdks_table_and_no_others(sdk):
    listed = {op for since, ops in ADDED.items() if since <= sdk for op in ops.split()}
    tried = " ".join([*ADDED.values(), IN_NO_TABLE]).split()
    assert {op for op in tried if is_accepted(op, sdk)} == listed
