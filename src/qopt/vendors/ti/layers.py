"""Name a tensor's layer as TIDL does: by the result of the last node that is fused into it."""

from qopt.graph.core import Node, Value
from qopt.graph.traits import PRODUCTS
from qopt.targets.judge import Judge
from qopt.vendors.common.choices import is_activation

_TAKE_AN_ACTIVATION = (*PRODUCTS, "Add", "BatchNormalization", "Div", "Mul", "Sub", "Sum")


def layer_end(judge: Judge, value: Value) -> Value:
    while value.producer is not None:
        if pattern := judge.pattern_around(value.producer):
            inner = {read for node in pattern[1] for read in node.reads}
            return next(v for node in pattern[1] for v in node.results if v not in inner)
        readers = judge.graph.readers(value)
        if value.is_output or len(readers) != 1 or not _fuses(judge, value.producer, readers[0]):
            break
        value = readers[0].results[0]
    return value


def _fuses(judge: Judge, first: Node, then: Node) -> bool:
    if sum(map(is_activation, then.reads)) != 1 or judge.verdict(then).status != "accepted":
        return False
    if then.kind in ("Relu", "Clip"):
        return first.kind in _TAKE_AN_ACTIVATION
    if then.kind == "BatchNormalization":
        return first.kind in ("Conv", "ConvTranspose")
    if then.kind == "Add" and first.kind == "MatMul" and first.reads[1].const is not None:
        (bias,) = (value.const for value in then.reads if value.const is not None)
        return bias.size == max(bias.shape[-1:], default=1)
    return False
