"""ONNX's operator schemas, and the operand names that rules use in every opset."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

# Rule files name operands as this opset does, in lower case, whichever onnx is installed.
NAMING_OPSET = 23
OLDEST_OPSET = 9  # of a graph; an older model is written in it while it loads
STANDARD_DOMAINS = ("", "ai.onnx")

# Inputs that configure an operator. Rules see their constants as numbers and lists.
_SETTINGS = {
    "Clip": ("min", "max"),
    "ConstantOfShape": ("input",),
    "CumSum": ("axis",),
    "DFT": ("axis",),
    "Dropout": ("ratio", "training_mode"),
    "Expand": ("shape",),
    "Pad": ("pads", "constant_value", "axes"),
    "Reshape": ("shape",),
    "Resize": ("roi", "scales", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "Tile": ("repeats",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
}
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_OPTION = OpSchema.FormalParameterOption


@cache
def schema_of(op: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def operator_names() -> frozenset[str]:
    names = frozenset(s.name for s in onnx.defs.get_all_schemas() if not s.domain)
    return names - {"Upsample", "Constant"}


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]
    optional: frozenset[str]
    variadic: bool  # the last input takes any number of tensors
    settings: frozenset[str]
    defaults: dict[str, Any]  # of every attribute; None where it has none
    several_results: bool  # rules see its outputs as a list

    @property
    def operands(self) -> list[str]:
        return [*self.inputs, *self.defaults]


@cache
def schema_defaults(op: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, opset)
    assert schema is not None
    defaults = {}
    for name, attribute in sorted(schema.attributes.items()):
        given = attribute.default_value
        value = onnx.helper.get_attribute_value(given) if given.type else None
        if given.type == onnx.AttributeProto.STRINGS:
            value = [text.decode() for text in given.strings]
        defaults[name] = value.decode() if isinstance(value, bytes) else value
    return defaults


@cache
def signature(kind: str) -> Signature | None:
    """How rules see a standard operator; None for any other."""
    if kind not in operator_names():
        return None
    opsets = range(NAMING_OPSET, onnx.defs.onnx_opset_version() + 1)
    opset, schema = next((v, s) for v in opsets if (s := schema_of(kind, v)))
    newest = onnx.defs.get_schema(kind)
    # Later opsets only append inputs and add attributes.
    formal = [*schema.inputs, *newest.inputs[len(schema.inputs) :]]
    defaults = schema_defaults(kind, newest.since_version) | schema_defaults(kind, opset)
    if kind in SOFTMAXES:
        defaults["flatten"] = 0
    inputs = tuple(parameter.name.lower() for parameter in formal)
    return Signature(
        inputs=inputs,
        optional=frozenset(p.name.lower() for p in formal if p.option == _OPTION.Optional),
        variadic=bool(formal) and formal[-1].option == _OPTION.Variadic,
        settings=frozenset(("axes",) if kind.startswith("Reduce") else _SETTINGS.get(kind, ())),
        defaults={name: value for name, value in defaults.items() if name not in inputs},
        several_results=schema.min_output > 1
        or any(parameter.option != _OPTION.Single for parameter in schema.outputs[:1]),
    )


@cache
def input_names(op: str, opset: int) -> tuple[str, ...]:
    """The operand name of each input that the operator has in this opset."""
    if op in ("Upsample", "Resize") and opset < 11:
        return ("x", "scales")
    schema, named = schema_of(op, opset), signature(op)
    assert schema is not None
    assert named is not None
    return named.inputs[: len(schema.inputs)]


def operand_of_attribute(op: str, attribute: str) -> str:
    return "constant_value" if (op, attribute) == ("Pad", "value") else attribute
