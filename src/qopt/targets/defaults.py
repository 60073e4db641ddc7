"""The attributes that a node leaves at their defaults, which some parsers cannot fill in."""

from typing import Any

from qopt.graph.core import Node
from qopt.graph.operands import UNRESOLVED_PAD, WINDOWED, read
from qopt.graph.protos import attribute_values
from qopt.graph.schemas import schema_defaults


def unwritten(node: Node, opset: int) -> dict[str, Any]:
    operands = read(node, opset)
    if operands is None:
        return {}
    written = attribute_values(node)
    defaults = {k: v for k, v in schema_defaults(node.op, opset).items() if k not in written}
    # ONNX allows pads or auto_pad, never both.
    defaults.pop("auto_pad", None)
    if node.kind in WINDOWED:
        automatic = written.get("auto_pad", "NOTSET") != "NOTSET"
        for name in defaults.keys() & {"kernel_shape", "strides", "dilations", "pads"}:
            value = operands.values[name]
            if name != "pads" or not (automatic or UNRESOLVED_PAD in value):
                defaults[name] = value
    if node.kind == "Transpose" and "perm" in defaults:
        defaults["perm"] = operands.values["perm"] or None
    return {name: value for name, value in defaults.items() if value is not None}


def lacks_what_exporters_write(node: Node, opset: int) -> bool:
    """PyTorch too leaves out flags such as keepdims, and its models are known to parse."""
    missing = unwritten(node, opset).values()
    return any(value and not isinstance(value, int | str) for value in missing)
