"""ONNX models as editable networkx graphs: load, read, build, infer, run and save."""
