"""Check in onnxruntime that two models give the same results."""
