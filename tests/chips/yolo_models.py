"""Small models with the heads and the attention of Ultralytics' YOLOs, in ONNX text."""

from oracle import model

SIZES = (16, 8, 4)
# The channels of each branch: box and class, then what the task adds.
TASKS = {"detect": (16, 3), "segment": (16, 3, 4), "pose": (16, 3, 6), "obb": (16, 3, 1)}
ATTENTION = """
    qkv = Conv(stem, w_qkv) heads = Reshape(qkv, to_heads)
    q, k, v = Split<axis=2>(heads, thirds) qt = Transpose<perm=[0,1,3,2]>(q)
    [scores] s = MatMul(qt, k) scaled = Mul(s, half) p = Softmax<axis=-1>(scaled)
    pt = Transpose<perm=[0,1,3,2]>(p) [mixed] m = MatMul(v, pt)
    a = Reshape(m, to_map) b = Reshape(v, to_map) level0 = Add(a, b)
"""
CONSTANTS = """
    float[8,3,3,3] w_stem, float[16,8,1,1] w_qkv, float[8,8,3,3] w_down, float[8,8,2,2] w_up,
    int64[4] to_heads={1,2,8,256}, int64[3] thirds={2,2,4}, int64[4] to_map={1,8,16,16},
    int64[4] to_bins={1,4,4,336}, int64[3] to_box={1,4,336}, float half={0.01}, float[1,4,1,1] w_dfl
"""


def yolo(task, joined_per_level=False, classes=3):
    """The model, and the tensors at which it should be cut. Older exports join per level."""
    branches, constants = (16, classes, *TASKS[task][2:]), [CONSTANTS]
    body = ["c = Conv<pads=[1,1,1,1]>(x, w_stem) stem = Tanh(c)", ATTENTION]
    for level in (1, 2):
        body += [f"d{level} = Conv<strides=[2,2], pads=[1,1,1,1]>(level{level - 1}, w_down)"]
        body += [f"level{level} = Tanh(d{level})"]
    ends = []
    for branch, channels in enumerate(branches):
        constants += [f"int64[3] flat{branch}={{1,{channels},-1}}"]
        for level in range(3):
            constants += [f"float[{channels},8,1,1] w{branch}{level}"]
            body += [f"head{branch}{level} = Conv(level{level}, w{branch}{level})"]
            ends += [f"head{branch}{level}"]
        if branch >= 2 or not joined_per_level:
            body += [f"r{branch}{i} = Reshape(head{branch}{i}, flat{branch})" for i in range(3)]
            body += [f"all{branch} = Concat<axis=2>(r{branch}0, r{branch}1, r{branch}2)"]
    if joined_per_level:
        constants += [f"int64[3] flat={{1,{16 + classes},-1}}, int64[2] parts={{16,{classes}}}"]
        for i in range(3):
            body += [f"j{i} = Concat<axis=1>(head0{i}, head1{i}) r{i} = Reshape(j{i}, flat)"]
        body += ["both = Concat<axis=2>(r0, r1, r2) all0, all1 = Split<axis=1>(both, parts)"]
    body += [
        "bins = Reshape(all0, to_bins) t = Transpose<perm=[0,2,1,3]>(bins) e = Softmax<axis=1>(t)",
        "f = Conv(e, w_dfl) box = Reshape(f, to_box) classes = Sigmoid(all1)",
        f"y = Concat<axis=1>(box, classes{', all2' * (len(branches) - 2)})",
    ]
    outputs = "y"
    if task == "segment":
        body += ["u = ConvTranspose<strides=[2,2]>(level0, w_up) g = Sigmoid(u) proto = Mul(u, g)"]
        outputs, ends = "y, proto", [*ends, "proto"]
    text = f"(float[1,3,16,16] x) => ({outputs}) <{', '.join(constants)}> {{ {' '.join(body)} }}"
    proto = model(text, opset=17)
    for index, node in enumerate(proto.graph.node):
        node.name = node.name or f"node {index}"
    return proto, ends
