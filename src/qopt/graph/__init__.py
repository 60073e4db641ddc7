"""ONNX models as editable networkx graphs: load, read, build, infer, run and save."""

from qopt.graph.startup import import_onnx

import_onnx()
