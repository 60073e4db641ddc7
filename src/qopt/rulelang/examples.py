"""The examples in a rule's docstring: small models in ONNX text on which it fires or declines."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

from qopt.graph.core import Array
from qopt.graph.protos import numpy_dtype
from qopt.rulelang.outcomes import RuleError
from qopt.rulelang.rule import Rule

_HEAD = re.compile(r"^(fires|declines)(?:\[(.*?)\])?:", re.MULTILINE)
_SETTINGS = ("opset", "sdk", "soc")
_DEFAULT_OPSET = 18
_VARIANCE_INPUT = 4


@dataclass
class Example:
    fires: bool
    line: int
    text: str
    settings: dict[str, str]


def prose(rule: Rule) -> str:
    """The docstring without its examples."""
    return _HEAD.split(rule.doc)[0].strip()


def examples(rule: Rule) -> list[Example]:
    heads = list(_HEAD.finditer(rule.doc))
    found = []
    for head, end in zip(heads, [*(h.start() for h in heads[1:]), None], strict=False):
        line = rule.doc_line + rule.doc.count("\n", 0, head.start())
        pairs = [part.split() for part in head[2].split(",")] if head[2] else []
        if any(len(pair) != 2 or pair[0] not in _SETTINGS for pair in pairs):
            fix = f"write {head[1]}[opset 11, sdk 10.1, soc NAME]:"
            raise RuleError(rule.path, line, f"cannot read [{head[2]}]", fix)
        # An example goes on for as long as its lines are indented.
        text = re.split(r"\n(?=\S)", rule.doc[head.end() : end])[0]
        found.append(Example(head[1] == "fires", line, text, {k: v for k, v in pairs}))  # noqa: C416
    return found


def example_model(rule: Rule, example: Example) -> onnx.ModelProto:
    opset = example.settings.get("opset", _DEFAULT_OPSET)
    try:
        return model_from_text(example.text, int(opset))
    except (onnx.parser.ParseError, ValueError, TypeError, IndexError) as error:
        problem = " ".join(str(error).replace("\\n", " ").split())
        raise RuleError(rule.path, example.line, f"cannot read the example: {problem}") from None


def model_from_text(text: str, opset: int = _DEFAULT_OPSET, seed: int = 0) -> onnx.ModelProto:
    """A graph in ONNX text. A tensor declared without values gets seeded random ones."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> example {text}')
    graph, random = model.graph, np.random.default_rng(seed)
    computed = {name for node in graph.node for name in node.output}
    variances = {
        name
        for node in graph.node
        if node.op_type == "BatchNormalization"
        for name in node.input[_VARIANCE_INPUT:]
    }
    for info in [info for info in graph.value_info if info.name not in computed]:
        tensor = info.type.tensor_type
        values: Array = random.standard_normal([dim.dim_value for dim in tensor.shape.dim])
        dtype = numpy_dtype(tensor.elem_type)
        if info.name in variances:
            values = np.abs(values) + 0.1
        elif dtype.kind != "f":
            values = values > 0 if dtype.kind == "b" else np.abs(values * 20).round() % 100
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, dtype), info.name))
        graph.value_info.remove(info)
    return model
