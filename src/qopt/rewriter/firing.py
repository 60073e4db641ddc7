"""Fire one rule on one match, with the checks that no rule has to repeat."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node, Value
from qopt.graph.dims import Free, Undecided
from qopt.graph.origin import Origin
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import needed, needs_identity
from qopt.graph.traits import MOVES, WEIGHTED
from qopt.rewriter.blueprints import Site
from qopt.rewriter.requantize import keep_quantized
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.outcomes import FIXED_SHAPE, Declined, Reason, RuleError
from qopt.rulelang.rule import Rule
from qopt.rulelang.values import NEIGHBOUR_READS, show

_MOST_NEW_WEIGHTS = 1 << 23
_MOST_GROWTH = 16


def fire(space: Workspace, rule: Rule, site: Site) -> None:
    """Make the rule's step, or raise `Declined` with the graph as it was."""
    graph, root = space.graph, site.nodes[0]
    builder = Builder(graph, root.results[0].name)
    try:
        _refuse_empty(site)
        if graph.defaults and rule.built_in and rule.kind in ("legalize", "prefer"):
            _refuse_listed_weights(graph, site)
        # Rules over several nodes mostly work on weights, which costs more than this check.
        if len(site.nodes) > 1:
            _refuse_fused(space, site)
        returned = space.blueprints.evaluate(rule, site, builder)
        NEIGHBOUR_READS.count += 1  # in the checks below
        results = _results(rule, root, returned, builder)
        nodes = needed(builder.nodes, results.values())
        _refuse_circles(graph, rule, root, results, nodes)
        _refuse_bloat(site, nodes)
        leaving = _leaving(graph, rule, site, results, nodes)
        if len(site.nodes) == 1:
            _refuse_fused(space, site)
        if graph.has_pairs:
            nodes = keep_quantized(builder, leaving, results, nodes)
    except Undecided:
        raise Declined(Reason(FIXED_SHAPE)) from None
    except Unbuildable as problem:
        raise Declined(Reason(str(problem))) from None
    except RuleError as error:
        if not rule.built_in:
            raise
        # A slip of ours should cost the user this rule here, not the whole run.
        NEIGHBOUR_READS.count += 1  # each place gets its note
        space.note(f"{rule.name} failed on {root!r} and was skipped; please report: {error}")
        raise Declined(Reason("a fix to the rule", str(error))) from None
    finally:
        NEIGHBOUR_READS.count += builder.was_asked  # which takes names, and reads constants
    if rule.kind == "approximate" and not nodes:
        # Verification must be able to tell which tensors an approximation feeds.
        for reader in graph.consumers(root):
            was = reader.origin or Origin((), (reader.label,))
            graph.assign(reader, origin=Origin.merged(rule.name, [was]))
    space.replace(rule.name, site.nodes, results, nodes, leaving)


def _refuse_fused(space: Workspace, site: Site) -> None:
    for node in site.nodes:
        if space.judge.shields(node):
            NEIGHBOUR_READS.count += 1
            raise Declined(Reason("nodes that the target does not fuse", f"{node!r} is fused"))


def _refuse_empty(site: Site) -> None:
    # To Reshape a 0 means "copy", so shapes that a rule computes from these would be wrong.
    for node in site.nodes:
        for value in node.reads + node.results:
            if value.const is None and value.shape and 0 in value.shape:
                raise Declined(Reason("tensors with elements", show(value)))


def _refuse_listed_weights(graph: Graph, site: Site) -> None:
    """Rules would take such weights for computed ones, and make a MatMul of a plain Conv."""
    NEIGHBOUR_READS.count += 1
    for node in site.nodes:
        for value in node.reads[1:] if node.kind in WEIGHTED else ():
            while value.producer and value.producer.kind in MOVES | {"Cast"}:
                value = value.producer.reads[0]
            if value.is_input and value.name in graph.defaults:
                found = f"the weights {value.name!r} are also listed as an input"
                raise Declined(Reason("--enable freeze_defaults", found))


