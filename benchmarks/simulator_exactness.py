"""Count the codes in which the `onnx` profile differs from onnxruntime's optimized run.

End to end, and layer by layer: there the model is cut at every quantizer and both are fed the same
codes, so that a layer which onnxruntime runs in float cannot hide those after it.
"""

from collections import Counter

import numpy as np
import onnx
from simulator_models import CALIBRATION_IMAGES, arguments, feeds, quantized, session

import qopt

IMAGES = 4
EXACT_ON_AVX2 = "session.x64quantprecision"
MODELS = (
    "resnet18 efficientnet_lite0 shufflenet_v2 lraspp rtmpose_s ppocr_cls ppocr_det ppocr_rec "
    "yolo11n yoloe_11s_seg"
)


def cut_at_quantizers(model: onnx.ModelProto, seen: dict) -> tuple[onnx.ModelProto, dict]:
    graph, codes = model.graph, {}
    del graph.output[:]
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and node.output[0] in seen:
            data, name = seen[node.output[0]].data, node.output[0]
            kind = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
            graph.output.add(name=name)
            graph.input.append(onnx.helper.make_tensor_value_info(f"{name}/fed", kind, data.shape))
            codes[f"{name}/fed"] = data
        elif node.op_type == "DequantizeLinear" and node.input[0] in seen:
            node.input[0] += "/fed"
    return model, codes


def by_layer(path, item: dict) -> str:
    model, simulator = onnx.load(path), qopt.Simulator(path)
    known = simulator.inspect(item)
    makers = {name: node for node in model.graph.node for name in node.output}
    outputs = {makers[o.name].input[0] for o in model.graph.output}
    quantizers = [
        node
        for node in model.graph.node
        if node.op_type == "QuantizeLinear"
        and (node.input[0] in known or node.output[0] in outputs)
    ]
    seen = simulator.inspect(item, [node.output[0] for node in quantizers])
    cut, codes = cut_at_quantizers(model, seen)
    expected = session(cut.SerializeToString(), 1, EXACT_ON_AVX2).run(list(seen), item | codes)
    wrong: Counter[str] = Counter()
    for node, array in zip(quantizers, expected, strict=True):
        op = makers[node.input[0]].op_type if node.input[0] in makers else "input"
        wrong[op] += int(np.count_nonzero(seen[node.output[0]].data != array))
    return f"{dict(+wrong) or 0} of {sum(a.size for a in expected):,} in {len(expected)} layers"


def end_to_end(path, items: list[dict], entry: str = EXACT_ON_AVX2) -> str:
    simulator, oracle = qopt.Simulator(path), session(path, 1, entry)
    pairs = [
        pair
        for item in items
        for pair in zip(simulator.run(item).values(), oracle.run(None, item), strict=True)
    ]
    return (
        f"{sum(np.count_nonzero(a != b) for a, b in pairs):,} of {sum(a.size for a, _ in pairs):,}"
    )


def main() -> None:
    given = arguments(__doc__, MODELS)
    for name in given.models:
        items = list(feeds(given, name, CALIBRATION_IMAGES, IMAGES))
        unsigned, signed = (quantized(given, name, kind) for kind in ("uint8", "int8"))
        print(name)
        print("  uint8, layer by layer:", by_layer(unsigned, items[0]))
        print("  uint8, end to end:", end_to_end(unsigned, items))
        print("  int8, end to end, partly in float:", end_to_end(signed, items))
        print(
            "  int8, end to end, int8 kernels:",
            end_to_end(signed, items, "session.qdqisint8allowed"),
            flush=True,
        )


if __name__ == "__main__":
    main()
