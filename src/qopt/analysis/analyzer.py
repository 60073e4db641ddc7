"""Compare a quantized graph with its float original, from the inputs to the report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from qopt.analysis.api import analyze
from qopt.analysis.reports import AnalyzeReport
from qopt.data.preprocessing import Preprocessing
from qopt.graph.core import Array, Graph
from qopt.graph.save import to_model
from qopt.options import Progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.writer import write_qdq
from qopt.targets.target import Target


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
    inputs: Iterable[dict[str, Array]],
    target: Target | None,
    *,
    count: int | None = None,
    sensitivity: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    invocation: Invocation = Invocation(),
) -> AnalyzeReport:
    """`inputs` come one by one, ready for `quantized`; `count` is their number if it is known.

    `quantized` is as `qgraph.reader.read_qdq` or the quantizer gives it. Neither graph changes.
    """
    models = to_model(original), to_model(write_qdq(quantized))
    report = analyze(
        *models, data=inputs, sensitivity=sensitivity, threads=threads, progress=progress
    )
    return replace(report, model=invocation.model, quantized=invocation.quantized)
