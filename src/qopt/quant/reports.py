"""What `quantize` answers."""

from dataclasses import dataclass

from qopt.reports import CheckReport, RewriteReport, _Report


@dataclass(frozen=True, kw_only=True)
class OutputQuality:
    output: str
    part: str  # the output's name, or that of a tensor which was concatenated into it
    sqnr_db: float | None
    equal_share: float | None  # of the elements, for an output that is not float
    after_selection: bool  # it follows a TopK or NMS, whose order any small error can change
    problem: str | None  # "noise", "constant" or "not_finite"


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """How much of the float model's score the quantized one keeps."""

    task: str
    model: str  # completes "The model is ..."
    assumptions: list[str]
    # "labels", the user's "metric", an "estimate" from the float model's answers, or for an
    # unknown task the "similarity" of the worst channel.
    basis: str
    kept: float  # a share, as are `goal` and the 95% `interval`
    goal: float | None = None
    interval: tuple[float, float] | None = None
    metric: str | None = None
    before: float | None = None  # with labels in percent, or else as the user's metric gives it
    after: float | None = None


@dataclass(frozen=True, kw_only=True)
class DataWarning:
    kind: str  # "few", "constant", "scale", "not_finite" or "trial"
    message: str


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    mac_share: float
    tensor_share: float
    sqnr_db: float | None  # of the worst output
    kept: float | None  # of the score, on the inputs of the search


@dataclass(frozen=True, kw_only=True)
class Widening:
    """What is in 16 bits."""

    tensors: list[str]  # asked for or chosen, the most useful first
    neighbours: list[str]  # widened with those, since the chip cannot change width between them
    mac_share: float
    tensor_share: float
    changes: int  # layers whose inputs and results differ in width
    curve: list[CurvePoint]


@dataclass(frozen=True, kw_only=True)
class QuantizeReport(_Report):
    ok: bool  # every output is usable, the score is kept, and any `min_sqnr` was reached
    effort: str
    method: str
    inputs: int
    trial: list[str]  # the inputs that had a range in place of data
    tensors: int
    layers: int
    equalized: int  # tensors whose channels were rescaled
    gates: int  # activations, such as SiLU, that got a multiplication to let the factors pass
    refitted: int  # layers whose weights were rounded to suit the data
    wide: Widening
    float16: list[str]
    float_nodes: list[str]  # decoding that the chip would take, and that is left to the host
    score: TaskScore | None  # None without data
    outputs: list[OutputQuality]
    arithmetic: str  # the profile in which they were measured
    problems: list[str]  # why it is not `ok`
    checked_against: str
    expected_bytes: int
    warnings: list[DataWarning]
    notes: list[str]
    rewrite: RewriteReport | None  # None for a model that was already rewritten for this target
    check: CheckReport
