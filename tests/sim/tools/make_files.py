"""Write nncf.onnx and aimet.onnx: one small network, as those tools quantize it by default.

Run it in a venv of its own, with `pip install nncf aimet-onnx`. The files here are from NNCF 3.4.0
and AIMET 2.42.0.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

NETWORK = """<ir_version: 8, opset_import: ["": 17]>
network (float[1,3,16,16] x) => (float[1,5] y)
<float[8,3,3,3] w1, float[8] b1, float[8,1,3,3] w2, float[8] b2, float[8,8,1,1] w3, float[8] b3,
 float[8,16,1,1] w4, float[8] b4, float[5,8] w5, float[5] b5, float low = {0}, float high = {6}>
{
    c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)   r1 = Relu(c1)
    p1 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
    c2 = Conv<group=8, pads=[1,1,1,1]>(p1, w2, b2)   r2 = Clip(c2, low, high)
    c3 = Conv(r2, w3, b3)   a3 = Add(c3, p1)
    s3 = Sigmoid(a3)   m3 = Mul(a3, s3)
    j3 = Concat<axis=1>(m3, r2)
    c4 = Conv(j3, w4, b4)   r4 = Relu(c4)
    g4 = GlobalAveragePool(r4)   f4 = Flatten(g4)
    y = Gemm<transB=1>(f4, w5, b5)
}"""


def network() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for info in model.graph.value_info:
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        values = np.float32(0.3 * random.standard_normal(shape))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, info.name))
    del model.graph.value_info[:]
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return model


def by_nncf(model: onnx.ModelProto, feeds: list[dict]) -> onnx.ModelProto:
    import nncf

    return nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds))


def by_aimet(model: onnx.ModelProto, feeds: list[dict]) -> onnx.ModelProto:
    from aimet_onnx import QuantizationSimModel

    simulation = QuantizationSimModel(model)
    simulation.compute_encodings(feeds)
    return simulation.to_onnx_qdq()


if __name__ == "__main__":
    inputs = np.random.default_rng(1).standard_normal((8, 1, 3, 16, 16), np.float32)
    for name, quantize in (("nncf", by_nncf), ("aimet", by_aimet)):
        result = quantize(network(), [{"x": x} for x in inputs])
        onnx.save(result, Path(__file__).with_name(f"{name}.onnx"))
