"""Small models on both sides of each limit of the rvc4 target, as (ONNX text, opset)."""

from itertools import product

UNARY = (
    "Abs Acos Asin Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shape Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Trilu NonZero Hardmax Dropout"
)
BINARY = "Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Greater GreaterOrEqual Less LessOrEqual"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"
TYPES = {"float": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7}
TYPES |= {"bool": 9, "float16": 10, "double": 11, "uint32": 12}
MAP = "float[1,4,6,6] x"


def dims(rank, first=2):
    return ",".join(map(str, [first, 2, 3, 4, 2, 3][:rank]))


def ints(name, values):
    return f"int64[{len(values)}] {name}={{{','.join(map(str, values))}}}"


def case(inputs, body, constants="", outputs="y", opset=20):
    held = f"<{constants}>" if constants else ""
    return f"({inputs}) => ({outputs}) {held} {{ {body} }}", opset


def one(op, inputs, names="x", constants="", **more):
    return case(inputs, f"{more.get('outputs', 'y')} = {op}({names})", constants, **more)


def elementwise():
    for op in UNARY.split():
        yield one(op, MAP)
    for op in BINARY.split():
        yield one(op, f"{MAP}, float[1,4,6,6] z", "x, z")
        yield one(op, MAP, "x, c", "float[4,1,1] c")
    for op in ("Sum", "Max", "Min"):
        yield one(op, MAP, "x, x, x")
    for op in ("And", "Or", "Xor"):
        yield one(op, "bool[2,3] x, bool[2,3] z", "x, z")
    yield one("Not", "bool[2,3] x")
    yield one("Mod", "int32[2,3] x", "x, c", "int32 c={3}")
    yield one("Mod<fmod=1>", "float[2,3] x", "x, c", "float c={3}")
    yield one("Where", "bool[3] m, uint8[3] x", "m, x, x")
    yield one("Where", "bool[2,3] m, float[2,3] x, float[3] z", "m, x, z")
    yield one("Clip", MAP, "x, a, b", "float a={0.5}, float b={2}")
    yield one("Clip", f"{MAP}, float a", "x, a")
    yield one('Gelu<approximate="tanh">', MAP)
    gelu = "float r={1.4142135}, float i={0.70710678}, float one={1}, float half={0.5}"
    orders = (("x", "a", "half"), ("x", "half", "a"), ("a", "half", "x"))
    ends = [f"m = Mul({a}, {b}) y = Mul(m, {c})" for a, b, c in orders]
    for start, end in product(("d = Div(x, r)", "d = Mul(x, i)"), ends):
        yield case(MAP, f"{start} e = Erf(d) a = Add(e, one) {end}", gelu)


