"""One whole rewrite: load, edit, run the engine, verify, and start again without a wrong rule."""

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import Preprocessing, preprocessing_for
from qopt.errors import QoptError
from qopt.graph import tails
from qopt.graph.core import Graph
from qopt.graph.cost import macs
from qopt.graph.info import update_info
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import Source, open_model
from qopt.options import NO_PREPROCESSING, DataOptions, RewriteOptions
from qopt.reports import Change, DroppedRule, RewriteReport, RuleUse, VerifyReport
from qopt.rewriter.edits import cuts, parsers, retype
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.rewriter.edits.preprocessing import fold_preprocessing
from qopt.rewriter.edits.two_bytes import feed_as_two_bytes
from qopt.rewriter.engine import Engine
from qopt.rewriter.selection import Selection, available_rules, canonical_names, select
from qopt.rewriter.sweep import Runaway
from qopt.rewriter.verify.blame import step_at_fault
from qopt.rewriter.verify.reference import Bridge, Reference
from qopt.rewriter.verify.verifier import MOST_PROBED_ELEMENTS, Verifier, unverified
from qopt.rewriter.versions import check_wanted_opset, lower_ir_version
from qopt.rewriter.workspace import Step
from qopt.rulelang.library import user_rules
from qopt.sources import GivenModel
from qopt.targets.choice import remember_target
from qopt.targets.judge import Judge
from qopt.targets.survey import survey

_MOST_COLLECTED = 100_000  # more new objects than these are a large graph, and not garbage


@dataclass(frozen=True)
class Rewriting:
    graph: Graph
    tail: Graph | None  # what was cut off, for the host
    report: RewriteReport
    loss: str | None  # why the result cannot stand in for the given model


def rewrite_graph(
    given: GivenModel,
    options: RewriteOptions,
    pixels: DataOptions = NO_PREPROCESSING,
    data: Data | None = None,
    most_probed: int = MOST_PROBED_ELEMENTS,
) -> Rewriting:
    """Changes `given.graph` in place. The result is verified on `data`, or on random inputs."""
    with no_collections():
        return _Rewriter(given, options, pixels, data, most_probed).run()


@dataclass
class _Edited:
    """The graph after the user's edits, and what they left behind."""

    graph: Graph
    tail: Graph | None = None
    edits: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    bridges: dict[str, Bridge] = field(default_factory=dict)


class _Retry(Exception):
    def __init__(self, dropped: DroppedRule) -> None:
        self.dropped = dropped


