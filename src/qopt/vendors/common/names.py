"""Rename what a vendor's lists, scripts and command lines could not hold as one plain word."""

import re
from collections.abc import Iterable

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.info import update_info

_PLAIN = re.compile(r"(?!.*\.\.)[\w/][\w./:@-]*", re.ASCII)
_LONGEST = 200
_BY_TENSOR = ("preprocessing", "equalization", "two_bytes")


def is_plain_name(name: str) -> bool:
    return len(name) <= _LONGEST and _PLAIN.fullmatch(name) is not None


def word(name: str) -> str:
    """Fit for a file's name."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:60] or "unnamed"


def _fresh(name: str, taken: set[str]) -> str:
    new, number = word(name), 1
    while new in taken:
        number += 1
        new = f"{word(name)}_{number}"
    taken.add(new)
    return new


def rename(graph: Graph, tails: Iterable[Graph]) -> tuple[dict[str, str], dict[str, str]]:
    """Give each node a name of its own too. Returns the new names of tensors and of nodes."""
    tails, tensors, nodes = list(tails), dict[str, str](), dict[str, str]()
    graph.names.update(*(tail.names for tail in tails))
    for part in (graph, *tails):
        captured = {value for node in part for value in node.captures}
        for name, value in part.values().items():
            if is_plain_name(name) or not (part is graph or (value.is_input and name in tensors)):
                continue
            if value in captured:
                raise QoptError(
                    f"the tensor {name!r} needs a plain name, and a control-flow body reads it",
                    "export the model with names of letters, digits and _ . / : @ -",
                )
            value.name = tensors[name] = tensors.get(name) or _fresh(name, graph.names)
    seen = set[str]()
    for node in graph.ordered():
        if not node.name or node.name in seen:
            node.name = _fresh(f"{node.op}_{node.results[0].name}", graph.names)
        elif not is_plain_name(node.name):
            old, node.name = node.name, _fresh(node.name, graph.names)
            nodes[old] = node.name
        seen.add(node.name)
    info = graph.info
    moved = {
        field: {tensors.get(name, name): record for name, record in getattr(info, field).items()}
        for field in _BY_TENSOR
    }
    update_info(graph.header, **moved)
    return tensors, nodes