def types():
    for name in TYPES:
        if name != "bool":
            for op in ("Add", "Mul", "Div", "Max", "Greater"):
                yield one(op, f"{name}[2,3] x, {name}[2,3] z", "x, z")
        yield one("Transpose", f"{name}[2,3] x")
        yield one("Reshape", f"{name}[2,3] x", "x, s", ints("s", [6]))
        yield one("Concat<axis=0>", f"{name}[2,3] x", "x, x")
        yield one("Slice", f"{name}[4,3] x", "x, a, b", f"{ints('a', [1])}, {ints('b', [3])}")
        yield one("Gather", f"{name}[4,3] x", "x, i", ints("i", [1, 0]))
        for other, code in TYPES.items():
            if other != name:
                yield one(f"Cast<to={code}>", f"{name}[2,3] x")
    for name in ("int32", "int64"):
        for op in ("Abs", "Neg", "Sign", "ReduceSum", "ReduceMax", "ReduceMean", "ArgMax"):
            yield one(op, f"{name}[2,3] x")
        for op in ("MatMul", "Sub", "Pow", "Equal", "Min"):
            yield one(op, f"{name}[3,3] x, {name}[3,3] z", "x, z")
        yield one("Where", f"bool[3] m, {name}[3] x, {name}[3] z", "m, x, z")
        yield one("Clip", f"{name}[3] x", "x, a", f"{name} a={{1}}")
        yield one("CumSum", f"{name}[2,3] x", "x, a", "int64 a={1}")
        yield one("Expand", f"{name}[1,3] x", "x, s", ints("s", [2, 3]))
        yield one("Tile", f"{name}[1,3] x", "x, s", ints("s", [2, 3]))
        yield one("Pad", f"{name}[3] x", "x, s", ints("s", [2, 3]))
        yield one("Gather", f"{name}[1,3] i", "t, i", "float[8,4] t")
    for name in ("int32", "int64", "bool", "uint8"):
        yield one("Split<num_outputs=2>", f"{name}[2,3] x", outputs="a, b")
        yield one("Squeeze", f"{name}[1,3] x")
        yield one("Identity", f"{name}[1,3] x")
        yield one("GatherElements<axis=1>", f"{name}[2,4] x, int64[2,3] i", "x, i")
        yield one("GatherND", f"{name}[2,4] x, int64[3,1] i", "x, i")
    yield case("bool[2,3] x", "c = Cast<to=7>(x) y = Gather(t, c)", "float[8,4] t")
    yield case("int32[2,3] x", "c = Cast<to=7>(x) d = Transpose(c) y = Cast<to=1>(d)")
    yield one("Conv", "float16[1,2,4,4] x", "x, w", "float16[2,2,1,1] w")


def ranks():
    for rank in range(7):
        x = f"float[{dims(rank)}] x" if rank else "float x"
        for op in ("Relu", "Sigmoid", "Gelu", "HardSwish", "Sqrt", "Abs", "Cast<to=6>"):
            yield one(op, x)
        for op in ("Add", "Mul", "Div", "Pow", "Max", "Less", "PRelu"):
            yield one(op, x, "x, c", "float c={2}")
        if not rank:
            continue
        for op in ("Softmax", "LogSoftmax", "Transpose", "Flatten", "ArgMax", "LpNormalization"):
            yield one(op, x)
        for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"):
            yield one(op, x, "x, a", ints("a", [0]))
        last = dims(rank).split(",")[-1]
        yield one("Reshape", x, "x, s", ints("s", [-1]))
        yield one("Unsqueeze", x, "x, a", ints("a", [0]))
        yield one("Concat<axis=0>", x, "x, x")
        yield one("Split<num_outputs=2>", x, outputs="a, b")
        yield one("Slice", x, "x, a, b", f"{ints('a', [1])}, {ints('b', [2])}")
        yield one("Gather", x, "x, i", ints("i", [-1, 0]))
        yield one("Tile", x, "x, r", ints("r", [2] * rank))
        yield one("Expand", x, "x, s", ints("s", [1]))
        yield one("Pad", x, "x, p", ints("p", [1] * 2 * rank))
        yield one("TopK", x, "x, k", ints("k", [1]), outputs="a, b")
        yield one("CumSum", x, "x, a", "int64 a={0}")
        yield one("MatMul", x, "x, w", f"float[{last},5] w")
        yield one("MatMul", x, "x, w", f"float[{last}] w")
        yield one("LayerNormalization", x, "x, g, g", f"float[{last}] g")
        yield one("Where", f"bool[{dims(rank)}] m, {x}", "m, x, c", "float c={2}")
        if rank > 1:
            yield one("BatchNormalization", x, "x, p, p, p, v", "float[2] p, float[2] v")
        if rank > 2:
            window = [1] * (rank - 3) + [2]
            yield one("InstanceNormalization", x, "x, p, p", "float[2] p")
            for op in ("GlobalAveragePool", "GlobalMaxPool"):
                yield one(op, x)
            for op in ("MaxPool", "AveragePool"):
                yield one(f"{op}<kernel_shape={window}>", x)
            for op in ("Conv", "ConvTranspose"):
                yield one(op, x, "x, w", f"float{[2, 2, *window]} w")
        scales = ",".join(["1"] * (rank - 1) + ["2"])
        yield one("Resize", x, "x, , s", f"float[{rank}] s={{{scales}}}")


