"""Compare a quantized graph with its float original, from the inputs to the report."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from qopt.analysis import fixes
from qopt.analysis.advice import Advisor, Judging
from qopt.analysis.costs import Analysis
from qopt.analysis.findings import FindingWriter
from qopt.analysis.fixes import Fix
from qopt.analysis.original import check_is_float
from qopt.analysis.outputs import cost_of
from qopt.analysis.reports import AnalyzeReport
from qopt.analysis.runnable import approximation, default_threads
from qopt.analysis.survey import ErrorStatistics
from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.protos import FLOATS
from qopt.graph.traits import FLOAT
from qopt.options import Progress, no_progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.reports import TargetChoice
from qopt.rewriter.rewriting import no_collections
from qopt.sim.profiles import Arithmetic, arithmetic_of
from qopt.sim.simulator import GraphSimulator, check_threads
from qopt.targets.target import Target
from qopt.tasks.sqnr import decibels


@dataclass(frozen=True)
class Invocation:
    """What the user gave, for the report and for the commands that its fixes print."""

    model: str | None = None
    quantized: str | None = None
    target: str | None = None  # as it was spelled; by default the target's name
    preprocessing: Mapping[str, Preprocessing] = field(default_factory=dict)


def analyze_graphs(
    original: Graph,
    quantized: QuantizedGraph,
    dataset: Dataset,
    target: Target | None,
    judging: Judging,
    *,
    arithmetic: Arithmetic | None = None,
    at_16_bits: QuantizedGraph | None = None,
    sensitivity: int | None = None,
    threads: int | None = None,
    progress: Progress = no_progress,
    invocation: Invocation = Invocation(),
) -> AnalyzeReport:
    """`dataset` holds the inputs that go through every layer, ready for `quantized`.

    `quantized` is as `qgraph.reader.read_qdq` or the quantizer gives it. Neither graph changes.
    """
    threads = default_threads() if threads is None else threads
    check_options(original, sensitivity, threads)
    chosen = arithmetic or arithmetic_of(target)
    if (first := next(iter(dataset), None)) is None:
        raise QoptError("the data hold no inputs", "give at least one")

    def started(graph: QuantizedGraph) -> ErrorStatistics:
        simulator = GraphSimulator(_without_port_casts(graph), chosen, threads)
        return ErrorStatistics(original, simulator, first)

    with np.errstate(all="ignore"):
        with no_collections():
            survey, wide = started(quantized), started(at_16_bits) if at_16_bits else None
            advisor = Advisor(survey, quantized, first, judging, int(threads), progress)
        analysis = Analysis(survey, wide, int(threads), progress)
        feeds = map(partial(_checked, first), dataset)
        analysis.run(feeds, dataset.count, sensitivity)
        advisor.score(wide)
        analysis.rank(target.scheme.most_multiplier if target else 0, advisor.is_lost)
    probed = len(analysis.sensitivity.feeds)
    commands = _commands(survey, quantized, target, judging, invocation)
    writer = FindingWriter(
        survey,
        analysis.costs,
        bool(probed),
        commands,
        advisor.is_kept,
        advisor.is_lost,
        advisor.search,
    )
    is_16_bit = {params.bits for params in survey.runner.held.values()} == {16}
    in_16_bits = wide or (survey if is_16_bit else None)
    proposals = writer.findings(analysis.cases, None if advisor.kept_at_16_bits else in_16_bits)
    advice = advisor.advise(proposals, target, commands, _pinned(survey))
    at_16 = {(output.output, output.name): output for output in (wide.outputs if wide else ())}
    with no_collections():
        tensors = analysis.tensors()
    return AnalyzeReport(
        ok=not advice.findings,
        model=invocation.model,
        quantized=invocation.quantized,
        quantized_here=at_16_bits is not None,
        target=_choice(target) if target else None,
        arithmetic=chosen.kind.name,
        exact_with=chosen.kind.exact_with,
        inputs=survey.inputs,
        sensitivity_inputs=probed,
        sqnr_db=decibels(cost_of(survey.errors)) if any(e.signal for e in survey.errors) else None,
        outputs=[o.figures(at_16.get((o.output, o.name))) for o in survey.outputs],
        tensors=tensors,
        notes=[*survey.original.notes, *_caveats(chosen, survey, target), *advisor.notes],
        **advice._asdict(),
    )


def _commands(
    survey: ErrorStatistics,
    quantized: QuantizedGraph,
    target: Target | None,
    judging: Judging,
    invocation: Invocation,
) -> Callable[[Fix], list[str]]:
    # FLOAT is no model to start from if that would undo a cut, or folded preprocessing.
    edited = survey.original.was_edited
    shapes = (f"{name}={','.join(map(str, shape))}" for name, shape in _pinned(survey).items())
    pinned = [] if edited else fixes.flags({"shape": list(shapes)})
    return partial(
        Fix.shell_lines,
        model=None if edited else invocation.model,
        target=_options(invocation.target, target) + pinned,
        feeding=fixes.feeding_options(invocation.preprocessing) + fixes.head_options(judging.task),
        earlier=fixes.earlier_options(quantized),
    )


def check_options(original: Graph, sensitivity: int | None, threads: int | None) -> None:
    check_threads(1 if threads is None else threads)
    if not (
        sensitivity is None or (isinstance(sensitivity, int | np.integer) and sensitivity >= 0)
    ):
        raise QoptError(f"--sensitivity cannot be {sensitivity!r}", "give 0 or more")
    check_is_float(original)


def _checked(first: Feed, feed: Feed) -> Feed:
    """A copy, since it is held while the user's loader may fill the same arrays again."""
    for name, array in feed.items():
        if array.shape != first[name].shape:
            raise QoptError(
                f"the data for {name!r} have the shapes {list(first[name].shape)} and "
                f"{list(array.shape)}, and are analyzed at one",
                "give arrays of one shape, or pin the size of images with --shape",
            )
    return {name: array.copy() for name, array in feed.items()}


