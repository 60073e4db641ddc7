"""Put new nodes in the place of an old one, keeping the names of its results."""

from collections.abc import Iterable, Sequence

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.origin import Origin

Slots = tuple[Value | None, ...]


def _swapped(slots: Slots, swaps: dict[Value, Value]) -> Slots:
    return tuple(map(swaps.get, slots, slots))  # type: ignore[arg-type]


def needed(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Those of `nodes`, which are in order, that the results depend on."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.results):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def splice(
    graph: Graph, old: Node, results: dict[Value, Value], nodes: Sequence[Node], origin: Origin
) -> None:
    """Replace `old`. `results` maps each used output of it to what computes that now."""
    made = {value for node in nodes for value in node.results}
    # A new node writes straight into the old tensor, so its readers need not change.
    taken: dict[Value, Value] = {}
    for before, after in results.items():
        if after in made and after not in taken:
            taken[after] = before
    graph.remove(old)
    for node in nodes:
        if not taken.keys().isdisjoint(node.inputs + node.outputs):
            node.change(inputs=_swapped(node.inputs, taken), outputs=_swapped(node.outputs, taken))
        node.order, node.origin = graph.order_near(old), origin
        graph.add(node)
    for before, after in results.items():
        after = taken.get(after, after)
        if after is not before:
            kept = _merge(graph, before, after, old, origin)
            taken |= {key: kept for key, value in taken.items() if value is after} | {after: kept}
    remove_dead(graph, graph.producers(old))


def _merge(graph: Graph, before: Value, after: Value, old: Node, origin: Origin) -> Value:
    """Make the readers of `before` read `after`; return the tensor that then holds that."""
    if after.const is not None and (after not in graph.topology or graph.keeps_name(before)):
        graph.assign(before, const=after.const, dtype=after.dtype, shape=after.shape)
    elif not graph.keeps_name(before):
        redirect(graph, before, after)
    elif after.producer is not None and not graph.keeps_name(after):
        graph.assign(after.producer, outputs=_swapped(after.producer.outputs, {after: before}))
        redirect(graph, after, before)
        return before
    else:
        name, order = graph.fresh_name(before.name, "Identity"), graph.order_near(old)
        graph.add(Node("Identity", (after,), (before,), name=name, order=order, origin=origin))
    return after


def needs_identity(graph: Graph, before: Value, after: Value) -> bool:
    """Whether both names must stay, so that only a node can join them."""
    return after.const is None and graph.keeps_name(before) and graph.keeps_name(after)


def redirect(graph: Graph, before: Value, after: Value, readers: Iterable[Node] = ()) -> None:
    for reader in readers or graph.readers(before):
        graph.assign(reader, inputs=_swapped(reader.inputs, {before: after}))


def remove_dead(graph: Graph, suspects: Iterable[Node]) -> None:
    """Remove the suspects that nothing reads, and in turn what only they read."""
    stack = list(suspects)
    while stack:
        node = stack.pop()
        if node in graph and graph.is_dead(node):
            stack += graph.producers(node)
            graph.remove(node)


def set_input(graph: Graph, node: Node, index: int, value: Value) -> None:
    inputs = [*node.inputs, *[None] * (index + 1 - len(node.inputs))]
    inputs[index] = value
    graph.assign(node, inputs=tuple(inputs))


def set_constant(graph: Graph, node: Node, index: int, array: Array) -> Value:
    """The old constant may have other readers, and its name must not come to mean other values."""
    old = node.inputs[index] if index < len(node.inputs) else None
    name = graph.fresh_name(old.name if old else node.label, "scaled" if old else "bias")
    set_input(graph, node, index, value := Value.of(name, array))
    return value