def windows():
    weights = "float[4,4,3,3] w"
    for attributes in ("strides=[2,2], dilations=[2,2]", "strides=[2,1]", "pads=[2,0,1,3]"):
        yield one(f"Conv<{attributes}>", MAP, "x, w", weights)
        yield one(f"ConvTranspose<{attributes}>", MAP, "x, w", weights)
    yield one("Conv<group=4>", MAP, "x, w", "float[4,1,3,3] w")
    yield one("ConvTranspose<group=2>", MAP, "x, w", "float[4,1,3,3] w")
    yield one("Conv", f"{MAP}, {weights}", "x, w")
    yield one("Conv", f"{MAP}, float[4] b", "x, w, b", weights)
    yield one("ConvTranspose", f"{MAP}, {weights}", "x, w")
    for op, more in product(
        ("MaxPool", "AveragePool"),
        ("dilations=[2,2]", "strides=[2,2], ceil_mode=1", "pads=[1,0,2,1]", "strides=[3,1]"),
    ):
        yield one(f"{op}<kernel_shape=[3,3], {more}>", MAP)
    yield one("MaxPool<kernel_shape=[2,2]>", MAP, outputs="y, i")
    for power in (1, 2, 3):
        yield one(f"LpPool<kernel_shape=[2,2], p={power}>", MAP)
    yield one("LRN<size=3>", MAP)
    for mode in ("DCR", "CRD"):
        yield one(f'DepthToSpace<blocksize=2, mode="{mode}">', MAP)
    yield one("SpaceToDepth<blocksize=2>", MAP)
    for mode, padding in product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection")):
        op = f'GridSample<mode="{mode}", padding_mode="{padding}">'
        yield one(op, f"{MAP}, float[1,3,3,2] g", "x, g")


def resizes():
    origins = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    modes = ['mode="linear"', 'mode="cubic"']
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes += [f'nearest_mode="{rounding}"' for rounding in roundings]
    for origin, mode, scale in product((*origins, "half_pixel_symmetric"), modes, (2, 1.5, 0.5)):
        op = f'Resize<{mode}, coordinate_transformation_mode="{origin}">'
        yield one(op, MAP, "x, , s", f"float[4] s={{1,1,{scale},{scale}}}")
    floor = 'nearest_mode="floor", coordinate_transformation_mode="asymmetric"'
    for mode in ('mode="linear"', 'mode="cubic"', floor):
        yield one(f"Resize<{mode}>", MAP, "x, , s", "float[4] s={1,1,1.3,1.3}")
        yield one(f"Resize<{mode}>", MAP, "x, , , s", ints("s", [1, 4, 13, 7]))
    yield one("Resize", MAP, "x, , s", "float[4] s={1,2,1,1}")
    yield one("Resize", MAP, "x, , s", "float[4] s={2,1,1,1}")
    for op in ("linear", 'linear", antialias=1, nearest_mode="floor'):
        yield one(f'Resize<mode="{op}">', MAP, "x, , , s", ints("s", [1, 4, 3, 9]))
    yield one('Resize<mode="cubic", exclude_outside=1>', MAP, "x, , , s", ints("s", [1, 4, 9, 9]))


