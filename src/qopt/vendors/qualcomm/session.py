"""Open a model on the emulated Hexagon V73. Run as a program, it is the child of `compiler`."""

import json
import sys
from pathlib import Path
from typing import Any

from qopt.vendors.qualcomm import record_script
from qopt.vendors.qualcomm.record_script import PROVIDER, emulated_devices

_FATAL_ONLY = 4


def open_session(model: str | bytes) -> Any:
    return record_script.open_session(model, _FATAL_ONLY)


def refused_nodes(session: Any) -> list[tuple[str, str]]:
    """The name and operator of each node that was left to the CPU."""
    return [
        (node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != PROVIDER
        for node in part.get_nodes()
    ]


def main(model: str, answer: str) -> None:
    emulated_devices()  # a failure here is the installation's, and leaves no answer
    Path(answer).write_text("{}")
    try:
        found: dict[str, Any] = {"refused": refused_nodes(open_session(model))}
    except Exception as error:  # its errors share no base class
        found = {"error": str(error)}
    Path(answer).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
