"""Other tools' 8-bit quantizers at their usual settings, with a detector's decoding left in float.

Both are given the float model as `qopt rewrite` simplifies it. NNCF must be installed.
"""

import os
import tempfile
from pathlib import Path

import onnx

import qopt
from qopt.data.dataset import Dataset
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import open_model
from qopt.options import DataOptions
from qopt.quant.decoding import decoding_nodes
from qopt.quant.opset import copy_for_pairs


def prepared(path: Path, images: Path, pixels: dict) -> tuple[onnx.ModelProto, list, list[str]]:
    """The model at an opset that has scales per channel, its inputs, and its decoding's nodes."""
    rewritten = qopt.rewrite(path, "rvc4", float32=True, verify=False).model
    graph = copy_for_pairs(load(open_model(rewritten)), False)
    for number, node in enumerate(graph.ordered()):
        node.name = f"node_{number}"
    feeds = list(Dataset.for_model(graph, images, DataOptions(**pixels)))
    model = to_model(graph)
    del model.metadata_props[:]
    return model, feeds, [node.name for node in decoding_nodes(graph, {})]


def by_onnxruntime(path: Path, images: Path, pixels: dict) -> onnx.ModelProto:
    from onnxruntime import quantization

    model, feeds, decoding = prepared(path, images, pixels)

    class Reader(quantization.CalibrationDataReader):
        left = iter(feeds)

        def get_next(self) -> dict | None:
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder) / "float.onnx", Path(folder) / "quantized.onnx"
        onnx.save(model, given)
        quantization.quantize_static(
            given, made, Reader(), per_channel=True, nodes_to_exclude=decoding
        )
        return onnx.load(made)


def by_nncf(path: Path, images: Path, pixels: dict) -> onnx.ModelProto:
    os.environ["NNCF_CI"] = "1"  # switches off its telemetry
    import nncf

    model, feeds, decoding = prepared(path, images, pixels)
    return nncf.quantize(
        model,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        ignored_scope=nncf.IgnoredScope(names=decoding, validate=False),
    )


PEERS = {"onnxruntime": by_onnxruntime, "nncf": by_nncf}