def _refuse_bloat(site: Site, nodes: list[Node]) -> None:
    def stored(group: Iterable[Node]) -> int:
        return sum(
            {v: v.const.size for n in group for v in n.reads if v.const is not None}.values()
        )

    size = stored(nodes)
    if size > _MOST_NEW_WEIGHTS and size > _MOST_GROWTH * stored(site.nodes):
        raise Declined(Reason("constants of a moderate size", f"{size:,} elements"))


def _results(rule: Rule, root: Node, returned: Any, builder: Builder) -> dict[Value, Value]:
    several = isinstance(returned, list) and any(isinstance(item, Value) for item in returned)
    given = returned if several else [returned]
    if returned is None or (several and len(given) != len(root.results)):
        problem = f"{rule.name} returned {show(returned)} for {root!r}"
        raise RuleError(rule.path, rule.line, problem, "return one tensor for each of its outputs")
    results = {}
    for before, after in zip(root.results, given, strict=False):
        if builder.graph.is_used(before):
            if isinstance(after, int | float | list | np.ndarray):
                try:
                    after = builder.constant(after, before.dtype)
                except (TypeError, ValueError):
                    problem = f"{rule.name} returned {show(after)}, which is no array of numbers"
                    raise RuleError(rule.path, rule.line, problem) from None
            if not isinstance(after, Value):
                raise RuleError(rule.path, rule.line, f"{rule.name} returned {show(after)}")
            _check_type(before, after)
            results[before] = after
    if any(map(builder.graph.is_used, root.results[len(given) :])):
        raise RuleError(rule.path, rule.line, f"{rule.name} must return a list for {root!r}")
    return results


def _refuse_circles(
    graph: Graph, rule: Rule, root: Node, results: dict[Value, Value], nodes: list[Node]
) -> None:
    """The root must be able to go, and not come back as it was."""
    if list(results) == list(results.values()):
        raise Declined(Reason("a result that differs from the match"))
    own = set(root.results)
    for node in nodes:
        if not own.isdisjoint(node.reads):
            problem = f"{rule.name} builds its result from the tensor that it replaces"
            raise RuleError(rule.path, rule.line, problem, "build it from the pattern's inputs")
    if not own.isdisjoint(results.values()):
        raise Declined(Reason("a result that does not rest on the node that it replaces"))
    if root.kind == "Identity" and any(needs_identity(graph, *pair) for pair in results.items()):
        raise Declined(Reason("a tensor whose name may go"))


def _check_type(before: Value, after: Value) -> None:
    """Catches every rewrite that a broadcast, a dropped axis or a type would make wrong."""
    fits = not before.dtype or before.dtype == after.dtype
    if fits and before.shape is not None and before.shape != after.shape:
        if after.shape is None:
            raise Undecided
        fits = len(before.shape) == len(after.shape)
        for old, new in zip(before.shape, after.shape, strict=False):
            if fits and old != new and Free in (type(old), type(new)):
                if not all(isinstance(dim, Free) for dim in (old, new)) or (old.name and new.name):  # type: ignore[union-attr]
                    raise Undecided
            elif old != new:
                fits = False
    if not fits:
        raise Declined(Reason(f"a result of {show(before)}", show(after)))


def _leaving(
    graph: Graph, rule: Rule, site: Site, results: dict[Value, Value], nodes: list[Node]
) -> list[Node]:
    """The matched nodes that go. One that others read too may only stay if the rule says so."""
    if len(site.nodes) == 1:
        return list(site.nodes)
    staying: set[Node] = set()

    def keep(values: list[Value]) -> None:
        for value in values:  # which grow, by what a node that stays reads
            if value.producer in site.nodes and value.producer not in staying:
                staying.add(value.producer)
                values += value.producer.reads

    keep([*results.values(), *[value for node in nodes for value in node.reads]])
    for node in site.nodes[1:]:
        for value in node.results if node not in staying else ():
            if value.is_output or any(r not in site.nodes for r in graph.readers(value)):
                if not rule.shared:
                    needs = "inner results that nothing else reads"
                    raise Declined(Reason(needs, f"{value.name!r} is used elsewhere"))
                keep([value])
    return [node for node in site.nodes if node not in staying]
