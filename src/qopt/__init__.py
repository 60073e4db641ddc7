"""Get an ONNX model onto an edge NPU whole, and check that its results are unchanged."""

import os

from qopt.errors import QoptError

# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["QoptError"]