def axes():
    for axis in range(4):
        for op in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "LpNormalization"):
            yield one(f"{op}<axis={axis}>", MAP)
        yield one(f"Softmax<axis={axis}>", MAP, opset=11)
        yield one(f"TopK<axis={axis}>", MAP, "x, k", ints("k", [1]), outputs="a, b")
        yield one(f"LayerNormalization<axis={axis}>", MAP, "x, g", f"float{[1, 4, 6, 6][axis:]} g")
    yield one("LayerNormalization", MAP, "x, g", "float[6] g", outputs="y, m")
    yield one("LayerNormalization", f"{MAP}, float[6] g", "x, g")
    yield one("BatchNormalization", f"{MAP}, float[4] p", "x, p, p, p, v", "float[4] v")
    yield one("InstanceNormalization<epsilon=0.0>", MAP, "x, p, p", "float[4] p")
    yield one("GroupNormalization<num_groups=2>", MAP, "x, p, p", "float[4] p", opset=21)
    yield one("LpNormalization<p=1>", MAP)
    yield one("LayerNormalization", MAP, "x, g, g", "float[1] g")
    yield one("RMSNormalization", MAP, "x, g", "float[6] g", opset=23)
    yield one("ArgMax<select_last_index=1>", MAP)
    yield one("ArgMax<axis=1, keepdims=0>", MAP)
    yield one("TopK<largest=0>", MAP, "x, k", ints("k", [2]), outputs="a, b")
    for name, keep in product(REDUCTIONS.split(), (0, 1)):
        yield one(f"Reduce{name}<keepdims={keep}>", MAP, "x, a", ints("a", [1, 3]))
    yield one("ReduceSum<noop_with_empty_axes=1>", MAP)
    yield one("ReduceSum<keepdims=0>", MAP)
    for attributes in ("exclusive=1", "reverse=1"):
        yield one(f"CumSum<{attributes}>", MAP, "x, a", "int64 a={1}")


def moves():
    for mode in ("constant", "reflect", "edge", "wrap"):
        for pads in ([0, 0, 1, 2, 0, 0, 2, 1], [0, 1, 0, 0, 0, 1, 0, 0], [0, 0, -1, 0, 0, 0, 0, 1]):
            yield one(f'Pad<mode="{mode}">', MAP, "x, p", ints("p", pads))
        yield one(
            f'Pad<mode="{mode}">', "float[1,2,3,4,4] x", "x, p", ints("p", [0, 0, 1, 1, 1] * 2)
        )
    yield one("Pad", MAP, "x, p, v", f"{ints('p', [0, 0, 1, 1] * 2)}, float v={{2}}")
    yield one("Pad", f"{MAP}, float v", "x, p, v", ints("p", [0, 0, 1, 1] * 2))
    yield one("Pad", MAP, "x, p, , a", f"{ints('p', [1, 1])}, {ints('a', [3])}")
    for start, end, step in ((0, 6, 2), (5, -9, -1), (5, 0, -2)):
        bounds = [ints(n, [v]) for n, v in zip("abct", (start, end, 3, step), strict=True)]
        yield one("Slice", MAP, "x, a, b, c, t", ", ".join(bounds))
    yield one("Reshape<allowzero=1>", MAP, "x, s", ints("s", [4, 36]))
    yield one("Squeeze", MAP, "x, a", ints("a", [0]))
    yield one("Gather<axis=1>", MAP, "x, i", "int64 i={2}")
    yield one("GatherElements<axis=1>", "float[2,4] x, int64[2,3] i", "x, i")
    yield one("GatherND", "float[2,4] x, int64[3,1] i", "x, i")
    for reduction in ("none", "add", "mul", "max", "min"):
        op = f'ScatterElements<axis=1, reduction="{reduction}">'
        yield one(op, "float[2,4] x, int64[2,1] i, float[2,1] u", "x, i, u")
        op = f'ScatterND<reduction="{reduction}">'
        yield one(op, "float[2,4] x, int64[1,1] i, float[1,4] u", "x, i, u")


def products():
    for attributes in ("alpha=1.0", "alpha=2.0", "beta=2.0", "transA=1", "transB=1"):
        yield one(f"Gemm<{attributes}>", "float[4,4] x", "x, w, b", "float[4,4] w, float[4] b")
    for bias in ("[1,4]", "[3,4]", "[3,1]", "[1]"):
        yield one("Gemm", "float[3,4] x", "x, w, b", f"float[4,4] w, float{bias} b")
    yield one("Gemm", "float[3,4] x, float[4,4] w, float[4] b", "x, w, b")
    for a, b in (("2,3,4,5", "2,3,5,4"), ("2,1,4,5", "3,5,4"), ("2,2,3,4,5", "2,2,3,5,4")):
        yield one("MatMul", f"float[{a}] x, float[{b}] z", "x, z")
    for equation in ("bhij,bhjk->bhik", "bhij,bhkj->bhik", "bihj,bkhj->bhik", "abcd,abcd->a"):
        yield one(f'Einsum<equation="{equation}">', "float[3,3,3,3] x, float[3,3,3,3] z", "x, z")


