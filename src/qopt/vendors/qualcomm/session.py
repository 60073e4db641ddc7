"""Open a model on the emulated Hexagon V73. Run as a program, it is the child of `compiler`."""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime_qnn

PROVIDER = "QNNExecutionProvider"
_FATAL_ONLY = 4
# Without these two it emulates an older core, whose numbers differ.
_SM8550 = {"soc_model": "43", "htp_arch": "73"}


@cache
def _devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def open_session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    backend = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
    }
    options.add_provider_for_devices(_devices(), backend | _SM8550)
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def refused_nodes(session: Any) -> list[tuple[str, str]]:
    """The name and operator of each node that was left to the CPU."""
    return [
        (node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != PROVIDER
        for node in part.get_nodes()
    ]


def main(model: str, answer: str) -> None:
    _devices()  # a failure here is the installation's, and leaves no answer
    Path(answer).write_text("{}")
    try:
        found: dict[str, Any] = {"refused": refused_nodes(open_session(model))}
    except Exception as error:  # its errors share no base class
        found = {"error": str(error)}
    Path(answer).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