class _Rewriter:
    def __init__(
        self,
        given: GivenModel,
        options: RewriteOptions,
        pixels: DataOptions,
        data: Data | None,
        most_probed: int,
    ) -> None:
        self._given, self._options, self._pixels = given, options, pixels
        self._data, self._most_probed, self.target = data, most_probed, given.target
        self._dataset: Dataset | None = None
        self._rules = available_rules(self.target, user_rules(options.rules))
        self._enable = canonical_names(options.enable, self._rules)
        remembered = [name for name in given.graph.info.disabled if name not in self._enable]
        self._switched_off = sorted({*canonical_names(options.disable, self._rules), *remembered})
        self._disable = list(self._switched_off)
        self._dropped: list[DroppedRule] = []
        for name in set(self._enable) & set(self._disable):
            raise QoptError(f"{name} is both enabled and disabled", "leave out one of the two")
        if "unshare" in self._enable and not options.unshare:
            raise QoptError("unshare needs the name of a node", "give it with --unshare NODE")
        if options.opset is not None:
            check_wanted_opset(options.opset, self.target)
        self._before = survey(Judge(given.graph, self.target))

    def run(self) -> Rewriting:
        given = self._given
        while True:
            try:
                return self._attempt(given.graph)
            except _Retry as retry:
                self._drop(retry.dropped)
            except Runaway as runaway:
                # A user's rule is the likelier newcomer to a cycle.
                own = [n for n in runaway.rules if n in self._rules and not self._rules[n].built_in]
                reason = f"it never comes to rest (rules in the cycle: {', '.join(runaway.rules)})"
                self._drop(DroppedRule(rule=(own or runaway.rules)[0], reason=reason))
            given.graph = load(open_model(given.model), given.shapes)
            gc.collect()  # the failed graph holds weights, and refers to itself

    def _drop(self, dropped: DroppedRule) -> None:
        if dropped.rule in self._disable:
            raise QoptError(f"{dropped.rule} failed: {dropped.reason}", "please report this")
        self._disable.append(dropped.rule)
        self._dropped.append(dropped)

    def _attempt(self, graph: Graph) -> Rewriting:
        options, target = self._options, self.target
        selection = select(target, self._rules, self._enable, self._disable)
        reference = (
            Reference(graph, lambda: open_model(self._given.model, runnable=True))
            if options.verify
            else None
        )
        edited = self._edit(graph, selection)
        graph, tail = edited.graph, edited.tail
        engine = Engine(graph, target, selection, rewinds=options.verify, opset=options.opset)
        engine.run(
            cuts.find_nodes(graph, options.unshare if "unshare" not in self._disable else ())
        )
        if options.opset not in (None, graph.opset):
            obstacle = engine.opset_obstacle or "the pass that changes it is disabled or has failed"
            raise QoptError(
                f"the model cannot be written in opset {options.opset}: {obstacle}",
                "choose another opset, or leave out --opset",
            )
        parsers.spell_out(engine.space)
        notes = self._notes(engine, selection)
        if "lower_opset" in selection.passes and (
            why := lower_ir_version(graph, target.top_ir_version)
        ):
            notes.append(f"the IR version stays {graph.header.ir_version}: {why}")
        remember_target(graph, target, self._given.request)
        update_info(graph.header, disabled=tuple(self._switched_off))
        steps = edited.steps + engine.space.history.steps()

        verification = unverified("verification was switched off")
        if reference is not None:
            verification = self._verify(engine, selection, reference, edited)
        graph.journal.clear()
        judge, tried = engine.space.judge, engine.legalizer.tried
        is_edited = bool(edited.edits)
        if options.cut_tail:
            whole = graph
            graph, tail = cuts.cut_tail(whole, target)
            edited.edits.append(_describe_tail(graph, tail))
            if tail is not None:
                judge = Judge(graph, target)
                by_label = {node.label: reasons for node, reasons in tried.items()}
                tried = {node: by_label.get(node.label, {}) for node in graph}
                if verification.ok:
                    of_whole = Reference(whole, lambda: Source(to_model(whole)))
                    _check_parts(Verifier(of_whole), [graph, tail])
        tails.pair(graph, tail)
        is_edited = is_edited or tail is not None
        unchecked = options.verify and not verification.ok and (is_edited or bool(steps))
        after = replace(survey(judge, tried), cut=needed_cut(graph, target))
        report = RewriteReport(
            ok=after.ok and not unchecked,
            before=self._before,
            after=after,
            edits=edited.edits,
            rules=_uses(steps),
            dropped=self._dropped,
            verification=verification,
            unverified_changes=unchecked,
            notes=notes,
        )
        return Rewriting(graph, tail, report, self._loss(is_edited, steps, unchecked))

    def _loss(self, is_edited: bool, steps: list[Step], unchecked: bool) -> str | None:
        fired = {self._rules[step.rule].kind for step in steps if step.rule in self._rules}
        losses = {
            "is cut or edited": is_edited,
            "has fixed sizes where the original's are free": self._given.is_pinned,
            "holds approximations": "approximate" in fired,
            "could not be verified": unchecked,
        }
        return next((loss for loss, applies in losses.items() if applies), None)

    def _edit(self, graph: Graph, selection: Selection) -> _Edited:
        options, edited = self._options, _Edited(graph)
        fed = list(graph.inputs)
        steps = preprocessing_for(fed, self._pixels)
        if options.start or options.end:
            # Shape computations reach across any cut until they are folded.
            engine = Engine(graph, self.target, selection)
            engine.fold()
            edited.steps = engine.space.history.steps()
            edited.graph, edited.tail = cuts.cut(graph, options.start, options.end)
            for role, given, values in (
                ("starts", options.start, edited.graph.inputs),
                ("ends", options.end, edited.graph.outputs),
            ):
                if given:
                    edited.edits.append(f"the model {role} at {', '.join(v.name for v in values)}")
        kept = {value.name for value in edited.graph.inputs}
        if options.fold_preprocessing and not steps.keys() & kept:
            raise QoptError("the model has no image input", "leave out --fold-preprocessing")
        own = {name: step for name, step in steps.items() if name in kept}
        edits, edited.bridges = self._edit_inputs(edited.graph, kept, own, options.two_bytes)
        edited.edits += edits
        if edited.tail is not None:
            # The host feeds both parts the same arrays.
            shared = [v.name for v in edited.tail.inputs if v.name in options.two_bytes]
            self._edit_inputs(edited.tail, kept, own, shared)
        if self._data is not None and self._dataset is None:
            raw = {
                value.name: value
                for value in edited.graph.inputs
                if value.name in options.two_bytes
                or (options.fold_preprocessing and value.name in steps)
            }
            fed = [raw.get(value.name, value) for value in fed]
            steps |= {name: Preprocessing(fit=steps[name].fit) for name in raw if name in steps}
            self._dataset = Dataset(self._data, fed, steps, optional=list(graph.defaults))
        return edited

    def _edit_inputs(
        self,
        graph: Graph,
        names: Collection[str],
        steps: Mapping[str, Preprocessing],
        two_bytes: Sequence[str],
    ) -> tuple[list[str], dict[str, Bridge]]:
        options, bridges = self._options, dict[str, Bridge]()
        edits = retype.to_float32(graph) if options.float32 else []
        if options.fold_preprocessing:
            folded, bridges = fold_preprocessing(graph, steps, options.nhwc, options.uint8)
            edits += folded
        if two_bytes:
            edits += feed_as_two_bytes(graph, two_bytes, bridges)
        if options.int32_inputs:
            edits += retype.to_int32_inputs(graph, names)
        graph.journal.clear()
        return edits, bridges

    def _verify(
        self, engine: Engine, selection: Selection, reference: Reference, edited: _Edited
    ) -> VerifyReport:
        approximations = [rule.name for rule in selection.forced if rule.kind == "approximate"]
        most = self._most_probed
        verifier = Verifier(reference, self._dataset, edited.bridges, approximations, most)
        report = verifier.verify(edited.graph)
        if report.status == "different":
            step = step_at_fault(engine.space, verifier)
            if step is None:
                raise _wrong(report)
            raise _Retry(
                DroppedRule(rule=step.rule, reason=f"at {step.node!r} {_describe(report)}")
            )
        if edited.tail is not None and report.ok:
            _check_parts(Verifier(reference, self._dataset, edited.bridges), [edited.tail])
        return report

    def _notes(self, engine: Engine, selection: Selection) -> list[str]:
        notes, options = list(engine.space.notes), self._options
        fired = {step.rule for step in engine.space.history.steps()}
        for name in (rule.name for rule in selection.forced if rule.name not in fired):
            why = engine.forced.declines.get(name, "found nothing to match")
            notes.append(f"{name} was enabled and did not fire: it {why}")
        if engine.opset_obstacle:
            notes.append(f"the opset stays {engine.space.graph.opset}: {engine.opset_obstacle}")
        if self._pixels.normalizes and not options.fold_preprocessing and self._data is None:
            notes.append(
                "--mean, --std and --swap-rb change the model only with --fold-preprocessing"
            )
        return notes


