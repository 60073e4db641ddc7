"""What `evaluate`, `analyze` and `traces` answer. Their pages in docs/ explain each field."""

from dataclasses import dataclass, field
from typing import ClassVar

from qopt.reports import PageReport, TargetChoice


@dataclass(frozen=True, kw_only=True)
class Figure:
    """In percent, with its 95% interval."""

    metric: str
    value: float
    low: float
    high: float
    higher_is_better: bool = True

    def __str__(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


@dataclass(frozen=True, kw_only=True)
class Recognized:
    task: str
    family: str
    description: str  # completes "The model is ..."
    assumptions: list[str]


@dataclass(frozen=True, kw_only=True)
class DifferingInput:
    input: int  # its place in the data, from 0; of its batch, if the model's batch is larger
    file: str | None
    difference: float  # from 0 to 1
    answers: list[str]  # of each model, in a few words


@dataclass(frozen=True, kw_only=True)
class EvaluatedModel:
    path: str | None
    score: float  # the first of `scores`
    scores: list[Figure]
    kept: Figure | None  # of the first model's score; None for that model, or without labels
    estimated_kept: float | None  # without labels: the share of the real score, in percent
    computed_in: str
    own_decoding_score: float | None  # of a folder whose vendor decodes otherwise than the model
    int8_share: float | None  # of the multiply-accumulates; None if it was not simulated
    int16_share: float | None
    head: Recognized
    preprocessing: list[str]  # as flags


@dataclass(frozen=True, kw_only=True)
class EvaluateReport(PageReport):
    page: ClassVar[str] = "evaluate"

    ok: bool  # every model keeps the share that was asked for, if any was
    task: str
    metric: str
    labelled: bool  # if not, the scores are agreement with the first model
    inputs: int
    keep: float | None
    models: list[EvaluatedModel]
    differences: list[DifferingInput]
    notes: list[str]
    pictures: list[list[bytes]] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    tensor: str | None  # its name in the float model; None for what concerns no one tensor
    layer: str | None  # its row in the report, which differs if a rewrite made the tensor
    severity: str = "error"  # for a large share of the loss, or a broken model; else "warning"
    message: str
    evidence: list[str]
    cure: str
    command: str | None = None  # the fix for a shell; the caller fills in IN, OUT and DATA
    options: list[str] = field(default_factory=list)  # the fix's own options in that command
    gain_db: float | None = None  # what the outputs gain without it
    share: float | None = None  # of the noise at the outputs
    tried: bool = False  # whether `cure` comes from a trial; if not, a command is only an idea
    fix: int | None = None  # the number of `cure` among the report's fixes, from 1


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Scores and shares of them are in percent."""

    ok: bool  # `kept` reaches `goal`
    head: Recognized
    # "labels", the user's "metric", an "estimate" from the float model's answers, or for an
    # unknown task the "similarity" of the worst channel.
    basis: str
    metric: str | None  # of `before` and `after`; without labels it is agreement
    before: float | None
    after: float | None
    kept: float
    kept_interval: list[float] | None
    goal: float
    int8_share: float  # of the multiply-accumulates, from 0 to 1
    int16_share: float
    checked_against: str
    next_step: str = ""


@dataclass(frozen=True, kw_only=True)
class TriedFix:
    text: str
    commands: list[str]  # for a shell; the caller fills in the words in capitals
    options: list[str]  # the fix's own, in the first of them
    kept: float  # in percent of the float model's score
    gain: float  # in points of that
    score: Figure | None  # with labels
    int16_share: float  # of the multiply-accumulates


@dataclass(frozen=True, kw_only=True)
class CostPoint:
    int16_share: float
    kept: float
    label: str | None  # None for a step of the quantizer's search


@dataclass(frozen=True, kw_only=True)
class Effect:
    """Of one source of error on the outputs."""

    alone_db: float  # their SQNR if it were the only one
    share: float  # of the noise of all sources
    estimated: bool  # whether over a tenth of those two comes from gradients, and not from runs
    gain_db: float  # if it were exact
    measured: bool  # whether `gain_db` is from a run without it, or from `share`


@dataclass(frozen=True, kw_only=True)
class Histogram:
    low: float
    high: float
    counts: list[int]


@dataclass(frozen=True, kw_only=True)
class TensorFigures:
    name: str
    matched: bool  # whether the float model has it
    ops: list[str]
    shape: list[int]
    dtype: str
    scale: float | None
    zero_point: int | None
    range: list[float] | None  # that its codes cover
    seen: list[float]  # the least and the greatest exact value
    sqnr_db: float
    cosine: float
    local_sqnr_db: float
    local_cosine: float
    weights_sqnr_db: float | None
    wide_sqnr_db: float | None
    clipped: float
    levels: int | None
    channel_spread: float | None
    sensitivity: Effect | None
    weights_sensitivity: Effect | None
    notes: list[str]
    histogram: Histogram
    points: list[list[float]]  # exact and integer values


@dataclass(frozen=True, kw_only=True)
class Agreement:
    axes: list[int]
    share: float
    wide_share: float | None


@dataclass(frozen=True, kw_only=True)
class OutputFigures:
    output: str
    part: str  # the name of the tensor that was concatenated, or of the whole output
    sqnr_db: float | None
    cosine: float | None
    argmax: list[Agreement]
    equal: float | None  # of labels, and of results whose shape depends on the data
    wide_sqnr_db: float | None


@dataclass(frozen=True, kw_only=True)
class AnalyzeReport(PageReport):
    page: ClassVar[str] = "analyze"

    ok: bool  # there is no finding
    model: str | None
    quantized: str | None
    quantized_here: bool
    target: TargetChoice | None
    arithmetic: str
    exact_with: str
    inputs: int
    sensitivity_inputs: int
    sqnr_db: float | None  # of all outputs' parts together, each on its own scale
    verdict: Verdict | None  # None if the score could not be measured; a note then says why
    fixes: list[TriedFix]  # those that helped, the best first
    fixes_tried: int
    curve: list[CostPoint]
    differences: list[DifferingInput]
    findings: list[Finding]
    outputs: list[OutputFigures]
    tensors: list[TensorFigures]
    notes: list[str]
    pictures: list[list[bytes]] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class TracedLayer:
    name: str  # the ONNX tensor's, or else made of the data id
    id_a: int | None
    id_b: int | None
    shape: list[int]
    # "identical", "close", "departs", "missing" from one, "truncated", or of another "size"
    status: str
    compared: str | None = None  # "values", "codes", or codes "fitted" to an unknown scale
    sqnr_db: float | None = None
    cosine: float | None = None
    max_abs: float | None = None
    differing: float | None = None  # the share of the values that are not equal
    histogram: Histogram | None = None  # of A
    points: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TracesReport(PageReport):
    page: ClassVar[str] = "traces"

    ok: bool  # no layer departs, and neither run stopped
    a: str
    b: str
    min_sqnr: float | None  # None where the two are held to be identical
    findings: list[Finding]
    layers: list[TracedLayer]
    notes: list[str]
