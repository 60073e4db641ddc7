"""Compare two models that a user names, whatever wrote the second."""

from dataclasses import replace

from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import Preprocessing, preprocessing_for
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.info import ModelInfo
from qopt.graph.load import Shapes, load
from qopt.graph.protos import dtype_name
from qopt.graph.source import ModelLike, open_model
from qopt.options import DataOptions
from qopt.reports import Difference, VerifyReport
from qopt.rewriter.edits.preprocessing import recorded_bridges
from qopt.rewriter.edits.two_bytes import with_recorded_bytes
from qopt.rewriter.verify.reference import Reference
from qopt.rewriter.verify.verifier import Verifier


def verify_pair(
    a: ModelLike, b: ModelLike, shapes: Shapes | None, data: Data | None, pixels: DataOptions
) -> VerifyReport:
    first_source, second_source = open_model(a, runnable=True), open_model(b, runnable=True)
    first, second = load(first_source, shapes), load(second_source)
    ports = {
        "inputs": (first.fed_inputs, second.fed_inputs),
        "outputs": (first.outputs, second.outputs),
    }
    for what, both in ports.items():
        ours, theirs = ([value.name for value in values] for values in both)
        if set(ours) != set(theirs):
            return _different(f"the {what} are {ours} and {theirs}")
    bridges = with_recorded_bytes(first, second, recorded_bridges)
    # Where only the second has fixed sizes, the two can only be compared at those.
    fixed = {
        v.name: bridges[v.name].shape if v.name in bridges else v.shape
        for v in second.inputs
        if v.is_fixed
    }
    pins = {v.name: fixed[v.name] for v in first.inputs if not v.is_fixed and v.name in fixed}
    if pins:
        try:
            first = load(first_source, {**pins, **(shapes or {})})  # type: ignore[dict-item]
        except QoptError as error:
            return _different(f"the inputs do not fit: {error.message}")
    feeds = None
    if data is not None:
        raw = {value.name: value for value in second.inputs if value.name in bridges}
        fed = [raw.get(value.name, value) for value in first.inputs]
        steps = preprocessing_for(first.inputs, pixels)
        steps |= {name: Preprocessing(fit=steps[name].fit) for name in raw if name in steps}
        feeds = Dataset(data, fed, steps, optional=list(first.defaults))
    reference = Reference(first, lambda: first_source, second)
    # Other tools reuse a name for a tensor that means something else; qopt never does.
    trusts_names = second.info != ModelInfo()
    report = Verifier(reference, feeds, bridges).verify(second, second_source, trusts_names)
    return replace(report, notes=[*report.notes, *_changed_types(first, second)])


def _changed_types(first: Graph, second: Graph) -> list[str]:
    before = {value.name: value.dtype for value in (*first.inputs, *first.outputs)}
    return [
        f"{value.name!r} is {dtype_name(was)} in the first model and {dtype_name(value.dtype)} "
        "in the second; only its values were compared"
        for value in dict.fromkeys((*second.inputs, *second.outputs))
        if (was := before.get(value.name)) and value.dtype and was != value.dtype
    ]


def _different(detail: str) -> VerifyReport:
    return VerifyReport(
        ok=False,
        status="different",
        checked_against="the inputs and outputs that the two models declare",
        outputs=[],
        first_difference=Difference(tensor="", error=None, max_abs=None, detail=detail),
        notes=[],
    )
