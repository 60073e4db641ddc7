"""Count the codes in which the `onnx` profile differs from onnxruntime's optimized run.

End to end, and layer by layer: there the model is cut at every quantizer and both are fed the same
codes, so that a layer which onnxruntime runs in float cannot hide those after it.
"""

from collections import Counter

import numpy as np
import onnx
from simulator_models import CALIBRATION_IMAGES, EXACT_ON_AVX2, arguments, feeds, quantized, session

import qopt

IMAGES = 2
INT8_KERNELS = "session.qdqisint8allowed"  # or else it leaves int8 with two readers in float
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


def wrong_codes(path, item: dict, entry: str) -> tuple[Counter[str], int]:
    """By operator, and the number of codes that were compared."""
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
    expected = session(cut.SerializeToString(), 1, entry).run(list(seen), item | codes)
    wrong: Counter[str] = Counter()
    for node, array in zip(quantizers, expected, strict=True):
        op = makers[node.input[0]].op_type if node.input[0] in makers else "input"
        wrong[op] += int(np.count_nonzero(seen[node.output[0]].data != array))
    return wrong, sum(array.size for array in expected)


def by_layer(path, items: list[dict], entry: str) -> str:
    """On the same images as end to end: one code in millions is enough to part the results."""
    wrong, totals = zip(*(wrong_codes(path, item, entry) for item in items), strict=True)
    return f"{dict(sum(wrong, Counter())) or 0} of {sum(totals):,}"


def end_to_end(found: list[np.ndarray], oracle, items: list[dict]) -> str:
    expected = [array for item in items for array in oracle.run(None, item)]
    wrong = sum(np.count_nonzero(a != b) for a, b in zip(found, expected, strict=True))
    levels = len(np.unique(expected[0]))  # one level would make the comparison empty
    return f"{wrong:,} of {sum(a.size for a in found):,} ({levels} levels)"


def main() -> None:
    given = arguments(__doc__, MODELS)
    for name in given.models:
        items = list(feeds(given, name, CALIBRATION_IMAGES, IMAGES))
        print(name)
        for kind, entry in (("uint8", EXACT_ON_AVX2), ("int8", INT8_KERNELS)):
            path = quantized(given, name, kind)
            simulator = qopt.Simulator(path)
            found = [array for item in items for array in simulator.run(item).values()]
            result = end_to_end(found, session(path, 1, entry), items)
            if kind == "uint8" or not result.startswith("0 "):
                print(f"  {kind}, layer by layer:", by_layer(path, items, entry))
            print(f"  {kind}, end to end:", result, flush=True)
            if not result.startswith("0 "):
                # Float layers that onnxruntime turns channels last add up in another order.
                oracle = session(path, 1, entry, keep_layout=True)
                print(f"  {kind}, without its change of layout:", end_to_end(found, oracle, items))


if __name__ == "__main__":
    main()
