"""Apply an overrides file to a float model as AIMET's encoding specification 0.6.1 says.

real = (code + offset) * scale with unsigned codes, and a bias has 32 bits at the product of the
input's and the weights' scales. The result is a QDQ model. Nothing of qopt is used.
The chip's products keep their width, so an input is converted to the width of the result in a step
of its own, as SNPE is assumed to do.
"""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper


def with_overrides(folder):
    model = onnx.load(folder / "model.onnx")
    overrides = json.loads((folder / "overrides.json").read_text())
    activations, parameters = (
        {name: entries for name, entries in overrides[group].items() if "scale" in entries[0]}
        for group in ("activation_encodings", "param_encodings")
    )
    wide = any(entries[0]["bitwidth"] == 16 for entries in activations.values())
    if model.opset_import[0].version < (opset := 21 if wide else 13):
        model = onnx.version_converter.convert_version(model, opset)
        model.ir_version = 10
    graph, nodes = model.graph, []
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}

    def constant(array):
        stored[name := f"constant{len(stored)}"] = array
        return name

    def pair(name, before, after):
        (entry,) = activations[name]
        zero = np.array(-entry["offset"], f"uint{entry['bitwidth']}")
        given = [constant(np.array(entry["scale"], np.float32)), constant(zero)]
        nodes.append(helper.make_node("QuantizeLinear", [before, *given], [f"{name}.codes"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}.codes", *given], [after]))

    def rounded(real, scales, offsets, dtype, axis):
        """Signed codes are the unsigned ones less half their number."""
        limits = np.iinfo(dtype)
        shape = [-1 if a == axis else 1 for a in range(real.ndim)] if len(scales) > 1 else []
        zeros = np.asarray(limits.min - offsets)
        codes = np.rint(real / np.float64(scales).reshape(shape)) + zeros.reshape(shape)
        size = (-1,) if len(scales) > 1 else ()
        given = [
            codes.clip(limits.min, limits.max).astype(dtype),
            scales.reshape(size),
            zeros.astype(dtype).reshape(size),
        ]
        names = [constant(np.asarray(array)) for array in given]
        nodes.append(helper.make_node("DequantizeLinear", names, [f"{names[0]}.real"], axis=axis))
        return f"{names[0]}.real"

    def bits(name):
        return activations.get(name, [{}])[0].get("bitwidth")

    def column(name, key, dtype):
        return np.array([entry[key] for entry in parameters[name]], dtype)

    fused = {n.input[0]: n.output[0] for n in graph.node if n.op_type in ("Relu", "Clip")}
    fed = {info.name for info in graph.input} & activations.keys()
    for name in sorted(fed):
        pair(name, name, f"{name}.real")
    for node in graph.node:
        results, first = list(node.output), node.input[0]
        made = bits(results[0]) or bits(fused.get(results[0]))
        if node.op_type in ("Conv", "Gemm") and {bits(first), made} == {8, 16}:
            (entry,), node.input[0] = activations[first], f"{first}.{made}.{results[0]}"
            ratio = (2**made - 1) / (2 ** entry["bitwidth"] - 1)
            scale, offset = entry["scale"] / ratio, round(entry["offset"] * ratio)
            activations[node.input[0]] = [{"bitwidth": made, "scale": scale, "offset": offset}]
            pair(node.input[0], f"{first}.real" if first in fed else first, node.input[0])
        old = list(node.input)
        transposed = any(a.name == "transB" and a.i for a in node.attribute)
        for index, name in enumerate(old):
            if name in fed:
                node.input[index] = f"{name}.real"
            elif name in parameters:
                first = parameters[name][0]
                dtype = f"{'' if first['is_symmetric'] == 'True' else 'u'}int{first['bitwidth']}"
                axis = {"Conv": 0, "MatMul": stored[name].ndim - 1}.get(
                    node.op_type, int(not transposed)
                )
                scales, offsets = column(name, "scale", np.float32), column(name, "offset", int)
                node.input[index] = rounded(stored[name], scales, offsets, dtype, axis)
            elif index == 2 and old[1] in parameters and old[0] in activations:
                scales = column(old[1], "scale", np.float32) * np.float32(
                    activations[old[0]][0]["scale"]
                )
                offsets = np.full(len(scales), -(2**31))
                node.input[index] = rounded(stored[name], scales, offsets, "int32", 0)
        node.output[:] = [f"{name}.float" if name in activations else name for name in results]
        nodes.append(node)
        for name in filter(activations.__contains__, results):
            pair(name, f"{name}.float", name)
    used = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(a, name) for name, a in stored.items() if name in used]
    made = helper.make_graph(nodes, "overridden", graph.input, graph.output, tensors)
    return helper.make_model(made, opset_imports=model.opset_import, ir_version=model.ir_version)
