"""What the public calls answer. `to_dict` gives the object that `--json` prints."""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

REPORT_VERSION = 1


def _without_pictures(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """They are the user's own photos, and belong only on a page."""
    return {name: value for name, value in items if name != "pictures"}


@dataclass(frozen=True, kw_only=True)
class _Report:
    def to_dict(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **asdict(self, dict_factory=_without_pictures)}

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from qopt.pages import outline

        return outline(type(self).__name__, self.to_dict())


@dataclass(frozen=True, kw_only=True)
class PageReport(_Report):
    page: ClassVar[str]

    def to_html(self) -> str:
        """One page that needs no other file. Save it as UTF-8."""
        from qopt.pages import render  # Jinja2 loads only for a page

        return render(self.page, self.to_dict(), getattr(self, "pictures", []))

    def _repr_html_(self) -> str:
        from qopt.pages import framed

        return framed(self.to_html())


@dataclass(frozen=True, kw_only=True)
class TargetChoice:
    name: str
    sdk: str
    soc: str
    assumed: list[str]  # which of "sdk" and "soc" the caller left open
    basis: str  # what the verdicts rest on


@dataclass(frozen=True, kw_only=True)
class Attempt:
    rule: str
    needs: str
    found: str


@dataclass(frozen=True, kw_only=True)
class CpuNode:
    name: str
    op: str
    status: str  # "rejected", or "unknown" for want of a fixed shape or of evidence; "cut" off
    rule: str | None  # the target's rule that rejects it
    needs: str
    found: str
    tried: list[Attempt]  # by `rewrite`
    evidence: str = ""  # how well the verdict is known, where the target says so


@dataclass(frozen=True, kw_only=True)
class Risk:
    rule: str
    message: str
    remedy: str
    nodes: list[str]
    evidence: str = ""
    script: list[str] = field(default_factory=list)  # lines for the vendor's tool


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The part of the model that a chip without a CPU fallback runs."""

    start_nodes: list[str]  # empty where it starts at the model's inputs
    end_nodes: list[str]  # empty where no part is left
    host_nodes: int
    host_share: float  # of the multiply-accumulates
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class CompilerVerdict:
    ok: bool  # it takes every node
    checked_against: str
    refused: list[str]
    disputed: list[str]  # nodes on which it and the target's rules differ
    error: str | None  # why it gave up on the whole model


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Nodes that run one after the other, and in one place."""

    subgraph: int | None  # None on the CPU
    nodes: int
    macs: int
    first: str
    ops: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class CheckReport(PageReport):
    page: ClassVar[str] = "check"

    ok: bool
    target: TargetChoice
    opset: int
    ir_version: int
    nodes: int
    npu_nodes: int
    subgraphs: int
    macs: int
    npu_macs: int
    npu_share: float  # of the multiply-accumulates; of the nodes where there are none
    cpu_nodes: list[CpuNode]
    free_inputs: dict[str, list[int | str]]  # the inputs that `shapes` should pin
    obstacles: list[str]  # why the SDK cannot read the model at all
    warnings: list[Risk]
    evidence: dict[str, int] = field(default_factory=dict)  # NPU nodes by how well that is known
    cut: Cut | None = None
    compiler: CompilerVerdict | None = None
    stretches: list[Stretch] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LayerSpeed:
    name: str  # of its first node
    kind: str
    activation_bits: int
    weight_bits: int
    share: float  # of the time that all layers take
    milliseconds: list[float] | None


@dataclass(frozen=True, kw_only=True)
class SpeedEstimate:
    """The NPU's time for one frame. Each time is a range: its low and its high end."""

    milliseconds: list[float] | None  # None if `why_no_time` says why
    milliseconds_at_8_bits: list[float] | None
    relative_cost: float  # the time as a multiple of the same model's in 8 bits
    why_no_time: str
    basis: str  # what the target's constants were fitted to
    layers: list[LayerSpeed]


@dataclass(frozen=True, kw_only=True)
class Difference:
    tensor: str
    error: float | None  # the largest, as a share of its channel's scale; None if beyond measure
    max_abs: float | None
    detail: str


@dataclass(frozen=True, kw_only=True)
class VerifyReport(_Report):
    ok: bool
    status: str  # "equal", "approximate", "different" or "unverified"
    checked_against: str
    samples: int = 0
    tensors: int = 0
    tolerance: float = 0.0
    outputs: list[Difference]
    first_difference: Difference | None = None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Change:
    node: str
    before: list[str]
    after: list[str]


@dataclass(frozen=True, kw_only=True)
class RuleUse:
    rule: str
    count: int
    changes: list[Change]


@dataclass(frozen=True, kw_only=True)
class DroppedRule:
    rule: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class RewriteReport(PageReport):
    page: ClassVar[str] = "rewrite"

    ok: bool  # no node is left off the NPU, and there are no unverified changes
    before: CheckReport
    after: CheckReport
    edits: list[str]
    rules: list[RuleUse]
    dropped: list[DroppedRule]
    verification: VerifyReport
    unverified_changes: bool = False  # the model changed, and verifying it was tried in vain
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RuleInfo:
    name: str
    kind: str  # a kind of rule, or "pass"
    summary: str
    doc: str
    file: str | None = None
    line: int | None = None
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExampleResult:
    rule: str
    file: str
    line: int
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class TargetInfo:
    name: str
    description: str
    basis: str
    default_sdk: str
    default_soc: str
    sdks: list[str]
    socs: list[str]