def high_ranks():
    x = "float[2,2,3,4,2] x"
    for op in UNARY.split():
        yield one(op, x)
    for op in BINARY.split():
        yield one(op, f"{x}, float[2,2,3,4,2] z", "x, z")
    for name in REDUCTIONS.split():
        yield one(f"Reduce{name}", x, "x, a", ints("a", [1]))
    yield one("Not", "bool[2,2,3,4,2] x")
    yield one("GatherElements", f"{x}, int64[2,2,3,4,2] i", "x, i")
    yield one("Gather", "float[2,2,3,4] x", "x, i", "int64[2,1] i={1,0}")
    yield one("ScatterND", f"{x}, int64[1,1] i, float[1,2,3,4,2] u", "x, i, u")
    yield one("Conv<dilations=[2,2,2]>", "float[1,2,4,4,4] x", "x, w", "float[2,2,2,2,2] w")
    floor = 'nearest_mode="floor", coordinate_transformation_mode="asymmetric"'
    for rank, mode in product((3, 5), ('mode="linear"', floor)):
        scales = f"float[{rank}] s={{1,1{',2' * (rank - 2)}}}"
        yield one(f"Resize<{mode}>", f"float[{dims(rank, 1)}] x", "x, , s", scales)


def quantized():
    def paired(op, kind="uint8", shape="1,4,6,6", scale=0.05):
        body = f"a = DequantizeLinear(x, s, z) b = {op} y = QuantizeLinear(b, t, o)"
        held = f"float s={{0.05}}, {kind} z={{0}}, float t={{{scale}}}, {kind} o={{0}}"
        return case(f"{kind}[{shape}] x", body, held, opset=21)

    for op, kind in product(("Relu(a)", "Add(a, a)", "Transpose(a)"), ("uint8", "uint16")):
        yield paired(op, kind)
    for op in ("Sigmoid(a)", "Softmax(a)"):
        yield paired(op, scale=1 / 256)
    for op, shape in product(("MatMul(a, a)", "Sqrt(a)", "Max(a, a)"), ("2,2,3,3", "2,2,2,3,3")):
        yield paired(op, shape=shape, scale=1.5 if op == "MatMul(a, a)" else 0.05)


def quantized_weights():
    def layer(op, kind, scales, zero, axis=0):
        body = f"a = DequantizeLinear(x, s, z) k = DequantizeLinear<axis={axis}>(w, t, o)"
        shape, count = "4,2" if op == "MatMul" else "2,2,2,1", "[2]" if "," in scales else ""
        held = f"float s={{0.05}}, uint8 z={{0}}, {kind}[{shape}] w={{1,2,3,4,5,6,7,8}}"
        held += f", float{count} t={{{scales}}}, {kind}{count} o={{{zero}}}"
        body += f" b = {op}(a, k) y = QuantizeLinear(b, s, z)"
        return case("uint8[1,2,4,4] x", body, held, opset=21)

    for op in ("Conv", "ConvTranspose", "MatMul"):
        for kind in ("int8", "uint8", "int16", "uint16"):
            yield layer(op, kind, "0.01", "0")
        for axis, zero in product((1,) if op == "MatMul" else (0, 1), ("0,0", "2,2")):
            yield layer(op, "int8", "0.01,0.02", zero, axis)


GROUPS = (elementwise, types, ranks, high_ranks, windows, resizes, axes, moves, products)
GROUPS += (quantized, quantized_weights)
