"""Put a model and the parts that run after it together again. Weights are shared."""

from collections.abc import Sequence

from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.opsets import AXIS_SOFTMAX_OPSET, move_to_opset, unflatten_softmaxes


def joined(parts: Sequence[Graph]) -> Graph:
    """Each part reads the earlier ones' tensors by name. Raises `Unbuildable` over their opsets.

    The outputs are the last part's. Where two other tensors share a name, the earlier keeps it.
    """
    whole, *later = map(copy_of, parts)
    opset = max(part.opset for part in parts)
    for part in (whole, *later) if later else ():
        if part.opset < AXIS_SOFTMAX_OPSET <= opset:
            unflatten_softmaxes(part)
        move_to_opset(part, opset)
    for number, part in enumerate(later):
        known, first_order = whole.values(), len(whole)
        whole.names |= part.names
        fed = {value: known[value.name] for value in part.inputs if value.name in known}
        for name, value in part.values().items():
            if name in known and value not in fed:
                renamed = known[name] if value.is_output else value
                renamed.name = whole.fresh_name(name, f"part{number}")
        for index, node in enumerate(part.ordered()):
            node.change(
                inputs=tuple(value and fed.get(value, value) for value in node.inputs),
                captures=tuple(fed.get(value, value) for value in node.captures),
                order=(first_order + index,),
            )
            whole.add(node)
        whole.inputs += tuple(value for value in part.inputs if value not in fed)
        whole.defaults |= part.defaults
        for value in whole.outputs:
            value.is_output = False
        whole.outputs = tuple(fed.get(value, value) for value in part.outputs)
        for value in whole.outputs:
            value.is_output = True
    whole.journal.clear()
    return copy_of(whole) if later else whole
