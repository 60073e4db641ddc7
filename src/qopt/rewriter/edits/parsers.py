"""Write the same model in the way that a target's parser needs."""

import onnx

from qopt.graph.protos import node_proto
from qopt.rewriter.workspace import Workspace
from qopt.targets.defaults import unwritten


def spell_out(space: Workspace) -> None:
    """Write default attributes out, and name each node so that a cut can be told by names."""
    graph, target, names = space.graph, space.target, set[str]()
    for node in graph.ordered() if target.explicit_attributes else ():
        if missing := unwritten(node, graph.opset):
            added = [onnx.helper.make_attribute(name, value) for name, value in missing.items()]
            # In the order in which a model is loaded, so that a second run changes nothing.
            attributes = sorted([*node_proto(node).attribute, *added], key=lambda a: a.name)
            graph.assign(node, attributes=tuple(a.SerializeToString() for a in attributes))
    for node in () if target.cpu_fallback else graph.ordered():
        if not node.name or node.name in names:
            graph.assign(node, name=graph.fresh_name(node.label, f"{node.op}_node"))
        names.add(node.name)
