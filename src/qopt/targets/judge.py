"""Say of each node whether the target takes it.

A node is accepted if an @accept rule passes on it, alone or as part of a larger
pattern, and no @limit rule fails. A node whose limits cannot be told without a
fixed shape is neither accepted nor rejected.
"""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.dims import Undecided, show_shape
from qopt.graph.operands import form_of
from qopt.graph.quantized import leaves_graph, readers_past_pairs, under_pairs
from qopt.rulelang.frame import Frame
from qopt.rulelang.matcher import Match, Matcher
from qopt.rulelang.outcomes import FIXED_SHAPE, Declined, Reason
from qopt.rulelang.rule import Rule, RuleSet
from qopt.rulelang.values import WEIGHT_READS, Operator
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
        self._warnings = RuleSet((r for r in target.rules if r.kind == "warn"), judging=True)
        self._memo_key = f"verdict {target.folder} {target.sdk} {target.soc}"
        self._looked_around = False
        self._accepted: dict[Hashable, Verdict] = {}
        self._subgraphs: dict[Node, list[Operator]] | None = None

    def verdict(self, node: Node) -> Verdict:
        if self.target.on_host and any(v.name in self.target.on_host for v in node.results):
            return _ON_HOST
        verdict: Verdict | None = node.memo.get(self._memo_key)
        if verdict is None:
            verdict = self._by_itself(node)
        limited = verdict.rule is not None and verdict.rule.kind == "limit"
        if verdict.status != "accepted" and not limited:
            verdict = self._fused(node) or verdict
        if verdict.status != "rejected":
            for value in node.reads + node.results:
                if not value.is_fixed:
                    found = f"{value.name!r} is {show_shape(value.shape)}"
                    return Verdict("unknown", None, Reason(FIXED_SHAPE, found))
        return verdict

    def _by_itself(self, node: Node) -> Verdict:
        """Models repeat their layers, so a form that was accepted once is not judged again."""
        form = form_of(node), self.graph.opset
        verdict = self._accepted.get(form)
        if verdict is None:
            self._looked_around, reads = False, WEIGHT_READS.count
            verdict = self._within_limits(node) or self._alone(node)
            if self._looked_around:
                return verdict  # a memo would outlive changes to the neighbours
            if verdict.status == "accepted" and reads == WEIGHT_READS.count:
                self._accepted[form] = verdict
        node.memo[self._memo_key] = verdict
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
            for rule in self._warnings.rooted_at(node):
                for match in self._matcher.matches(rule.pattern, node):
                    if not match.miss and (met := self._outcome(rule, match)).status == "accepted":
                        found.setdefault(rule, {})[met.about or node] = None
        self._subgraphs = None
        return {rule: list(nodes) for rule, nodes in found.items()}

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
        finally:
            self._looked_around |= frame.looked_around or len(match.nodes[0].outputs) > 1
        if frame.undecided:
            return Verdict("unknown", rule, Reason(FIXED_SHAPE))
        if rule.kind == "warn" and isinstance(returned, Value):
            return Verdict("accepted", rule, about=under_pairs(returned).producer)
        return Verdict("accepted", rule)

    def _within_limits(self, node: Node) -> Verdict | None:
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
        return next((verdict for verdict, _ in self._matches_around(node)), None)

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
