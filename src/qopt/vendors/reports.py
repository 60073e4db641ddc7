"""What `export`, `finish`, `confirm` and `check_alls` answer."""

from dataclasses import dataclass, field

from qopt.reports import CheckReport, SpeedEstimate, _Report

ERROR, WARNING, NOTE = "error", "warning", "note"


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """The folder's float models, run one after the other, against the model that was given."""

    sqnr_db: float | None  # of the worst output; None where all are identical
    checked_against: str


@dataclass(frozen=True, kw_only=True)
class ExportReport(_Report):
    ok: bool  # it is `verified`, and the target takes every node but those that were denied
    folder: str
    files: list[str]  # within the folder; a folder of calibration files stands for them all
    form: str  # how the model is handed over, in words
    head: str  # what the model was taken for, in words
    calibration_inputs: int
    renamed: dict[str, str]  # tensors, old name to new
    commands: list[str]  # to run next, in the folder
    agreement: Agreement | None
    verified: bool  # the agreement is good, or could not be measured and was not required
    check: CheckReport
    speed: SpeedEstimate | None  # None if the NPU has nothing to do
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class FinishReport(_Report):
    ok: bool  # nothing is left to warn of
    files: list[str]
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class ScriptFinding:
    rule: str
    line: int  # 0 for the script as a whole
    severity: str
    message: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class ScriptReport(_Report):
    ok: bool  # there are only notes
    commands: int
    findings: list[ScriptFinding]
    checked_against: str


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    kind: str  # see docs/confirm.md
    severity: str = ERROR
    message: str
    nodes: list[str] = field(default_factory=list)
    reason: str = ""  # in the words of the vendor's tool, if it gave any
    remedy: str


@dataclass(frozen=True, kw_only=True)
class ComparedTensor:
    """Both figures are against the float model."""

    name: str
    sqnr_db: float
    foreseen_db: float | None  # None if qopt did not quantize the model
    departs: bool


@dataclass(frozen=True, kw_only=True)
class ComparedScore:
    """The agreement with the float model's answers, in percent."""

    metric: str
    score: float
    interval: list[float]
    foreseen: float


@dataclass(frozen=True, kw_only=True)
class ComparedTime:
    """In milliseconds for one input."""

    measured: float | None
    estimated: float | None  # by the vendor's compiler
    foreseen: list[float] | None


@dataclass(frozen=True, kw_only=True)
class ConfirmReport(_Report):
    ok: bool  # no disagreement is an error
    source: str  # what gave the results
    inputs: int
    on_calibration_data: bool
    arithmetic: str | None  # in which the numbers were foreseen
    agreements: list[str]
    disagreements: list[Disagreement]
    outputs: list[ComparedTensor]
    score: ComparedScore | None
    layers: list[ComparedTensor]
    time: ComparedTime
    notes: list[str]