def _describe(report: VerifyReport) -> str:
    found = report.first_difference
    assert found is not None
    if not found.tensor:
        return f"it broke the model: {found.detail}"
    return f"it changed the results: {found.tensor!r} has {found.detail}"


def _wrong(report: VerifyReport) -> QoptError:
    return QoptError(
        f"nothing was written, because an edit went wrong: {_describe(report)}",
        "try again without the options that edit the model, and please report this",
    )


def _check_parts(verifier: Verifier, parts: Iterable[Graph]) -> None:
    for part in parts:
        if (report := verifier.verify(part)).status == "different":
            raise _wrong(report)


def _describe_tail(head: Graph, tail: Graph | None) -> str:
    if tail is None:
        return "no tail needed cutting"
    work = sum(map(macs, tail))
    share = work / max(work + sum(map(macs, head)), 1)
    return (
        f"the model ends at {', '.join(value.name for value in head.outputs)}; the tail has "
        f"{len(tail)} nodes and {share:.1%} of the multiply-accumulates"
    )


def _uses(steps: list[Step]) -> list[RuleUse]:
    changes: dict[str, list[Change]] = {}
    for step in steps:
        change = Change(node=step.node, before=list(step.before), after=list(step.after))
        changes.setdefault(step.rule, []).append(change)
    return [RuleUse(rule=rule, count=len(made), changes=made) for rule, made in changes.items()]


@contextmanager
def no_collections() -> Iterator[None]:
    """Each collection walks the whole graph and frees nothing, which makes time superlinear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MOST_COLLECTED and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()  # into the oldest generation, without a look at any of them
            gc.enable()
