"""Say of each node whether the target takes it.

A node is accepted if an @accept rule passes on it, alone or as part of a larger
pattern, and no @limit rule fails. A node whose limits cannot be told without a
fixed shape is neither accepted nor rejected.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.dims import Undecided, show_shape
from qopt.graph.forms import Form, context_of, form_of
from qopt.graph.quantized import leaves_graph, readers_past_pairs, under_pairs
from qopt.graph.schemas import operator_names
from qopt.rulelang.frame import Frame
from qopt.rulelang.matcher import Match, Matcher
from qopt.rulelang.outcomes import FIXED_SHAPE, Declined, Reason
from qopt.rulelang.rule import Rule, RuleSet
from qopt.rulelang.values import ANY, NEIGHBOUR_READS, Operator, reads_beyond_forms
from qopt.targets.heads import host_part
from qopt.targets.target import Target


class Verdict(NamedTuple):
    status: Literal["accepted", "rejected", "unknown"]
    rule: Rule | None = None
    why: Reason | Declined | None = None
    about: Node | None = None  # the producer of the tensor that a @warn rule returns

    @property
    def reason(self) -> Reason | None:
        return self.why.reason if isinstance(self.why, Declined) else self.why


_NO_RULE = Verdict("rejected", None, Reason("an operator that the target supports"))
_ON_HOST = Verdict("rejected", None, Reason("no place among the nodes that are left to the host"))


class Judge:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target
        self._chip = target.chip
        self._matcher = Matcher(graph, judging=True)
        accepts = [rule for rule in target.rules if rule.kind == "accept"]
        self._single = RuleSet((rule for rule in accepts if not rule.spans_nodes), judging=True)
        self._patterns = RuleSet((rule for rule in accepts if rule.spans_nodes), judging=True)
        self._limits = RuleSet((r for r in target.rules if r.kind == "limit"), judging=True)
        chip = f"{target.folder} {target.sdk} {target.soc}"
        self._memo_key = f"verdict {chip}"
        warnings = (rule for rule in target.rules if rule.kind == "warn")
        self._warnings = RuleSet(warnings, judging=True, name=f"warnings {chip}")
        self._subgraphs: dict[Node, list[Operator]] | None = None

    def verdict(self, node: Node) -> Verdict:
        if self.target.on_host and any(v.name in self.target.on_host for v in node.results):
            return _ON_HOST
        form = form_of(self.graph, node)
        verdict: Verdict = (
            form.memo.get(self._memo_key)
            or node.memo.get(self._memo_key)
            or self._by_itself(node, form)
        )
        if verdict.status != "accepted" and not (verdict.rule and verdict.rule.kind == "limit"):
            verdict = self._fused(node) or verdict
        if verdict.status != "rejected" and not form.is_fixed:
            value = next(value for value in node.reads + node.results if not value.is_fixed)
            found = f"{value.name!r} is {show_shape(value.shape)}"
            return Verdict("unknown", None, Reason(FIXED_SHAPE, found))
        return verdict

    def _by_itself(self, node: Node, form: Form) -> Verdict:
        """The verdict is kept for all nodes of this form, or for this node, as far as it holds."""
        reads, looks = reads_beyond_forms(), NEIGHBOUR_READS.count
        verdict = self._within_limits(node) or self._alone(node)
        if looks != NEIGHBOUR_READS.count:
            return verdict  # a memo would outlive changes to the neighbours
        node.memo[self._memo_key] = verdict
        if reads == reads_beyond_forms():
            worded = verdict._replace(why=verdict.reason)  # the words may read more than the test
            if reads == reads_beyond_forms():
                form.memo[self._memo_key] = worded
        return verdict

    def rejects(self, node: Node) -> bool:
        """Whether the node needs rewriting. One that a @cut rule leaves to the host does not."""
        rejected = self.verdict(node).status == "rejected"
        return rejected and not any(value.name in self._for_host for value in node.results)

    @cached_property
    def _for_host(self) -> set[str]:
        # By name, which a rewritten node's results keep.
        return {v.name for node in host_part(self.graph, self.target) for v in node.results}

    def shields(self, node: Node) -> bool:
        """Whether the node is part of a pattern that the target takes as a whole."""
        return self._fused(node) is not None

    def warnings(self, subgraphs: list[list[Node]]) -> dict[Rule, list[Node]]:
        self._subgraphs, found = {}, dict[Rule, dict[Node, None]]()
        for group in subgraphs:
            layers = [node for node in group if node.kind not in (QUANTIZE, DEQUANTIZE)]
            operators = [Operator(frozenset([node.kind])) for node in layers]
            self._subgraphs.update(dict.fromkeys(group, operators))
        for node in self.graph.ordered():
            for rule in self._warnings.open_at(self.graph, node):
                for about in self._warned_of(rule, node):
                    found.setdefault(rule, {})[about] = None
        self._subgraphs = None
        return {rule: list(nodes) for rule, nodes in found.items()}

    def _warned_of(self, rule: Rule, node: Node) -> list[Node]:
        """The nodes that the rule warns of, for its matches at this root."""
        graph, reads, key = self.graph, reads_beyond_forms(), (self._memo_key, rule)
        memo = context_of(graph, node).memo if rule.fits_a_context(graph) else {}
        if key in memo:
            return [node]
        matches = (match for match in self._matcher.matches(rule.pattern, node) if not match.miss)
        outcomes = (self._outcome(rule, match) for match in matches)
        nodes = [met.about or node for met in outcomes if met.status == "accepted"]
        if reads == reads_beyond_forms():
            if not nodes:
                self._warnings.dismiss(graph, node, rule)
            elif set(nodes) == {node}:
                memo[key] = True
        return nodes

    def fires(self, rule: Rule, node: Node) -> bool:
        """Whether the rule does its job at this root: it accepts, warns, cuts or rejects."""
        if rule.kind == "cut":
            cutting = host_part(self.graph, self.target).get(node)
            return cutting is not None and cutting.name == rule.name
        wanted = "rejected" if rule.kind == "limit" else "accepted"
        return any(
            not match.miss
            and self._outcome(rule, match).status == wanted
            and (rule.kind != "accept" or rule.shared or self._is_closed(match))
            for match in self._matcher.matches(rule.pattern, node)
        )

    def _outcome(self, rule: Rule, match: Match) -> Verdict:
        frame = Frame(self.graph, self._chip, subgraphs=self._subgraphs, matched=match.nodes)
        returned = None
        try:
            returned = rule.evaluate(match, frame)
        except Declined as declined:
            return Verdict("rejected", rule, declined.with_traceback(None))
        except Undecided:
            frame.undecided = True
        if frame.undecided:
            return Verdict("unknown", rule, Reason(FIXED_SHAPE))
        if rule.kind == "warn" and isinstance(returned, Value):
            return Verdict("accepted", rule, about=under_pairs(returned).producer)
        return Verdict("accepted", rule)

    @cached_property
    def _limited_in_context(self) -> set[str]:
        """The operators at which a @limit rule of several nodes ends."""
        spanning = [rule for rule in self._limits.rules if rule.spans_nodes]
        kinds = {kind for rule in spanning for call, _ in rule.pattern.tops for kind in call.ops}
        return kinds | operator_names() if ANY in kinds else kinds

    def _within_limits(self, node: Node) -> Verdict | None:
        if node.kind in self._limited_in_context:
            NEIGHBOUR_READS.count += 1
        for rule in self._limits.rooted_at(node):
            for match in self._matcher.matches(rule.pattern, node):
                if not match.miss and (outcome := self._outcome(rule, match)).status == "rejected":
                    return outcome
        return None

    def _alone(self, node: Node) -> Verdict:
        best = _NO_RULE
        for rule in self._single.rooted_at(node):
            for match in self._matcher.matches(rule.pattern, node):
                outcome = self._outcome(rule, match)
                if outcome.status == "accepted":
                    return outcome
                if best is _NO_RULE or outcome.status == "unknown":
                    best = outcome
        return best

    def pattern_around(self, node: Node) -> tuple[str, list[Node]] | None:
        """The rule and the nodes of a pattern that becomes one layer, with this node in it."""
        found = ((verdict.rule, match) for verdict, match in self._matches_around(node))
        return next(((r.name, list(m.nodes)) for r, m in found if r and not r.shared), None)

    def _fused(self, node: Node) -> Verdict | None:
        if self._patterns.may_include(node.kind):
            for verdict, _ in self._matches_around(node):
                return verdict
        return None

    def _matches_around(self, node: Node) -> Iterator[tuple[Verdict, Match]]:
        for rule, root in self._patterns.around(self.graph, node):
            for match in self._matcher.matches(rule.pattern, root):
                if node not in match.nodes or match.miss:
                    continue
                if any(v.name in self.target.on_host for n in match.nodes for v in n.results):
                    continue
                if rule.shared or self._is_closed(match):
                    outcome = self._outcome(rule, match)
                    if outcome.status != "rejected":
                        yield outcome, match

    def _is_closed(self, match: Match) -> bool:
        """A fused layer has one result, so nothing outside may read its inner tensors."""
        return not any(
            leaves_graph(self.graph, value)
            or any(reader not in match.nodes for reader in readers_past_pairs(self.graph, value))
            for node in match.nodes[1:]
            for value in node.results
        )