def _without_port_casts(given: QuantizedGraph) -> QuantizedGraph:
    """A float16 model is quantized in float32, between Casts that are no layers of the chip."""
    quantized = given.copy()
    for node in (node for node in quantized.graph.ordered() if node.kind == "Cast"):
        (source,), (result,) = node.reads, node.results
        port, inner = (source, result) if source.is_input else (result, source)
        alone = source.is_input and quantized.graph.readers(source) == [node]
        is_plain_port = port.dtype in FLOATS and port not in quantized.params
        if is_plain_port and inner.dtype == FLOAT and (alone or port.is_output):
            port.dtype = FLOAT
            quantized.bypass(node, source)
    return quantized


def _caveats(
    arithmetic: Arithmetic, survey: ErrorStatistics, chosen: Target | None
) -> Iterator[str]:
    yield from filter(None, [approximation(arithmetic, chosen)])
    for output in survey.outputs:
        if output.error and not output.error.signal:
            yield f"the float model's {output.name!r} is 0 on all these inputs, and untested"
    network, forms = survey.runner.network, survey.runner.forms
    on_chip = (parts for parts in network.fused.values() if forms[parts[-1]] == "float")
    if floats := [parts[-1] for parts in on_chip]:
        kinds = ", ".join(dict.fromkeys(layer.ops[0] for layer in floats))
        yield f"{len(floats)} of the layers ran in float32, and a chip may lose more there: {kinds}"


def _choice(target: Target) -> TargetChoice:
    return TargetChoice(
        name=target.name,
        sdk=target.sdk,
        soc=target.soc,
        assumed=list(target.assumed),
        basis=target.basis,
    )


def _pinned(survey: ErrorStatistics) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs that the float model leaves free."""
    values, inputs = survey.original.values, survey.runner.inputs
    return {t.name: t.shape for t in inputs if t.name in values and not values[t.name].is_fixed}


def _options(name: str | None, chosen: Target | None) -> list[str]:
    if chosen is None:
        return ["--target", "TARGET"]
    words = ["--target", name or chosen.name]
    for option, value in (("sdk", chosen.patch or chosen.sdk), ("soc", chosen.soc)):
        words += [f"--{option}", value] if value and option not in chosen.assumed else []
    return words
